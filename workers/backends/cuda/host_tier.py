"""The host memory that keeps the KV of evicted requests."""

import weakref

import torch
from torch import Tensor

from camshaft.errors import ConfigError


def allocate_host_tier(shape: tuple[int, ...], dtype: torch.dtype, is_pinned: bool) -> Tensor:
    """Pinned in place. torch's own pinned allocator would round its size up to a power of two."""
    blocks = torch.empty(shape, dtype=dtype)
    if is_pinned and blocks.numel():
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if status := int(runtime.cudaHostRegister(blocks.data_ptr(), blocks.nbytes, 0)):
            raise ConfigError(
                f"{blocks.nbytes / 2**30:.1f} GiB of host memory can't be pinned (CUDA error "
                f"{status}). Lower kv_offloading_size, or set it to 0."
            )
        weakref.finalize(blocks, runtime.cudaHostUnregister, blocks.data_ptr())
    return blocks
