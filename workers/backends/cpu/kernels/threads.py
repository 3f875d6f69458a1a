"""Runs one kernel on every core.

Kernels share out their work by taking tickets from a counter. No thread ever waits for another to
*arrive*, only for work already taken to be done, so a thread that wakes late costs nothing. That
matters here, because the frontend and the engine core run on the same cores.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np
from numba import types

from camshaft.workers.backends.cpu.codegen.atomics import (
    fetch_add,
    load_acquire,
    spin_hint,
    yield_core,
)
from camshaft.workers.backends.cpu.codegen.simd import (
    Record,
    kernel,
)
from camshaft.workers.memory import lazy_zeros

# The first arguments of every kernel that `Threads.run` calls
JOB_TYPES = types.float32[::1], types.int64[::1], types.int64, types.boolean

_FINISHED = 64  # bytes from the ticket counter, so that each has a cache line
_SPINS_BEFORE_YIELDING = 2000


class Threads:
    def __init__(self, count: int, scratch_floats: int) -> None:
        self.count = count
        self._scratch = [lazy_zeros((scratch_floats,), np.float32) for _ in range(count)]
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(count - 1)]
        for inbox, scratch in zip(self._inboxes, self._scratch[1:], strict=True):
            threading.Thread(target=_help, args=[inbox, scratch], daemon=True).start()

    def run(self, entry: Callable[..., None], tasks: int, *arguments: Any) -> None:
        """Call `entry(scratch, counters, tasks, is_caller, *arguments)` on several threads.

        The caller's call must return only when all tasks are finished. A late helper finds no
        ticket left, and must then touch nothing else: the next job may have begun.
        """
        counters = np.zeros(2 * _FINISHED // 8, np.int64)
        for inbox in self._inboxes[: max(tasks - 1, 0)]:
            inbox.put((entry, (counters, tasks, False, *arguments)))
        entry(self._scratch[0], counters, tasks, True, *arguments)


def _help(inbox: SimpleQueue[Any], scratch: Any) -> None:
    while True:
        entry, arguments = inbox.get()
        entry(scratch, *arguments)


@kernel
def take_ticket(counters: Record) -> int:
    return int(fetch_add(counters.ctypes.data, 1))


@kernel
def finish_task(counters: Record) -> None:
    fetch_add(counters.ctypes.data + _FINISHED, 1)


@kernel
def wait_until_finished(counters: Record, tasks: int) -> None:
    spins = 0
    while load_acquire(counters.ctypes.data + _FINISHED) < tasks:
        spins += 1
        if spins < _SPINS_BEFORE_YIELDING:
            spin_hint()
        else:
            yield_core()  # the thread that we wait for may need this core


@kernel
def is_interrupted(interrupt: tuple[int, int]) -> bool:
    """`interrupt` is the address of the core's signal, and this step's id."""
    return bool(load_acquire(interrupt[0]) >= interrupt[1])


@kernel
def share(total: int, parts: int, index: int) -> tuple[int, int]:
    """The bounds of one of `parts` near-equal parts of range(total)."""
    return total * index // parts, total * (index + 1) // parts


@kernel
def tapering_share(total: int, parts: int, index: int) -> tuple[int, int]:
    """Like `share`, but each part is smaller than the last, so that threads finish together."""
    left, whole = parts - index, parts * parts
    return total - total * left * left // whole, total - total * (left - 1) ** 2 // whole


@kernel
def divide_up(total: int, size: int) -> int:
    return (total + size - 1) // size
