"""The format of a response's file: a series of *parts*, each a compressed msgpack value.

A part has two checksums: one of its length, and gzip's of its content. So a part that a crash cut
short, which raises `EOFError`, is never confused with a damaged one.
"""

import os
import struct
import zlib
from typing import BinaryIO, TypeVar

import msgspec

from camshaft.frontend.batches.stored.folder import DamageError

Value = TypeVar("Value")

DAMAGED = "The response is damaged on the server's disk. Send the whole conversation as input."
_HEADER = struct.Struct(">II")
_GZIP = 31  # as zlib's `wbits`


def pack_part(value: object) -> bytes:
    data = zlib.compress(msgspec.msgpack.encode(value), level=1, wbits=_GZIP)
    return _HEADER.pack(len(data), zlib.crc32(len(data).to_bytes(4))) + data


def read_part(file: BinaryIO, kind: type[Value]) -> Value:
    data = _read_exactly(file, _read_length(file))
    try:
        return msgspec.msgpack.decode(zlib.decompress(data, _GZIP), type=kind)
    except (zlib.error, msgspec.DecodeError):
        raise DamageError(DAMAGED) from None


def skip_part(file: BinaryIO) -> None:
    file.seek(_read_length(file), os.SEEK_CUR)


def _read_length(file: BinaryIO) -> int:
    length, checksum = _HEADER.unpack(_read_exactly(file, _HEADER.size))
    if checksum != zlib.crc32(length.to_bytes(4)):
        raise DamageError(DAMAGED)
    return int(length)


def _read_exactly(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise EOFError
    return data
