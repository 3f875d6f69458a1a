"""Carries out what a device's `Residency` decides: loads, unloads and resizes engines."""

import asyncio
import logging
import math
import time
from functools import partial

from camshaft.frontend.engine.local_engine import LocalEngine
from camshaft.frontend.engine.sharing.residency import Residency, Resident

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25  # while a model waits for memory


class Loader:
    def __init__(self, budget: int, max_loaded: int | None) -> None:
        self.residency = Residency(budget, max_loaded)
        self.residents: dict[LocalEngine, Resident] = {}
        self._is_due = False
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._measured_at = 0.0
        self._is_closed = False

    def add(self, engine: LocalEngine, keep_alive: float) -> None:
        config = engine.config
        fixed, least, most = engine.footprint
        resident = self.residents[engine] = Resident(
            fixed + least, fixed + most, config.bulk_priority, config.priority_aging_seconds
        )
        resident.keep_alive = resident.usual_keep_alive = keep_alive
        resident.is_loaded = engine.supervisor.is_up
        resident.since = resident.loaded_at = time.monotonic()
        self.residency.members.append(resident)
        for listeners in (engine.supervisor.state_listeners, engine.supervisor.demand_listeners):
            listeners.append(partial(self._on_change, engine))
        if engine.footprint.fixed:  # a lone model has no budget
            engine.adapters.on_resize = partial(self._grow, engine)
            self._grow(engine, engine.adapters.room)
        self._on_change(engine)

    def _grow(self, engine: LocalEngine, size: int) -> None:
        """Count more memory for a model's adapters, or less. The KV caches make up for it."""
        if resident := self.residents.get(engine):
            engine.footprint = engine.footprint._replace(fixed=engine.footprint.fixed + size)
            resident.least_bytes += size
            resident.most_bytes += size
            self._replan_soon()

    def remove(self, engine: LocalEngine) -> None:
        self.residency.members.remove(self.residents.pop(engine))
        self._replan_soon()

    def has_room_for(self, engines: list[LocalEngine]) -> bool:
        needed = sum(self.residents[each].least_bytes for each in engines)
        return needed <= self.residency.budget and len(engines) <= self.residency.max_loaded

    def set_keep_alive(self, engine: LocalEngine, seconds: float) -> None:
        """The time holds until it has expired once."""
        if resident := self.residents.get(engine):
            resident.keep_alive = seconds
            self._replan_soon()

    async def unload(self, engine: LocalEngine) -> None:
        """Unload a model once its live requests have finished."""
        await engine.supervisor.wait_until(lambda: engine.supervisor.demand.priority is None)
        if resident := self.residents.get(engine):
            resident.keep_alive = resident.usual_keep_alive
            resident.note_unloaded(time.monotonic())
            self._replan_soon()
            while self._task and not self._task.done():
                await asyncio.wait([self._task])

    def close(self) -> None:
        self._is_closed = True
        for pending in filter(None, [self._task, self._timer]):
            pending.cancel()

    def _on_change(self, engine: LocalEngine) -> None:
        if not (resident := self.residents.get(engine)):
            return
        supervisor = engine.supervisor
        now = time.monotonic()
        has_failed = engine.load_failure()
        resident.note_demand(None if has_failed else supervisor.demand.priority, now)
        if supervisor.is_up:
            resident.note_ready(now)
        elif resident.is_loaded and has_failed:
            resident.note_unloaded(now)
        self._replan_soon()

    def _replan_soon(self) -> None:
        self._is_due = True
        if not self._is_closed and (not self._task or self._task.done()):
            self._task = asyncio.create_task(self._replan())

    async def _replan(self) -> None:
        members = self.residency.members
        while self._is_due:
            if any(each.is_waiting for each in members):
                await self._measure()
            self._is_due = False
            self.residency.plan(time.monotonic())
            await self._apply()
        if self._timer:
            self._timer.cancel()
        seconds = min((each.expires_at for each in members), default=math.inf) - time.monotonic()
        if any(each.is_waiting for each in members):
            seconds = min(seconds, _POLL_SECONDS)
        if seconds < math.inf:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._replan_soon)

    async def _measure(self) -> None:
        """Count the KV that live requests hold. A model that doesn't answer keeps all it has."""

        async def measure(engine: LocalEngine, resident: Resident) -> None:
            load = await engine.supervisor.measure_load(_POLL_SECONDS)
            held = engine.footprint.fixed + load.kv_bytes_held if load else resident.allowed_bytes
            resident.used_bytes = held

        if time.monotonic() - self._measured_at >= _POLL_SECONDS:
            pairs = self.residents.items()
            await asyncio.gather(*(measure(*pair) for pair in pairs if pair[0].supervisor.is_up))
            self._measured_at = time.monotonic()

    async def _apply(self) -> None:
        """Free memory first, and then load."""
        exits = []
        for engine, resident in list(self.residents.items()):
            supervisor = engine.supervisor
            if supervisor.is_loaded and not resident.is_loaded:
                why = "it is idle" if resident.priority is None else "more urgent work needs room"
                logger.info("Unloading %s, as %s.", engine.name, why)
                exits.append(supervisor.unload())
            elif resident.is_loaded and resident.most_bytes > resident.least_bytes:
                supervisor.resize_cache(resident.allowed_bytes - engine.footprint.fixed)
            supervisor.journal.hold_from(resident.closed_from)
        await asyncio.gather(*exits)
        for engine, resident in list(self.residents.items()):
            if resident.is_loaded and engine.supervisor.state == "unloaded":
                logger.info("Loading %s.", engine.name)
                engine.supervisor.load()
