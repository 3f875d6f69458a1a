"""Keeps work that grows with a request's size off the event loop, and in order of priority.

Such work is parsing a body, rendering and tokenizing a prompt, or encoding a large reply. Its
*cost* has one unit: the time that it takes to tokenize one byte of text.
"""

import asyncio
import heapq
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, TypeVar

import msgspec

from camshaft.config import EngineConfig
from camshaft.errors import OverloadedError
from camshaft.frontend.requests.prompts import Prompt, TextPrompt, TokenPrompt
from camshaft.frontend.service.interface import Urgency
from camshaft.frontend.service.threads import in_background

Result = TypeVar("Result")

INLINE_COST = 2048  # about a millisecond, so a thread would cost more than it saves
MAX_AT_ONCE = 4
MAX_WAITING_COST = 256 << 20
_MODERATE_COST = 1 << 17
UNKNOWN_PROMPT_COST = 1 << 16
_IMAGE_COST = 1 << 19
_PAUSE_FOR_EACH_SECOND = 9  # so bulk work takes a tenth of one core from urgent work

_paced = threading.local()  # in a thread of bulk work: its `SlowWork`, and its CPU time so far


def estimate_cost(
    *,
    text_bytes: int = 0,  # to tokenize, or to search for tool calls
    texts: int = 0,  # separate calls of the tokenizer
    json_bytes: int = 0,  # to decode or to check
    tokens: int = 0,  # ids to check or to encode as JSON
    logprobs: int = 0,  # to encode as JSON
    results: int = 0,  # embeddings or scores to encode as JSON, apart from their floats
    floats: int = 0,  # to encode as JSON, or to multiply
    events: int = 0,  # tokens to detokenize or to write as events, one by one
    images: int = 0,  # to decode and resize
) -> int:
    light_items = (json_bytes + tokens) // 8 + floats // 4
    heavy_items = _IMAGE_COST * images + 128 * texts + 32 * events + 16 * results
    return heavy_items + text_bytes + logprobs + light_items


def estimate_prompt_cost(prompt: Prompt) -> int:
    if isinstance(prompt, TextPrompt):
        return estimate_cost(text_bytes=len(prompt.text) + len(prompt.suffix))
    if isinstance(prompt, TokenPrompt):
        return estimate_cost(tokens=len(prompt.token_ids))
    try:
        return estimate_cost(text_bytes=len(msgspec.json.encode(prompt)))
    except (TypeError, ValueError, OverflowError, RecursionError):  # it holds a caller's objects
        return UNKNOWN_PROMPT_COST


def give_way() -> None:
    """Long work calls this every few ms. Bulk work then pauses, if urgent work needs the cores.

    A lower priority for the thread doesn't do: the workers offer their cores to any that waits.
    """
    if owner := getattr(_paced, "owner", None):
        if any(has_urgent_work() for has_urgent_work in owner.rivals):
            time.sleep(_PAUSE_FOR_EACH_SECOND * (time.thread_time() - _paced.seconds))
        _paced.seconds = time.thread_time()


class SlowWork:
    def __init__(self, config: EngineConfig) -> None:
        # One for each model that runs on these cores. Each says whether it has urgent work.
        self.rivals: list[Callable[[], bool]] = []
        self._bulk_priority = config.bulk_priority
        # Two queues, so that an everyday request doesn't wait for a huge one of its own priority.
        self._moderate = FairQueue("large requests", config)
        self._large = FairQueue("large requests", config)

    async def run(
        self,
        urgency: Urgency,
        cost: int,
        function: Callable[..., Result],
        *arguments: Any,
        never_shed: bool = False,
    ) -> Result:
        """Call `function` here if it is cheap, or else in a thread when its turn comes.

        It shares the GIL with the event loop, so no single C call in it may take long.
        """
        if cost <= INLINE_COST:
            return function(*arguments)
        queue = self._moderate if cost <= _MODERATE_COST else self._large
        await queue.enter(urgency, min(cost, MAX_WAITING_COST // 4), never_shed)

        def leave(finished: asyncio.Future[Result]) -> None:
            queue.leave(urgency)
            if not finished.cancelled():
                finished.exception()  # if the caller was cancelled, nobody else will retrieve it

        def in_thread() -> Result:
            if urgency.priority >= self._bulk_priority:
                _paced.owner = self
                _paced.seconds = time.thread_time()
            return function(*arguments)

        # The thread runs on even if the caller is cancelled, so it keeps its turn until it ends.
        running = asyncio.ensure_future(in_background(in_thread))
        running.add_done_callback(leave)
        return await asyncio.shield(running)


class _Waiter(NamedTuple):
    virtual_finish: int  # the total cost that its tenant will have been served once it is done
    arrival: int
    cost: int
    never_shed: bool
    admitted: asyncio.Future[None]


@dataclass
class _Level:
    """One priority's waiters, under self-clocked fair queueing (Golestani, 1994)."""

    heap: list[_Waiter] = field(default_factory=list)
    clock: int = 0  # the `virtual_finish` of the waiter that was admitted last
    last_finish: dict[str, int] = field(default_factory=dict)  # by tenant


class FairQueue:
    """Admits work in the scheduler's order: by priority, and then fairly among tenants.

    One piece runs at a time, since it takes a core from the model. But running work can't be
    stopped, so a piece that is more urgent than all running ones starts beside them. Bulk
    priorities count as one for that rule.
    """

    def __init__(self, description: str, config: EngineConfig) -> None:
        self._description = description
        self._max_waiting = config.max_waiting_requests
        self._bulk_priority = config.bulk_priority
        self._levels: dict[int, _Level] = {}
        self._running = Counter[int]()  # by priority
        self._waiting = 0
        self._waiting_cost = 0
        self._arrivals = count()

    async def enter(self, urgency: Urgency, cost: int, never_shed: bool = False) -> None:
        """Wait for a turn, which `leave` must end. A waiter that is cancelled leaves the queue.

        `never_shed` is for writing a finished answer. Such work doesn't count towards the limits,
        because the engine's queue has bounded it already.
        """
        priority = urgency.priority
        tenant = urgency.tenant.name
        level = self._levels.setdefault(priority, _Level())
        finish = max(level.clock, level.last_finish.get(tenant, 0)) + cost
        waiter = _Waiter(finish, next(self._arrivals), cost, never_shed, asyncio.Future())
        level.last_finish[tenant] = finish
        heapq.heappush(level.heap, waiter)
        self._count(waiter, +1)
        self._admit()
        while self._waiting > self._max_waiting or self._waiting_cost > MAX_WAITING_COST:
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
        self._running -= Counter([urgency.priority])
        self._admit()

    def _admit(self) -> None:
        while self._levels and self._running.total() < MAX_AT_ONCE:
            priority = min(self._levels)
            if self._running and priority >= min(*self._running, self._bulk_priority):
                return
            level = self._levels[priority]
            waiter = level.heap[0]
            level.clock = waiter.virtual_finish
            self._remove(priority, waiter)
            self._running[priority] += 1
            waiter.admitted.set_result(None)

    def _shed(self) -> None:
        """Refuse the last in line: the latest waiter of the least urgent priority's top tenant."""
        priority, waiter = max(
            (priority, waiter)
            for priority, level in self._levels.items()
            for waiter in level.heap
            if not waiter.never_shed
        )
        self._remove(priority, waiter)
        problem = (
            f"Too many {self._description} are waiting: the limits are {self._max_waiting} of "
            f"them (max_waiting_requests) and {MAX_WAITING_COST >> 20} MiB. Try again later."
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
        if not waiter.never_shed:
            self._waiting += sign
            self._waiting_cost += sign * waiter.cost
