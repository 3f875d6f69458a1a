"""Reads the body of a request for a message. Unknown fields are ignored."""

from typing import Any

from camshaft.frontend.apis.anthropic.reply import MessageReply
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.neutral.conversation import Conversation
from camshaft.frontend.apis.neutral.generation import Context
from camshaft.frontend.apis.neutral.tools import MAX_TOOLS, ToolChoice, describe_tool
from camshaft.frontend.apis.neutral.transcript import Transcript, text_of_parts
from camshaft.frontend.requests import checks
from camshaft.frontend.text.templates.messages import MAX_MESSAGES, refuse_part

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {"container": (), "mcp_servers": ([],)}
_ROLES = "user", "assistant", "system"
_TEXT_BLOCKS = {"text": "text"}
_RESULT_BLOCKS = _TEXT_BLOCKS | {"tool_reference": "tool_name"}
_ANTHROPICS_OWN = "redacted_thinking", "server_tool_use", "_tool_result"  # ends of blocks' types
# Claude Code begins each request with this line. It always differs, so nothing would be cached.
_BILLING_HEADER = "x-anthropic-billing-header:"


def with_common_names(body: Json, served_names: list[str]) -> Json:
    """Puts what decides a request's model, tier and user where the other dialects have it."""
    body = dict(body)
    model = body.get("model")
    if isinstance(model, str) and model.startswith("claude-") and model not in served_names:
        body["model"] = served_names[0] + "".join(model.partition(":")[1:])
    if body.get("service_tier") == "standard_only":
        body["service_tier"] = "auto"
    return {"user": fields.section(body, "metadata").get("user_id")} | body


def read_message_request(body: Json, context: Context) -> MessageReply:
    body = fields.tidy(body, _UNSUPPORTED)
    chat = read_conversation(body)
    given = fields.section(fields.section(body, "output_config"), "format")
    given = given or fields.section(body, "output_format")  # its name while in beta
    name = "output_config.format"
    shape = fields.answer_format(name, given.get("type", "text"), given.get("schema"))
    chat.sampling = fields.sampling(body, shape, name)
    if "stop_sequences" in body:
        chat.sampling["stop"] = checks.items("stop_sequences", body["stop_sequences"])
    if "budget_tokens" in (thinking := fields.section(body, "thinking")):
        chat.sampling["thinking_token_budget"] = fields.count(thinking, "budget_tokens")
    chat.tool_choice = _tool_choice(fields.section(body, "tool_choice"))
    return MessageReply(chat, context)


def read_conversation(body: Json) -> Conversation:
    """As far as it decides the prompt."""
    transcript = Transcript()
    if system := _system_text(body.get("system", "")):
        transcript.add_text("system", system)
    given = fields.objects("messages", fields.required(body, "messages"), MAX_MESSAGES)
    if not given:
        checks.refuse("messages", given, "a list with at least one message")
    for message in given:
        _add_message(transcript, message)
    messages, thinking = transcript.messages(), fields.section(body, "thinking").get("type")
    last = messages[-1] if messages else {}
    return Conversation(
        body=body,
        messages=messages,
        tools=[
            describe_tool(tool.get("name"), tool.get("description"), tool.get("input_schema"))
            for tool in fields.objects("tools", body.get("tools", []), MAX_TOOLS)
            if tool.get("type", "custom") == "custom"  # only Anthropic has the others' schemas
        ],
        continues=last.get("role") == "assistant" and "tool_calls" not in last,
        thinks=None if thinking is None else thinking != "disabled",
    )


def _system_text(given: Any) -> str:
    text = text_of_parts("system", given, _TEXT_BLOCKS)
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_HEADER) else text


def _add_message(transcript: Transcript, message: Json) -> None:
    if (role := message.get("role")) not in _ROLES:
        checks.refuse("role", role, f"one of {', '.join(_ROLES)}")
    if isinstance(content := fields.required(message, "content"), str):
        return transcript.add_text(role, content)
    texts = []
    for block in fields.objects("content", content):
        match kind := fields.text(block, "type"):
            case "text":
                texts.append(fields.text(block, "text"))
            case "thinking" if role == "assistant":
                transcript.add_thought(fields.text(block, "thinking"))
            case "tool_use" if role == "assistant":
                id, name = fields.text(block, "id"), fields.text(block, "name")
                if not isinstance(arguments := block.get("input", {}), dict):
                    checks.refuse("input", arguments, "an object")
                transcript.add_call(id, name, arguments)
            case "tool_result" if role == "user":
                result = text_of_parts("tool_result", block.get("content", ""), _RESULT_BLOCKS)
                transcript.add_result(fields.text(block, "tool_use_id"), result)
            case _ if not kind.endswith(_ANTHROPICS_OWN):
                refuse_part(block, "content")
    if texts:  # after the results, which must follow their calls directly
        transcript.add_text(role, "\n".join(texts))
    return None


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
