"""A request that generates: turns the engine core's outputs for its choices into deltas of text."""

import time
from dataclasses import replace

from camshaft.frontend.engine.live_request import LiveRequest, LiveSequence
from camshaft.frontend.engine.reporting.observer import Observer
from camshaft.frontend.engine.reporting.request_log import log_request
from camshaft.frontend.outputs import (
    CompletionOutput,
    Logprob,
    RequestOutput,
    TokenLogprobs,
    merge_delta,
)
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.service.interface import Job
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
from camshaft.protocol.messages import AddRequest, Output, Task, TokenScore


class LiveGeneration(LiveRequest["Choice"]):
    def __init__(
        self,
        job: Job,
        prompt: TokenPrompt,
        stream: ResultStream,
        tokenizer: Tokenizer,
        observer: Observer,
    ) -> None:
        super().__init__(job, prompt, observer)
        self.stream, self.tokenizer = stream, tokenizer
        self.markers = tokenizer.marker_token_ids(job.markup)
        self._stop_strings = list(map(StopString, job.params.stop or ()))
        self._held: RequestOutput | None = None
        self._output_tokens = 0
        self._outcomes: list[str] = []  # of the choices that have ended
        self._prompt_logprobs: list[TokenLogprobs | None] | None = None
        if job.params.prompt_logprobs is not None:
            self._prompt_logprobs = [None]

    def new_sequence(self, index: int, task: Task) -> "Choice":
        return Choice(self, index, task)

    def to_message(self, id: int) -> AddRequest:
        message = super().to_message(id)
        message.scored = len(self._prompt_logprobs or self.prompt.token_ids)
        return message

    def on_output(self, output: Output) -> None:
        choice = self.unfinished[output.id]
        if output.stats:
            self._note_stats(choice, output.stats)
        if self._prompt_logprobs and output.prompt_scores:
            tokens = self.prompt.token_ids[len(self._prompt_logprobs) :]
            self._prompt_logprobs += map(self.describe, tokens, output.prompt_scores)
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
        choices, self.unfinished = self.unfinished.values(), {}
        self._note_end("abort", len(choices))
        self._deliver([choice.advance(Output(0, []), aborted=True) for choice in choices])

    def fail(self, error: Exception, outcome: str) -> None:
        self._note_end(outcome, len(self.unfinished))
        self.stream.fail(error)

    def watch_for_stop_strings(self) -> StopStrings:
        stops, include = self._stop_strings, self.job.params.include_stop_str_in_output
        if not stops or not self.job.markup.thoughts:
            return StopStrings(stops, include)
        syntax = THOUGHT_SYNTAXES[self.job.markup.thoughts]
        thoughts = ThoughtParser(syntax, self.tokenizer.thought_state(self.prompt))
        return StopStringsAfterThought(stops, include, thoughts)

    def describe(self, token: int, score: TokenScore) -> TokenLogprobs:
        text_of = self.tokenizer.token_text
        described = {token: Logprob(score.logprob, score.rank, text_of(token))}
        top = zip(score.top_token_ids, score.top_logprobs, strict=True)
        for rank, (other, logprob) in enumerate(top, 1):
            described[other] = Logprob(logprob, rank, text_of(other))
        return described

    def _note_tokens(self, choice: "Choice", count: int) -> None:
        now, previous = time.monotonic(), choice.last_token_time
        choice.last_token_time = now
        self._output_tokens += count
        self._observer.on_tenant_served(self.job.tenant.name, 0, count)
        if previous is not None:
            self._observer.on_later_tokens(self.job.priority, count, now - previous)
            return
        self._observer.on_first_tokens(self.job.priority, count, now - self._submitted)
        if self.metrics.first_token_seconds is None:
            self.metrics.first_token_seconds = now - self._submitted

    def _note_drafts(self, verified: int, accepted: int) -> None:
        self.metrics.draft_tokens += verified
        self.metrics.accepted_draft_tokens += accepted
        self._observer.on_drafts(verified, accepted)

    def _note_end(self, outcome: str, choices: int = 1) -> None:
        job, seconds = self.job, time.monotonic() - self._submitted
        for _ in range(choices):
            self._observer.on_ended(job.priority, outcome, seconds)
        self._outcomes += [outcome] * choices
        if len(self._outcomes) == job.params.n:
            self.metrics.total_seconds = seconds
            log_request(
                job.log_id or job.request_id,
                job.priority,
                ",".join(sorted(set(self._outcomes))),
                prompt_tokens=len(self.prompt.token_ids),
                cached_tokens=self.cached_tokens,
                output_tokens=self._output_tokens,
                metrics=self.metrics,
            )

    def _deliver(self, choices: list[CompletionOutput]) -> None:
        prompt, finished = self.prompt, not self.unfinished
        delta = RequestOutput(
            self.job.request_id,
            prompt.text,
            prompt.token_ids,
            choices,
            finished=finished,
            num_cached_tokens=self.cached_tokens,
            metrics=replace(self.metrics),
        )
        if self._prompt_logprobs:  # they go out whole, in the first delta
            if self._held:
                merge_delta(self._held, delta)
            delta = self._held = self._held or delta
            if len(self._prompt_logprobs) == len(prompt.token_ids):
                delta.prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, None
            elif not finished:
                return
        self.stream.put(delta)


class Choice(LiveSequence):
    """One of a request's n sequences."""

    def __init__(self, request: LiveGeneration, index: int, task: Task) -> None:
        super().__init__(task)
        params = request.job.params
        self._request, self._index, self._params = request, index, params
        self._detokenizer = Detokenizer(
            request.tokenizer, request.prompt.token_ids, params.skip_special_tokens, request.markers
        )
        self._stops = request.watch_for_stop_strings()
        self._total_logprob = 0.0
        self.last_token_time: float | None = None

    def advance(self, output: Output, aborted: bool = False) -> CompletionOutput:
        """Take tokens one by one, so that how they were grouped into steps changes nothing."""
        params, delta = self._params, CompletionOutput(self._index)
        for count, token in enumerate(output.token_ids, 1):
            self.tokens.append(token)
            delta.token_ids.append(token)
            if output.ending == "stop" and count == len(output.token_ids):
                delta.stop_reason = token if token in (params.stop_token_ids or ()) else None
                if not params.include_stop_str_in_output:
                    break
            delta.text += self._pass_on(self._detokenizer.add(token))
            if self._stops.matched:
                break

        ending = "abort" if aborted else output.ending
        if ending and not self._stops.matched:
            delta.text += self._pass_on(self._detokenizer.flush()) + self._stops.flush()
            delta.finish_reason = ending
        if self._stops.matched:
            delta.finish_reason, delta.stop_reason = "stop", self._stops.matched

        if params.logprobs is not None:
            scores = (output.scores or [])[: len(delta.token_ids)]
            delta.logprobs = list(map(self._request.describe, delta.token_ids, scores))
            for score in scores:
                self._total_logprob += score.logprob
            delta.cumulative_logprob = self._total_logprob
        return delta

    def _pass_on(self, text: str) -> str:
        return self._stops.add(text, may_stop=len(self.tokens) > self._params.min_tokens)
