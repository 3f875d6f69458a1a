"""Two numbers in shared memory, for what the engine core and a worker must say in mid-step.

Both only grow, and nothing else is published through them, so they need no ordering.
"""

import mmap
import os

from camshaft.system.syscalls import memfd_create

INTERRUPTED = 0  # the last step that the core no longer wants. Seen late, the step just finishes
PULSE = 8  # a worker adds to it as it works, so that a slow step isn't taken for a hang
SIZE = 16  # in numbers, so that each has a cache line


def create_signals() -> int:
    descriptor = memfd_create("camshaft-signals")
    os.posix_fallocate(descriptor, 0, 8 * SIZE)
    return descriptor


def map_signals(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 8 * SIZE)).cast("q")
