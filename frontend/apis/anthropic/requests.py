"""Reads the body of a Messages API request. Unknown fields are ignored."""

import json
from typing import Any

from camshaft.frontend.apis.anthropic.reply import MessageReply
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.neutral.generation import Context, Conversation
from camshaft.frontend.apis.neutral.tools import MAX_TOOLS, ToolChoice, describe_tool
from camshaft.frontend.apis.neutral.transcript import (
    Content,
    Transcript,
    join_content,
    read_media,
    text_of_parts,
)
from camshaft.frontend.requests import checks
from camshaft.frontend.text.templates.messages import MAX_MESSAGES

_UNSUPPORTED: fields.Unsupported = {
    "compaction": (),
    "container": (),
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"}, {"type": "enabled"}),  # but not with a token
    "thread": ({"type": "create"},),  # the next turn would rely on history that isn't kept
}
_ROLES = "user", "assistant", "system"
_TEXT_BLOCKS = {"text": "text"}
# Content blocks that only Anthropic's servers write and read are skipped. Their types end in these.
_SERVER_ONLY_SUFFIXES = "redacted_thinking", "server_tool_use", "_tool_result", "fallback"
# Claude Code begins its system prompt with this line. It differs in each request, which would
# defeat the prefix cache, so it is removed.
_BILLING_HEADER = "x-anthropic-billing-header:"


def with_common_names(body: Json, served_names: list[str]) -> Json:
    """Rewrite the model, service tier and user to the names and values of the other dialects."""
    body = dict(body)
    model = body.get("model")
    if isinstance(model, str) and model.startswith("claude-") and model not in served_names:
        body["model"] = "".join(served_names[:1]) + "".join(model.partition(":")[1:])
    if body.get("service_tier") == "standard_only":
        body["service_tier"] = "auto"
    return {"user": fields.section(body, "metadata").get("user_id")} | body


def read_message_request(body: Json, context: Context) -> MessageReply:
    body = fields.normalize(body, _UNSUPPORTED)
    chat = read_conversation(body)
    for name in ("output_config", "output_format"):
        fields.section(body, name)  # refuses what isn't an object, which `sampling` would ignore
    chat.sampling = fields.sampling(body)
    if "stop_sequences" in body:
        chat.sampling["stop"] = checks.items("stop_sequences", body["stop_sequences"])
    if "budget_tokens" in (thinking := fields.section(body, "thinking")):
        chat.sampling["thinking_token_budget"] = fields.count(thinking, "budget_tokens")
    chat.tool_choice = _tool_choice(fields.section(body, "tool_choice"))
    return MessageReply(chat, context)


def read_conversation(body: Json) -> Conversation:
    """Read only the fields that decide the prompt, which is all that counting tokens needs."""
    transcript = Transcript()
    if system := _system_text(body.get("system", "")):
        transcript.add_text("system", system)
    given = fields.objects("messages", fields.required(body, "messages"), MAX_MESSAGES)
    if not given:
        checks.refuse("messages", given, "a list with at least one message")
    tools = _Tools(fields.objects("tools", body.get("tools", []), MAX_TOOLS))
    last_user = max((n for n, each in enumerate(given) if each.get("role") == "user"), default=0)
    for index, message in enumerate(given):
        is_cleared = message.get("clear_at") == "next_user_message" and index < last_user
        _add_message(Transcript() if is_cleared else transcript, tools, message)
    messages = transcript.messages()
    thinking = fields.section(body, "thinking").get("type")
    last = messages[-1] if messages else {}
    return Conversation(
        body=body,
        messages=messages,
        tools=tools.describe(),
        continue_final_message=last.get("role") == "assistant" and "tool_calls" not in last,
        enable_thinking=None if thinking is None else thinking != "disabled",
    )


def _system_text(given: Any) -> str:
    text = text_of_parts("system", given, _TEXT_BLOCKS)
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_HEADER) else text


class _Tools:
    """The client's tools, which content blocks in the conversation may add and remove.

    Templates show all tools in one place, so one that is added later is shown from the start.
    """

    def __init__(self, declared: list[Json]) -> None:
        self._defined: dict[str, Json] = {}
        self._removed: set[str] = set()
        for tool in declared:
            self._define(tool)

    def change(self, block: Json) -> str | None:
        """Apply a `tool_addition` or `tool_removal`, and return a notice of it for the model."""
        tool = fields.section(block, "tool")
        if (kind := fields.text(tool, "type")) == "tool_definition":
            name = self._define(fields.section(tool, "definition"))
        else:
            name = fields.text(tool, "name") if kind == "tool_reference" else None
        if name is None:
            return None
        if block["type"] == "tool_removal":
            self._removed.add(name)
            return f"The tool {name} is no longer available."
        self._removed.discard(name)
        return f"The tool {name} is now available."

    def describe(self) -> list[Json]:
        offered = (tool for name, tool in self._defined.items() if name not in self._removed)
        return list(map(_describe_tool, checks.items("tools", offered, MAX_TOOLS)))

    def _define(self, tool: Json) -> str | None:
        if tool.get("type", "custom") != "custom":
            return None  # only Anthropic has the schemas of its own tools
        name = fields.text(tool, "name")
        self._defined[name] = tool
        return name


def _describe_tool(tool: Json) -> Json:
    description = fields.text(tool, "description", "")
    if examples := tool.get("input_examples"):
        description += f"\n\nExamples of input: {json.dumps(examples, ensure_ascii=False)}"
    return describe_tool(tool["name"], description, tool.get("input_schema"), tool.get("strict"))


def _add_message(transcript: Transcript, tools: _Tools, message: Json) -> None:
    """Add a message to the transcript, and apply its additions and removals to `tools`."""
    role = checks.one_of("role", message.get("role"), _ROLES)
    # A system message may hold nothing but settings.
    content = (
        message.get("content", []) if role == "system" else fields.required(message, "content")
    )
    if isinstance(content, str):
        transcript.add_text(role, content)
        return
    texts: list[Content] = []
    for block in fields.objects("content", content):
        match kind := fields.text(block, "type"):
            case "thinking" if role == "assistant":
                transcript.add_thought(fields.text(block, "thinking"))
            case "tool_use" if role == "assistant":
                id = fields.text(block, "id")
                name = fields.text(block, "name")
                transcript.add_call(id, name, checks.json_object("input", block.get("input", {})))
            case "tool_result" if role == "user":
                _add_result(transcript, block)
            case "tool_addition" | "tool_removal":
                if notice := tools.change(block):
                    texts.append(notice)
            case _ if not kind.endswith(_SERVER_ONLY_SUFFIXES):
                texts.append(_read_block(block, is_result=False))
    if texts:  # after the results, which must follow their calls directly
        transcript.add_text(role, join_content(texts))


def _add_result(transcript: Transcript, block: Json) -> None:
    text = _read_blocks(block.get("content", ""), is_result=True)
    status = block.get("status")
    transcript.add_result(
        fields.text(block, "tool_use_id"),
        join_content(["Still running:", text], " ") if status == "running" else text,
        is_error=fields.flag(block, "is_error") or status == "failed",
    )


def _read_blocks(content: Any, is_result: bool) -> Content:
    if isinstance(content, str):
        return content
    return join_content(_read_block(each, is_result) for each in fields.objects("content", content))


def _read_block(block: Json, is_result: bool) -> Content:
    match block:
        case {"type": "text"}:
            return fields.text(block, "text")
        case {"type": "tool_reference"}:
            return fields.text(block, "tool_name")
        case {"type": "search_result"}:
            headings = "title", "source"
            content = fields.required(block, "content")
        case {"type": "document", "source": {"type": "text", "data": content}}:
            headings = "title", "context"
        case {"type": "document", "source": {"type": "content", "content": content}}:
            headings = "title", "context"
        case _:
            return read_media(block, "content", is_result)
    lines = [f"{name.title()}: {fields.text(block, name)}" for name in headings if name in block]
    tag = block["type"]
    return join_content([f"<{tag}>", *lines, _read_blocks(content, is_result), f"</{tag}>"])


def _tool_choice(given: Json) -> ToolChoice:
    several = not fields.flag(given, "disable_parallel_tool_use")
    match given.get("type", "auto"):
        case "auto" | "none" as mode:
            return ToolChoice(mode, None, several)
        case "any":
            return ToolChoice("required", None, several)
        case "tool":
            return ToolChoice("required", (fields.text(given, "name"),), allows_several=False)
        case _:
            return checks.refuse("tool_choice", given, "of type auto, none, any or tool")
