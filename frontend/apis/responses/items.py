"""Turns a request's input items, and the stored ones that it refers to, into chat messages."""

import reprlib
from collections.abc import Mapping
from functools import cache
from itertools import takewhile
from typing import Any

import msgspec

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import MAX_IMAGE_BYTES_IN_BODY, Json, count_image_bytes
from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.neutral.transcript import Transcript, read_parts, text_of_parts
from camshaft.frontend.apis.response_store import StoredResponse
from camshaft.frontend.apis.responses.tools import (
    CUSTOM_INPUT,
    ITEMS_WITH_TOOLS,
    SEARCH_TOOL,
    shown_name,
    tool_names_in,
)
from camshaft.frontend.images.parts import is_image
from camshaft.frontend.requests import checks

MAX_ITEMS = 16384
MAX_RECALLED_BYTES = 16 << 20  # of stored items, besides images, since a few ids can name many
_ROLES = "user", "assistant", "system", "developer"
_TEXT_PARTS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_THOUGHT_PARTS = {"reasoning_text": "text", "summary_text": "text", "text": "text"}
# Items of tools that only OpenAI can run are skipped. Their types end in these.
_HOSTED_TOOL_SUFFIXES = "_call", "_call_output", "_search_output", "mcp_list_tools"
_RESULT_TYPES = "function_call_output", "custom_tool_call_output"


class _HasOutput(msgspec.Struct):
    """Decodes only a stored response's output. The rest repeats the request's tools."""

    output: msgspec.Raw


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Make an id that holds its response's, so that an `item_reference` needs no lookup table."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def referenced_responses(body: Json) -> set[str]:
    """Return the ids of the stored responses that must be fetched before the body is read."""
    given = body.get("input")
    items = given[:MAX_ITEMS] if isinstance(given, list) else []
    ids = {_response_of(item["id"]) for item in items if _is_reference(item)}
    previous = body.get("previous_response_id")
    return ids | {previous} if isinstance(previous, str) else ids


def gather_items(
    body: Json, stored: Mapping[str, StoredResponse], keeps_images: bool = False
) -> list[Json]:
    """Return the whole conversation, with `previous_response_id` and item references resolved."""
    recalled = 0
    image_bytes = 0

    def recall(data: bytes | msgspec.Raw) -> list[Json]:
        nonlocal recalled, image_bytes
        image_bytes += count_image_bytes(bytes(data), MAX_RECALLED_BYTES) if keeps_images else 0
        recalled += len(data)
        if recalled - min(image_bytes, MAX_IMAGE_BYTES_IN_BODY) > MAX_RECALLED_BYTES:
            raise InvalidRequestError(
                f"The stored items that it refers to are over the limit of {MAX_RECALLED_BYTES} "
                "bytes. Send a shorter conversation.",
                "input",
            )
        return msgspec.json.decode(data, type=list[Json])

    @cache
    def outputs_of(response_id: str) -> dict[str, Json]:
        if response_id not in stored:
            return {}
        output = msgspec.json.decode(stored[response_id].response, type=_HasOutput).output
        return {item["id"]: item for item in recall(output)}

    items: list[Any] = []
    if previous := fields.text(body, "previous_response_id", ""):
        if previous not in stored:
            raise not_stored(previous, "previous_response_id")
        if not stored[previous].history:
            problem = f"{previous!r} has not finished, so it can't be continued."
            raise InvalidRequestError(problem, "previous_response_id")
        items = recall(stored[previous].history)
    given = body.get("input", []) if previous else fields.required(body, "input")
    given = [{"role": "user", "content": given}] if isinstance(given, str) else given
    seen: set[str] = set()
    for item in fields.objects("input", given, MAX_ITEMS):
        if item.get("type") in _RESULT_TYPES:
            output = read_parts("input", item.get("output", ""), _TEXT_PARTS, is_result=True)
            if not isinstance(output, str):  # what the model won't see isn't stored
                output = [
                    part
                    if part["type"] == "text" or (keeps_images and is_image(part))
                    else {"type": part["type"]}
                    for part in output
                ]
            items.append(item | {"output": output})
        elif not _is_reference(item):
            items.append(item)
        elif (id := item["id"]) in seen:  # repeats could expand a small body into a huge one
            checks.refuse("input", id, "free of repeated references")
        elif found := outputs_of(_response_of(id)).get(id):
            seen.add(id)
            items.append(found)
        else:
            raise not_stored(id, "input")
    return fields.objects("input", items, MAX_ITEMS)


def not_stored(id: str, field: str | None = None) -> StatusError:
    problem = (
        f"{reprlib.repr(id)} was not found. It may have been made with store=false or another key, "
        "deleted, or dropped for room or for its age. Send the whole conversation as input."
    )
    return StatusError(problem, field, status=404)


def to_messages(instructions: str, items: list[Json]) -> list[Json]:
    transcript = Transcript()
    if instructions:
        transcript.add_text("system", instructions)
    for item in items:
        _add_item(transcript, item)
    if not (messages := transcript.messages()):
        raise InvalidRequestError("input is empty. Give at least one message.", "input")
    return messages


def truncation_points(items: list[Json]) -> list[int]:
    """List the indexes at which a truncated conversation may start, so no result loses its call.

    Those are each user message and, after the last one, each new round of tool calls.
    """
    users = _user_message_indexes(items)
    later = range(max(users, default=0) + 1, len(items))
    return users + [at for at in later if _is_result(items[at - 1]) and not _is_result(items[at])]


def without_items_before(cut: int, items: list[Json]) -> list[Json]:
    """Drop the items before `cut`, except opening instructions, tools and the last user message."""
    opening = list(takewhile(_is_instruction, items[:cut]))
    dropped = items[len(opening) : cut]
    tools = [
        {"type": "additional_tools", "tools": item.get("tools", [])}
        for item in dropped
        if item.get("type") in ITEMS_WITH_TOOLS
    ]
    question = [items[index] for index in _user_message_indexes(items)[-1:] if index < cut]
    return opening + tools + question + items[cut:]


def _user_message_indexes(items: list[Json]) -> list[int]:
    return [index for index, item in enumerate(items) if item.get("role") == "user"]


def _is_instruction(item: Json) -> bool:
    return item.get("role") in ("system", "developer") or item.get("type") == "additional_tools"


def _is_result(item: Json) -> bool:
    return str(item.get("type")).endswith("_output")


def _add_item(transcript: Transcript, item: Json) -> None:
    match kind := fields.text(item, "type", "message"):
        case "message":
            role = checks.one_of("role", item.get("role"), _ROLES)
            content = fields.required(item, "content")
            transcript.add_text(role, read_parts("input", content, _TEXT_PARTS))
        case "reasoning":
            parts = item.get("content") or item.get("summary", [])
            transcript.add_thought(text_of_parts("input", parts, _THOUGHT_PARTS))
        case "function_call" | "custom_tool_call":
            arguments: str | Json = fields.text(item, "arguments", "")
            if kind == "custom_tool_call":
                arguments = {CUSTOM_INPUT: fields.text(item, "input")}
            name = shown_name(fields.text(item, "name"), item.get("namespace"))
            transcript.add_call(fields.text(item, "call_id"), name, arguments)
        case "function_call_output" | "custom_tool_call_output":
            transcript.add_result(fields.text(item, "call_id"), item["output"])
        case "tool_search_call" if item.get("execution") == "client":
            query = item.get("arguments", {})
            transcript.add_call(fields.text(item, "call_id"), SEARCH_TOOL, query)
        case "tool_search_output" if item.get("execution") == "client":
            found = ", ".join(tool_names_in(item)) or "none"
            transcript.add_result(fields.text(item, "call_id"), f"Tools now available: {found}")
        case "additional_tools":
            pass  # templates show all tools in one place
        case _ if not kind.endswith(_HOSTED_TOOL_SUFFIXES):
            problem = f"input has an item of type {reprlib.repr(kind)}, which is not supported."
            raise InvalidRequestError(problem, "input")


def _is_reference(item: Any) -> bool:
    if not isinstance(item, dict) or not isinstance(item.get("id"), str):
        return False
    return item.get("type") == "item_reference" or item.keys() == {"id"}


def _response_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]
