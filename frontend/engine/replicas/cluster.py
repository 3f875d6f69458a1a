"""Keeps several replicas of an engine running, and takes the requests off any that fails.

A replica is an engine core and its workers, on any machine. Its `Supervisor` and its journal are
here in the frontend, so no request's record is lost with a machine. The supervisor restarts its
replica as it would a lone engine. Meanwhile the requests go on elsewhere.
"""

import asyncio
import copy
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from camshaft.config import EngineConfig
from camshaft.errors import CamshaftError, EngineDeadError, InvalidRequestError
from camshaft.frontend.engine.recovery.core_process import REPORT_SECONDS, NewCore
from camshaft.frontend.engine.recovery.supervisor import Supervised, Supervisor
from camshaft.frontend.engine.replicas.routed_journal import RoutedJournal
from camshaft.frontend.service.interface import Urgency
from camshaft.frontend.service.status import ReplicaStatus
from camshaft.protocol.messages import Grammar, GrammarCompiled, Load, Ready, Start

logger = logging.getLogger(__name__)

_PING_SECONDS = 1.0
_PINGS_UNTIL_UNREACHABLE = 3  # a false alarm only moves requests, so this can be short
_RETRY_SECONDS = 30.0  # after a replica's supervisor has given up


class Replicas(NamedTuple):
    """How many replicas to run, and how to start one's engine core."""

    size: int
    new_core: NewCore


class _Replica:
    def __init__(self, number: int, supervisor: Supervisor) -> None:
        self.number = number
        self.supervisor = supervisor
        self.missed_pings = 0
        self.load = Load()  # as of the last `Cluster.measure_load`
        self.loads_seen = 0
        self.retries_at = 0.0

    @property
    def state(self) -> str:
        if self.supervisor.is_up and self.missed_pings >= _PINGS_UNTIL_UNREACHABLE:
            return "unreachable"
        return "failed" if self.supervisor.failure else self.supervisor.state


class Cluster(Supervised):
    """Takes the place of a `Supervisor`. It is up while any replica is."""

    def __init__(
        self, config: EngineConfig, on_give_up: Callable[[CamshaftError], None], plan: Replicas
    ) -> None:
        super().__init__(config)
        self._on_give_up = on_give_up
        self._replicas: list[_Replica] = []
        for number in range(plan.size):
            on_failure = partial(self._on_replica_gave_up, number)
            supervisor = Supervisor(config, on_failure, f"Replica {number}", plan.new_core)
            self._replicas.append(replica := _Replica(number, supervisor))
            supervisor.state_listeners.append(partial(self._review, replica))
        journals = [each.supervisor.journal for each in self._replicas]
        self.journal = RoutedJournal(config, journals, self.demand)
        self._pings: list[asyncio.Task[None]] = []
        self._replacing = asyncio.Lock()
        self._changes = 0  # times that a replica has opened or closed

    @property
    def epoch(self) -> int | None:
        """As `Supervisor.epoch`. A replica that may be about to be closed leaves it in doubt."""
        ready = [each for each in self._replicas if each.state == "ready"]
        is_in_doubt = any(each.missed_pings or each.supervisor.epoch is None for each in ready)
        return self._changes if ready and not is_in_doubt else None

    def spawn(self) -> None:
        self._set_state("loading")
        for replica in self._replicas:
            replica.supervisor.spawn()

    async def start(self, start: Start) -> Ready:
        """Load the first replica alone, since it chooses the context limit for all of them."""
        first, *others = (each.supervisor for each in self._replicas)
        ready = await first.start(start)
        loads = [asyncio.create_task(each.start(copy.copy(start))) for each in others]
        try:
            await asyncio.gather(*loads)
        finally:
            for load in loads:
                load.cancel()
        self.journal.router.config = start.config  # with the budget that suits the model
        self._pings = [asyncio.create_task(self._ping(each)) for each in self._replicas]
        return ready

    def load(self) -> None:
        self._set_state("loading")
        for replica in self._replicas:
            replica.supervisor.load()

    def unload(self) -> Awaitable[object]:
        self._set_state("unloaded")
        return asyncio.gather(*[each.supervisor.unload() for each in self._replicas])

    def stop(self) -> None:
        self._set_state("dead")
        for ping in self._pings:
            ping.cancel()
        for replica in self._replicas:
            replica.supervisor.stop()

    async def replace(self, number: int) -> None:
        """Move a replica's requests to the others, start it anew, and wait until it is back."""
        if not 0 <= number < len(self._replicas):
            last = len(self._replicas) - 1
            raise InvalidRequestError(f"There is no replica {number}. They are 0 to {last}.")
        supervisor = self._replicas[number].supervisor
        async with self._replacing:  # one at a time, so that the others can take its work
            if self.is_loaded:
                await supervisor.unload()
            if self.is_loaded and not supervisor.is_loaded:
                supervisor.load()
            await supervisor.wait_until(lambda: supervisor.state != "loading")
        if supervisor.failure:
            raise EngineDeadError(f"Replica {number} didn't come back. {supervisor.failure}")

    def resize_cache(self, size: int) -> None:
        for replica in self._replicas:
            replica.supervisor.resize_cache(size)

    async def measure_load(self, seconds: float = REPORT_SECONDS) -> Load | None:
        """Add up the replicas' loads. What one that doesn't answer has counts as waiting."""

        async def measure(replica: _Replica) -> None:
            load = None if replica.missed_pings else await replica.supervisor.measure_load(seconds)
            replica.load = load or Load(waiting=replica.supervisor.journal.count_by_priority())

        await asyncio.gather(*map(measure, self._replicas))
        loads = [each.load for each in self._replicas]
        return Load(
            running=sum((Counter(each.running) for each in loads), Counter[int]()),
            waiting=sum((Counter(each.waiting) for each in loads), Counter[int]()),
            kv_cache_usage=sum(each.kv_cache_usage for each in loads) / len(loads),
            kv_bytes_held=sum(each.kv_bytes_held for each in loads),
        )

    def measure_memory(self) -> int | None:
        return None  # the processes are on other machines

    def describe_replicas(self) -> list[ReplicaStatus]:
        return [
            ReplicaStatus(
                each.number,
                each.state,
                *each.supervisor.whereabouts,
                running=sum(each.load.running.values()),
                waiting=sum(each.load.waiting.values()),
                kv_cache_usage=each.load.kv_cache_usage,
                requests=self.journal.placements[each.number],
                computed_prompt_tokens=self.journal.computed_tokens[each.number],
                restarts=each.supervisor.restarts,
            )
            for each in self._replicas
        ]

    async def compile_grammar(self, grammar: Grammar, urgency: Urgency) -> GrammarCompiled | None:
        """Have the least busy replica compile. Return None if the cluster gives up.

        If that replica breaks, another one tries. If that one crashes too, it is left to find out
        whether the grammar is the cause, so that a grammar can't take all replicas down.
        """
        has_crashed = False
        with self.demand.claim(urgency):
            while self.state != "dead":
                if replica := self._find_least_busy(urgency.priority):
                    if compiled := await self._compile(replica, grammar, urgency, has_crashed):
                        return compiled
                    has_crashed |= replica.state == "restarting"
                else:
                    await self._changed.wait()
        return None

    def _find_least_busy(self, priority: int) -> _Replica | None:
        loads = [each for each in self.journal.router.replicas if each.is_open]
        least = min(loads, key=lambda load: load.work_before(priority), default=None)
        return self._replicas[least.number] if least else None

    async def _compile(
        self, replica: _Replica, grammar: Grammar, urgency: Urgency, waits_for_restart: bool
    ) -> GrammarCompiled | None:
        supervisor = replica.supervisor
        compiling = asyncio.create_task(supervisor.compile_grammar(grammar, urgency))
        try:
            while not compiling.done():
                is_coming_back = replica.state == "restarting" and not supervisor.is_failing
                if replica.state != "ready" and not (waits_for_restart and is_coming_back):
                    return None
                await asyncio.wait([compiling], timeout=_PING_SECONDS / 10)
            return compiling.result()
        finally:
            compiling.cancel()

    async def _ping(self, replica: _Replica) -> None:
        """Notice a replica that has been cut off, long before Ray does.

        Like the supervisor's watchdog, this counts checks, so a pause of the frontend is no alarm.
        """
        supervisor = replica.supervisor
        while True:
            outputs_before = supervisor.outputs_seen
            load, _ = await asyncio.gather(
                supervisor.measure_load(_PING_SECONDS), asyncio.sleep(_PING_SECONDS)
            )
            is_heard = load or supervisor.outputs_seen > outputs_before or not supervisor.is_up
            replica.missed_pings = 0 if is_heard else replica.missed_pings + 1
            may_retry = time.monotonic() > replica.retries_at and not self._replacing.locked()
            silence = replica.missed_pings * _PING_SECONDS
            if replica.state == "unreachable" and silence >= self._config.step_timeout_seconds:
                supervisor.kill(EngineDeadError(f"It hasn't answered for {silence:g} s."))
            elif self.is_loaded and not supervisor.is_loaded and may_retry:
                supervisor.load()
            self._review(replica)

    def _review(self, replica: _Replica) -> None:
        """Open or close a replica as its state requires, and move its requests if it is closed."""
        supervisor = replica.supervisor
        router = self.journal.router
        self.restarts = sum(each.supervisor.restarts for each in self._replicas)
        self.loads = sum(each.supervisor.loads for each in self._replicas)
        if supervisor.is_up and supervisor.loads != replica.loads_seen:
            replica.loads_seen = supervisor.loads
            replica.missed_pings = 0
            router.reset_cache(replica.number, supervisor.cache_tokens)

        # While its quarantine isolates a suspect, new requests would be kept waiting there.
        is_open = replica.state == "ready" and not supervisor.journal.has_suspects
        self._changes += is_open != router.replicas[replica.number].is_open
        router.set_open(replica.number, is_open)
        if replica.state != "ready" and self.state != "dead":
            keeps_suspects = (
                replica.state in ("stalled", "restarting") and not supervisor.is_failing
            )
            in_flight = supervisor.in_flight_at_fault if keeps_suspects else []
            if moved := self.journal.take_back(replica.number, in_flight):
                logger.warning(
                    "Replica %d is %s. Requests moved off it: %d.",
                    *(replica.number, replica.state, moved),
                )
        self.journal.place_soon()

        if any(each.state == "ready" for each in self._replicas) and self.is_loaded:
            self._set_state("ready")
        elif self.is_up:
            self._set_state("restarting")
        self._tell([])

    def _on_replica_gave_up(self, number: int, failure: CamshaftError) -> None:
        self._replicas[number].retries_at = time.monotonic() + _RETRY_SECONDS
        if all(each.supervisor.failure for each in self._replicas):
            self.failure = EngineDeadError(f"Every replica has failed. The last: {failure}")
            self._on_give_up(self.failure)
        else:
            logger.error("Replica %d: %s Trying again in %g s.", number, failure, _RETRY_SECONDS)
