"""Shows function tools, custom tools and namespaces to the model, all as plain functions."""

from collections import Counter
from itertools import chain
from typing import NamedTuple

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.neutral.tools import MAX_TOOLS, ToolChoice, describe_tool
from camshaft.frontend.requests import checks

CUSTOM_INPUT = "input"  # a custom tool's raw text is the function's only argument
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string", "description": "The tool's input, as text."}},
    "required": [CUSTOM_INPUT],
    "additionalProperties": False,
}
_CLIENTS_KINDS = "function", "custom"  # only OpenAI can run the others, so they are left out


class Target(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolbox:
    def __init__(self, body: Json, items: list[Json]) -> None:
        self.shown: list[Json] = []
        self._targets: dict[str, Target] = {}  # by the name that the model sees
        holders = [body, *(item for item in items if item.get("type") == "additional_tools")]
        given = (fields.objects("tools", each.get("tools", []), MAX_TOOLS) for each in holders)
        for tool in chain.from_iterable(given):
            if tool.get("type") != "namespace":
                self._add(tool, None, "")
                continue
            preface = fields.text(tool, "description", "")
            for nested in fields.objects("tools", tool.get("tools", []), MAX_TOOLS):
                self._add(nested, fields.text(tool, "name"), preface)
                preface = ""  # once is enough, and it may be long
        # A model may leave the namespace out, which does no harm where the name is unique.
        uses = Counter(target.name for target in self._targets.values())
        self._targets |= {t.name: t for t in self._targets.values() if uses[t.name] == 1}

    def target(self, shown_name: str) -> Target:
        return self._targets.get(shown_name, Target(shown_name))

    def read_choice(self, body: Json) -> ToolChoice:
        several = fields.flag(body, "parallel_tool_calls", default=True)
        match body.get("tool_choice", "auto"):
            case "auto" | "none" | "required" as mode:
                return ToolChoice(mode, None, several)
            case {"type": "function" | "custom"} as named:
                return ToolChoice("required", (self._shown_name_of(named),), allows_several=False)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": allowed}:
                listed = fields.objects("tool_choice", allowed)
                ours = (tool for tool in listed if tool.get("type") in _CLIENTS_KINDS)
                return ToolChoice(mode, tuple(map(self._shown_name_of, ours)), several)
            case other:
                wanted = "none, auto, required, a function or custom tool, or allowed_tools"
                return checks.refuse("tool_choice", other, wanted)

    def _shown_name_of(self, reference: Json) -> str:
        target = self.target(shown_name(fields.text(reference, "name"), reference.get("namespace")))
        return shown_name(target.name, target.namespace)

    def _add(self, tool: Json, namespace: str | None, preface: str) -> None:
        if (kind := tool.get("type", "function")) not in _CLIENTS_KINDS:
            return
        if "name" not in tool:
            checks.refuse("tools", tool, 'made of {"type": "function", "name": ...}')
        target = Target(fields.text(tool, "name"), namespace, is_custom=kind == "custom")
        paragraphs = [preface, fields.text(tool, "description", "")]
        if grammar := fields.text(fields.section(tool, "format"), "definition", ""):
            paragraphs.append(f"The input follows this grammar:\n{grammar}")
        schema = _CUSTOM_SCHEMA if target.is_custom else tool.get("parameters")
        name = shown_name(target.name, namespace)
        self.shown.append(describe_tool(name, "\n\n".join(filter(None, paragraphs)), schema))
        self._targets[name] = target


def shown_name(name: str, namespace: object) -> str:
    return f"{namespace}.{name}" if namespace else name
