"""A queue for slow work in the frontend, in the scheduler's order: by priority, then by tenant."""

import asyncio
import heapq
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from camshaft.errors import OverloadedError
from camshaft.protocol.messages import Tenant

MAX_AT_ONCE = 4
MAX_WAITING_BYTES = 256 << 20


class Urgency(NamedTuple):
    priority: int = 0
    tenant: Tenant = Tenant()


class _Waiter(NamedTuple):
    finish: int  # the bytes that its tenant will have had, once it is done
    ticket: int
    size: int
    is_owed: bool  # it is never shed, and doesn't count: the engine's queue has bounded it already
    admitted: asyncio.Future[None]


@dataclass
class _Level:
    """One priority's waiters, under self-clocked fair queueing (Golestani, 1994)."""

    heap: list[_Waiter] = field(default_factory=list)
    clock: int = 0  # the `finish` of the last to be admitted
    last_finish: dict[str, int] = field(default_factory=dict)  # by tenant


class Turnstile:
    """Lets one piece of work through at a time, since it takes cores from the model.

    Work that has begun can't be stopped. So work that is more urgent than all of that goes through
    beside it, and never waits for less urgent work. Bulk priorities count as one for this.
    """

    def __init__(self, what: str, max_waiting: int, bulk_priority: int) -> None:
        self._what, self._max_waiting, self._bulk_priority = what, max_waiting, bulk_priority
        self._levels: dict[int, _Level] = {}
        self._inside = Counter[int]()  # by priority
        self._waiting = self._waiting_bytes = 0
        self._tickets = count()

    async def enter(self, urgency: Urgency, size: int, is_owed: bool = False) -> None:
        """Wait for a turn, and then call `leave`. A waiter that is cancelled leaves the queue."""
        priority, tenant = urgency.priority, urgency.tenant.name
        level = self._levels.setdefault(priority, _Level())
        finish = max(level.clock, level.last_finish.get(tenant, 0)) + size
        waiter = _Waiter(finish, next(self._tickets), size, is_owed, asyncio.Future())
        level.last_finish[tenant] = finish
        heapq.heappush(level.heap, waiter)
        self._count(waiter, +1)
        self._admit()
        while self._waiting > self._max_waiting or self._waiting_bytes > MAX_WAITING_BYTES:
            self._shed()
        try:
            await asyncio.shield(waiter.admitted)
        except asyncio.CancelledError:
            if not waiter.admitted.done():
                self._remove(priority, waiter)
            elif not waiter.admitted.exception():
                self.leave(urgency)
            raise

    def leave(self, urgency: Urgency) -> None:
        self._inside -= Counter([urgency.priority])
        self._admit()

    def _admit(self) -> None:
        while self._levels and self._inside.total() < MAX_AT_ONCE:
            priority = min(self._levels)
            if self._inside and priority >= min(*self._inside, self._bulk_priority):
                return
            level = self._levels[priority]
            level.clock = (waiter := level.heap[0]).finish
            self._remove(priority, waiter)
            self._inside[priority] += 1
            waiter.admitted.set_result(None)

    def _shed(self) -> None:
        """The last in line, which is the latest of the least urgent priority's largest tenant."""
        priority, waiter = max(
            (priority, waiter)
            for priority, level in self._levels.items()
            for waiter in level.heap
            if not waiter.is_owed
        )
        self._remove(priority, waiter)
        problem = (
            f"Too many {self._what} are waiting: the limits are {self._max_waiting} of them "
            f"(max_waiting_requests) and {MAX_WAITING_BYTES >> 20} MiB. Try again later."
        )
        waiter.admitted.set_exception(OverloadedError(problem))

    def _remove(self, priority: int, waiter: _Waiter) -> None:
        heap = self._levels[priority].heap
        if waiter is heap[0]:
            heapq.heappop(heap)
        else:
            heap.remove(waiter)
            heapq.heapify(heap)
        if not heap:
            del self._levels[priority]
        self._count(waiter, -1)

    def _count(self, waiter: _Waiter, sign: int) -> None:
        if not waiter.is_owed:
            self._waiting += sign
            self._waiting_bytes += sign * waiter.size
