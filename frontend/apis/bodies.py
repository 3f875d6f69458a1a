"""Turns the bytes of a request into a dictionary, within stated limits."""

import codecs
import re
from typing import Any, TypeAlias

import msgspec

from camshaft.errors import InvalidRequestError

Json: TypeAlias = dict[str, Any]

DEFAULT_MAX_BODY_BYTES = 4 << 20
MAX_NESTING = 64
_TOO_DEEP = f"The JSON is nested more than {MAX_NESTING} levels deep."
# The escape of a high surrogate with no low one after it, or of a low one with no high one before
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)"
)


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
    """A null means what leaving the field out means."""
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
