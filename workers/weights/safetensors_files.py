"""Tensors from safetensors files."""

import re
from typing import Any

from safetensors import SafetensorError, safe_open

from camshaft.errors import ModelError
from camshaft.workers.weights.checkpoint import Checkpoint
from camshaft.workers.weights.matrices import Weight

# GPT-2 is saved both with its prefix and without. The others mark the text model of a multimodal
# checkpoint, whose remaining tensors are never read.
_PREFIX = re.compile(r"^(transformer|language_model)\.|(?<=^model\.)language_model\.")


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, files: list[str], dtype: str = "auto") -> None:
        super().__init__(dtype)
        self._file_of: dict[str, Any] = {}
        for path in files:
            try:
                # A mapped file would count towards resident memory beside the packed copy.
                file = safe_open(path, "numpy", backend="pread")
            except (SafetensorError, OSError) as error:
                raise ModelError(
                    f"{path} is damaged or incomplete ({error}). Delete it and fetch it again."
                ) from None
            self._file_of |= {_PREFIX.sub("", n): (file, n) for n in file.keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def _read(self, name: str, shape: tuple[int, ...], part: range, axis: int) -> Weight:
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
        if len(part) == shape[axis]:
            weight: Weight = file.get_tensor(name)
        else:
            weight = stored[(slice(None),) * axis + (slice(part.start, part.stop),)]
        return weight
