"""Memory that is reserved now and committed when first written."""

import contextlib
import mmap
from itertools import groupby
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


def give_back(array: NDArray[Any], blocks: list[int], block_bytes: int) -> None:
    """Free the pages that lie wholly in these blocks of a `lazy_zeros` array. They read as zero."""
    memory: Any = array
    while not isinstance(memory, mmap.mmap):
        memory = memory.obj if isinstance(memory, memoryview) else memory.base
    with contextlib.suppress(OSError):  # or the kernel would fill the gaps to make huge pages again
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    for _, pairs in groupby(enumerate(sorted(blocks)), key=lambda pair: pair[1] - pair[0]):
        run = [block for _, block in pairs]
        start = -(-run[0] * block_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (run[-1] + 1) * block_bytes // mmap.PAGESIZE * mmap.PAGESIZE
        if start < end:
            memory.madvise(mmap.MADV_DONTNEED, start, end - start)
