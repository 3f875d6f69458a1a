"""Moves data between host and device without waiting: a step's inputs and outputs, and evicted KV.

A step's pinned buffers come from torch's caching allocator, which hands one out again only when the
copy that used it is done. So there are as many as there are steps in flight.
"""

import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from camshaft.errors import ConfigError

Arrays = dict[str, NDArray[Any]]
Tensors = dict[str, Tensor]
Event = torch.cuda.Event | torch.cpu.Event  # the latter, for the interpreter, is reached at once
Result = TypeVar("Result")

_ALIGNMENT = 16  # bytes. Triton would compile again for a pointer with less
_TYPES = {"int32": torch.int32, "int64": torch.int64, "float32": torch.float32}


def upload(bundles: list[Arrays], device: torch.device) -> tuple[Tensor, list[Tensors]]:
    """Send all the arrays in one copy. Returns its buffer, and views of it under the same names."""
    packed, places = _pack(bundles, device)
    buffer = packed.to(device, non_blocking=True)
    return buffer, [
        {name: buffer[next(places)].view(_TYPES[each.dtype.name]) for name, each in bundle.items()}
        for bundle in bundles
    ]


def overwrite(buffer: Tensor, bundles: list[Arrays]) -> None:
    """Replace what `upload` has sent, by arrays of the same sizes."""
    buffer.copy_(_pack(bundles, buffer.device)[0], non_blocking=True)


def _pack(bundles: list[Arrays], device: torch.device) -> tuple[Tensor, Iterator[slice]]:
    arrays = [array for bundle in bundles for array in bundle.values()]
    places = []
    size = 0
    for array in arrays:
        places.append(slice(size, size + array.nbytes))
        size += array.nbytes + -array.nbytes % _ALIGNMENT
    packed = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    host = packed.numpy()
    for place, array in zip(places, arrays, strict=True):
        host[place].view(array.dtype)[:] = array
    return packed, iter(places)


def record_event(device: torch.device) -> Event:
    """Return an event that is reached when the device has done all the work launched so far."""
    is_gpu = device.type == "cuda"
    return torch.cuda.current_stream().record_event() if is_gpu else torch.cpu.Event()


class Download(Generic[Result]):
    """A step's outputs on their way to the host.

    Each of `parts` is an array within `result`, an index of some of its rows, and their values.
    """

    def __init__(
        self, result: Result, parts: list[tuple[NDArray[Any], Any, Tensor]], device: torch.device
    ) -> None:
        self._result = result
        self._parts = [
            (array, rows, tensor.to("cpu", non_blocking=True)) for array, rows, tensor in parts
        ]
        self._arrived = record_event(device)

    def is_done(self) -> bool:
        return self._arrived.query()

    def wait(self) -> Result:
        self._arrived.synchronize()
        for array, rows, tensor in self._parts:
            leading_columns = map(slice, tensor.shape[1:])
            array[(rows, *leading_columns)] = tensor.numpy()
        return self._result


def allocate_host_tier(shape: tuple[int, ...], dtype: torch.dtype, is_pinned: bool) -> Tensor:
    """Allocate the host memory that keeps the KV of evicted requests."""
    blocks = torch.empty(shape, dtype=dtype)
    if is_pinned and blocks.numel():
        # torch's own pinned allocator would round the size up to a power of two.
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if status := int(runtime.cudaHostRegister(blocks.data_ptr(), blocks.nbytes, 0)):
            raise ConfigError(
                f"{blocks.nbytes / 2**30:.1f} GiB of host memory can't be pinned (CUDA error "
                f"{status}). Lower kv_offloading_size, or set it to 0."
            )
        weakref.finalize(blocks, runtime.cudaHostUnregister, blocks.data_ptr())
    return blocks
