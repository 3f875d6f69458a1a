"""Two counters in shared memory, for what the engine core and a worker must signal in mid-step.

Both only grow, and no other data depends on them, so they need no locks or memory barriers.
"""

import mmap
import os

from camshaft.system.syscalls import memfd_create

# Indexes into the shared array of int64, 64 bytes apart so that each has its own cache line.
# The core writes the id of the last step that it wants dropped. If a worker reads that too late,
# the step simply finishes.
INTERRUPTED = 0
HEARTBEAT = 8  # a worker adds to it as it computes, so that a slow step isn't taken for a hang
SIZE = 16


def create_signals() -> int:
    descriptor = memfd_create("camshaft-signals")
    os.posix_fallocate(descriptor, 0, 8 * SIZE)
    return descriptor


def map_signals(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 8 * SIZE)).cast("q")
