"""Writes a Responses API reply, whole or streamed, and its errors."""

import json
import time
import uuid
from collections.abc import Iterator
from hashlib import sha256
from itertools import count
from typing import NamedTuple

import msgspec

from camshaft.errors import PromptTooLongError
from camshaft.frontend.apis.bodies import Json, encode
from camshaft.frontend.apis.neutral.content_blocks import ContentBlock, ContentBlockReply
from camshaft.frontend.apis.neutral.generation import Context, Conversation
from camshaft.frontend.apis.openai import reply as openai_reply
from camshaft.frontend.apis.response_store import StoredResponse
from camshaft.frontend.apis.responses.items import item_id
from camshaft.frontend.apis.responses.tools import CUSTOM_INPUT, SEARCH_TOOL, Toolbox
from camshaft.frontend.outputs import RequestOutput

# Fields of the request that a response repeats, with their defaults
_ECHOED_FIELDS: Json = {
    "background": False,
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
_ERROR_CODES = {401: "invalid_api_key", 404: "not_found", 500: "server_error", 503: "server_error"}


class _ItemType(NamedTuple):
    """How one type of output item is written."""

    name: str
    id_prefix: str
    event: str | None  # names the `.delta` and `.done` events of its text, if it has any
    text_field: str


_REASONING = _ItemType("reasoning", "rs", "reasoning_text", "text")
_MESSAGE = _ItemType("message", "msg", "output_text", "text")
_CALL_TYPES = {  # by the kind of tool
    "function": _ItemType("function_call", "fc", "function_call_arguments", "arguments"),
    "custom": _ItemType("custom_tool_call", "ctc", "custom_tool_call_input", "input"),
    SEARCH_TOOL: _ItemType("tool_search_call", "tsc", None, "arguments"),
}


def describe_error(error: Exception) -> tuple[int, Json]:
    """Return an error's HTTP status, and OpenAI's usual body with a word as its `code`."""
    status, body = openai_reply.describe_error(error)
    is_overflow = isinstance(error, PromptTooLongError)
    body["error"]["code"] = "context_length_exceeded" if is_overflow else _ERROR_CODES.get(status)
    return status, body


def failure_frames(response: Json, error: Exception, numbers: Iterator[int]) -> list[Json]:
    """Report the error twice: Codex reads `response.failed`, and the SDK raises on `error`."""
    cause = describe_error(error)[1]["error"]
    failed = response | {"status": "failed", "error": cause}
    return [
        {"type": "response.failed", "sequence_number": next(numbers), "response": failed},
        cause | {"type": "error", "sequence_number": next(numbers), "error": cause},
    ]


class ResponseReply(ContentBlockReply):
    def __init__(
        self, chat: Conversation, context: Context, toolbox: Toolbox, history: list[Json] | None
    ) -> None:
        """`history` holds the input items to store with the response, or is None to store none."""
        super().__init__(chat, context)
        self.id = f"resp_{uuid.uuid4().hex}"  # never the client's own, which may not be unique
        self.is_background = chat.body.get("background", False)
        self._toolbox = toolbox
        self.history = history
        self._stored: StoredResponse | None = None
        self._sequence_numbers = count()
        self._response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "temperature": self.params.temperature,
            "top_p": self.params.top_p,
            **{name: chat.body.get(name, default) for name, default in _ECHOED_FIELDS.items()},
        }

    def take_stored(self) -> StoredResponse | None:
        stored, self._stored = self._stored, None
        return stored

    def failure(self, error: Exception) -> list[Json]:
        return self._start_once() + failure_frames(self._response, error, self._sequence_numbers)

    def queued_frames(self) -> list[Json]:
        """Return the frames that begin a background response's stream, before it runs."""
        queued = self._response | {"status": "queued"}
        return [self._event(f"response.{name}", response=queued) for name in ("created", "queued")]

    def take_over(self, queued: Json) -> None:
        """Become the response that another reply to the same request has announced."""
        self.id = queued["id"]
        self._response = queued | {"status": "in_progress"}

    def _start_frames(self) -> list[Json]:
        if self.is_background:
            return [self._ping_frame()]
        return [self._event("response.created", response=self._response), self._ping_frame()]

    def _ping_frame(self) -> Json:
        return self._event("response.in_progress", response=self._response)

    def _open_frames(self, block: ContentBlock) -> list[Json]:
        item = self._item(block, is_done=False)
        events = [self._event("response.output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._inner_event("content_part.added", block, part=self._part(block)))
        return events

    def _delta_frames(self, block: ContentBlock, piece: str) -> list[Json]:
        name = self._type(block).event
        return [self._inner_event(f"{name}.delta", block, delta=piece)] if name else []

    def _close_frames(self, block: ContentBlock) -> list[Json]:
        events = []
        kind = self._type(block)
        if kind.event:
            text = {kind.text_field: block.text}
            events.append(self._inner_event(f"{kind.event}.done", block, **text))
        if block.kind != "call":
            events.append(self._inner_event("content_part.done", block, part=self._part(block)))
        item = self._item(block, is_done=True)
        events.append(self._event("response.output_item.done", output_index=block.index, item=item))
        return events

    def _end_frames(self, last: RequestOutput) -> list[Json]:
        response = self._body(last)
        return [self._event(f"response.{response['status']}", response=response)]

    def _body(self, result: RequestOutput) -> Json:
        output = [self._item(block, is_done=True) for block in self._blocks]
        response = self._response | self._totals([result])
        response.update(status="completed", output=output)
        if result.outputs[0].finish_reason != "stop":
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self.history is not None:
            history = encode(self.history + output)
            previous = response["previous_response_id"] or ""
            self._stored = StoredResponse(self.id, encode(response), history, previous)
        return response

    def _new_call_id(self) -> str:
        """Derive it from the response's id, so that a resumed response has the same."""
        return "call_" + sha256(f"{self.id} {len(self._blocks)}".encode()).hexdigest()[:24]

    def _call_input(self, arguments: str, call: ContentBlock) -> str:
        """Unwrap a custom tool's raw text: its one argument, whatever name the model gave it."""
        if self._type(call).name != "custom_tool_call":
            return arguments
        given = json.loads(arguments)
        text = next(iter(given.values())) if len(given) == 1 else given.get(CUSTOM_INPUT)
        return text if isinstance(text, str) else arguments

    def _type(self, block: ContentBlock) -> _ItemType:
        if block.kind != "call":
            return _REASONING if block.kind == "thought" else _MESSAGE
        return _CALL_TYPES[self._toolbox.target(block.name).kind]

    def _id(self, block: ContentBlock) -> str:
        return item_id(self._type(block).id_prefix, self.id, block.index)

    def _item(self, block: ContentBlock, is_done: bool) -> Json:
        kind = self._type(block)
        item = {"id": self._id(block), "type": kind.name, "status": "in_progress"}
        if is_done:
            item["status"] = "completed" if block.is_complete else "incomplete"
        if kind.name == "tool_search_call":
            arguments = msgspec.Raw(block.text or "{}")
            return item | {"call_id": block.call_id, "execution": "client", "arguments": arguments}
        if block.kind == "call":
            name, namespace, _ = self._toolbox.target(block.name)
            call = item | {"call_id": block.call_id, "name": name, kind.text_field: block.text}
            return call | {"namespace": namespace} if namespace else call
        own: Json = {"summary": []} if block.kind == "thought" else {"role": "assistant"}
        return item | own | {"content": [self._part(block)] if is_done else []}

    def _part(self, block: ContentBlock) -> Json:
        if block.kind == "thought":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}

    def _inner_event(self, name: str, block: ContentBlock, **more: object) -> Json:
        """Build an event about an item's contents, rather than the item as a whole."""
        if block.kind != "call":
            more["content_index"] = 0
        if name.startswith("output_text"):
            more["logprobs"] = []
        return self._event(
            f"response.{name}", item_id=self._id(block), output_index=block.index, **more
        )

    def _event(self, kind: str, /, **more: object) -> Json:
        return {"type": kind, "sequence_number": next(self._sequence_numbers), **more}

    def _usage(self) -> Json:
        prompt = self.count_prompt_tokens()
        output = len(self._tokens)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": self._count_thought_tokens()},
            "total_tokens": prompt + output,
        }
