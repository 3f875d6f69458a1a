"""Writes replies as JSON that is safe in a server-sent event."""

from collections.abc import Iterator

import msgspec

_SLICE = 256  # items of a list
_encode = msgspec.json.Encoder().encode


def encode(value: object) -> bytes:
    data = _encode(value)
    if not data.isascii():  # JSON allows these raw, but some clients end a line at them
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data


def encode_in_slices(value: object) -> bytes:
    """The same bytes, for a thread to make. One call of the encoder would hold the GIL throughout.

    Long lists are cut into slices, and whatever holds them is taken apart.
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
