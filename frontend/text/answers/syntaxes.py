"""How each family of models marks its thoughts and spells its tool calls."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from camshaft.frontend.requests.prompts import Markup, ThoughtState

NAME = re.compile(r"[\w.:/-]*")  # a tool's name, where it has no quotes
ARGUMENTS_KEYS = "arguments", "parameters"
# How a call in JSON begins if it has no opener. Python and llguidance both read this regex.
BEFORE_BARE_NAME = r'\s*(\[\s*)?\{\s*("type":\s*"function",\s*)?"name":\s*'


class ThoughtSyntax(NamedTuple):
    start: str
    end: str
    label: str = ""  # follows `start`, and isn't part of the thought
    padding: str = ""  # precedes `end`, and isn't part of the thought either
    # In Harmony, these introduce the speaker and then the answer. See `harmony.py`.
    headers: tuple[str, ...] = ()

    def state_after(self, prompt: str, begun_answer: str = "") -> ThoughtState:
        """Returns whether the prompt leaves the model before, inside or after its thought.

        `begun_answer` is the end of the prompt, if the model is to continue a message.
        """
        begun_answer = begun_answer.strip()
        if self.end in begun_answer:
            return "over"
        before = prompt.rstrip().removesuffix(begun_answer).rstrip()
        is_opened = before.removesuffix(self.label.strip()).endswith(self.start)
        if is_opened or begun_answer.startswith(self.start):
            return "open"
        may_begin = not begun_answer and before.endswith(self.headers[:1] or "")
        return "may_begin" if may_begin else "over"


class JsonCalls(NamedTuple):
    """Calls like `{"name": "f", "arguments": {"a": 1}}`: alone, in a row or in a list."""

    arguments_key: str = "arguments"  # the model's preferred key. Either is read


class NamedCall(NamedTuple):
    """A call written as the tool's name, and then its arguments as an object."""

    before_name: str = ""
    before_id: str = ""  # some models make up an id for the call, which is dropped
    before_arguments: str = ""
    fillers: tuple[str, ...] = ()  # any of these may follow the name, in this order


class XmlCall:
    """A call like `<function=f><parameter=a>1</parameter></function>`, with untyped values."""

    START = "<function="
    END = "</function>"
    PARAMETER_START = "<parameter="
    PARAMETER_END = "</parameter>"
    INNER_TAGS = PARAMETER_START, PARAMETER_END


class PythonCalls:
    """Calls like `[f(a=1), g()]`."""


Spelling = JsonCalls | NamedCall | XmlCall | PythonCalls


class CallSyntax(NamedTuple):
    """How a model writes tool calls: an opener, a call in one of `spellings`, and a closer."""

    spellings: tuple[Spelling, ...]  # tried in order on what follows an opener
    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    may_be_bare: bool = False  # an answer may begin with a call that has no opener
    quote: str = ""  # marks a string that has no escapes
    end_of_turn: str = ""  # the model writes it to ask for the results
    inner_markers: tuple[
        str, ...
    ] = ()  # control tokens that are only a part of an opener or filler

    @property
    def markers(self) -> list[str]:
        """The strings that must stay in the text, even as control tokens, for calls to be found."""
        named = (
            part for each in self.spellings if isinstance(each, NamedCall) for part in each[:3]
        )
        return list(
            filter(None, [*self.openers, *self.closers, self.quote, *named, *self.inner_markers])
        )

    @property
    def bare_starts(self) -> tuple[str, ...]:
        """The strings that begin a call even without an opener, anywhere in an answer."""
        return tuple(each.START for each in self.spellings if isinstance(each, XmlCall))

    def openings(self, tool_names: Iterable[str]) -> list[str]:
        """Returns the prefixes that commit an answer to being a call."""
        names = tool_names if self.may_be_bare else ()
        if isinstance(self.spellings[0], PythonCalls):
            return [*self.openers, *(f"[{name}" for name in names)]
        if self.inner_markers:  # with the name, since that may be one token with the dot before it
            return [opener + name for name in tool_names for opener in self.openers]
        # With the comma, since a quote and a comma are often one token.
        return [*self.openers, *(f'{{"name": {json.dumps(name)},' for name in names)]


_THINK = ThoughtSyntax("<think>", "</think>")
HARMONY_THOUGHTS = "openai_gptoss"
HARMONY_CALLS = "openai"
HARMONY_MARKERS = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"

# The names are those of vLLM's parsers.
THOUGHT_SYNTAXES = {
    "qwen3": _THINK,
    "deepseek_r1": _THINK,
    "gemma4": ThoughtSyntax("<|channel>", "<channel|>", label="thought\n", padding="\n"),
    "mistral": ThoughtSyntax("[THINK]", "[/THINK]"),
    HARMONY_THOUGHTS: ThoughtSyntax(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        headers=("<|start|>assistant", "<|channel|>final<|message|>"),
    ),
}

_QWEN_XML = CallSyntax((XmlCall(),), ("<tool_call>",), ("</tool_call>",))
PLAIN_JSON = "plain_json"  # what a grammar makes any model write when a call is required

CALL_SYNTAXES = {
    "hermes": CallSyntax((JsonCalls(),), ("<tool_call>",), ("</tool_call>",)),
    "qwen3_xml": _QWEN_XML,
    "qwen3_coder": _QWEN_XML,
    "mistral": CallSyntax(
        (JsonCalls(), NamedCall(before_id="[CALL_ID]", before_arguments="[ARGS]")),
        ("[TOOL_CALLS]",),
    ),
    "gemma4": CallSyntax(
        (NamedCall(before_name="call:"),),
        ("<|tool_call>",),
        ("<tool_call|>",),
        quote='<|"|>',
        end_of_turn="<|tool_response>",
    ),
    "llama3_json": CallSyntax((JsonCalls("parameters"),), ("<|python_tag|>",), may_be_bare=True),
    "granite": CallSyntax((JsonCalls(),), ("<|tool_call|>", "<tool_call>"), may_be_bare=True),
    "pythonic": CallSyntax(
        (PythonCalls(),),
        ("<|tool_call_start|>", "<|python_start|>"),
        ("<|tool_call_end|>", "<|python_end|>"),
        may_be_bare=True,
    ),
    HARMONY_CALLS: CallSyntax(
        (
            NamedCall(
                before_arguments="<|message|>",
                fillers=("<|channel|>commentary", " ", "<|constrain|>", "json"),
            ),
        ),
        (
            "<|start|>assistant to=functions.",
            "<|start|>assistant<|channel|>commentary to=functions.",
        ),
        end_of_turn="<|call|>",
        inner_markers=HARMONY_MARKERS,
    ),
    PLAIN_JSON: CallSyntax((JsonCalls(),), may_be_bare=True),
}


def markers_of(markup: Markup) -> list[str]:
    """Returns the strings that may be control tokens, and that this markup's parsers must see."""
    thoughts: tuple[str, ...] = THOUGHT_SYNTAXES[markup.thoughts][:2] if markup.thoughts else ()
    if markup.thoughts == HARMONY_THOUGHTS:
        thoughts = HARMONY_MARKERS
    return [*thoughts, *(CALL_SYNTAXES[markup.calls].markers if markup.calls else ())]
