"""Writes a request's results as a response body, or as the chunks of a stream."""

import time
from abc import ABC, abstractmethod

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.openai.logprobs import completion_logprobs, logprobs_by_id
from camshaft.frontend.apis.openai.requests import ApiRequest
from camshaft.frontend.outputs import CompletionOutput, RequestOutput, TokenLogprobs
from camshaft.frontend.text.tokenizer import Tokenizer


class Reply(ABC):
    """The same code writes a choice of a whole body and of a stream's chunk, so they can't
    differ.
    """

    id_prefix: str
    body_kind: str
    chunk_kind: str
    has_prompt_in_each_choice = False  # whatever is asked for of it: its text, ids or logprobs

    def __init__(self, request: ApiRequest, id: str, model: str, tokenizer: Tokenizer) -> None:
        self._request, self._tokenizer = request, tokenizer
        self.id = f"{self.id_prefix}-{id}"
        self._head = {
            "id": self.id,
            "object": self.chunk_kind if request.stream else self.body_kind,
            "created": int(time.time()),
            "model": model,
        }
        self._first: dict[int, RequestOutput] = {}  # each prompt's first delta, and its latest
        self._latest: dict[int, RequestOutput] = {}
        self._begun: set[int] = set()
        self._prompt_logprobs: dict[str, object] = {}  # made once, for all choices of a prompt
        self._unfinished = len(request.prompts) * request.params.n
        self._completion_tokens = 0

    def whole(self, results: list[RequestOutput]) -> Json:
        choices = [
            self._choice(prompt, result, choice)
            for prompt, result in enumerate(results)
            for choice in result.outputs
        ]
        totals = {"usage": self._usage(), "metrics": self._metrics()}
        return self._head | self._opening(results[0]) | {"choices": choices} | totals

    def chunks(self, prompt: int, delta: RequestOutput) -> list[Json]:
        chunks = []
        for choice in delta.outputs:
            chunk = self._head | ({} if self._begun else self._opening(delta))
            chunk["choices"] = [self._choice(prompt, delta, choice)]
            if self._request.continuous_usage:
                chunk["usage"] = self._usage()
            chunks.append(chunk)
        if not self._unfinished:
            if self._request.final_usage:
                chunks.append(self._head | {"choices": [], "usage": self._usage()})
            chunks[-1]["metrics"] = self._metrics()
        return chunks

    def will_repeat_prompt(self, prompt: int, choice: CompletionOutput) -> bool:
        """Whether the next thing that is written for this choice may hold the whole prompt."""
        request = self._request
        if not (request.echo or request.return_token_ids or request.return_prompt_logprobs):
            return False
        return prompt * request.params.n + choice.index not in self._begun

    def _opening(self, first: RequestOutput) -> Json:
        """Top-level fields that go only in a stream's first chunk, or in the whole body."""
        return {}

    @abstractmethod
    def _content(self, index: int, choice: CompletionOutput, first: RequestOutput | None) -> Json:
        """`first` is the prompt's first delta, given if this choice has sent nothing yet."""

    def _choice(self, prompt: int, delta: RequestOutput, choice: CompletionOutput) -> Json:
        index = prompt * self._request.params.n + choice.index
        first, self._latest[prompt] = self._first.setdefault(prompt, delta), delta
        fields = {
            "index": index,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            **self._content(index, choice, None if index in self._begun else first),
        }
        if self._request.return_token_ids:
            fields["token_ids"] = choice.token_ids
        self._begun.add(index)
        self._completion_tokens += len(choice.token_ids)
        if choice.finished():
            self._unfinished -= 1
        return fields

    def _prompt_fields(self, first: RequestOutput) -> Json:
        fields: Json = {}
        if self._request.return_token_ids:
            fields["prompt_token_ids"] = first.prompt_token_ids
        if self._request.return_prompt_logprobs:
            if first.request_id not in self._prompt_logprobs:
                self._prompt_logprobs[first.request_id] = logprobs_by_id(first.prompt_logprobs)
            fields["prompt_logprobs"] = self._prompt_logprobs[first.request_id]
        return fields

    def _usage(self) -> Json:
        prompt_tokens = sum(len(delta.prompt_token_ids) for delta in self._latest.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens()},
        }

    def _metrics(self) -> Json:
        """Of several prompts, the longest times and the summed counts."""
        each = [delta.metrics for delta in self._latest.values()]
        times = "queue_seconds", "first_token_seconds", "total_seconds"
        counts = "preemptions", "draft_tokens", "accepted_draft_tokens"
        return {
            **{name: max(getattr(metrics, name) or 0.0 for metrics in each) for name in times},
            "priority": self._request.priority,
            "cached_tokens": self._cached_tokens(),
            **{name: sum(getattr(metrics, name) for metrics in each) for name in counts},
        }

    def _cached_tokens(self) -> int:
        return sum(delta.num_cached_tokens for delta in self._latest.values())


class CompletionReply(Reply):
    id_prefix, body_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    has_prompt_in_each_choice = True

    def __init__(self, request: ApiRequest, id: str, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(request, id, model, tokenizer)
        self._text_offsets: dict[int, int] = {}
        self._echoes: dict[str, tuple[str, Json]] = {}  # made once, for all choices of a prompt

    def _content(self, index: int, choice: CompletionOutput, first: RequestOutput | None) -> Json:
        text, logprobs = self._echo(first) if first and self._request.echo else ("", {})
        fields: Json = {"text": text + choice.text, "logprobs": None}
        if choice.logprobs is not None:
            offset = self._text_offsets.get(index) or sum(map(len, logprobs.get("tokens", ())))
            entries = list[TokenLogprobs | None](choice.logprobs)
            own = completion_logprobs(choice.token_ids, entries, offset, self._tokenizer)
            self._text_offsets[index] = offset + sum(map(len, own["tokens"]))
            fields["logprobs"] = {name: logprobs.get(name, []) + own[name] for name in own}
        return fields | self._prompt_fields(first) if first else fields

    def _echo(self, first: RequestOutput) -> tuple[str, Json]:
        """The prompt's text, and its logprobs if they were asked for."""
        if first.request_id not in self._echoes:
            tokens, logprobs = first.prompt_token_ids, {}
            if first.prompt_logprobs and self._request.params.logprobs is not None:
                logprobs = completion_logprobs(tokens, first.prompt_logprobs, 0, self._tokenizer)
            self._echoes[first.request_id] = (
                first.prompt or self._tokenizer.decode(tokens),
                logprobs,
            )
        return self._echoes[first.request_id]
