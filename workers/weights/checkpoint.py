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
            # GPT-2 is saved both with this prefix and without.
            self._file_of |= {n.removeprefix("transformer."): (file, n) for n in file.keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def read(self, name: str, *shape: int, part: range | None = None, axis: int = 0) -> Weight:
        """All of a tensor, or only `part` of one axis."""
        if name not in self._file_of:
            raise ModelError(f"The weights have no tensor {name}. Do they belong to config.json?")
        file, name = self._file_of[name]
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
        if part is None or len(part) == shape[axis]:
            weight: Weight = file.get_tensor(name)
        else:
            weight = stored[(slice(None),) * axis + (slice(part.start, part.stop),)]
        return weight.astype(self._rounded_to, copy=False) if self._rounded_to else weight


class DummyCheckpoint(Checkpoint):
    """Made-up weights, quickly: one short run of random numbers, over and over."""

    def __init__(self, files: list[str], dtype: str = "auto") -> None:
        super().__init__([], dtype)
        values = np.random.default_rng(0).normal(0, 0.02, 1_000_003)
        self._values = values.astype(_ROUNDED_TO.get(dtype, ml_dtypes.bfloat16))

    def read(self, name: str, *shape: int, part: range | None = None, axis: int = 0) -> Weight:
        sizes = [len(part) if part and n == axis else size for n, size in enumerate(shape)]
        is_norm = len(shape) == 1 and name.endswith("weight")
        return np.ones(sizes, np.float32) if is_norm else np.resize(self._values, sizes)


def stack(weights: list[Weight]) -> Weight:
    """Join matrices that share an input into one."""
    same_type = len({weight.dtype for weight in weights}) == 1
    return np.concatenate(weights if same_type else [w.astype(np.float32) for w in weights])
