"""Keeps an engine running. When a process dies or hangs, it replaces them all."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Literal

import msgspec

from camshaft.config import EngineConfig
from camshaft.errors import CamshaftError, EngineDeadError
from camshaft.frontend.engine.recovery.core_process import CoreProcess
from camshaft.frontend.engine.recovery.journal import Journal
from camshaft.protocol.messages import (
    MAX_COMPILE_SECONDS,
    Grammar,
    GrammarCompiled,
    Load,
    Outputs,
    Ready,
    Start,
    ToCore,
)

logger = logging.getLogger(__name__)

State = Literal["loading", "ready", "stalled", "restarting", "dead"]

_CHECKS_IN_DEADLINE = 8
_LONGEST_CHECK_SECONDS = 1.0
_STALLED_SECONDS = 5.0  # or half of the deadline, if that is less
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 15.0
_HEALTHY_SECONDS = 60.0  # an engine that has lived this long is not in a crash loop
_NOTABLY_SMALLER = 0.9  # a KV cache above this share of its first size gets no warning
_RELOAD_ALLOWANCE = 5  # a reload may take this many times as long as the first load


class Supervisor:
    def __init__(self, config: EngineConfig, on_give_up: Callable[[EngineDeadError], None]) -> None:
        self.journal = Journal(config, self._send)
        self.state: State = "loading"
        self.restarts = 0
        self._config = config
        self._on_give_up = on_give_up
        self._restarts_in_a_row = 0  # since the engine last gave any output
        self._has_new_outputs = False
        self._fatal_grammars: deque[Grammar] = deque(maxlen=64)
        self._task: asyncio.Task[None] | None = None
        self._core = self._spawn()

    async def start(self, start: Start) -> Ready:
        began = time.monotonic()
        ready = await self._core.load_model(start)
        # Requests are checked against this limit, so every later engine must have it too.
        start.config = msgspec.structs.replace(start.config, max_model_len=ready.max_model_len)
        start.is_restart = True
        self._first_num_blocks = ready.num_blocks
        load_seconds = time.monotonic() - began
        reload_seconds = self._config.step_timeout_seconds + _RELOAD_ALLOWANCE * load_seconds
        self.state = "ready"
        self._task = asyncio.create_task(self._supervise(start, reload_seconds))
        self._task.add_done_callback(self._give_up_after_a_bug)
        return ready

    async def measure_load(self) -> Load | None:
        return await self._core.measure_load() if self._is_up else None

    async def compile_grammar(self, grammar: Grammar, priority: int) -> GrammarCompiled | None:
        """Compile, waiting through restarts. Return None if the engine stops for good."""
        while grammar not in self._fatal_grammars:
            if self.state == "dead":
                return None
            if self._is_up and (compiled := await self._core.compile_grammar(grammar, priority)):
                return compiled
            await asyncio.sleep(0.05)  # polling will do: this is rare, and a restart takes seconds
        return GrammarCompiled(0, "compiling it crashed the engine.")

    def stop(self) -> None:
        self.state = "dead"
        if self._task:
            self._task.cancel()
        self._core.stop()

    @property
    def _is_up(self) -> bool:
        return self.state in ("ready", "stalled")

    def _spawn(self) -> CoreProcess:
        return CoreProcess(self._config.tensor_parallel_size, self._on_outputs)

    def _send(self, message: ToCore) -> None:
        if self._is_up:
            self._core.send(message)

    def _on_outputs(self, message: Outputs) -> None:
        self._restarts_in_a_row = 0
        self._has_new_outputs = True
        self.journal.on_outputs(message)

    async def _supervise(self, start: Start, load_seconds: float) -> None:
        while True:
            since = time.monotonic()
            watchdog = asyncio.create_task(self._watch_progress())
            try:
                cause, in_flight = await asyncio.shield(self._core.death)
            finally:
                watchdog.cancel()
            self.state = "restarting"
            if not self._config.max_restarts:
                return self._give_up(str(cause))
            grammars = self._core.unanswered_grammars()
            # A crash that a request may have caused doesn't count, or enough of those would stop
            # the engine for everybody. An engine that is broken fails its trial in `_restart`.
            if in_flight or grammars or time.monotonic() - since > _HEALTHY_SECONDS:
                self._restarts_in_a_row = 0
            last_cause = await self._restart(start, load_seconds, cause)
            for grammar in grammars:
                if not last_cause and await self._crashes_an_idle_engine(grammar):
                    self._fatal_grammars.append(grammar)
                    self._restarts_in_a_row = 0
                    in_flight = []  # the requests were bystanders
                    last_cause = await self._restart(
                        start, load_seconds, self._core.death.result()[0]
                    )
            if last_cause:
                return self._give_up(
                    f"Gave up after {self._restarts_in_a_row} restarts. {last_cause}"
                )
            self.journal.on_crash(in_flight)
            self.state = "ready"
            self.journal.replay()
            logger.warning(
                "The engine is back. Requests carried on: %d.", len(self.journal.requests)
            )

    async def _crashes_an_idle_engine(self, grammar: Grammar) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(MAX_COMPILE_SECONDS):
                return not await self._core.compile_grammar(grammar, priority=0)
        return False

    async def _restart(self, start: Start, seconds: float, cause: Exception) -> Exception | None:
        """Start new processes, with growing pauses. Return the last failure if none came up."""
        while self._restarts_in_a_row < self._config.max_restarts:
            pause = _FIRST_PAUSE_SECONDS * (2 ** min(self._restarts_in_a_row, 10) - 1)
            pause = min(pause, _LONGEST_PAUSE_SECONDS)
            logger.warning(
                "%s Restarting the engine%s.", cause, f" in {pause:g} s" if pause else ""
            )
            self._restarts_in_a_row += 1
            self.restarts += 1
            await asyncio.sleep(pause)
            try:
                self._core = self._spawn()
                async with asyncio.timeout(seconds):
                    ready = await self._core.load_model(start)
                    # An engine that can't generate at all must not get requests blamed for it.
                    await self._core.run_probe(start)
            except TimeoutError:
                cause = EngineDeadError(f"The model didn't load within {seconds:.0f} s.")
                self._core.kill(cause)
            except (CamshaftError, OSError) as error:
                cause = error
            else:
                if ready.num_blocks < _NOTABLY_SMALLER * self._first_num_blocks:
                    logger.warning(
                        "Less memory is free now, so the KV cache has %.0f%% of its first size.",
                        100 * ready.num_blocks / self._first_num_blocks,
                    )
                return None
        return cause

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
            self.state = "stalled" if silence >= min(_STALLED_SECONDS, deadline / 2) else "ready"
            if not silence:
                await self.journal.has_work.wait()
            self._has_new_outputs = False
            load, _ = await asyncio.gather(self._core.measure_load(period), asyncio.sleep(period))
            is_live = self._has_new_outputs  # a missing report may only be queued behind them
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
        self.state = "dead"
        self._on_give_up(EngineDeadError(reason))
