"""One number in shared memory: the last step that the engine core no longer wants.

It only grows, and nothing else is published through it, so it needs no ordering. A worker that
sees it late just finishes the step.
"""

import mmap
import os

_BYTES = 8


def create_interrupts() -> int:
    descriptor = os.memfd_create("camshaft-interrupts")
    os.posix_fallocate(descriptor, 0, _BYTES)
    return descriptor


def map_interrupts(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, _BYTES)).cast("q")
