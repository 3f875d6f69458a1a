"""Finds out what a chat template can do, by rendering small conversations with it."""

import json
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from camshaft.frontend.text.answers.calls import CallParser
from camshaft.frontend.text.answers.events import Call
from camshaft.frontend.text.answers.syntaxes import CALL_SYNTAXES, THOUGHT_SYNTAXES
from camshaft.frontend.text.templates.messages import Message, Traits

Render = Callable[[dict[str, Any], list[Message]], str]  # takes variables and messages

_NAME = "probe_tool"
_ARGUMENTS = {"probe_key": "probe value"}
_SCHEMA = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "any"}},
    "required": ["probe_key"],
}
_TOOL = {"name": _NAME, "description": "probe description", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _TOOL}]
_QUESTION = {"role": "user", "content": "probe question"}
_ANSWER = {"role": "assistant", "content": "probe answer"}
_RULE = "probe rule"
_RESULT = "probe result"
_LONG_ID = "call_0123456789abcdef"
_SHORT_ID = "012345678"


class ContentForm(NamedTuple):
    needs_parts: bool  # the template shows nothing of a message whose content is a string
    shows_images: bool  # it writes the model's placeholder for a part of type "image"


def find_content_form(render: Render, placeholder: str) -> ContentForm:
    def shows(wanted: str, content: Any) -> bool:
        try:
            text = render({}, [_QUESTION | {"content": content}])
        except Exception:
            return False
        return wanted in text and "'type'" not in text  # which would be the list, printed

    question = _QUESTION["content"]
    text_part = {"type": "text", "text": question}
    return ContentForm(
        needs_parts=not shows(question, question) and shows(question, [text_part]),
        shows_images=bool(placeholder) and shows(placeholder, [{"type": "image"}, text_part]),
    )


def find_traits(source: str, render: Render, added_tokens: Container[str]) -> Traits:
    def text_of(*messages: Message, tools: list[Any] | None = None) -> str:
        try:
            return render({"tools": tools, "add_generation_prompt": True}, list(messages))
        except Exception:  # a template refuses what it can't show by raising
            return ""

    def tool_turn(*ids: str, result_role: str = "tool") -> list[Message]:
        calls = [
            {"id": id, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
            for id in ids
        ]
        call = {"role": "assistant", "content": "", "tool_calls": calls}
        results = [{"role": result_role, "tool_call_id": id, "content": _RESULT} for id in ids]
        return [_QUESTION, call, *results]

    system, developer = ({"role": role, "content": _RULE} for role in ("system", "developer"))
    first_system = {"role": "system", "content": "probe opening"}
    around_system = {
        None: ([], [_QUESTION]),
        "system": ([first_system], [_QUESTION]),
        "user": ([_QUESTION], []),
        "assistant": ([_QUESTION, _ANSWER], [_QUESTION]),
        "tool": (tool_turn(_SHORT_ID), []),
    }

    def shows_system_between(before: list[Message], after: list[Message]) -> bool:
        text = text_of(*before, system, *after)
        return _RULE in (text.partition(before[-1]["content"])[2] if before else text)

    opening = text_of(_QUESTION, tools=_TOOLS)
    turn = text_of(*tool_turn(_SHORT_ID), tools=_TOOLS)
    shows_results = _RESULT in turn
    turn = turn or text_of(*tool_turn(_SHORT_ID, result_role="user"), tools=_TOOLS)
    shows_calls = _ARGUMENTS["probe_key"] in turn
    two_calls = text_of(*tool_turn(_SHORT_ID, _SHORT_ID[::-1]), tools=_TOOLS)
    return Traits(
        knows_developer="developer" in source and _RULE in text_of(developer, _QUESTION),
        system_may_follow=frozenset(
            role for role, around in around_system.items() if shows_system_between(*around)
        ),
        takes_repeated_user=bool(text_of(_QUESTION, _QUESTION)),
        takes_user_after_result=bool(text_of(*tool_turn(_SHORT_ID), _QUESTION, tools=_TOOLS)),
        shows_tools=_NAME in opening,
        shows_calls=shows_calls,
        takes_several_calls=not shows_results
        or (two_calls.count(_RESULT) == 2 and two_calls.count(_ARGUMENTS["probe_key"]) != 1),
        shows_results=shows_results,
        needs_short_ids=shows_results and not text_of(*tool_turn(_LONG_ID), tools=_TOOLS),
        call_syntax=(
            _syntax_that_reads(turn, opening)
            if shows_calls
            else _syntax_that_is_mentioned(source, added_tokens)
        ),
    )


def find_thought_syntax(source: str, added_tokens: Container[str]) -> str:
    for place in (source, added_tokens):
        for name, syntax in THOUGHT_SYNTAXES.items():
            is_harmony = "<|channel|>" in place  # other formats have its `<|end|>` too
            if syntax.end in place and (is_harmony or not syntax.headers):
                return name
    return "qwen3"


def _syntax_that_reads(turn: str, opening: str) -> str | None:
    """Finds the syntax whose parser reads the probe call back from the rendered turn.

    A template writes an earlier call just as the model was trained to.
    """
    texts = turn.removeprefix(opening), turn.rpartition(_QUESTION["content"])[2]
    expected = Call(_NAME, json.dumps(_ARGUMENTS))
    for name, syntax in CALL_SYNTAXES.items():
        for text in texts:
            if expected in CallParser(syntax, {_NAME: _SCHEMA}).feed(text, is_last=True):
                return name
    return None


def _syntax_that_is_mentioned(source: str, added_tokens: Container[str]) -> str | None:
    """Guesses the syntax from its markers, for a template that doesn't render earlier calls."""
    if "<function=" in source:  # its opener is the same as Hermes'
        return "qwen3_xml"
    for place in (source, added_tokens):
        for name, syntax in CALL_SYNTAXES.items():
            if syntax.openers and syntax.openers[0] in place:
                return name
    return None
