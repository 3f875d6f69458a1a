"""Keeps an engine running. When a process dies or hangs, it replaces them all.

Unloading a model is the same as a crash from which it recovers later, when it is told to.
"""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Literal

import msgspec

from camshaft.config import EngineConfig
from camshaft.errors import CamshaftError, EngineDeadError, KernelFaultError
from camshaft.frontend.engine.demand import Demand
from camshaft.frontend.engine.recovery.core_process import REPORT_SECONDS, CoreProcess, NewCore
from camshaft.frontend.engine.recovery.journal import Journal
from camshaft.frontend.service.interface import Urgency
from camshaft.protocol.messages import (
    MAX_COMPILE_SECONDS,
    Grammar,
    GrammarCompiled,
    Load,
    Outputs,
    Ready,
    ResizeCache,
    Start,
    ToCore,
)
from camshaft.system.machine import kv_folder, resident_memory

logger = logging.getLogger(__name__)

State = Literal["unloaded", "loading", "ready", "stalled", "restarting", "dead"]

_CHECKS_IN_DEADLINE = 8
_FIRST_CHECK_SECONDS = 0.05  # after work arrives, so that its messages slow no quick request
_LONGEST_CHECK_SECONDS = 1.0
_STALLED_SECONDS = 5.0  # or half of the deadline, if that is less
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 15.0
_HEALTHY_SECONDS = 60.0  # an engine that has lived this long is not in a crash loop
_NOTABLY_SMALLER = 0.9  # a KV cache above this share of its first size gets no warning
_RELOAD_ALLOWANCE = 5  # a reload may take this many times as long as the first load
_UNKNOWN_LOAD_SECONDS = 300.0


class Supervised:
    """The state of one engine, or of a cluster of them, and those who listen for its changes."""

    def __init__(self, config: EngineConfig) -> None:
        self.state_listeners: list[Callable[[], None]] = []
        self.demand_listeners: list[Callable[[], None]] = []
        on_demand = partial(self._tell, self.demand_listeners)
        self.demand = Demand(config.scheduling_policy == "priority", on_demand)
        self.state: State = "unloaded"
        self.failure: CamshaftError | None = None  # why it gave up, until it is loaded again
        self.restarts = 0
        self.loads = 0
        self._config = config
        self._changed = asyncio.Event()

    @property
    def is_up(self) -> bool:
        return self.state in ("ready", "stalled")

    @property
    def is_loaded(self) -> bool:
        """Whether it has processes, or is about to."""
        return self.state not in ("unloaded", "dead")

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on `state` or `demand`."""
        while not condition():
            await self._changed.wait()

    def _set_state(self, state: State) -> None:
        if state != self.state:
            self.state = state
            self._tell(self.state_listeners)

    def _tell(self, listeners: list[Callable[[], None]]) -> None:
        for listener in listeners:
            listener()
        self._changed.set()
        self._changed.clear()


class Supervisor(Supervised):
    """Begin with `start`, which loads the model, or with `start_unloaded`."""

    def __init__(
        self,
        config: EngineConfig,
        on_give_up: Callable[[CamshaftError], None],
        name: str = "",
        new_core: NewCore = CoreProcess,
    ) -> None:
        """`name` is for the log of a daemon that has several models or replicas."""
        super().__init__(config)
        self.on_paused: Callable[[], None] = lambda: None
        self.journal = Journal(config, self.send, self.demand)
        self.outputs_seen = 0
        self.cache_tokens = 0  # what the prefix cache holds, in memory or else on the disk
        self.in_flight_at_fault: list[int] = []  # when it last crashed or stalled
        self._on_give_up = on_give_up
        self._new_core = new_core
        self._log_prefix = name and f"{name}: "
        self._restarts_in_a_row = 0  # since the engine last gave any output
        self._is_silent = False  # it had work, and made no progress in the watchdog's last check
        self._progress = 0  # as last reported
        self._cache_bytes: int | None = None
        self._first_num_blocks = 0
        self._began_loading = 0.0
        self._load_seconds = _UNKNOWN_LOAD_SECONDS
        self._fatal_grammars: deque[Grammar] = deque(maxlen=64)
        self._task: asyncio.Task[None] | None = None
        self._core: CoreProcess

    @property
    def epoch(self) -> int | None:
        """A number that stays the same for as long as it works undisturbed. None if in doubt."""
        return self.loads if self.state == "ready" and not self._is_silent else None

    @property
    def is_failing(self) -> bool:
        """Whether the first restart hasn't been enough."""
        return self._restarts_in_a_row > 1

    @property
    def whereabouts(self) -> tuple[str | None, int | None]:
        """The engine core's machine, unless it is this one, and its process id."""
        return (self._core.node, self._core.pid) if self.is_up else (None, None)

    def spawn(self) -> None:
        """Start the processes ahead of `start`, so that they import their code meanwhile."""
        workers = self._config.tensor_parallel_size
        self._core = self._new_core(workers, self._on_outputs, lambda: self.on_paused())
        if not self.is_loaded:
            self._set_state("loading")

    async def begin_loading(self, start: Start) -> None:
        """Call this between `spawn` and `start`, to load while the tokenizer is read."""
        self._began_loading = time.monotonic()
        await self._core.begin_loading(start)

    async def start(self, start: Start) -> Ready:
        """Load the model for the first time, and let the worker choose its context limit."""
        while True:
            try:
                ready = await self._load_model(start)
                break
            except KernelFaultError as fault:  # each names another kernel, so this ends
                logger.warning("%s%s Starting again without it.", self._log_prefix, fault)
                self.spawn()
        # Requests are checked against this limit, so every later engine must have it too.
        start.config = msgspec.structs.replace(start.config, max_model_len=ready.max_model_len)
        self.start_unloaded(start)
        self._come_up()
        self._run(self._supervise())
        return ready

    def start_unloaded(self, start: Start) -> None:
        """Take requests without any process, until `load`. `start` must have a context limit."""
        start.is_restart = True
        self._start = start

    def load(self) -> None:
        self.failure = None
        self._restarts_in_a_row = 0
        self._set_state("loading")
        self._run(self._load_and_supervise())

    def unload(self) -> Awaitable[None]:
        """End the processes. Live requests stay in the journal, and go on after the next `load`."""
        if self._task:
            self._task.cancel()
        self._set_state("unloaded")
        return self._core.shut_down() if hasattr(self, "_core") else asyncio.sleep(0)

    def stop(self) -> None:
        self._set_state("dead")
        if self._task:
            self._task.cancel()
        if hasattr(self, "_core"):
            self._core.stop()

    def kill(self, cause: CamshaftError) -> None:
        """End the processes, which are then restarted as after a crash."""
        self._core.kill(cause)

    def send(self, message: ToCore) -> bool:
        """Returns False if the message is dropped, because the engine is down."""
        if self.is_up:
            self._core.send(message)
        return self.is_up

    def resize_cache(self, size: int) -> None:
        if size != self._cache_bytes:
            self._cache_bytes = size
            self.send(ResizeCache(size))

    async def measure_load(self, seconds: float = REPORT_SECONDS) -> Load | None:
        return await self._core.measure_load(seconds) if self.is_up else None

    def measure_memory(self) -> int | None:
        return resident_memory(self._core.pid) if self.is_up else None

    async def measure_progress(self, seconds: float) -> tuple[int, int]:
        """Return a value that keeps changing while the engine computes."""
        if load := await self.measure_load(seconds):
            self._progress = load.progress
        return self._progress, self.outputs_seen  # a report may be queued behind outputs

    async def compile_grammar(self, grammar: Grammar, urgency: Urgency) -> GrammarCompiled | None:
        """Compile, waiting through loads and restarts. Return None if the engine gives up."""
        earlier_failure = self.failure
        with self.demand.claim(urgency):
            while grammar not in self._fatal_grammars:
                if self.state == "dead" or self.failure not in (None, earlier_failure):
                    return None
                if self.is_up and (
                    compiled := await self._core.compile_grammar(grammar, urgency.priority)
                ):
                    return compiled
                await asyncio.sleep(0.05)  # polling will do: this is rare, and a load takes seconds
        return GrammarCompiled(0, "compiling it crashed the engine.")

    def _run(self, work: Coroutine[None, None, None]) -> None:
        self._task = asyncio.create_task(work)
        self._task.add_done_callback(self._give_up_after_a_bug)

    def _on_outputs(self, message: Outputs) -> None:
        self._restarts_in_a_row = 0
        self.outputs_seen += 1
        self.journal.on_outputs(message)

    async def _load_model(self, start: Start) -> Ready:
        began = self._began_loading or time.monotonic()
        ready = await self._core.load_model(start)
        self.loads += 1
        on_disk = self._config.kv_disk_bytes // ready.block_bytes if ready.disk.block_bytes else 0
        self.cache_tokens = max(ready.num_blocks, on_disk) * self._config.block_size
        if not self._first_num_blocks:
            self._first_num_blocks = ready.num_blocks
            self._load_seconds = time.monotonic() - began
            logger.info(
                "%sComputing with %s (dtype=%s).",
                *(self._log_prefix, ready.numbers, self._config.dtype),
            )
            if ready.disk.block_bytes:
                logger.info(
                    "%sKeeping up to %.3g GiB of KV, which encodes prompts and answers, in %s. "
                    "--kv-disk-bytes 0 turns that off.",
                    *(self._log_prefix, self._config.kv_disk_bytes / 2**30, kv_folder()),
                )
        return ready

    async def _load_and_supervise(self) -> None:
        cause = await self._try_to_start(is_restart=False)
        if isinstance(cause, EngineDeadError) and self._config.max_restarts:
            cause = await self._restart(
                cause
            )  # a process was killed, so it isn't the model's fault
        if cause:
            return self._give_up(str(cause))
        self._come_up()
        return await self._supervise()

    def _come_up(self) -> None:
        if self._cache_bytes is not None:
            self._core.send(ResizeCache(self._cache_bytes))
        self._set_state("ready")
        self.journal.replay()

    async def _supervise(self) -> None:
        while True:
            since = time.monotonic()
            watchdog = asyncio.create_task(self._watch_progress())
            try:
                cause, in_flight = await asyncio.shield(self._core.death)
            finally:
                watchdog.cancel()
            self.in_flight_at_fault = in_flight
            self._set_state("restarting")
            if not self._config.max_restarts:
                return self._give_up(str(cause))
            grammars = self._core.unanswered_grammars()
            # A crash that a request may have caused doesn't count, or enough of those would stop
            # the engine for everybody. An engine that is broken fails its trial in `_restart`.
            if in_flight or grammars or time.monotonic() - since > _HEALTHY_SECONDS:
                self._restarts_in_a_row = 0
            last_cause = await self._restart(cause)
            for grammar in grammars:
                if not last_cause and await self._crashes_an_idle_engine(grammar):
                    self._fatal_grammars.append(grammar)
                    self._restarts_in_a_row = 0
                    in_flight = []  # the requests were bystanders
                    last_cause = await self._restart(self._core.death.result()[0])
            if last_cause:
                return self._give_up(
                    f"Gave up after {self._restarts_in_a_row} restarts. {last_cause}"
                )
            self.journal.on_crash(in_flight)
            self._come_up()
            logger.warning(
                "%sThe engine is back. Requests carried on: %d.",
                *(self._log_prefix, len(self.journal.requests)),
            )

    async def _crashes_an_idle_engine(self, grammar: Grammar) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(MAX_COMPILE_SECONDS):
                return not await self._core.compile_grammar(grammar, priority=0)
        return False

    async def _restart(self, cause: Exception) -> Exception | None:
        """Start new processes, with growing pauses. Return the last failure if none came up."""
        while self._restarts_in_a_row < self._config.max_restarts:
            pause = _FIRST_PAUSE_SECONDS * (2 ** min(self._restarts_in_a_row, 10) - 1)
            pause = min(pause, _LONGEST_PAUSE_SECONDS)
            when = f" in {pause:g} s" if pause else ""
            logger.warning("%s%s Restarting the engine%s.", self._log_prefix, cause, when)
            self._restarts_in_a_row += 1
            self.restarts += 1
            await asyncio.sleep(pause)
            if not (failure := await self._try_to_start(is_restart=True)):
                return None
            cause = failure
        return cause

    async def _try_to_start(self, is_restart: bool) -> Exception | None:
        seconds = self._config.step_timeout_seconds + _RELOAD_ALLOWANCE * self._load_seconds
        try:
            self.spawn()
            async with asyncio.timeout(seconds):
                ready = await self._load_model(self._start)
                if is_restart:  # an engine that can't generate must not get requests blamed for it
                    await self._core.run_probe(self._start)
        except TimeoutError:
            cause = EngineDeadError(f"The model didn't load within {seconds:.0f} s.")
            self._core.kill(cause)
            return cause
        except (CamshaftError, OSError) as error:
            return error
        if (
            self._cache_bytes is None
            and ready.num_blocks < _NOTABLY_SMALLER * self._first_num_blocks
        ):
            logger.warning(
                "%sLess memory is free now, so the KV cache has %.0f%% of its first size.",
                *(self._log_prefix, 100 * ready.num_blocks / self._first_num_blocks),
            )
        return None

    async def _watch_progress(self) -> None:
        """Kill an engine that has work and shows no progress.

        It counts its own checks instead of reading the clock. Otherwise suspending this process
        (or the laptop) would look like a hang of the engine.
        """
        deadline = self._config.step_timeout_seconds
        period = min(deadline / _CHECKS_IN_DEADLINE, _LONGEST_CHECK_SECONDS)
        last = Load()
        silence = 0.0
        while silence < deadline:
            if not self.is_up:  # it was unloaded, and this task is about to be cancelled
                return
            self._is_silent = silence > 0
            is_stalled = silence >= min(_STALLED_SECONDS, deadline / 2)
            self.in_flight_at_fault = last.in_flight
            self._set_state("stalled" if is_stalled else "ready")
            if not silence and not self.journal.has_work.is_set():
                await self.journal.has_work.wait()
                await asyncio.sleep(_FIRST_CHECK_SECONDS)
            outputs_before = self.outputs_seen
            load, _ = await asyncio.gather(self._core.measure_load(period), asyncio.sleep(period))
            is_live = self.outputs_seen > outputs_before  # a report may be queued behind them
            if load:
                is_live = load.progress != last.progress or not load.in_flight
            last = load or last
            silence = 0.0 if is_live else silence + period
        who = "A worker" if load else "The engine core"
        cause = EngineDeadError(f"{who} made no progress for {deadline:g} s, and was killed.")
        self._core.kill(cause, load.in_flight if load else [])

    def _give_up_after_a_bug(self, task: asyncio.Task[None]) -> None:
        """Fail all requests if the supervising task raises, since nobody else awaits it."""
        if not task.cancelled() and (error := task.exception()):
            logger.error("The supervisor crashed.", exc_info=error)
            self._give_up(f"The supervisor crashed: {error!r}")

    def _give_up(self, reason: str) -> None:
        self.failure = EngineDeadError(reason)
        self._on_give_up(self.failure)
        if self.state != "dead":
            self._set_state("unloaded")
