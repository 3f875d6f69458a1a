"""Reads `tools`, `tool_choice` and `response_format`."""

import json
from typing import Any, NamedTuple

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.requests import checks
from camshaft.frontend.text.parsers import TOOL_PARSERS, JsonParser, Parser
from camshaft.protocol.messages import JSON_LAYOUT

MAX_TOOLS = 128


class ToolUse(NamedTuple):
    parser: type[Parser] = Parser
    grammar: str | None = None  # for a call that must be made
    finish_reason: str = "tool_calls"
    allows_several: bool = True


def read_tools(body: Json) -> list[Json]:
    tools = checks.items("tools", body.get("tools", []), MAX_TOOLS)
    for tool in tools:
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or tool.get("type", "function") != "function":
            checks.refuse("tools", tool, 'made of {"type": "function", "function": {...}}')
        name, parameters = function.get("name"), function.get("parameters") or {}
        if not (name and isinstance(name, str) and isinstance(parameters, dict)):
            checks.refuse("tools", function, "functions with a name, and a schema for parameters")
    return tools


def read_tool_use(body: Json, auto_parser: str | None) -> ToolUse:
    functions = [tool["function"] for tool in read_tools(body)]
    choice = body.get("tool_choice", "auto")
    several = checks.boolean("parallel_tool_calls", body.get("parallel_tool_calls", True))
    if choice == "none" or (choice == "auto" and not functions):
        return ToolUse()
    if choice == "auto":
        if not auto_parser:
            raise InvalidRequestError(
                'tool_choice "auto" needs a server started with --enable-auto-tool-choice and '
                '--tool-call-parser. Or use "required", "none" or a named function.',
                "tool_choice",
            )
        return ToolUse(TOOL_PARSERS[auto_parser], allows_several=several)
    if choice == "required" and functions:
        return ToolUse(JsonParser, _call_grammar(functions, several))
    wanted = choice.get("function") if isinstance(choice, dict) else None
    named = [f for f in functions if isinstance(wanted, dict) and f["name"] == wanted.get("name")]
    if not named:
        checks.refuse(
            "tool_choice", choice, "none, auto, or required or one of the request's tools"
        )
    return ToolUse(JsonParser, _call_grammar(named[:1], several=False), finish_reason="stop")


def read_response_format(body: Json) -> Json | None:
    """As the fields of `structured_outputs`."""
    given = body.get("response_format", {"type": "text"})
    kind = given.get("type") if isinstance(given, dict) else None
    if kind == "json_schema" and isinstance(given.get("json_schema"), dict):
        schema = given["json_schema"].get("schema")
        return {"json_object": True} if schema is None else {"json": schema}
    if kind not in ("text", "json_object"):
        checks.refuse("response_format", given, "of type text, json_object or json_schema")
    return {"json_object": True} if kind == "json_object" else None


def _call_grammar(functions: list[Json], several: bool) -> str:
    """In Lark, where each schema stands alone, so that its references still resolve."""
    rules = ['start: call ("; " call)*' if several else "start: call"]
    rules.append("call: " + " | ".join(f"call_{number}" for number in range(len(functions))))
    for number, function in enumerate(functions):
        nothing: dict[str, Any] = {"additionalProperties": False}
        schema = {
            "type": "object",
            **(function.get("parameters") or nothing),
            "x-guidance": JSON_LAYOUT,
        }
        opening = json.dumps(f'{{"name": {json.dumps(function["name"])}, "arguments": ')
        rules.append(f'call_{number}: {opening} arguments_{number} "}}"')
        rules.append(f"arguments_{number}: %json {json.dumps(schema)}")
    return "\n".join(rules)
