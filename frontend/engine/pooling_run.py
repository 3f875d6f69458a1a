"""Runs the inputs of pooling jobs, a few steps' worth at a time.

To the journal and the engine core each input is a request of its own, so it has the usual priority
and recovery.
"""

import math
import time
import uuid
from collections.abc import Callable
from functools import partial

from camshaft.frontend.engine.live_requests import LiveInput, Observer, log_request
from camshaft.frontend.engine.pooling_rules import Input
from camshaft.frontend.engine.recovery.journal import Journal
from camshaft.frontend.engine.replicas.routed_journal import RoutedJournal
from camshaft.frontend.outputs import RequestMetrics
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.frontend.service.feeder import Feeder
from camshaft.frontend.service.interface import Job, Pooled, PoolingJob

_STEPS_IN_WINDOW = 4  # two in flight, the next, and one whose outputs the frontend hasn't read yet
_UNUSED_PARAMS = SamplingParams()  # a `Job` must have some


class PoolingJobRunner:
    def __init__(
        self, journal: Journal | RoutedJournal, token_budget: int, max_sequences: int
    ) -> None:
        # The window is in tokens. A tiny input counts for more, so that they can't fill the queue.
        self.feeder = Feeder(_STEPS_IN_WINDOW * token_budget)
        self._min_weight = math.ceil(_STEPS_IN_WINDOW * token_budget / max_sequences)
        self._journal = journal

    async def run(
        self,
        job: PoolingJob,
        inputs: list[Input],
        observer: Observer,
        on_progress: Callable[[int], None] | None,
    ) -> list[Pooled]:
        """Return each input's vector. If one input fails, the others are aborted."""
        results = [Pooled(each.token_ids) for each in inputs]
        metrics = RequestMetrics()
        outcome = "abort"
        began = time.monotonic()

        async def run_input(index: int) -> None:
            nonlocal outcome
            live = LiveInput(_job_for_input(job, index, inputs[index]), observer)
            self._journal.add(live, [inputs[index].pooling])
            try:
                results[index] = await live.result()
            except Exception:
                outcome = live.outcome
                raise
            finally:
                self._journal.abort(live.job.request_id)  # does nothing once it has ended
            metrics.preemptions += live.metrics.preemptions
            if metrics.queue_seconds is None:
                metrics.queue_seconds = live.metrics.queue_seconds
            if on_progress:
                on_progress(len(live.prompt.token_ids))

        try:
            async with self.feeder.feed(job.priority) as feed:
                for index, each in enumerate(inputs):
                    weight = max(len(each.token_ids), self._min_weight)
                    # The first goes straight to the core, which times it out or gives its tenant
                    # a turn, however full the window is.
                    await feed.start(partial(run_input, index), weight, at_once=index == 0)
            outcome = "stop"
            return results
        finally:
            metrics.total_seconds = time.monotonic() - began
            log_request(
                job.id,
                job,
                outcome,
                prompt_tokens=sum(len(each.token_ids) for each in results),
                cached_tokens=sum(each.cached_tokens for each in results),
                output_tokens=0,
                metrics=metrics,
                model=observer.model_name,
            )


def _job_for_input(job: PoolingJob, index: int, given: Input) -> Job:
    return Job(
        uuid.uuid4().hex,
        TokenPrompt(given.token_ids),
        _UNUSED_PARAMS,
        job.priority,
        queue_timeout=None if index else job.queue_timeout,  # a job starts with its first input
        tenant=job.tenant,
        cache_salt=job.cache_salt,
        adapter=job.adapter,
        adapter_room=job.adapter_room,
    )
