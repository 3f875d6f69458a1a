"""Runs any number of jobs through an engine, a bounded number at a time.

A list of prompts, a batch file and an embedding request can each be far longer than the engine's
queue. Each is a *feed*, which starts its next job only when there is room in a window. The feeds of
one priority share a window equally. Every priority has a window of its own, because less urgent
jobs may hold their places in the engine for hours.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from camshaft.config import EngineConfig
from camshaft.frontend.service.interface import EngineInfo, Urgency


def window_size(info: EngineInfo | EngineConfig) -> int:
    """Count the sequences that refill every slot at once, yet leave half of the queue to others."""
    return max(min(2 * info.max_num_seqs, info.max_waiting_requests // 2), 1)


class Feeder:
    def __init__(self, capacity: int) -> None:
        """`capacity` is in the unit of the jobs' weights: sequences, or for embeddings tokens."""
        self.is_idle = asyncio.Event()
        self.is_idle.set()
        self._capacity = capacity
        self._windows: dict[int, _Window] = {}  # by priority

    @asynccontextmanager
    async def feed(self, priority: int = 0) -> AsyncIterator["Feed"]:
        """Open a feed, and wait for its jobs on leaving. The first failure cancels the rest."""
        window = self._windows.setdefault(priority, _Window(self._capacity))
        window.feeds += 1
        self.is_idle.clear()
        try:
            async with asyncio.TaskGroup() as tasks:
                yield Feed(window, tasks)
        except BaseExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            window.feeds -= 1
            if not window.feeds:
                del self._windows[priority]
            if not self._windows:
                self.is_idle.set()

    @asynccontextmanager
    async def place(self, urgency: Urgency) -> AsyncIterator[None]:
        """Wait for room for a lone job, and hold it. A tenant's lone jobs count as one feed."""
        async with self.feed(urgency.priority) as new_feed:
            window = self._windows[urgency.priority]
            feed = window.feeds_of_tenants.setdefault(urgency.tenant.name, new_feed)
            await window.wait_and_take(feed, 1)
            try:
                yield
            finally:
                window.give_back(feed, 1)


class Feed:
    def __init__(self, window: "_Window", tasks: asyncio.TaskGroup) -> None:
        self.open_weight = 0
        self._window = window
        self._tasks = tasks

    async def start(
        self, job: Callable[[], Coroutine[Any, Any, None]], weight: int = 1, at_once: bool = False
    ) -> None:
        """Wait for room for `weight`, unless `at_once`, and start `job` as a task."""
        window = self._window
        weight = min(weight, window.capacity)
        if at_once:
            window.take(self, weight)
        else:
            await window.wait_and_take(self, weight)
        task = self._tasks.create_task(job())
        task.add_done_callback(lambda _: window.give_back(self, weight))


class _Waiter(NamedTuple):
    feed: Feed
    weight: int
    admitted: asyncio.Future[None]


@dataclass
class _Window:
    """A weighted semaphore that serves first the feed which has the least open."""

    capacity: int
    feeds: int = 0
    open_weight: int = 0
    waiters: list[_Waiter] = field(default_factory=list)  # in order of arrival, which breaks ties
    feeds_of_tenants: dict[str, Feed] = field(default_factory=dict)  # for `Feeder.place`

    async def wait_and_take(self, feed: Feed, weight: int) -> None:
        waiter = _Waiter(feed, weight, asyncio.Future())
        self.waiters.append(waiter)
        self._admit()
        try:
            await asyncio.shield(waiter.admitted)
        except asyncio.CancelledError:
            if waiter.admitted.done():
                self.give_back(feed, weight)
            else:
                self.waiters.remove(waiter)
                self._admit()
            raise

    def take(self, feed: Feed, weight: int) -> None:
        self.open_weight += weight
        feed.open_weight += weight

    def give_back(self, feed: Feed, weight: int) -> None:
        self.take(feed, -weight)
        self._admit()

    def _admit(self) -> None:
        while self.waiters:
            waiter = min(self.waiters, key=lambda each: each.feed.open_weight)
            if self.open_weight + waiter.weight > self.capacity:
                return  # nobody may overtake it, or light jobs would starve a heavy one
            self.waiters.remove(waiter)
            self.take(waiter.feed, waiter.weight)
            waiter.admitted.set_result(None)
