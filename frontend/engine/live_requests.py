"""Requests in progress: each turns the engine core's outputs into results for its caller.

A `LiveGeneration` makes deltas of text, and a `LiveInput` waits for one vector. Both remember what
they have delivered, so that the journal can resume them in a new engine core after a crash.
"""

import asyncio
import json
import logging
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Generic, TypeVar

from camshaft.frontend.outputs import (
    CompletionOutput,
    Logprob,
    RequestMetrics,
    RequestOutput,
    TokenLogprobs,
    merge_delta,
)
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.service.interface import Job, Pooled, PoolingJob
from camshaft.frontend.service.result_stream import ResultStream
from camshaft.frontend.text.answers.reader import ThoughtParser
from camshaft.frontend.text.answers.syntaxes import THOUGHT_SYNTAXES
from camshaft.frontend.text.detokenizer import (
    Detokenizer,
    StopString,
    StopStrings,
    StopStringsAfterThought,
)
from camshaft.frontend.text.tokenizer import Tokenizer
from camshaft.protocol.messages import AddRequest, Output, RequestStats, Task, TokenScore

request_logger = logging.getLogger("camshaft.requests")

_MAX_NAME_IN_LOG = 300


class Observer:
    """Hears what happens to requests. This base class ignores it all, and `Metrics` counts it."""

    model_name = ""

    def on_admitted(self, job: Job, prompt_tokens: int, stats: RequestStats) -> None:
        """Note a request's start. The other methods are called for each of its sequences."""

    def on_preempted(self, job: Job, times: int) -> None:
        pass

    def on_tokens(self, job: Job, count: int, seconds: float, are_first: bool) -> None:
        """`seconds` is the time since the sequence's last tokens, or else since its arrival."""

    def on_drafts(self, verified: int, accepted: int) -> None:
        pass

    def on_ended(self, job: Job, outcome: str, seconds: float) -> None:
        """`outcome` is a finish reason, or the name of a failure."""


class LiveSequence:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.tokens: list[int] = []  # the output that has been delivered
        self.preemptions = 0  # as counted by the present engine core


AnySequence = TypeVar("AnySequence", bound=LiveSequence)


class LiveRequest(ABC, Generic[AnySequence]):
    """What the journal needs of a request, whichever its task."""

    def __init__(self, job: Job, observer: Observer) -> None:
        assert isinstance(job.prompt, TokenPrompt)
        self.job = job
        self.prompt = job.prompt
        self.unfinished: dict[int, AnySequence] = {}  # by the id that the engine core knows
        self.metrics = RequestMetrics()
        self.cached_tokens = 0
        self._observer = observer
        self._submitted = self._sent = time.monotonic()

    @abstractmethod
    def new_sequence(self, index: int, task: Task) -> AnySequence: ...

    @abstractmethod
    def on_output(self, output: Output) -> None:
        """Deliver an output. If it ends its sequence, remove that from `unfinished`."""

    @abstractmethod
    def abort(self) -> None: ...

    @abstractmethod
    def fail(self, error: Exception, outcome: str) -> None: ...

    def to_message(self, id: int) -> AddRequest:
        """Make the message that starts a sequence, or resumes it after its delivered tokens."""
        job = self.job
        sequence = self.unfinished[id]
        sequence.preemptions = 0
        self._sent = time.monotonic()
        return AddRequest(
            id,
            self.prompt.token_ids,
            sequence.task,
            priority=job.priority,
            generated=sequence.tokens,
            tenant=job.tenant,
            grammar_cost=job.grammar_cost,
            cache_salt=job.cache_salt,
            pictures=self.prompt.pictures,
            adapter=job.adapter,
            adapter_room=job.adapter_room,
            has_started=self.metrics.queue_seconds is not None,
            queue_timeout=self.seconds_to_start(),
        )

    def seconds_to_start(self) -> float | None:
        """What is left of its `queue_timeout`, if it has one and hasn't started."""
        if self.job.queue_timeout is None or self.metrics.queue_seconds is not None:
            return None
        return self.job.queue_timeout - (time.monotonic() - self._submitted)

    def _note_stats(self, sequence: LiveSequence, stats: RequestStats) -> None:
        if preemptions := stats.preemptions - sequence.preemptions:
            sequence.preemptions = stats.preemptions
            self.metrics.preemptions += preemptions
            self._observer.on_preempted(self.job, preemptions)
        if self.metrics.queue_seconds is None:
            stats.queue_seconds += self._sent - self._submitted  # while the model wasn't loaded
            self.metrics.queue_seconds = stats.queue_seconds
            # A resumed sequence may have found its earlier output in the cache too.
            self.cached_tokens = min(stats.cached_tokens, len(self.prompt.token_ids))
            self._observer.on_admitted(self.job, len(self.prompt.token_ids), stats)


class LiveInput(LiveRequest[LiveSequence]):
    """One input of a pooling job."""

    def __init__(self, job: Job, observer: Observer) -> None:
        super().__init__(job, observer)
        self.outcome = ""
        self._result: Pooled | Exception = Pooled(self.prompt.token_ids)
        self._has_ended = asyncio.Event()

    async def result(self) -> Pooled:
        await self._has_ended.wait()
        if isinstance(self._result, Exception):
            raise self._result
        return self._result

    def new_sequence(self, index: int, task: Task) -> LiveSequence:
        return LiveSequence(task)

    def on_output(self, output: Output) -> None:
        assert output.stats and output.vector is not None
        self._note_stats(self.unfinished.pop(output.id), output.stats)
        self._result = Pooled(self.prompt.token_ids, self.cached_tokens, output.vector)
        self._end("stop")

    def abort(self) -> None:
        self._end("abort")

    def fail(self, error: Exception, outcome: str) -> None:
        self._result = error
        self._end(outcome)

    def _end(self, outcome: str) -> None:
        self.outcome = outcome
        self._observer.on_ended(self.job, outcome, time.monotonic() - self._submitted)
        self._has_ended.set()


class LiveGeneration(LiveRequest["Choice"]):
    """A request that generates. It puts its choices' text on a `ResultStream`."""

    def __init__(
        self, job: Job, stream: ResultStream, tokenizer: Tokenizer, observer: Observer
    ) -> None:
        super().__init__(job, observer)
        self.tokenizer = tokenizer
        self.markers = tokenizer.marker_token_ids(job.markup)
        self._stream = stream
        self._stop_strings = list(map(StopString, job.params.stop or ()))
        self._output_tokens = 0
        self._outcomes: list[str] = []  # one for each choice that has ended
        # Prompt logprobs go out whole, in the first delta. Until then, the deltas are held back.
        self._prompt_logprobs: list[TokenLogprobs | None] | None = None
        self._held_delta: RequestOutput | None = None
        if job.params.prompt_logprobs is not None:
            self._prompt_logprobs = [None]  # the first token has none

    def new_sequence(self, index: int, task: Task) -> "Choice":
        return Choice(self, index, task)

    def to_message(self, id: int) -> AddRequest:
        message = super().to_message(id)
        message.scored = len(self._prompt_logprobs or self.prompt.token_ids)
        message.is_streamed = not self._stream.final_only
        return message

    def on_output(self, output: Output) -> None:
        choice = self.unfinished[output.id]
        if output.stats:
            self._note_stats(choice, output.stats)
        if self._prompt_logprobs and output.prompt_scores:
            tokens = self.prompt.token_ids[len(self._prompt_logprobs) :]
            self._prompt_logprobs += map(self.describe_logprobs, tokens, output.prompt_scores)
        if output.token_ids or output.ending:
            if output.drafts:
                self._note_drafts(output.drafts, max(len(output.token_ids) - 1, 0))
            delta = choice.advance(output)
            self._note_tokens(choice, len(delta.token_ids))
            if delta.finish_reason:
                del self.unfinished[output.id]
                self._note_end(delta.finish_reason)
            self._deliver([delta])

    def abort(self) -> None:
        choices = self.unfinished.values()
        self.unfinished = {}
        self._note_end("abort", len(choices))
        self._deliver([choice.advance(Output(0, []), aborted=True) for choice in choices])

    def fail(self, error: Exception, outcome: str) -> None:
        self._note_end(outcome, len(self.unfinished))
        self._stream.fail(error)

    def new_stop_matcher(self) -> StopStrings:
        stops = self._stop_strings
        include = self.job.params.include_stop_str_in_output
        if not stops or not self.job.markup.thoughts:
            return StopStrings(stops, include)
        syntax = THOUGHT_SYNTAXES[self.job.markup.thoughts]
        thoughts = ThoughtParser(syntax, self.tokenizer.thought_state(self.prompt))
        return StopStringsAfterThought(stops, include, thoughts)

    def describe_logprobs(self, token: int, score: TokenScore) -> TokenLogprobs:
        text_of = self.tokenizer.token_text
        described = {token: Logprob(score.logprob, score.rank, text_of(token))}
        top = zip(score.top_token_ids, score.top_logprobs, strict=True)
        for rank, (other, logprob) in enumerate(top, 1):
            described[other] = Logprob(logprob, rank, text_of(other))
        return described

    def _note_tokens(self, choice: "Choice", count: int) -> None:
        now = time.monotonic()
        seconds = now - (choice.last_token_time or self._submitted)
        self._observer.on_tokens(self.job, count, seconds, are_first=not choice.last_token_time)
        choice.last_token_time = now
        self._output_tokens += count
        if self.metrics.first_token_seconds is None:
            self.metrics.first_token_seconds = seconds

    def _note_drafts(self, verified: int, accepted: int) -> None:
        self.metrics.draft_tokens += verified
        self.metrics.accepted_draft_tokens += accepted
        self._observer.on_drafts(verified, accepted)

    def _note_end(self, outcome: str, choices: int = 1) -> None:
        job = self.job
        seconds = time.monotonic() - self._submitted
        for _ in range(choices):
            self._observer.on_ended(job, outcome, seconds)
        self._outcomes += [outcome] * choices
        if len(self._outcomes) == job.params.n:
            self.metrics.total_seconds = seconds
            log_request(
                job.log_id or job.request_id,
                job,
                ",".join(sorted(set(self._outcomes))),
                prompt_tokens=len(self.prompt.token_ids),
                cached_tokens=self.cached_tokens,
                output_tokens=self._output_tokens,
                metrics=self.metrics,
                model=self._observer.model_name,
            )

    def _deliver(self, choices: list[CompletionOutput]) -> None:
        finished = not self.unfinished
        delta = RequestOutput(
            self.job.request_id,
            self.prompt.text,
            self.prompt.token_ids,
            choices,
            finished=finished,
            num_cached_tokens=self.cached_tokens,
            metrics=replace(self.metrics),
        )
        if self._prompt_logprobs:
            if self._held_delta:
                merge_delta(self._held_delta, delta)
            delta = self._held_delta = self._held_delta or delta
            if len(self._prompt_logprobs) == len(self.prompt.token_ids):
                delta.prompt_logprobs = self._prompt_logprobs
                self._prompt_logprobs = None
            elif not finished:
                return
        self._stream.put(delta)


class ResumedGeneration(LiveGeneration):
    """A generation of one choice, which goes on after tokens that the journal has never seen."""

    def catch_up(self, task: Task, tokens: list[int]) -> list[str]:
        """Take the earlier tokens, and return the choice's `texts`. This may run in a thread."""
        self._choice = Choice(self, 0, task)
        texts = self._choice.texts = []
        self._choice.advance(Output(0, tokens))
        return texts

    def new_sequence(self, index: int, task: Task) -> "Choice":
        return self._choice


class Choice(LiveSequence):
    """One of a request's n sequences."""

    def __init__(self, request: LiveGeneration, index: int, task: Task) -> None:
        super().__init__(task)
        params = request.job.params
        self.last_token_time: float | None = None
        self.texts: list[str] | None = None  # if set, it collects the text that each token adds
        self._request = request
        self._index = index
        self._params = params
        self._detokenizer = Detokenizer(
            request.tokenizer, request.prompt.token_ids, params.skip_special_tokens, request.markers
        )
        self._stops = request.new_stop_matcher()
        self._total_logprob = 0.0

    def advance(self, output: Output, aborted: bool = False) -> CompletionOutput:
        """Take tokens one by one, so that how they were grouped into steps changes nothing."""
        params = self._params
        delta = CompletionOutput(self._index)
        for count, token in enumerate(output.token_ids, 1):
            self.tokens.append(token)
            delta.token_ids.append(token)
            if output.ending == "stop" and count == len(output.token_ids):
                delta.stop_reason = token if token in (params.stop_token_ids or ()) else None
                if not params.include_stop_str_in_output:
                    break
            delta.text += (text := self._filter_stops(self._detokenizer.add(token)))
            if self.texts is not None:
                self.texts.append(text)
            if self._stops.matched:
                break

        ending = "abort" if aborted else output.ending
        if ending and not self._stops.matched:
            delta.text += self._filter_stops(self._detokenizer.flush()) + self._stops.flush()
            delta.finish_reason = ending
        if self._stops.matched:
            delta.finish_reason = "stop"
            delta.stop_reason = self._stops.matched

        if params.logprobs is not None:
            scores = (output.scores or [])[: len(delta.token_ids)]
            delta.logprobs = list(map(self._request.describe_logprobs, delta.token_ids, scores))
            for score in scores:
                self._total_logprob += score.logprob
            delta.cumulative_logprob = self._total_logprob
        return delta

    def _filter_stops(self, text: str) -> str:
        """Return the text that can go out: not a stop string, nor the possible start of one."""
        return self._stops.add(text, may_stop=len(self.tokens) > self._params.min_tokens)


def log_request(
    request_id: str,
    job: Job | PoolingJob,
    outcome: str,
    *,
    prompt_tokens: int,
    cached_tokens: int,
    output_tokens: int,
    metrics: RequestMetrics,
    model: str,
) -> None:
    """Write the log's one line for a finished request. It holds no prompt and no answer."""
    if not request_logger.isEnabledFor(logging.INFO):
        return
    request_logger.info(
        "request id=%s priority=%d outcome=%s prompt_tokens=%d cached_tokens=%d output_tokens=%d "
        "queue_seconds=%s first_token_seconds=%s total_seconds=%s preemptions=%d %s",
        _quoted(request_id),
        job.priority,
        outcome,
        prompt_tokens,
        cached_tokens,
        output_tokens,
        _seconds(metrics.queue_seconds),
        _seconds(metrics.first_token_seconds),
        _seconds(metrics.total_seconds),
        metrics.preemptions,
        name_in_log(model=model, tenant=job.tenant.name, line=job.batch_line),
    )


def name_in_log(**names: str | None) -> str:
    """Write `key="value"` for each name that is known."""
    return " ".join(f"{key}={_quoted(name)}" for key, name in names.items() if name)


def _quoted(text: str) -> str:
    """Clients choose many of the names, which must not be able to forge a line, or fill the log."""
    return json.dumps(text[:_MAX_NAME_IN_LOG])


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
