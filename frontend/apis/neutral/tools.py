"""Tool definitions, `tool_choice`, and the grammar that forces a tool call."""

import json
from typing import Any, Literal, NamedTuple

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.requests import checks
from camshaft.protocol.messages import JSON_LAYOUT
from camshaft.protocol.schemas import without_idle_keywords

MAX_TOOLS = 1024


class ToolChoice(NamedTuple):
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None  # the tools that may be called, or None for all
    allows_several: bool = True  # OpenAI's `parallel_tool_calls`


def describe_tool(name: Any, description: Any, parameters: Any, strict: Any = False) -> Json:
    """Build a tool definition in the form that chat templates take.

    Some templates fail without a description or parameters, so both get defaults. The calls of a
    `strict` tool are constrained to its schema.
    """
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    if strict is not None and strict is not False:
        function["strict"] = strict
    return check_tool({"type": "function", "function": function})


def check_tool(tool: Any) -> Json:
    function = tool.get("function") if isinstance(tool, dict) else None
    if not isinstance(function, dict) or tool.get("type", "function") != "function":
        checks.refuse("tools", tool, 'made of {"type": "function", "function": {...}}')
    name, parameters = function.get("name"), function.get("parameters") or {}
    if not (name and isinstance(name, str) and isinstance(parameters, dict)):
        checks.refuse("tools", function, "functions with a name, and a schema for parameters")
    if not isinstance(strict := function.get("strict"), bool | None):
        checks.refuse("tools", strict, "functions whose `strict` is true or false")
    return dict(tool)


def required_call_grammar(schemas: dict[str, Any], allows_several: bool) -> str:
    """Write the Lark grammar of an answer that must call one of these tools.

    Each schema gets a rule of its own, so that its `$ref`s still resolve.
    """
    rules = ['start: call ("; " call)*' if allows_several else "start: call"]
    rules.append("call: " + " | ".join(f"call_{number}" for number in range(len(schemas))))
    for number, (name, parameters) in enumerate(schemas.items()):
        given = without_idle_keywords(parameters) or {"additionalProperties": False}
        schema = {"type": "object", **given, "x-guidance": JSON_LAYOUT}
        opening = json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ')
        rules.append(f'call_{number}: {opening} arguments_{number} "}}"')
        rules.append(f"arguments_{number}: %json {json.dumps(schema)}")
    return "\n".join(rules)
