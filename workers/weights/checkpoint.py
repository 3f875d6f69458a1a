"""The interface to a model's weight files, and a stand-in for them that makes weights up."""

from abc import ABC, abstractmethod

import ml_dtypes
import numpy as np

from camshaft.workers.weights.matrices import Quantized, Stored, Weight

# float32 isn't here: widening a 16-bit weight changes no result and only costs bandwidth.
_ROUNDED_TO = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "half": np.float16}


class Checkpoint(ABC):
    """Reads tensors by name, and checks each against the shape that the model expects."""

    def __init__(self, dtype: str = "auto") -> None:
        self._rounded_to = _ROUNDED_TO.get(dtype)

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    def is_quantized(self, name: str) -> bool:
        """Whether a matrix is stored in parts. Such a one is read as [outputs, inputs], always."""
        return False

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """A tensor's shape as it is stored, for a format that has it in more than one."""
        return None

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...], part: range, axis: int) -> Stored: ...

    def read(self, name: str, *shape: int, part: range | None = None, axis: int = 0) -> Stored:
        """Read a tensor, or only `part` of one axis. A stack of matrices becomes one matrix."""
        stored = self._read(name, shape, range(shape[axis]) if part is None else part, axis)
        if isinstance(stored, Quantized):
            return stored
        if len(shape) > 2:
            stored = stored.reshape(-1, stored.shape[-1])
        return stored.astype(self._rounded_to, copy=False) if self._rounded_to else stored


class DummyCheckpoint(Checkpoint):
    """Makes up weights for `load_format="dummy"`. For speed it repeats a short random sequence."""

    def __init__(self, dtype: str = "auto") -> None:
        super().__init__(dtype)
        values = np.random.default_rng(0).normal(0, 0.02, 1_000_003)
        self._values = values.astype(self._rounded_to or ml_dtypes.bfloat16)

    def __contains__(self, name: str) -> bool:
        return False

    def _read(self, name: str, shape: tuple[int, ...], part: range, axis: int) -> Weight:
        sizes = [len(part) if n == axis else size for n, size in enumerate(shape)]
        is_norm = len(shape) == 1 and name.endswith("weight")
        return np.ones(sizes, np.float32) if is_norm else np.resize(self._values, sizes)
