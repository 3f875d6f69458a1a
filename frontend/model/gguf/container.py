"""Parses the headers of GGUF files, and explains what is wrong with those it can't.

The `gguf` package's reader believes every length, and takes about a kilobyte for each element of an
array, so one flipped bit can exhaust the memory. This one checks a length before it reads.
"""

import math
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from camshaft.errors import ModelError
from camshaft.protocol.gguf_tensors import FLOAT_TYPES, QUANTIZED_TYPES, GgufTensor

_MAGIC = b"GGUF"
_VERSIONS = 2, 3
_STRING, _ARRAY = 8, 9  # types of value
# The other types, by number, as `struct` spells them
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
# Gemma 4's header is among the largest: about 16 MB, with half a million merges in one array.
_MAX_HEADER_BYTES = 128 << 20
_MAX_COUNT = 1 << 22
_MAX_AXES = 8
# Ollama keeps the vision and audio towers, and multi-token prediction, in the model's file.
_UNREAD_PREFIXES = "v.", "a.", "mm.", "mtp.", "model.vision_tower."


class _DamagedError(Exception):
    """The file is truncated or damaged. The message says what shows that."""


class Container(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


# Opens a file, for reading from its start, and gives its size too
OpenPart = Callable[[Path], AbstractContextManager[tuple[BinaryIO, int]]]


@contextmanager
def _open_on_disk(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    with path.open("rb") as file:
        yield file, os.fstat(file.fileno()).st_size


def read_container(
    parts: Sequence[Path], open_part: OpenPart = _open_on_disk, is_tower: bool = False
) -> Container:
    """Reads the metadata, which only the first part has, and finds the tensors that are used."""
    read = [_read_part(index, path, open_part) for index, path in enumerate(parts)]
    metadata = read[0].metadata
    tensors = {name: tensor for part in read for name, tensor in part.tensors.items()}
    if (expected := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ModelError(
            f"{parts[0]} is part of a split model of {expected} tensors, and {len(tensors)} were "
            "found. Keep all parts in one folder, under names like model-00001-of-00003.gguf."
        )
    unread = ("a.", "mm.a.") if is_tower else _UNREAD_PREFIXES
    tensors = {name: its for name, its in tensors.items() if not name.startswith(unread)}
    for name, tensor in tensors.items():
        if tensor.type_name not in FLOAT_TYPES + QUANTIZED_TYPES:
            raise _unknown_type(parts[tensor.file], f"{tensor.type_name} ({name})")
    return Container(metadata, tensors)


def _read_part(index: int, path: Path, open_part: OpenPart) -> Container:
    try:
        with open_part(path) as (file, size):
            if (start := file.read(len(_MAGIC))) != _MAGIC:
                raise ModelError(f"{path} is not a GGUF file: it begins with {start!r}.")
            return _HeaderReader(file, size, path, index).read()
    except OSError as error:
        raise ModelError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        sign = "its header has text that isn't UTF-8"
    except _DamagedError as error:
        sign = str(error)
    raise ModelError(f"{path} is truncated or damaged: {sign}. Delete it and fetch it again.")


class _HeaderReader:
    def __init__(self, file: BinaryIO, size: int, path: Path, part: int) -> None:
        self._file = file
        self._path = path
        self._part = part
        self._file_size = size
        self._bytes_left = min(self._file_size, _MAX_HEADER_BYTES) - file.tell()

    def read(self) -> Container:
        if (version := self._number("I")) in [each << 24 for each in _VERSIONS]:
            raise ModelError(f"{self._path} is for machines of the other byte order.")
        if version not in _VERSIONS:
            raise _DamagedError(f"its version is {version}, not 2 or 3")
        tensor_count = self._count()
        key_count = self._count()
        header = Container({}, {})
        for _ in range(key_count):
            key = self._new_name(header.metadata)
            header.metadata[key] = self._value()
        for _ in range(tensor_count):
            name = self._new_name(header.tensors)
            header.tensors[name] = self._tensor()
        end = self._locate_tensors(header.tensors, header.metadata.get("general.alignment", 32))
        # Extra data may follow the tensors. If a name follows the header too, the count is too low.
        if end < self._file_size and 0 < int.from_bytes(self._file.read(8), "little") < 256:
            raise _DamagedError(f"it has more tensors than the {tensor_count} that it counts")
        return header

    def _locate_tensors(self, tensors: dict[str, GgufTensor], alignment: Any) -> int:
        """Makes the offsets count from the file's start, and returns where the last tensor ends.

        As in llama.cpp, each tensor must follow the previous one, which reveals a wrong size or
        offset.
        """
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise _DamagedError("its general.alignment isn't a power of two")
        end = self._file.tell()
        data_start = end + -end % alignment
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
            tensor.offset += data_start
            if tensor.offset != end + -end % alignment:
                raise _DamagedError(f"{name!r:.80} doesn't follow the tensor before it")
            if (end := tensor.offset + tensor.size) > self._file_size:
                raise _DamagedError(f"it ends before {name!r:.80} does")
        return end + -end % alignment

    def _tensor(self) -> GgufTensor:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        shape = tuple(reversed(self._numbers("Q", self._count("I", _MAX_AXES)))) or (1,)
        if (number := self._number("I")) not in GGML_QUANT_SIZES:
            raise _unknown_type(self._path, f"number {number}")
        kind = GGMLQuantizationType(number)
        block_size, block_bytes = GGML_QUANT_SIZES[kind]
        if shape[-1] % block_size:
            raise _DamagedError(f"a row of {shape[-1]} values can't be {kind.name}")
        size = math.prod(shape) // block_size * block_bytes
        return GgufTensor(self._part, self._number("Q"), size, kind.name, shape)

    def _value(self) -> Any:
        if (kind := self._number("I")) == _ARRAY:
            return self._values(self._number("I"), self._count())
        return self._values(kind, 1)[0]

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise _DamagedError(f"its header has a value of type {kind}")
        return list(self._numbers(_NUMBERS[kind], count))

    def _new_name(self, seen: dict[str, Any]) -> str:
        if (name := self._string()) in seen:
            raise _DamagedError(f"its header has {name!r:.80} twice")
        return name

    def _string(self) -> str:
        return self._take(self._number("Q")).decode()

    def _count(self, code: str = "Q", limit: int = _MAX_COUNT) -> int:
        if (count := self._number(code)) > limit:
            raise _DamagedError(f"its header has a count of {count}, and {limit} is the most")
        return count

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, size: int) -> bytes:
        self._bytes_left -= size
        if self._bytes_left < 0 or len(data := self._file.read(size)) < size:
            limit = f"{_MAX_HEADER_BYTES >> 20} MiB"
            raise _DamagedError(f"its header runs past the file's end, or past {limit}")
        return data


def _unknown_type(path: Path, which: str) -> ModelError:
    return ModelError(
        f"{path} has a tensor of type {which}, which Camshaft doesn't read. Use a file of these "
        f"types: {', '.join(FLOAT_TYPES + QUANTIZED_TYPES)}."
    )
