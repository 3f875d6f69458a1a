"""Moves a step's inputs to the device in one copy, and its samples back, without waiting.

Pinned buffers come from torch's caching allocator, which hands one out again only when the copy
that used it is done. So there are as many as there are steps in flight.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from camshaft.workers.backends.batch import Samples

Arrays = dict[str, NDArray[Any]]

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


class Download:
    """Samples on their way to the host. Each part is (rows of `Samples`, its fields by name)."""

    def __init__(
        self, samples: Samples, parts: list[tuple[Any, dict[str, Tensor]]], device: torch.device
    ) -> None:
        self._samples = samples
        self._parts = [
            (rows, name, tensor.to("cpu", non_blocking=True))
            for rows, fields in parts
            for name, tensor in fields.items()
        ]
        self._arrived = (
            torch.cuda.current_stream().record_event() if device.type == "cuda" else None
        )

    def is_done(self) -> bool:
        return not self._arrived or bool(self._arrived.query())

    def wait(self) -> Samples:
        if self._arrived:
            self._arrived.synchronize()
        for rows, name, tensor in self._parts:
            field = getattr(self._samples, name)
            field[(rows, *map(slice, tensor.shape[1:]))] = tensor.numpy()
        return self._samples
