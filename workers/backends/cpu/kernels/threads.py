"""A thread pool that runs one job on every core, and the functions that divide up its work.

Threads share a job's tasks by taking tickets from a counter. A thread waits only for tasks that
another has already taken, so one that wakes late costs nothing. That matters here, because the
frontend and the engine core run on the same cores. Helpers stay in native code, and never take the
GIL. They sleep on a futex, and each one that wakes passes the call on to two more.

Linux often lets a process that has just woken wait behind a busy thread until the next timer tick,
up to 4 ms later. An urgent request passes through three processes before it can interrupt a step.
So threads offer their cores between tasks, when they hold no ticket that the others would wait for.
"""

import threading
from typing import Any, NamedTuple

import numpy as np

from camshaft.workers.backends.cpu.codegen.atomics import (
    fetch_add,
    futex_wait,
    futex_wake,
    load_acquire,
    monotonic_ns,
    spin_hint,
    store_release,
    yield_core,
)
from camshaft.workers.backends.cpu.codegen.entries import Entry, flatten
from camshaft.workers.backends.cpu.codegen.jit import kernel
from camshaft.workers.backends.cpu.codegen.native import call_native
from camshaft.workers.memory import lazy_zeros

# Where the pool's words are, in bytes. Words that change apart are two cache lines apart.
_TICKETS = 0  # the job's number of tasks in the high half, and the next ticket in the low half
_FINISHED = 128  # the number of finished tasks
_RELEASED = 256  # the same, but written only when a stage ends. Waiting threads read just this
_JOBS = 384  # the number of jobs so far, on which helpers sleep
_FUNCTION = 392
_TABLE = 400
_LOW_HALF = 0xFFFFFFFF
_SPINS_BEFORE_YIELDING = 2000
_NS_BETWEEN_YIELDS = 200_000
# With tapering shares the first task is then half of a thread's, so a core at half speed keeps up.
TASKS_PER_THREAD = 4


class _Thread(NamedTuple):
    pool: int
    scratch: int


class Threads:
    """The calling thread and `count - 1` helpers, each with its own scratch memory."""

    def __init__(self, count: int, scratch_floats: int) -> None:
        self.count = count
        self._memory = [lazy_zeros((scratch_floats,), np.float32) for _ in range(count)]
        self._pool = lazy_zeros((_TABLE + 8,), np.uint8)
        self._own, *helpers = (_Thread(self._pool.ctypes.data, m.ctypes.data) for m in self._memory)
        assert _help.address  # so that this thread compiles it, if need be
        for helper in helpers:
            threading.Thread(target=self._run_helper, args=[helper], daemon=True).start()

    def run(self, job: Entry, table: tuple[Any, ...], tasks: int) -> None:
        """Call `job(table, task, pool, scratch)` for each task. It must end with `finish_task`."""
        words = flatten(table)
        _lead(self._own, job.address, words.buffer_info()[0], tasks)

    def _run_helper(self, helper: _Thread) -> None:
        _help(helper)  # it never returns, so this frame keeps the pool's memory alive


@Entry
def _lead(thread: _Thread, function: int, table: int, tasks: int) -> None:
    pool = thread.pool
    store_release(pool + _FINISHED, 0)
    store_release(pool + _RELEASED, 0)
    store_release(pool + _FUNCTION, function)
    store_release(pool + _TABLE, table)
    store_release(pool + _TICKETS, tasks << 32)
    fetch_add(pool + _JOBS, 1)
    _work(thread)
    wait_for_tasks(pool, tasks)


@Entry
def _help(thread: _Thread) -> None:
    while True:
        jobs = load_acquire(thread.pool + _JOBS)
        _work(thread)
        futex_wait(thread.pool + _JOBS, jobs & _LOW_HALF)


@kernel
def _work(thread: _Thread) -> None:
    """Run tasks until none is left. A job lasts as long as anyone holds one of its tickets."""
    pool = thread.pool
    word = fetch_add(pool + _TICKETS, 1)
    if (word & _LOW_HALF) + 1 < word >> 32:
        futex_wake(pool + _JOBS, 2)
    last_yield = monotonic_ns()
    while word & _LOW_HALF < word >> 32:
        job = load_acquire(pool + _FUNCTION), load_acquire(pool + _TABLE)
        call_native(*job, word & _LOW_HALF, pool, thread.scratch)
        if monotonic_ns() - last_yield > _NS_BETWEEN_YIELDS:
            yield_core()
            last_yield = monotonic_ns()
        word = fetch_add(pool + _TICKETS, 1)


@kernel
def finish_task(pool: int, stage_end: int) -> None:
    """`stage_end` is the number of tasks in this task's stage and in all before it."""
    if fetch_add(pool + _FINISHED, 1) + 1 == stage_end:
        store_release(pool + _RELEASED, stage_end)


@kernel
def are_finished(pool: int, tasks: int) -> bool:
    return bool(load_acquire(pool + _RELEASED) >= tasks)


@kernel
def wait_for_tasks(pool: int, tasks: int) -> None:
    """Spin until the stage that ends with this many tasks is finished."""
    spins = 0
    while not are_finished(pool, tasks):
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
    """Cut like `share`, but into shrinking parts, so that the threads finish together.

    No part is empty, if there are no more of them than items.
    """
    left = parts - index
    whole = parts * parts
    spread = max(total - parts, 0)
    first = spread - spread * left * left // whole
    end = spread - spread * (left - 1) ** 2 // whole
    return min(first + index, total), min(end + index + 1, total)


@kernel
def divide_up(total: int, size: int) -> int:
    return (total + size - 1) // size
