"""Joins the scheduler to the workers: takes messages from both sides, and keeps steps in flight."""

import gc
import logging
import time
from collections import Counter, deque

from camshaft.engine_core.plan import Plan
from camshaft.engine_core.scheduler import Scheduler
from camshaft.engine_core.worker_group import WorkerGroup
from camshaft.messages import (
    Abort,
    AddRequest,
    Load,
    Output,
    Outputs,
    Ready,
    ReportLoad,
    Start,
    ToCore,
    ToFrontend,
)
from camshaft.steps import FromWorker

logger = logging.getLogger(__name__)

_STEPS_IN_FLIGHT = 1


class Engine:
    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers
        self._start: Start | None = None
        self._scheduler: Scheduler | None = None
        self._in_flight: deque[Plan] = deque()
        self._replies: list[ToFrontend] = []
        self._outputs: list[Output] = []

    def on_frontend_message(self, message: ToCore) -> None:
        scheduler = self._scheduler
        if isinstance(message, Start) and not self._start:
            self._start = message
            self._workers.send(message)
        elif isinstance(message, AddRequest) and scheduler:
            self._outputs += scheduler.add(message, time.monotonic())
        elif isinstance(message, Abort) and scheduler:
            for request_id in message.ids:
                scheduler.abort(request_id)
        elif isinstance(message, ReportLoad):
            self._replies.append(_measure_load(scheduler) if scheduler else Load())
        else:
            logger.warning("Dropped a %s message that came out of turn.", type(message).__name__)

    def on_worker_message(self, message: FromWorker) -> None:
        if isinstance(message, Ready):
            assert self._start
            self._scheduler = Scheduler(self._start.config, message)
            self._replies.append(message)
            gc.freeze()
        else:
            assert self._scheduler and message.id == self._in_flight[0].step.id
            self._outputs += self._scheduler.commit(self._in_flight.popleft(), message)

    def dispatch(self) -> None:
        while self._scheduler and len(self._in_flight) < _STEPS_IN_FLIGHT:
            plan = self._scheduler.plan(time.monotonic())
            if plan is None:
                return
            self._workers.send(plan.step)
            self._in_flight.append(plan)

    def take_replies(self) -> list[ToFrontend]:
        replies, self._replies = self._replies, []
        if self._outputs:
            replies.append(Outputs(self._outputs))
            self._outputs = []
        return replies

    @property
    def spin_seconds(self) -> float:
        """Polling pays only while a result is on its way."""
        return self._start.config.spin_seconds if self._start and self._in_flight else 0.0


def _measure_load(scheduler: Scheduler) -> Load:
    return Load(
        running=Counter(lease.request.priority for lease in scheduler.running.values()),
        waiting=Counter(request.priority for request in scheduler.waiting),
        kv_cache_usage=1 - scheduler.pool.num_free / scheduler.pool.num_blocks,
    )
