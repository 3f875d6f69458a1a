"""Reads tensors from safetensors files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from camshaft.errors import ModelError
from camshaft.protocol.quantization import QuantizedFormat
from camshaft.protocol.tensor_names import plain_name
from camshaft.workers.weights import quantized_safetensors
from camshaft.workers.weights.checkpoint import Checkpoint
from camshaft.workers.weights.matrices import FLOAT8, Array, Stored

_FLOAT_TYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
_TYPES = _FLOAT_TYPES | {"F8_E4M3": FLOAT8, "U8": np.uint8, "I8": np.int8, "I32": np.int32}
_TYPES |= {"F8_E8M0": ml_dtypes.float8_e8m0fnu}


class _Tensor(NamedTuple):
    name: str
    path: str
    offset: int
    type_name: str
    shape: tuple[int, ...]

    def map(self) -> Array:
        """Only this tensor is mapped, or the whole file would count towards resident memory."""
        if self.type_name not in _TYPES:
            raise ModelError(f"{self.name} is stored as {self.type_name}, which isn't supported.")
        try:
            mapped = np.memmap(self.path, _TYPES[self.type_name], "c", self.offset, self.shape)
        except (OSError, ValueError) as error:
            raise ModelError(f"Can't read {self.name} from {self.path}: {error}") from None
        return np.asarray(mapped)


def _list_tensors(path: str) -> list[_Tensor]:
    """The library checks the header. It can't give numpy an FP8 tensor, so we read the bytes."""
    try:
        safe_open(path, "numpy", backend="pread")
        with Path(path).open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise ModelError(
            f"{path} is damaged or incomplete ({error}). Delete it and fetch it again."
        ) from None
    header.pop("__metadata__", None)
    return [
        _Tensor(
            name, path, start + its["data_offsets"][0], its["dtype"], tuple(its["shape"] or [1])
        )
        for name, its in header.items()
    ]


class SafetensorsCheckpoint(Checkpoint):
    """`module_files` are further files, each under the prefix that its tensors' names get."""

    def __init__(
        self,
        files: list[str],
        dtype: str = "auto",
        module_files: Mapping[str, str] | None = None,
        quantized: QuantizedFormat | None = None,
    ) -> None:
        super().__init__(dtype)
        self._quantized = quantized
        prefixed = [*(("", path) for path in files), *(module_files or {}).items()]
        self._tensors = {
            prefix + plain_name(tensor.name): tensor
            for prefix, path in prefixed
            for tensor in _list_tensors(path)
        }

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self._tensors or self.is_quantized(name)

    def is_quantized(self, name: str) -> bool:
        return bool(self._quantized) and quantized_safetensors.is_quantized(self._parts(name))

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        tensor = self._tensors.get(plain_name(name))
        return tensor.shape if tensor else None

    def _parts(self, name: str) -> dict[str, _Tensor]:
        """The tensors that may make up a quantized matrix, by the endings of their names."""
        stem = plain_name(name).removesuffix("weight")
        endings = quantized_safetensors.ENDINGS
        return {
            each: self._tensors[stem + each] for each in endings if stem + each in self._tensors
        }

    def _read(self, name: str, shape: tuple[int, ...], part: range, axis: int) -> Stored:
        if self._quantized and self.is_quantized(name):
            arrays = {ending: tensor.map() for ending, tensor in self._parts(name).items()}
            try:
                return quantized_safetensors.read(self._quantized, arrays, shape, part, axis)
            except (KeyError, ValueError, IndexError) as error:
                found = {ending: array.shape for ending, array in arrays.items()}
                raise ModelError(
                    f"{name} can't be read as {self._quantized.method} of shape {list(shape)} "
                    f"({error!r}). Its parts are {found}. Do they belong to config.json?"
                ) from None
        if not (tensor := self._tensors.get(plain_name(name))):
            raise ModelError(f"The weights have no tensor {name}. Do they belong to config.json?")
        if tensor.type_name not in _FLOAT_TYPES:
            raise ModelError(
                f"{tensor.name} is stored as {tensor.type_name}, in a way that config.json's "
                "quantization_config doesn't describe, or that isn't supported."
            )
        if tensor.shape != shape:
            raise ModelError(
                f"{tensor.name} has shape {list(tensor.shape)}, but config.json implies "
                f"{list(shape)}. Do the weights belong to it?"
            )
        # It is a copy, since it may outlive the file.
        return tensor.map()[(slice(None),) * axis + (slice(part.start, part.stop),)].copy()
