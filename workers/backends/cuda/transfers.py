"""Moves a step's inputs to the device in one copy, and its outputs back, without waiting.

Pinned buffers come from torch's caching allocator, which hands one out again only when the copy
that used it is done. So there are as many as there are steps in flight.
"""

from collections.abc import Mapping
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Arrays = dict[str, NDArray[Any]]
Result = TypeVar("Result")

_ALIGNMENT = 16  # bytes. Triton would compile again for a pointer with less
_TYPES = {"int32": torch.int32, "int64": torch.int64, "float32": torch.float32}


def upload(groups: list[Arrays], device: torch.device) -> list[dict[str, Tensor]]:
    arrays = [array for group in groups for array in group.values()]
    starts = np.cumsum([0, *(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays)])
    packed = torch.empty(int(starts[-1]), dtype=torch.uint8, pin_memory=device.type == "cuda")
    places = [slice(at, at + a.nbytes) for at, a in zip(starts, arrays, strict=False)]
    host = packed.numpy()
    for place, array in zip(places, arrays, strict=True):
        host[place].view(array.dtype)[:] = array
    arrived = packed.to(device, non_blocking=True)
    tensors = (
        arrived[place].view(_TYPES[a.dtype.name]) for place, a in zip(places, arrays, strict=True)
    )
    return [{name: next(tensors) for name in group} for group in groups]


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class _Reached:
    """Under Triton's interpreter, work is done as soon as it is launched."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


def record_event(device: torch.device) -> Event:
    """It is reached when the device has done all that has been launched so far."""
    return torch.cuda.current_stream().record_event() if device.type == "cuda" else _Reached()


class Download(Generic[Result]):
    """A step's outputs on their way to the host. `arrays` are those of `result`, by name, and each
    part has some of their rows.
    """

    def __init__(
        self,
        result: Result,
        arrays: Mapping[str, NDArray[Any]],
        parts: list[tuple[Any, dict[str, Tensor]]],
        device: torch.device,
    ) -> None:
        self._result = result
        self._parts = [
            (arrays[name], rows, tensor.to("cpu", non_blocking=True))
            for rows, fields in parts
            for name, tensor in fields.items()
        ]
        self._arrived = record_event(device)

    def is_done(self) -> bool:
        return self._arrived.query()

    def wait(self) -> Result:
        self._arrived.synchronize()
        for array, rows, tensor in self._parts:
            array[(rows, *map(slice, tensor.shape[1:]))] = tensor.numpy()
        return self._result
