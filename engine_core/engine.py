"""Connects the scheduler to the workers: handles all messages, and keeps steps in flight."""

import gc
import logging
import time
from collections import Counter

from camshaft.engine_core.executor import Executor
from camshaft.engine_core.scheduling.scheduler import Scheduler
from camshaft.errors import CamshaftError
from camshaft.protocol.messages import (
    Abort,
    AddRequest,
    CompileGrammar,
    GrammarCompiled,
    Load,
    Output,
    Outputs,
    Pause,
    Paused,
    Ready,
    Receipt,
    ReportLoad,
    ResizeCache,
    Resume,
    SetEos,
    SetPriority,
    Start,
    ToCore,
    ToFrontend,
    WorkerLost,
)
from camshaft.protocol.steps import AdapterLoaded, FromWorker
from camshaft.protocol.transfers import Transferred

logger = logging.getLogger(__name__)

# The core stops planning when the frontend is this many steps behind. Outputs are read in order, so
# an urgent request's token would otherwise queue behind any amount of bulk output.
MAX_UNREAD_STEPS = 32
_STEPS_PER_RECEIPT = 8


def tune_garbage_collector() -> None:
    """Collect rarely. A large step makes thousands of short-lived lists, and no reference cycles.

    At the default threshold, each such step would start collections that walk all requests' tokens.
    """
    gc.freeze()
    gc.set_threshold(100_000)


class Engine:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._start: Start | None = None
        self._scheduler: Scheduler | None = None
        self._replies: list[ToFrontend] = []
        self._outputs: list[Output] = []
        self._last_added: AddRequest | None = None
        self._transferred: list[Transferred] = []
        self._steps_done = 0
        self._unread_steps = 0  # steps whose outputs the frontend has not acknowledged
        self._owes_paused = False

    def on_frontend_message(self, message: ToCore) -> None:
        scheduler = self._scheduler
        match message:
            case Start() if not self._start:
                self._start = message
                self._executor.send(message)
            case SetEos() if scheduler:
                self._executor.send(message)
            case AddRequest() if scheduler:
                if message.is_sibling and self._last_added:
                    message.restore_from_sibling(self._last_added)
                self._last_added = message
                self._outputs += scheduler.add(message, time.monotonic())
            case Abort() if scheduler:
                for request_id in message.ids:
                    scheduler.abort(request_id)
            case SetPriority() if scheduler:
                for request_id in message.ids:
                    scheduler.set_priority(request_id, message.priority)
            case CompileGrammar() if scheduler:
                self._executor.send(message)
                # Workers read their messages only between steps.
                if step_id := scheduler.interrupt_for(message.priority):
                    self._executor.interrupt(step_id)
            case Pause() if scheduler:
                scheduler.pause = message
                self._owes_paused = True
            case Resume() if scheduler:
                scheduler.resume(time.monotonic())
                self._owes_paused = False
            case ResizeCache() if scheduler:
                if plan := scheduler.resize_cache(message.size, time.monotonic()):
                    self._executor.send(plan.step)
            case Receipt():
                self._unread_steps -= _STEPS_PER_RECEIPT
            case ReportLoad():
                self._replies.append(self._measure_load(scheduler) if scheduler else Load())
            case _:
                logger.warning(
                    "Dropped a %s message that came out of turn.", type(message).__name__
                )

    def on_worker_message(self, message: FromWorker) -> None:
        if isinstance(message, Ready):
            assert self._start
            self._scheduler = Scheduler(self._start.config, message)
            self._replies.append(message)
            tune_garbage_collector()
        elif isinstance(message, GrammarCompiled):
            self._replies.append(message)
        elif isinstance(message, AdapterLoaded):
            assert self._scheduler
            self._steps_done += 1
            failures, step_id = self._scheduler.on_adapter_loaded(message)
            self._outputs += failures
            if step_id:
                self._executor.interrupt(step_id)
        else:
            assert self._scheduler
            self._steps_done += 1
            if outputs := self._scheduler.commit(message):
                self._outputs += outputs
                self._unread_steps += 1
                if self._unread_steps % _STEPS_PER_RECEIPT == 0:
                    self._replies.append(Receipt())

    def on_transferred(self, answers: list[Transferred]) -> None:
        self._transferred += answers  # the first ones come before `Ready`
        while self._scheduler and self._transferred:
            self._scheduler.disk.commit(self._transferred.pop(0), time.monotonic())

    def worker_lost(self, cause: CamshaftError) -> WorkerLost:
        in_flight = self._scheduler.ids_in_flight() if self._scheduler else []
        return WorkerLost(type(cause).__name__, str(cause), in_flight)

    def dispatch(self) -> None:
        """Interrupt the steps in flight if need be, and send new steps and a transfer if due."""
        if not (scheduler := self._scheduler):
            return
        scheduler.disk.end_waits(time.monotonic())
        if step_id := scheduler.interrupt():
            self._executor.interrupt(step_id)
        depth = min(scheduler.ready.steps_in_flight, MAX_UNREAD_STEPS - self._unread_steps)
        while len(scheduler.in_flight) < depth:
            plan = scheduler.plan(now := time.monotonic())
            for order in scheduler.adapters.take_orders():
                self._executor.send(order)
            if plan is None:
                break
            self._executor.send(plan.step)
            self._outputs += scheduler.expire(now)
        if scheduler.pause:
            self._outputs += scheduler.expire(time.monotonic())
        if self._owes_paused and not scheduler.in_flight:
            self._owes_paused = False
            self._replies.append(Paused())
        if transfer := scheduler.plan_transfer(time.monotonic()):
            self._executor.send_transfer(transfer)

    def take_replies(self) -> list[ToFrontend]:
        replies = self._replies
        self._replies = []
        if self._outputs:
            replies.append(Outputs(self._outputs))
            self._outputs = []
        return replies

    @property
    def spin_seconds(self) -> float:
        """How long the loop should poll before it sleeps. Only worth it while a step is running."""
        scheduler = self._scheduler
        return scheduler.config.spin_seconds if scheduler and scheduler.in_flight else 0.0

    @property
    def wake_at(self) -> float | None:
        """When to call `dispatch` again, even if no message has come."""
        return self._scheduler.wake_at if self._scheduler else None

    def _measure_load(self, scheduler: Scheduler) -> Load:
        pool = scheduler.pool
        running = scheduler.holdings.running.values()
        held = pool.num_blocks - pool.num_free + scheduler.holdings.promised_blocks()
        return Load(
            running=Counter(lease.request.given_priority for lease in running),
            waiting=Counter(request.given_priority for request in scheduler.waiting),
            kv_cache_usage=1 - pool.num_free / pool.num_blocks if pool.num_blocks else 0.0,
            kv_bytes_held=held * scheduler.ready.block_bytes,
            progress=self._steps_done + self._executor.heartbeat(),
            in_flight=scheduler.ids_in_flight(),
        )
