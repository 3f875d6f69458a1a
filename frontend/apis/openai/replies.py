"""What the replies to completions and to chat completions have in common."""

import time
from abc import abstractmethod

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.neutral.generation import Context, Generation, Reply
from camshaft.frontend.apis.openai.errors import describe_error
from camshaft.frontend.apis.openai.logprobs import logprobs_by_id
from camshaft.frontend.outputs import CompletionOutput, RequestOutput


class ChoicesReply(Reply):
    """The same code writes a choice of a whole body and of a stream's chunk, so they can't
    differ.
    """

    id_prefix: str
    body_kind: str
    chunk_kind: str
    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, request: Generation, body: Json, context: Context) -> None:
        super().__init__(request, context)
        self._tokenizer, self.id = context.tokenizer, f"{self.id_prefix}-{context.request_id}"
        self._echoes_prompt = fields.flag(body, "echo")
        self._returns_token_ids = fields.flag(body, "return_token_ids")
        self._returns_prompt_logprobs = "prompt_logprobs" in body
        options = fields.section(body, "stream_options")
        self._has_final_usage = fields.flag(options, "include_usage")
        self._has_continuous_usage = fields.flag(options, "continuous_usage_stats")
        self._head = {
            "id": self.id,
            "object": self.chunk_kind if request.stream else self.body_kind,
            "created": int(time.time()),
            "model": context.model,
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
        totals = {"usage": self._usage(), "metrics": self._metrics(self._latest.values())}
        return self._head | self._opening(results[0]) | {"choices": choices} | totals

    def frames(self, prompt: int, delta: RequestOutput) -> list[Json]:
        chunks = []
        for choice in delta.outputs:
            chunk = self._head | ({} if self._begun else self._opening(delta))
            chunk["choices"] = [self._choice(prompt, delta, choice)]
            if self._has_continuous_usage:
                chunk["usage"] = self._usage()
            chunks.append(chunk)
        if not self._unfinished:
            if self._has_final_usage:
                chunks.append(self._head | {"choices": [], "usage": self._usage()})
            chunks[-1]["metrics"] = self._metrics(self._latest.values())
        return chunks

    def failure(self, error: Exception) -> list[Json]:
        return [describe_error(error)[1]]

    def will_repeat_prompt(self, prompt: int, choice: CompletionOutput) -> bool:
        """Whether the next thing that is written for this choice may hold the whole prompt."""
        if not (self._echoes_prompt or self._returns_token_ids or self._returns_prompt_logprobs):
            return False
        return prompt * self.request.params.n + choice.index not in self._begun

    def _opening(self, first: RequestOutput) -> Json:
        """Top-level fields that go only in a stream's first chunk, or in the whole body."""
        return {}

    @abstractmethod
    def _content(self, index: int, choice: CompletionOutput, first: RequestOutput | None) -> Json:
        """`first` is the prompt's first delta, given if this choice has sent nothing yet."""

    def _choice(self, prompt: int, delta: RequestOutput, choice: CompletionOutput) -> Json:
        index = prompt * self.request.params.n + choice.index
        first, self._latest[prompt] = self._first.setdefault(prompt, delta), delta
        written = {
            "index": index,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            **self._content(index, choice, None if index in self._begun else first),
        }
        if self._returns_token_ids:
            written["token_ids"] = choice.token_ids
        self._begun.add(index)
        self._completion_tokens += len(choice.token_ids)
        if choice.finished():
            self._unfinished -= 1
        return written

    def _prompt_fields(self, first: RequestOutput) -> Json:
        asked: Json = {}
        if self._returns_token_ids:
            asked["prompt_token_ids"] = first.prompt_token_ids
        if self._returns_prompt_logprobs:
            if first.request_id not in self._prompt_logprobs:
                self._prompt_logprobs[first.request_id] = logprobs_by_id(first.prompt_logprobs)
            asked["prompt_logprobs"] = self._prompt_logprobs[first.request_id]
        return asked

    def _usage(self) -> Json:
        prompt_tokens = sum(len(delta.prompt_token_ids) for delta in self._latest.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens()},
        }

    def _cached_tokens(self) -> int:
        return sum(delta.num_cached_tokens for delta in self._latest.values())
