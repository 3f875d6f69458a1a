"""Feeds the inputs of pooling jobs to the engine, a few steps' worth at a time.

To the journal and the core, each input is a request of its own, so it has the usual priority and
recovery. A job may have any number, so they can't all wait in the core's queue. The jobs of one
priority share a window equally instead, and each always has at least one input in the engine.
"""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from camshaft.frontend.engine.live_request import LiveRequest, LiveSequence
from camshaft.frontend.engine.recovery.journal import Journal
from camshaft.frontend.engine.reporting.observer import Observer
from camshaft.frontend.engine.reporting.request_log import log_request
from camshaft.frontend.outputs import RequestMetrics
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.frontend.service.interface import Job, Pooled, PoolingJob
from camshaft.protocol.messages import Output, Pooling, Task

_STEPS_IN_WINDOW = 4  # those in flight, the next, and one for what the frontend hasn't read yet
_UNREAD_PARAMS = SamplingParams()  # a `Job` must have some


class Input(NamedTuple):
    token_ids: list[int]
    pooling: Pooling


class _Failure(NamedTuple):
    error: Exception
    outcome: str


class LiveInput(LiveRequest[LiveSequence]):
    """It puts itself on `ended` when it has a vector or a failure."""

    def __init__(
        self, job: Job, index: int, observer: Observer, ended: asyncio.Queue["LiveInput"]
    ) -> None:
        assert isinstance(job.prompt, TokenPrompt)
        super().__init__(job, job.prompt, observer)
        self.index, self._ended, self.vector = index, ended, b""
        self.failure: _Failure | None = None

    def new_sequence(self, index: int, task: Task) -> LiveSequence:
        return LiveSequence(task)

    def on_output(self, output: Output) -> None:
        assert output.stats and output.vector is not None
        self._note_stats(self.unfinished.pop(output.id), output.stats)
        self.vector = output.vector
        self._end("stop")

    def abort(self) -> None:
        self._end("abort")

    def fail(self, error: Exception, outcome: str) -> None:
        self.failure = _Failure(error, outcome)
        self._end(outcome)

    def _end(self, outcome: str) -> None:
        self._observer.on_ended(self.job.priority, outcome, time.monotonic() - self._submitted)
        self._ended.put_nowait(self)


class PoolingFeed:
    def __init__(self, journal: Journal, token_budget: int, most_sequences: int) -> None:
        self._journal, self._window = journal, _STEPS_IN_WINDOW * token_budget
        self._least_cost = self._window / most_sequences  # so that tiny inputs can't fill the queue
        self._jobs = Counter[int]()  # by priority
        self.is_idle = asyncio.Event()
        self.is_idle.set()

    async def run(
        self,
        job: PoolingJob,
        inputs: list[Input],
        observer: Observer,
        on_progress: Callable[[int], None] | None,
    ) -> list[Pooled]:
        """If one input fails, the others are aborted."""
        results = [Pooled(each.token_ids) for each in inputs]
        ended, live = asyncio.Queue[LiveInput](), dict[int, LiveInput]()
        started, open_cost, outcome = 0, 0.0, "abort"
        metrics, began = RequestMetrics(), time.monotonic()
        self._count_job(job.priority, +1)
        try:
            while live or started < len(inputs):
                share = self._window / self._jobs[job.priority]
                while started < len(inputs) and (not live or open_cost < share):
                    live[started] = self._start(job, started, inputs[started], observer, ended)
                    open_cost += self._cost(inputs[started])
                    started += 1
                done = live.pop((await ended.get()).index)
                if done.failure:
                    outcome = done.failure.outcome
                    raise done.failure.error
                open_cost -= self._cost(inputs[done.index])
                results[done.index] = Pooled(done.prompt.token_ids, done.cached_tokens, done.vector)
                metrics.preemptions += done.metrics.preemptions
                if metrics.queue_seconds is None:
                    metrics.queue_seconds = done.metrics.queue_seconds
                if on_progress:
                    on_progress(len(done.prompt.token_ids))
            outcome = "stop"
            return results
        finally:
            for each in live.values():
                self._journal.abort(each.job.request_id)
            self._count_job(job.priority, -1)
            metrics.total_seconds = time.monotonic() - began
            _log(job, outcome, results, metrics)

    def _start(
        self,
        job: PoolingJob,
        index: int,
        given: Input,
        observer: Observer,
        ended: asyncio.Queue[LiveInput],
    ) -> LiveInput:
        its_job = Job(uuid.uuid4().hex, TokenPrompt(given.token_ids), _UNREAD_PARAMS, job.priority)
        its_job.tenant, its_job.cache_salt = job.tenant, job.cache_salt
        if index == 0:  # the job has started once its first input has
            its_job.queue_timeout = job.queue_timeout
        live = LiveInput(its_job, index, observer, ended)
        self._journal.add(live, [given.pooling])
        return live

    def _cost(self, given: Input) -> float:
        return max(len(given.token_ids), self._least_cost)

    def _count_job(self, priority: int, change: int) -> None:
        self._jobs += Counter({priority: change})  # `+=` drops the priorities that reach zero
        if self._jobs:
            self.is_idle.clear()
        else:
            self.is_idle.set()


def _log(job: PoolingJob, outcome: str, results: list[Pooled], metrics: RequestMetrics) -> None:
    log_request(
        job.id,
        job.priority,
        outcome,
        prompt_tokens=sum(len(each.token_ids) for each in results),
        cached_tokens=sum(each.cached_tokens for each in results),
        output_tokens=0,
        metrics=metrics,
    )
