"""Writes a response, and the events of its stream."""

import json
import time
import uuid
from itertools import count

import msgspec

from camshaft.errors import PromptTooLongError
from camshaft.frontend.apis.bodies import Json, encode
from camshaft.frontend.apis.neutral.blocks import Block, BlockReply
from camshaft.frontend.apis.neutral.generation import Context, Conversation
from camshaft.frontend.apis.openai import reply as openai_reply
from camshaft.frontend.apis.response_store import StoredResponse
from camshaft.frontend.apis.responses.items import item_id
from camshaft.frontend.apis.responses.tools import CUSTOM_INPUT, SEARCH_TOOL, Toolbox
from camshaft.frontend.outputs import RequestOutput

# Fields of the request that a response repeats, with their defaults
_REPEATED: Json = {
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
# For each type of item: its id's prefix, the name of its events, and its field for the whole text
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", "arguments"),  # it has no events but those of any item
}
_CALL_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    SEARCH_TOOL: "tool_search_call",
}
_ERROR_CODES = {401: "invalid_api_key", 404: "not_found", 500: "server_error", 503: "server_error"}


def describe_error(error: Exception) -> tuple[int, Json]:
    status, body = openai_reply.describe_error(error)
    is_overflow = isinstance(error, PromptTooLongError)
    body["error"]["code"] = "context_length_exceeded" if is_overflow else _ERROR_CODES.get(status)
    return status, body


class ResponseReply(BlockReply):
    def __init__(
        self, chat: Conversation, context: Context, toolbox: Toolbox, history: list[Json] | None
    ) -> None:
        """`history` is None if the response isn't to be stored."""
        super().__init__(chat, context)
        self.id = f"resp_{uuid.uuid4().hex}"  # never the client's own, which may not be unique
        self._toolbox, self._history = toolbox, history
        self._stored: StoredResponse | None = None
        self._numbers = count()
        self._response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "temperature": self.request.params.temperature,
            "top_p": self.request.params.top_p,
            **{name: chat.body.get(name, default) for name, default in _REPEATED.items()},
        }

    def take_stored(self) -> StoredResponse | None:
        stored, self._stored = self._stored, None
        return stored

    def failure(self, error: Exception) -> list[Json]:
        """Codex reads the first event. The openai SDK raises on the second."""
        cause = describe_error(error)[1]["error"]
        failed = self._response | {"status": "failed", "error": cause}
        return [
            *self._start_once(),
            self._event("response.failed", response=failed),
            self._event("error", **cause | {"type": "error", "error": cause}),
        ]

    def _start(self) -> list[Json]:
        return [self._event("response.created", response=self._response), self._ping()]

    def _ping(self) -> Json:
        return self._event("response.in_progress", response=self._response)

    def _opened(self, block: Block) -> list[Json]:
        item = self._item(block, is_done=False)
        events = [self._event("response.output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._inner_event("content_part.added", block, part=self._part(block)))
        return events

    def _grow(self, piece: str) -> list[Json]:
        if self._open and self._type(self._open) == "tool_search_call":
            self._open.pieces.append(piece)
            return []
        return super()._grow(piece)

    def _grown(self, block: Block, piece: str) -> Json:
        return self._inner_event(f"{_ITEMS[self._type(block)][1]}.delta", block, delta=piece)

    def _closed(self, block: Block) -> list[Json]:
        _, name, field = _ITEMS[self._type(block)]
        events = [self._inner_event(f"{name}.done", block, **{field: block.text})] if name else []
        if block.kind != "call":
            events.append(self._inner_event("content_part.done", block, part=self._part(block)))
        item = self._item(block, is_done=True)
        return [
            *events,
            self._event("response.output_item.done", output_index=block.index, item=item),
        ]

    def _end(self, last: RequestOutput) -> list[Json]:
        response = self._body(last)
        return [self._event(f"response.{response['status']}", response=response)]

    def _body(self, result: RequestOutput) -> Json:
        output = [self._item(block, is_done=True) for block in self._blocks]
        response = self._response | {
            "status": "completed",
            "output": output,
            "usage": self._usage(),
            "metrics": self._metrics([result]),
        }
        if result.outputs[0].finish_reason != "stop":
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._history is not None:
            self._stored = StoredResponse(self.id, encode(response), encode(self._history + output))
        return response

    def _input_of(self, arguments: str, call: Block) -> str:
        """A custom tool takes raw text: its one argument, under whatever name the model gave it."""
        if self._type(call) != "custom_tool_call":
            return arguments
        given = json.loads(arguments)
        text = next(iter(given.values())) if len(given) == 1 else given.get(CUSTOM_INPUT)
        return text if isinstance(text, str) else arguments

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "reasoning" if block.kind == "thought" else "message"
        return _CALL_TYPES[self._toolbox.target(block.name).kind]

    def _id(self, block: Block) -> str:
        return item_id(_ITEMS[self._type(block)][0], self.id, block.index)

    def _item(self, block: Block, is_done: bool) -> Json:
        kind, ending = self._type(block), "completed" if block.is_whole else "incomplete"
        item = {"id": self._id(block), "type": kind, "status": ending if is_done else "in_progress"}
        if kind == "tool_search_call":
            arguments = msgspec.Raw(block.text or "{}")
            return item | {"call_id": block.call_id, "execution": "client", "arguments": arguments}
        if block.kind == "call":
            name, namespace, _ = self._toolbox.target(block.name)
            call = item | {"call_id": block.call_id, "name": name, _ITEMS[kind][2]: block.text}
            return call | {"namespace": namespace} if namespace else call
        own: Json = {"summary": []} if block.kind == "thought" else {"role": "assistant"}
        return item | own | {"content": [self._part(block)] if is_done else []}

    def _part(self, block: Block) -> Json:
        if block.kind == "thought":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}

    def _inner_event(self, name: str, block: Block, **more: object) -> Json:
        """An event about what is inside an item."""
        if block.kind != "call":
            more["content_index"] = 0
        if name.startswith("output_text"):
            more["logprobs"] = []
        return self._event(
            f"response.{name}", item_id=self._id(block), output_index=block.index, **more
        )

    def _event(self, kind: str, /, **more: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **more}

    def _usage(self) -> Json:
        prompt, output = self._count_prompt_tokens(), len(self._tokens)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": self._count_thought_tokens()},
            "total_tokens": prompt + output,
        }
