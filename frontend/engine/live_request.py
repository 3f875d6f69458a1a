"""What the journal needs of a request in progress, whether it generates or pools."""

import time
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from camshaft.frontend.engine.reporting.observer import Observer
from camshaft.frontend.outputs import RequestMetrics
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.service.interface import Job
from camshaft.protocol.messages import AddRequest, Output, RequestStats, Task


class LiveSequence:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.tokens: list[int] = []  # those that have been delivered
        self.preemptions = 0  # in the present engine core


Kind = TypeVar("Kind", bound=LiveSequence)


class LiveRequest(ABC, Generic[Kind]):
    def __init__(self, job: Job, prompt: TokenPrompt, observer: Observer) -> None:
        self.job, self.prompt, self._observer = job, prompt, observer
        self.unfinished: dict[int, Kind] = {}  # by the id that the engine core knows
        self.metrics, self.cached_tokens = RequestMetrics(), 0
        self._submitted = time.monotonic()

    @abstractmethod
    def new_sequence(self, index: int, task: Task) -> Kind: ...

    @abstractmethod
    def on_output(self, output: Output) -> None:
        """A sequence that has ended must be taken out of `unfinished`."""

    @abstractmethod
    def abort(self) -> None: ...

    @abstractmethod
    def fail(self, error: Exception, outcome: str) -> None: ...

    def to_message(self, id: int) -> AddRequest:
        """Starts a sequence, or carries it on from what has been delivered."""
        job, sequence, tokens = self.job, self.unfinished[id], self.prompt.token_ids
        message = AddRequest(id, tokens, sequence.task)
        message.priority, message.generated, sequence.preemptions = job.priority, sequence.tokens, 0
        message.tenant, message.grammar_cost = job.tenant, job.grammar_cost
        message.cache_salt = job.cache_salt
        message.has_started = self.metrics.queue_seconds is not None
        if job.queue_timeout is not None and not message.has_started:
            message.queue_timeout = job.queue_timeout - (time.monotonic() - self._submitted)
        return message

    def _note_stats(self, sequence: LiveSequence, stats: RequestStats) -> None:
        priority, metrics = self.job.priority, self.metrics
        if preemptions := stats.preemptions - sequence.preemptions:
            sequence.preemptions = stats.preemptions
            metrics.preemptions += preemptions
            self._observer.on_preempted(priority, preemptions)
        if metrics.queue_seconds is None:
            metrics.queue_seconds, self.cached_tokens = stats.queue_seconds, stats.cached_tokens
            self._observer.on_admitted(priority, len(self.prompt.token_ids), stats)
            self._observer.on_tenant_served(self.job.tenant.name, len(self.prompt.token_ids), 0)
