"""Connects each of a program's engines to its device's `Arbiter`, whichever thread runs it."""

import asyncio
import contextlib
import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

from camshaft.config import EngineConfig
from camshaft.frontend.engine.recovery.supervisor import Supervisor
from camshaft.frontend.engine.sharing.arbiter import LEAD_SECONDS, Arbiter, Contender
from camshaft.frontend.service.interface import Urgency
from camshaft.protocol.messages import Pause, Resume
from camshaft.protocol.sharding import threads_for
from camshaft.system.machine import usable_cores

_STALLED_SECONDS = 0.25  # of a turn without progress. It takes up to three times that to notice
# An interrupted model stays paused this much longer. Its step would otherwise take the cores while
# the urgent answer is on its way to the client.
_HEAD_START_SECONDS = 0.002
_EXPECTED_SECONDS = 0.005  # how long a turn is kept for a request that hasn't arrived

Change = Callable[[float], object]  # takes the time


class _Device:
    """Applies changes to an arbiter in order, and has each engine obey the outcome.

    No thread ever waits for the lock: whoever holds it applies the others' changes too. The holder
    may itself be waiting for one of them, if the garbage collector has closed an `LLM` just then.
    """

    def __init__(self) -> None:
        self.arbiter = Arbiter()
        self.takers: list[TurnTaker] = []
        self._changes = deque[Change]()
        self._lock = threading.Lock()

    def change(self, change: Change) -> None:
        self._changes.append(change)
        while self._changes and self._lock.acquire(blocking=False):
            try:
                now = time.monotonic()
                while self._changes:
                    self._changes.popleft()(now)
                self.arbiter.plan(now)
                takers = self.takers.copy()
            finally:
                self._lock.release()
            # Pauses go first, so that a step is being dropped by the time that the next begins.
            for taker in sorted(takers, key=lambda each: not each.contender.pause):
                taker.obey_soon()


_devices = defaultdict[str, _Device](_Device)  # all models on GPUs begin with the first one
os.register_at_fork(after_in_child=_devices.clear)


class TurnTaker:
    """Tells the arbiter of one engine's work, and pauses and resumes that engine's core."""

    def __init__(self, config: EngineConfig, supervisor: Supervisor) -> None:
        cores = threads_for(config) * config.tensor_parallel_size
        share = cores / usable_cores() if config.device == "cpu" else 1.0
        self.contender = Contender(share, config.bulk_priority, config.priority_aging_seconds)
        self._supervisor = supervisor
        uses_priority = config.scheduling_policy == "priority"
        self._interrupts_below = config.bulk_priority if uses_priority else -math.inf
        self._device = _devices[config.device]
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._obeyed: Pause | None = None  # by the present core
        self._watching: asyncio.Task[None] | None = None
        self._tick: asyncio.TimerHandle | None = None
        self._resuming: asyncio.TimerHandle | None = None
        self._has_joined = False
        self._follows_demand = False  # an engine that is alone on its device needn't
        supervisor.state_listeners.append(self._report_demand)
        supervisor.on_paused = self._report_paused

    def obey_soon(self) -> None:
        """Any thread may call this."""
        needs_ticks = self.contender.is_contested and not self._tick
        if self.contender.pause == self._obeyed and not needs_ticks and not self._has_new_company():
            return
        if threading.get_ident() == self._thread:
            self._obey()
        else:
            with contextlib.suppress(RuntimeError):  # its loop has closed
                self._loop.call_soon_threadsafe(self._obey)

    def has_urgent_work(self) -> bool:
        """Any thread may call this."""
        priority = self._supervisor.demand.priority
        return priority is not None and priority < self._interrupts_below

    def expect(self, urgency: Urgency) -> None:
        """Take the turn for a request that is about to arrive. If it doesn't, the turn goes back.

        Stopping another model's step takes a millisecond, in which the request can be prepared.
        """
        is_idle = self._supervisor.is_up and self._supervisor.demand.priority is None
        if is_idle and self._follows_demand and urgency.priority < self._interrupts_below:
            tenants = frozenset([urgency.tenant.name])
            self._device.change(partial(self._set_demand, urgency.priority, tenants))
            self._loop.call_later(_EXPECTED_SECONDS, self._report_demand)

    def _has_new_company(self) -> bool:
        return not self._follows_demand and len(self._device.takers) > 1

    def _obey(self) -> None:
        if self._has_new_company():
            self._follows_demand = True
            self._supervisor.demand_listeners.append(self._report_demand)
            self._report_demand()
        if not self._supervisor.is_up:
            return
        if self.contender.pause or not self._obeyed or self._obeyed.interrupted_by is None:
            self._tell_core()
        elif not self._resuming:
            self._resuming = self._loop.call_later(_HEAD_START_SECONDS, self._tell_core)
        if self.contender.is_contested:
            self._tick = self._tick or self._loop.call_later(LEAD_SECONDS, self._on_tick)

    def _tell_core(self) -> None:
        if self._resuming:
            self._resuming.cancel()
            self._resuming = None
        if self._supervisor.is_up and (pause := self.contender.pause) != self._obeyed:
            self._obeyed = pause
            self._supervisor.send(pause or Resume())

    def _on_tick(self) -> None:
        self._tick = None
        # Watching begins only now, so that a quick request isn't slowed by its messages.
        if self._supervisor.is_up and (not self._watching or self._watching.done()):
            self._watching = self._loop.create_task(self._watch_progress())
        self._device.change(lambda now: None)

    def _report_demand(self) -> None:
        demand = self._supervisor.demand
        if not self._supervisor.is_up:
            self._obeyed = None
            if self._watching:
                self._watching.cancel()
                self._watching = None
            self._device.change(self._leave)
        else:
            self._device.change(partial(self._set_demand, demand.priority, demand.tenants))

    def _report_paused(self) -> None:
        self._device.change(partial(self._device.arbiter.note_paused, self.contender))

    def _set_demand(self, priority: int | None, tenants: frozenset[str], now: float) -> None:
        if not self._has_joined:
            self._has_joined = True
            self._device.takers.append(self)
            self._device.arbiter.members.append(self.contender)
        self._device.arbiter.set_demand(self.contender, priority, tenants, now)

    def _leave(self, now: float) -> None:
        if self._has_joined:
            self._has_joined = False
            self._device.arbiter.set_demand(self.contender, None, frozenset(), now)
            self._device.takers.remove(self)
            self._device.arbiter.members.remove(self.contender)

    async def _watch_progress(self) -> None:
        """Find out whether it uses its turn, for as long as others would like one."""
        contender = self.contender
        last = None
        while contender.is_contested:
            turn = contender.turns_had
            progress, _ = await asyncio.gather(
                self._supervisor.measure_progress(_STALLED_SECONDS), asyncio.sleep(_STALLED_SECONDS)
            )
            if last and last[0] == turn == contender.turns_had and contender.is_contested:
                is_stalled = progress == last[1]
                if is_stalled != contender.is_stalled:
                    arbiter = self._device.arbiter
                    self._device.change(partial(arbiter.note_progress, contender, is_stalled))
            last = turn, progress
