"""Presents function tools, custom tools and namespaces to the model, all as plain functions."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from camshaft.errors import InvalidRequestError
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
_CLIENT_TOOL_TYPES = "function", "custom"  # only OpenAI can run the others, so they are skipped
SEARCH_TOOL = "tool_search"  # a third kind that a client may run: it loads further tools
ITEMS_WITH_TOOLS = "additional_tools", "tool_search_output"  # types of input item that add tools
MAX_NAMESPACE_LENGTH = 256  # bounded because each of its tools repeats it


class Target(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    kind: str = "function"


class Toolbox:
    """A request's tools: `shown` for the chat template, and `target` to map calls back."""

    def __init__(self, body: Json, items: list[Json]) -> None:
        # By the name that the model sees. A search may find a tool again, and it is shown once.
        self._targets: dict[str, Target] = {}
        shown: dict[str, Json] = {}
        for holder in [body, *(item for item in items if item.get("type") in ITEMS_WITH_TOOLS)]:
            for target, tool, preface in _tools_in(holder):
                name = shown_name(target.name, target.namespace)
                self._targets[name] = target
                shown[name] = _describe(name, tool, preface)
                if len(shown) > MAX_TOOLS:
                    raise InvalidRequestError(
                        f"With those in namespaces and items, there are over {MAX_TOOLS} tools. "
                        "That is the limit.",
                        "tools",
                    )
        self.shown = list(shown.values())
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
                listed = fields.objects("tool_choice", allowed, MAX_TOOLS)
                ours = (tool for tool in listed if tool.get("type") in _CLIENT_TOOL_TYPES)
                return ToolChoice(mode, tuple(map(self._shown_name_of, ours)), several)
            case other:
                wanted = "none, auto, required, a function or custom tool, or allowed_tools"
                return checks.refuse("tool_choice", other, wanted)

    def _shown_name_of(self, reference: Json) -> str:
        target = self.target(shown_name(fields.text(reference, "name"), reference.get("namespace")))
        return shown_name(target.name, target.namespace)


def tool_names_in(holder: Json) -> list[str]:
    """List the tools that an item adds, without their namespaces."""
    return [target.name for target, _, _ in _tools_in(holder)]


def _tools_in(holder: Json) -> Iterator[tuple[Target, Json, str]]:
    """Yield the client's tools in a body or an item, each with a preface to its description."""
    for declared in fields.objects("tools", holder.get("tools", []), MAX_TOOLS):
        namespace = None
        preface = ""
        tools = [declared]
        if declared.get("type") == "namespace":
            if len(namespace := fields.text(declared, "name")) > MAX_NAMESPACE_LENGTH:
                wanted = f"namespaces whose names have at most {MAX_NAMESPACE_LENGTH} characters"
                checks.refuse("tools", namespace, wanted)
            preface = fields.text(declared, "description", "")
            tools = fields.objects("tools", declared.get("tools", []), MAX_TOOLS)
        for tool in tools:
            if (kind := tool.get("type", "function")) == SEARCH_TOOL:
                if tool.get("execution") == "client":
                    yield Target(SEARCH_TOOL, None, kind), tool, ""
            elif kind in _CLIENT_TOOL_TYPES:
                if "name" not in tool:
                    checks.refuse("tools", tool, 'made of {"type": "function", "name": ...}')
                yield Target(fields.text(tool, "name"), namespace, kind), tool, preface
                preface = ""  # a namespace's description may be long, so it is shown once


def _describe(name: str, tool: Json, preface: str) -> Json:
    paragraphs = [preface, fields.text(tool, "description", "")]
    if grammar := fields.text(fields.section(tool, "format"), "definition", ""):
        paragraphs.append(f"The input follows this grammar:\n{grammar}")
    description = "\n\n".join(filter(None, paragraphs))
    if tool.get("type") == "custom":
        return describe_tool(name, description, _CUSTOM_SCHEMA)
    return describe_tool(name, description, tool.get("parameters"), tool.get("strict"))


def shown_name(name: str, namespace: object) -> str:
    """Return the name under which the model sees a tool."""
    return f"{namespace}.{name}" if namespace else name
