"""The result classes, which follow vLLM's, and the merging and splitting of streamed deltas."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str


TokenLogprobs = dict[int, Logprob]  # at one position: the actual token, then the likeliest


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: str | None = None  # "stop", "length" or "abort"
    stop_reason: int | str | None = None  # the stop string or stop token; None for EOS

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(slots=True)
class ChatOutput(CompletionOutput):
    """A chat's answer, with its reasoning and tool calls parsed out of `text`."""

    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def to_message(self) -> dict[str, Any]:
        """Return the assistant's message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            described = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(described)
        return message


@dataclass(slots=True)
class RequestMetrics:
    """A request's timings and counts. Each time counts from submission, and is None until known."""

    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    total_seconds: float | None = None
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # the first token has none
    finished: bool = False
    num_cached_tokens: int = 0
    metrics: RequestMetrics = field(default_factory=RequestMetrics)


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class ScoringRequestOutput:
    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


def merge_delta(total: RequestOutput, delta: RequestOutput) -> None:
    """Append a later delta to `total`, in place. The two don't share their choices' lists."""
    choices = {choice.index: choice for choice in total.outputs}
    for new in delta.outputs:
        choice = choices.setdefault(new.index, CompletionOutput(new.index))
        # CPython grows a string in place only through its sole reference, in a local variable.
        # `choice.text += ...` would copy the whole answer for every token.
        text, choice.text = choice.text, ""
        text += new.text
        choice.text = text
        choice.token_ids += new.token_ids
        if new.logprobs is not None:
            choice.logprobs = choice.logprobs or []
            choice.logprobs += new.logprobs
        choice.cumulative_logprob = new.cumulative_logprob
        choice.finish_reason = new.finish_reason
        choice.stop_reason = new.stop_reason
    if len(choices) > len(total.outputs):
        total.outputs = [choices[index] for index in sorted(choices)]
    if delta.prompt_logprobs is not None:
        total.prompt_logprobs = delta.prompt_logprobs
    total.finished = delta.finished
    total.metrics = delta.metrics
    total.num_cached_tokens = delta.num_cached_tokens


def accumulate(earlier: RequestOutput | None, delta: RequestOutput) -> RequestOutput:
    """Return `earlier` and `delta` merged into a new result, without changing either."""
    total = replace(delta, outputs=[])
    for part in (earlier, delta):
        if part:
            merge_delta(total, part)
    return total


def split_delta(delta: RequestOutput, max_tokens: int) -> Iterator[RequestOutput]:
    """Split a delta into pieces that each hold the logprobs of at most `max_tokens` tokens."""
    if sum(len(choice.logprobs or ()) for choice in delta.outputs) <= max_tokens:
        yield delta
        return
    piece = replace(delta, finished=False)
    for choice in delta.outputs:
        for start in range(0, len(choice.token_ids) or 1, max_tokens):
            span = slice(start, start + max_tokens)
            part = replace(choice, token_ids=choice.token_ids[span])
            part.logprobs = choice.logprobs and choice.logprobs[span]
            if span.stop < len(choice.token_ids):  # the text and the ending go with the last part
                part = replace(part, text="", finish_reason=None, stop_reason=None)
            elif choice is delta.outputs[-1]:
                piece.finished = delta.finished
            yield replace(piece, outputs=[part])
            piece.prompt_logprobs = None
