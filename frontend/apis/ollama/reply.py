"""Writes Ollama's replies, whole or as a stream of JSON lines, and its errors."""

import time
from abc import abstractmethod
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.errors import status_and_message
from camshaft.frontend.apis.neutral.content_blocks import ContentBlock, ContentBlockReply, Kind
from camshaft.frontend.apis.neutral.generation import Context, Conversation, make_jobs
from camshaft.frontend.outputs import RequestOutput
from camshaft.frontend.requests.prompts import TextPrompt
from camshaft.frontend.service.interface import Job
from camshaft.frontend.text.answers.events import Event, Text


def describe_error(error: Exception) -> tuple[int, Json]:
    status, message = status_and_message(error)
    return status, {"error": message}


def write_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def describe_load(route: str, model: str, reason: str) -> Json:
    """Write the reply to an empty request, which loads or unloads its model."""
    if "embed" in route:
        return {"model": model, "embeddings": [], "embedding": []}
    content = (ChatReply if route == "/api/chat" else GenerateReply).content("", "", [])
    head = {"model": model, "created_at": write_time(time.time())}
    return head | content | {"done": True, "done_reason": reason}


@dataclass(kw_only=True)
class RawPrompt(Conversation):
    """A request whose prompt goes to the model as it is, and whose answer isn't parsed."""

    prompt: TextPrompt = field(init=False)

    def to_job(self, context: Context) -> Job:
        longest = context.engine.info.sampling_defaults.get("max_tokens")
        sampling = {"max_tokens": longest, **self.sampling}
        return make_jobs(self.body, [self.prompt], sampling, context)[0]


class _OllamaReply(ContentBlockReply):
    framing = "lines"

    def __init__(self, chat: Conversation, context: Context) -> None:
        super().__init__(chat, context)
        self.id = f"ollama-{context.request_id}"
        self._model = context.model

    @staticmethod
    @abstractmethod
    def content(text: str, thought: str, calls: list[Json]) -> Json: ...

    def failure(self, error: Exception) -> list[Json]:
        return [describe_error(error)[1]]

    def _start_frames(self) -> list[Json]:
        return []

    def _ping_frame(self) -> Json:
        return self._frame()

    def _open_frames(self, block: ContentBlock) -> list[Json]:
        return []

    def _delta_frames(self, block: ContentBlock, piece: str) -> list[Json]:
        if block.kind == "call":  # it comes in one piece
            return [self._frame(calls=[self._describe_call(block)])]
        return [self._frame(thought=piece) if block.kind == "thought" else self._frame(piece)]

    def _close_frames(self, block: ContentBlock) -> list[Json]:
        return []

    def _end_frames(self, last: RequestOutput) -> list[Json]:
        return [self._frame() | self._ending(last)]

    def _body(self, result: RequestOutput) -> Json:
        def text_of(kind: Kind) -> str:
            return "".join(block.text for block in self._blocks if block.kind == kind)

        calls = [self._describe_call(block) for block in self._blocks if block.kind == "call"]
        return self._frame(text_of("text"), text_of("thought"), calls) | self._ending(result)

    def _write_event(self, event: Event) -> list[Json]:
        """An infill may be nothing but white space, which other answers drop."""
        if isinstance(self.conversation, RawPrompt) and isinstance(event, Text):
            return ([] if self._open_block else self._open("text")) + self._append(event.text)
        return super()._write_event(event)

    def _frame(self, text: str = "", thought: str = "", calls: list[Json] | None = None) -> Json:
        head = {"model": self._model, "created_at": write_time(time.time())}
        return head | self.content(text, thought, calls or []) | {"done": False}

    def _describe_call(self, call: ContentBlock) -> Json:
        index = sum(block.kind == "call" for block in self._blocks[: call.index])
        function = {"index": index, "name": call.name, "arguments": msgspec.Raw(call.text or "{}")}
        return {"id": call.call_id, "function": function}

    def _ending(self, result: RequestOutput) -> Json:
        """Ollama's time for loading is here the whole wait, for memory, the model and a slot."""
        times = result.metrics
        queued, first, total = (
            int(1e9 * (seconds or 0))
            for seconds in (times.queue_seconds, times.first_token_seconds, times.total_seconds)
        )
        return self._usage() | {
            "done": True,
            "done_reason": "stop" if result.outputs[0].finish_reason == "stop" else "length",
            "total_duration": total,
            "load_duration": queued,
            "prompt_eval_duration": max(first - queued, 1),  # clients divide by these two
            "eval_duration": max(total - first, 1),
        }

    def _usage(self) -> Json:
        return {"prompt_eval_count": self.count_prompt_tokens(), "eval_count": len(self._tokens)}


class ChatReply(_OllamaReply):
    @staticmethod
    def content(text: str, thought: str, calls: list[Json]) -> Json:
        more = {"thinking": thought, "tool_calls": calls}
        message = {name: value for name, value in more.items() if value}
        return {"message": {"role": "assistant", "content": text, **message}}


class GenerateReply(_OllamaReply):
    @staticmethod
    def content(text: str, thought: str, calls: list[Json]) -> Json:
        return {"response": text, "thinking": thought} if thought else {"response": text}
