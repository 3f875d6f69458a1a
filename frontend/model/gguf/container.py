"""Parses GGUF files with the `gguf` package, and explains what is wrong with those it can't."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from camshaft.errors import ModelError
from camshaft.protocol.gguf_tensors import FLOAT_TYPES, QUANTIZED_TYPES, GgufTensor

_MAGIC = b"GGUF"


class Container(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_container(parts: Sequence[Path]) -> Container:
    """Of a split file, only the first part has the metadata."""
    read = [_read_part(index, path) for index, path in enumerate(parts)]
    metadata = read[0].metadata
    tensors = {name: tensor for part in read for name, tensor in part.tensors.items()}
    if (expected := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ModelError(
            f"{parts[0]} is part of a split model of {expected} tensors, and {len(tensors)} were "
            "found. Keep all parts in one folder, under names like model-00001-of-00003.gguf."
        )
    return Container(metadata, tensors)


def _read_part(index: int, path: Path) -> Container:
    import gguf

    try:
        with path.open("rb") as file:
            if (start := file.read(len(_MAGIC))) != _MAGIC:
                raise ModelError(f"{path} is not a GGUF file: it begins with {start!r}.")
        reader = gguf.GGUFReader(path)
        metadata = {name: field.contents() for name, field in reader.fields.items()}
    except OSError as error:
        raise ModelError(f"Can't read {path}: {error.strerror}.") from None
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            raise _unknown_type(path, f"number {unknown[1]}") from None
        raise ModelError(
            f"{path} is truncated or damaged ({error}). Delete it and fetch it again."
        ) from None
    if reader.byte_order == "S":
        raise ModelError(f"{path} is for machines of the other byte order.")

    tensors = {}
    for tensor in reader.tensors:
        type_name, shape = tensor.tensor_type.name, tuple(reversed(tensor.shape.tolist()))
        if type_name not in FLOAT_TYPES + QUANTIZED_TYPES:
            raise _unknown_type(path, f"{type_name} ({tensor.name})")
        place, block_size = (
            (tensor.data_offset, tensor.n_bytes),
            gguf.GGML_QUANT_SIZES[tensor.tensor_type][0],
        )
        tensors[tensor.name] = GgufTensor(index, *place, type_name, block_size, shape)
    return Container(metadata, tensors)


def _unknown_type(path: Path, which: str) -> ModelError:
    return ModelError(
        f"{path} has a tensor of type {which}, which Camshaft doesn't read. Use a file of these "
        f"types: {', '.join(FLOAT_TYPES + QUANTIZED_TYPES)}."
    )
