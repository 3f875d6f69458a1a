"""A thread pool that runs one kernel on every core, and the functions that divide up its work.

Threads share a kernel's tasks by taking tickets from a counter. There are no barriers: a thread
waits only for tasks that another has already taken, so a thread that wakes late costs nothing.
That matters here, because the frontend and the engine core run on the same cores.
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
from camshaft.workers.backends.cpu.codegen.simd import Record, kernel
from camshaft.workers.memory import lazy_zeros

# The types of the arguments that `Threads.run` passes first: scratch, counters, tasks, is_caller
THREAD_ARGUMENT_TYPES = types.float32[::1], types.int64[::1], types.int64, types.boolean

# The count of finished tasks is this many bytes after that of tickets, in its own cache line.
_FINISHED_OFFSET = 64
_SPINS_BEFORE_YIELDING = 2000


class Threads:
    """The calling thread and `count - 1` helpers, each with its own scratch memory."""

    def __init__(self, count: int, scratch_floats: int) -> None:
        self.count = count
        self._scratch = [lazy_zeros((scratch_floats,), np.float32) for _ in range(count)]
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(count - 1)]
        for inbox, scratch in zip(self._inboxes, self._scratch[1:], strict=True):
            threading.Thread(target=_run_helper, args=[inbox, scratch], daemon=True).start()

    def run(self, function: Callable[..., None], tasks: int, *arguments: Any) -> None:
        """Call `function(scratch, counters, tasks, is_caller, *arguments)` on several threads.

        In the calling thread, `function` must return only when all tasks are finished. A helper
        that finds no ticket left must touch nothing else, since the next call may have begun.
        """
        counters = np.zeros(2 * _FINISHED_OFFSET // 8, np.int64)
        for inbox in self._inboxes[: max(tasks - 1, 0)]:
            inbox.put((function, (counters, tasks, False, *arguments)))
        function(self._scratch[0], counters, tasks, True, *arguments)


def _run_helper(inbox: SimpleQueue[Any], scratch: Any) -> None:
    while True:
        function, arguments = inbox.get()
        function(scratch, *arguments)


@kernel
def take_ticket(counters: Record) -> int:
    """Claim the next task and return its number, which may be past the last task."""
    return int(fetch_add(counters.ctypes.data, 1))


@kernel
def finish_task(counters: Record) -> None:
    fetch_add(counters.ctypes.data + _FINISHED_OFFSET, 1)


@kernel
def wait_until_finished(counters: Record, tasks: int) -> None:
    """Spin until at least this many tasks are finished."""
    spins = 0
    while load_acquire(counters.ctypes.data + _FINISHED_OFFSET) < tasks:
        spins += 1
        if spins < _SPINS_BEFORE_YIELDING:
            spin_hint()
        else:
            yield_core()  # the thread that we wait for may need this core


@kernel
def is_interrupted(interrupt: tuple[int, int]) -> bool:
    """Check whether the core has dropped the step. `interrupt` is (signal address, step id)."""
    return bool(load_acquire(interrupt[0]) >= interrupt[1])


@kernel
def share(total: int, parts: int, index: int) -> tuple[int, int]:
    """Cut range(total) into near-equal parts, and return the bounds of part `index`."""
    return total * index // parts, total * (index + 1) // parts


@kernel
def tapering_share(total: int, parts: int, index: int) -> tuple[int, int]:
    """Cut like `share`, but into shrinking parts, so that the threads finish together."""
    left = parts - index
    whole = parts * parts
    return total - total * left * left // whole, total - total * (left - 1) ** 2 // whole


@kernel
def divide_up(total: int, size: int) -> int:
    return (total + size - 1) // size
