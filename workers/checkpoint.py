"""Tensors from safetensors files, checked against the shapes that the model expects."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from camshaft.errors import ModelError

Weight = NDArray[Any]  # bfloat16, float16 or float32

# float32 isn't here: widening a 16-bit weight changes no result and only costs bandwidth.
_ROUNDED_TO = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "half": np.float16}


class Checkpoint:
    def __init__(self, files: list[str], dtype: str = "auto") -> None:
        self._rounded_to = _ROUNDED_TO.get(dtype)
        self._file_of: dict[str, Any] = {}
        for path in files:
            try:
                # A mapped file would count towards resident memory beside the packed copy.
                file = safe_open(path, "numpy", backend="pread")
            except (SafetensorError, OSError) as error:
                raise ModelError(
                    f"{path} is damaged or incomplete ({error}). Delete it and fetch it again."
                ) from None
            self._file_of.update(dict.fromkeys(file.keys(), file))

    def read(self, name: str, *shape: int) -> Weight:
        if name not in self._file_of:
            raise ModelError(f"The weights have no tensor {name}. Do they belong to config.json?")
        file = self._file_of[name]
        stored = file.get_slice(name)
        if stored.get_dtype() not in ("BF16", "F16", "F32"):
            raise ModelError(
                f"{name} is stored as {stored.get_dtype()}. Use a checkpoint in bfloat16, float16 "
                "or float32."
            )
        if tuple(stored.get_shape()) != shape:
            raise ModelError(
                f"{name} has shape {stored.get_shape()}, but config.json implies {list(shape)}. "
                "Do the weights belong to it?"
            )
        weight: Weight = file.get_tensor(name)
        return weight.astype(self._rounded_to, copy=False) if self._rounded_to else weight


def stack(weights: list[Weight]) -> Weight:
    """Join matrices that share an input into one."""
    same_type = len({weight.dtype for weight in weights}) == 1
    return np.concatenate(weights if same_type else [w.astype(np.float32) for w in weights])
