"""Checks messages, and puts them in the form that chat templates expect."""

import reprlib
from collections.abc import Mapping, Sized
from typing import Any, TypeAlias

import msgspec

from camshaft.errors import InvalidRequestError
from camshaft.frontend.requests import checks

Message: TypeAlias = dict[str, Any]

MAX_MESSAGES = 4096
MAX_TOOL_CALLS = 16384  # in a whole conversation
_THOUGHT_FIELDS = "reasoning", "reasoning_content", "thinking"  # each template reads one of them
# Types of parts, in any API, that a text model can't read, and what each is
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    **dict.fromkeys(("document", "file", "input_file"), "file"),
}


def read_messages(given: Any) -> list[Message]:
    messages = checks.items("messages", given, MAX_MESSAGES)
    if not messages:
        raise InvalidRequestError("messages is empty. Give at least one.", "messages")
    lists = (message.get("tool_calls") for message in messages if isinstance(message, Mapping))
    if (total := sum(len(calls) for calls in lists if isinstance(calls, Sized))) > MAX_TOOL_CALLS:
        problem = f"The messages hold {total} tool calls; the limit is {MAX_TOOL_CALLS}."
        raise InvalidRequestError(problem, "messages")
    return list(map(read_message, messages))


def read_message(given: Any) -> Message:
    """A copy, whose content is one string."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        checks.refuse("messages", given, 'a list of {"role": ..., "content": ...}')
    # SDKs send back a message with its unused fields as nulls, and templates ask `in message`.
    message = {name: value for name, value in given.items() if value is not None}
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_text_of_part(part, message["role"] == "tool") for part in content)
    if message["role"] == "tool" and checks.boolean("is_error", message.pop("is_error", False)):
        content = f"Error: {checks.text('content', content)}"  # templates show no such field
    if message["role"] == "assistant":
        content = message.get("refusal", "") if content in (None, "") else content
        if "function_call" in message and not message.get("tool_calls"):
            problem = "An earlier message's function_call is not supported. Use tool_calls."
            raise InvalidRequestError(problem, "messages")
        if thought := next(filter(None, map(message.get, _THOUGHT_FIELDS)), None):
            message |= dict.fromkeys(_THOUGHT_FIELDS, thought)
    if calls := checks.items("tool_calls", message.pop("tool_calls", [])):
        message["tool_calls"] = list(map(_parse_arguments, calls))
    return message | {"content": checks.text("content", content)}


def stand_in_for(part: Any, field: str, is_result: bool) -> str:
    """Refuses a part that isn't text, or returns a placeholder for media in a tool's result.

    The client can't choose what a tool returns, and a refusal would block every later turn too.
    """
    if is_result and isinstance(part, Mapping) and (kind := _MEDIA.get(str(part.get("type")))):
        return f"[{kind} omitted: this model reads only text]"
    if not isinstance(part, Mapping) or "type" not in part:
        checks.refuse(field, part, 'made of parts of type "text"')
    raise InvalidRequestError(
        f"{field} has a part of type {reprlib.repr(part['type'])}, which is not supported. This "
        'server reads "text", and no images, audio or files.',
        field,
    )


def _text_of_part(part: Any, is_result: bool) -> str:
    if not isinstance(part, Mapping) or part.get("type") not in ("text", "refusal"):
        return stand_in_for(part, "messages", is_result)
    return checks.text("content", part.get(part["type"]))


def _parse_arguments(call: Any) -> Any:
    """OpenAI's API has a call's arguments as JSON text, and templates want an object."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if isinstance(call, Mapping) and call.get("type") == "custom":
        checks.refuse("tool_calls", "custom", "of type function")
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        arguments = msgspec.json.decode(function["arguments"] or "{}")
    except (msgspec.DecodeError, ValueError, RecursionError):
        # A streamed call may have broken off. Refusing it would block every later turn.
        arguments = {"invalid_json": function["arguments"]}
    return {**call, "function": {**function, "arguments": arguments}}
