"""A request in progress: turns the engine core's outputs for its choices into deltas of text."""

import time
from dataclasses import replace

from camshaft.frontend.detokenizer import Detokenizer, StopStrings
from camshaft.frontend.outputs import (
    CompletionOutput,
    Logprob,
    RequestMetrics,
    RequestOutput,
    TokenLogprobs,
)
from camshaft.frontend.prompts import TokenPrompt
from camshaft.frontend.result_stream import ResultStream
from camshaft.frontend.service import Job
from camshaft.frontend.tokenizer import Tokenizer
from camshaft.messages import Output, TokenScore


class LiveRequest:
    def __init__(
        self, job: Job, prompt: TokenPrompt, stream: ResultStream, tokenizer: Tokenizer
    ) -> None:
        self.job, self.prompt, self.stream, self.tokenizer = job, prompt, stream, tokenizer
        self.unfinished: dict[int, Choice] = {}  # by the id that the engine core knows
        self._submitted = time.monotonic()
        self._metrics = RequestMetrics()
        self._cached_tokens = 0
        self._prompt_logprobs: list[TokenLogprobs | None] | None = None
        if job.params.prompt_logprobs is not None:
            self._prompt_logprobs = [None]

    def on_output(self, output: Output) -> None:
        choice = self.unfinished[output.id]
        if output.stats:
            self._metrics.preemptions += output.stats.preemptions - choice.preemptions
            choice.preemptions = output.stats.preemptions
            if self._metrics.queue_seconds is None:
                self._metrics.queue_seconds = output.stats.queue_seconds
                self._cached_tokens = output.stats.cached_tokens
        if self._prompt_logprobs and output.prompt_scores:
            tokens = self.prompt.token_ids[len(self._prompt_logprobs) :]
            self._prompt_logprobs += map(self.describe, tokens, output.prompt_scores)
        if output.token_ids or output.ending:
            if self._metrics.first_token_seconds is None:
                self._metrics.first_token_seconds = time.monotonic() - self._submitted
            delta = choice.advance(output)
            if delta.finish_reason:
                del self.unfinished[output.id]
            self._deliver([delta])

    def abort(self) -> None:
        choices, self.unfinished = self.unfinished.values(), {}
        self._deliver([choice.advance(Output(0, []), aborted=True) for choice in choices])

    def describe(self, token: int, score: TokenScore) -> TokenLogprobs:
        text_of = self.tokenizer.token_text
        described = {token: Logprob(score.logprob, score.rank, text_of(token))}
        top = zip(score.top_token_ids, score.top_logprobs, strict=True)
        for rank, (other, logprob) in enumerate(top, 1):
            described[other] = Logprob(logprob, rank, text_of(other))
        return described

    def _deliver(self, choices: list[CompletionOutput]) -> None:
        prompt, finished = self.prompt, not self.unfinished
        if finished:
            self._metrics.total_seconds = time.monotonic() - self._submitted
        delta = RequestOutput(
            self.job.request_id,
            prompt.text,
            prompt.token_ids,
            choices,
            finished=finished,
            num_cached_tokens=self._cached_tokens,
            metrics=replace(self._metrics),
        )
        if self._prompt_logprobs and len(self._prompt_logprobs) == len(prompt.token_ids):
            delta.prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, None
        self.stream.put(delta)


class Choice:
    """One of a request's n sequences."""

    def __init__(self, request: LiveRequest, index: int) -> None:
        params = request.job.params
        self._request, self._index, self._params = request, index, params
        self._detokenizer = Detokenizer(
            request.tokenizer, request.prompt.token_ids, params.skip_special_tokens
        )
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output)
        self._num_tokens = 0
        self._total_logprob = 0.0
        self.preemptions = 0

    def advance(self, output: Output, aborted: bool = False) -> CompletionOutput:
        """Take tokens one by one, so that how they were grouped into steps changes nothing."""
        params, delta = self._params, CompletionOutput(self._index)
        for count, token in enumerate(output.token_ids, 1):
            self._num_tokens += 1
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
        return self._stops.add(text, may_stop=self._num_tokens > self._params.min_tokens)
