"""JSON bodies: decodes a request's within stated limits, and encodes a reply's."""

import codecs
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import msgspec

from camshaft.errors import InvalidRequestError

Json: TypeAlias = dict[str, Any]

DEFAULT_MAX_BODY_BYTES = 4 << 20  # besides images
MAX_IMAGE_BYTES_IN_BODY = 56 << 20  # in base64
# A string that is a data URL, or the base64 of JPEG, PNG, WebP, GIF, BMP or TIFF
_IMAGE_START = re.compile(rb'"(?:data:|\\?/9j|iVBORw0KGg|UklGR|R0lGOD|Qk[0-3]|SUkqA|TU0AK)')
MAX_NESTING = 64
_TOO_DEEP = f"The JSON is nested more than {MAX_NESTING} levels deep."
# The escape of a high surrogate with no low one after it, or of a low one with no high one before
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)"
)
_SLICE = 256  # items of a list that are encoded in one call
_encode = msgspec.json.Encoder().encode


def count_image_bytes(data: bytes, other_bytes: int) -> int:
    """Count the bytes of a JSON text's inline images. It gives up after `other_bytes` of others."""
    position = counted = 0
    while found := _IMAGE_START.search(data, position, counted + other_bytes):
        position = max(data.find(b'"', found.end()), found.end())
        counted += position - found.start()
    return counted


def is_over_limit(data: bytes, limit: int) -> bool:
    """Apply a limit on a body, beyond which it may have `MAX_IMAGE_BYTES_IN_BODY` of images."""
    if len(data) <= limit:
        return False
    return len(data) - min(count_image_bytes(data, limit), MAX_IMAGE_BYTES_IN_BODY) > limit


def decode_object(data: bytes) -> Json:
    try:
        value = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except UnicodeDecodeError:
        raise InvalidRequestError("The JSON is not valid UTF-8.") from None
    except RecursionError:
        raise InvalidRequestError(_TOO_DEEP) from None
    except msgspec.DecodeError as error:
        _refuse_lone_surrogate(data)  # msgspec may call that "truncated"
        raise InvalidRequestError(f"This is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidRequestError("The JSON must be an object: {...}.")
    if data.count(b"[") + data.count(b"{") > MAX_NESTING:
        _refuse_deep_nesting(value)
    return without_nulls(value)


def without_nulls(fields: Json) -> Json:
    """Drop the null fields, since a null means the same as leaving the field out."""
    return {name: value for name, value in fields.items() if value is not None}


def _refuse_lone_surrogate(data: bytes) -> None:
    # An escaped backslash begins no escape, so those are blanked first.
    if found := _LONE_SURROGATE.search(data.replace(b"\\\\", b"  ")):
        raise InvalidRequestError(
            f"The JSON has a lone surrogate, {found[0].decode()}, at byte {found.start()}. That is "
            "half of a character such as an emoji: cut strings only between whole characters."
        )


def _refuse_deep_nesting(value: Json) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise InvalidRequestError(_TOO_DEEP)


def encode(value: object) -> bytes:
    """Encode as JSON that is safe in a server-sent event."""
    data = _encode(value)
    if not data.isascii():  # JSON allows these raw, but some clients end a line at them
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data


def encode_event(frame: Json, encode: Callable[[object], bytes] = encode) -> bytes:
    """Encode a server-sent event that is named after its type."""
    return b"event: %s\ndata: %s\n\n" % (frame["type"].encode(), encode(frame))


def encode_in_slices(value: object) -> bytes:
    """Give the same bytes as `encode`, in many short calls of the encoder.

    One long call would hold the GIL throughout, and so stall the event loop even from a thread.
    """
    return b"".join(_pieces(value))


def _pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, dict) and value and all(isinstance(key, str) for key in value):
        for index, (key, each) in enumerate(value.items()):
            yield b"%s%s:" % (b"," if index else b"{", encode(key))
            yield from _pieces(each)
        yield b"}"
    elif isinstance(value, list) and value:
        are_choices = isinstance(value[0], dict) and "index" in value[0]
        for start in range(0, len(value), 1 if are_choices else _SLICE):
            yield b"," if start else b"["
            if are_choices:
                yield from _pieces(value[start])
            else:
                yield encode(value[start : start + _SLICE])[1:-1]
        yield b"]"
    else:
        yield encode(value)
