"""Reads tensors from safetensors files."""

import re
from collections.abc import Mapping
from typing import Any

from safetensors import SafetensorError, safe_open

from camshaft.errors import ModelError
from camshaft.workers.weights.checkpoint import Checkpoint
from camshaft.workers.weights.matrices import Weight

# A model is saved with one of these prefixes if it has a head, and without if it has none.
# `language_model` marks the text model of a multimodal checkpoint, whose other tensors go unread.
_PREFIXES = re.compile(r"^((transformer|model|language_model|bert|roberta)\.)+")
_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def _plain_name(name: str) -> str:
    for old, new in _OLD_NORM_NAMES.items():
        name = name.replace(old, new)
    return _PREFIXES.sub("", name)


class SafetensorsCheckpoint(Checkpoint):
    """`module_files` are further files, each under the prefix that its tensors' names get."""

    def __init__(
        self, files: list[str], dtype: str = "auto", module_files: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(dtype)
        self._sources: dict[str, tuple[Any, str]] = {}  # by plain name: the file, and its name
        unprefixed = [("", path) for path in files]
        for prefix, path in [*unprefixed, *(module_files or {}).items()]:
            try:
                # A mapped file would count towards resident memory beside the packed copy.
                file = safe_open(path, "numpy", backend="pread")
            except (SafetensorError, OSError) as error:
                raise ModelError(
                    f"{path} is damaged or incomplete ({error}). Delete it and fetch it again."
                ) from None
            for name in file.keys():  # noqa: SIM118
                self._sources[prefix + _plain_name(name)] = file, name

    def __contains__(self, name: str) -> bool:
        return _plain_name(name) in self._sources

    def _read(self, name: str, shape: tuple[int, ...], part: range, axis: int) -> Weight:
        if name not in self:
            raise ModelError(f"The weights have no tensor {name}. Do they belong to config.json?")
        file, name = self._sources[_plain_name(name)]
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
