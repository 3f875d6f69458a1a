"""Writes a Messages API reply, whole or streamed, and its errors."""

from hashlib import sha256

import msgspec

from camshaft.errors import PromptTooLongError
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.errors import status_and_message
from camshaft.frontend.apis.neutral.content_blocks import ContentBlock, ContentBlockReply
from camshaft.frontend.apis.neutral.generation import Context, Conversation
from camshaft.frontend.outputs import RequestOutput

# The type of each kind of content block's deltas, and the field that holds their text
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def describe_error(error: Exception) -> tuple[int, Json]:
    """Return an error's HTTP status, and the body that Anthropic's clients expect."""
    status, message = status_and_message(error)
    if isinstance(error, PromptTooLongError):  # clients read both numbers, to see how much to cut
        message = (
            f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum. {message}"
        )
    cause = {"type": _ERROR_TYPES.get(status, "invalid_request_error"), "message": message}
    return status, {"type": "error", "error": cause}


class MessageReply(ContentBlockReply):
    call_id_prefix = "toolu"

    def __init__(self, chat: Conversation, context: Context) -> None:
        super().__init__(chat, context)
        self.id = f"msg_{context.request_id}"
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": context.model}

    def failure(self, error: Exception) -> list[Json]:
        return [describe_error(error)[1]]

    def _start_frames(self) -> list[Json]:
        empty: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }
        return [{"type": "message_start", "message": self._head | empty}]

    def _ping_frame(self) -> Json:
        return {"type": "ping"}

    def _open_frames(self, block: ContentBlock) -> list[Json]:
        content = _describe_block(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _delta_frames(self, block: ContentBlock, piece: str) -> list[Json]:
        kind, field = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, field: piece})]

    def _close_frames(self, block: ContentBlock) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "thought":
            return [stop]
        return [_delta(block, {"type": "signature_delta", "signature": _sign(block.text)}), stop]

    def _end_frames(self, last: RequestOutput) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._stop_fields(last), **self._totals([last])},
            {"type": "message_stop"},
        ]

    def _body(self, result: RequestOutput) -> Json:
        content = {"content": list(map(_describe_block, self._blocks))}
        return self._head | content | self._stop_fields(result) | self._totals([result])

    def _stop_fields(self, result: RequestOutput) -> Json:
        [choice] = result.outputs
        reason = "end_turn"
        if choice.finish_reason != "stop":
            length = self.count_prompt_tokens() + len(self._tokens)
            is_full = length >= self.engine.info.max_model_len
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif any(block.kind == "call" for block in self._blocks):
            reason = "tool_use"
        elif isinstance(choice.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Count tokens. `input_tokens` omits cached ones, since clients sum the input counts."""
        return {
            "input_tokens": self.count_prompt_tokens() - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self._tokens),
        }


def _describe_block(block: ContentBlock) -> Json:
    text = block.text
    if block.kind == "thought":
        return {"type": "thinking", "thinking": text, "signature": text and _sign(text)}
    if block.kind == "text":
        return {"type": "text", "text": text}
    arguments = msgspec.Raw(text or "{}")
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _delta(block: ContentBlock, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _sign(thought: str) -> str:
    """Make a signature, since clients drop a thought without one. Nothing ever verifies it."""
    return sha256(thought.encode()).hexdigest()
