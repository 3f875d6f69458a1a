"""Results, shaped as vLLM's are."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str


TokenLogprobs = dict[int, Logprob]  # one position: its own token first, then the likeliest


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
    """An answer whose thought and tool calls have been taken out of its `text`."""

    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def to_message(self) -> dict[str, Any]:
        """The assistant's message, for the conversation's next turn."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message


@dataclass(slots=True)
class RequestMetrics:
    """Times count from submission. They are None until the thing has happened."""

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
    """Add a later delta to `total`, which shares no list with it afterwards."""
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
        choice.finish_reason, choice.stop_reason = new.finish_reason, new.stop_reason
    if len(choices) > len(total.outputs):
        total.outputs = [choices[index] for index in sorted(choices)]
    if delta.prompt_logprobs is not None:
        total.prompt_logprobs = delta.prompt_logprobs
    total.finished, total.metrics = delta.finished, delta.metrics
    total.num_cached_tokens = delta.num_cached_tokens


def accumulate(earlier: RequestOutput | None, delta: RequestOutput) -> RequestOutput:
    """A new result that holds both, and leaves both as they are."""
    total = replace(delta, outputs=[])
    for part in (earlier, delta):
        if part:
            merge_delta(total, part)
    return total


def split_delta(delta: RequestOutput, most_tokens: int) -> Iterator[RequestOutput]:
    """Deltas of at most so many tokens with logprobs each, which merge into `delta` again."""
    if sum(len(choice.logprobs or ()) for choice in delta.outputs) <= most_tokens:
        yield delta
        return
    piece = replace(delta, finished=False)
    for choice in delta.outputs:
        for start in range(0, len(choice.token_ids) or 1, most_tokens):
            span = slice(start, start + most_tokens)
            part = replace(choice, token_ids=choice.token_ids[span])
            part.logprobs = choice.logprobs and choice.logprobs[span]
            if span.stop < len(choice.token_ids):  # the text and the ending go with the last part
                part.text, part.finish_reason, part.stop_reason = "", None, None
            elif choice is delta.outputs[-1]:
                piece.finished = delta.finished
            yield replace(piece, outputs=[part])
            piece.prompt_logprobs = None
