"""Memory that is reserved now and committed when first written."""

import contextlib
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def lazy_zeros(shape: tuple[int, ...], dtype: DTypeLike, huge_pages: bool = False) -> NDArray[Any]:
    """A page-aligned array that takes memory only where it has been written."""
    count = int(np.prod(shape))
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    size = count * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, max(size, 1), flags=flags)
    except (OSError, OverflowError):
        raise MemoryError(f"{size / 1e9:.2f} GB more can't be reserved") from None
    if huge_pages:
        with contextlib.suppress(OSError):  # not every kernel has them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(shape)
