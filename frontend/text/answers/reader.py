"""Splits the text of one choice into events: its thought, its text and its tool calls.

A thought can only open an answer. So `ThoughtParser` sees the text first, and `CallParser` gets
what it leaves.
"""

import re
import uuid
from collections.abc import Container, Iterable, Mapping
from itertools import groupby
from typing import Any

from camshaft.frontend.outputs import ChatOutput, CompletionOutput, ToolCall
from camshaft.frontend.requests.prompts import ThoughtState, TokenPrompt
from camshaft.frontend.service.interface import Job
from camshaft.frontend.text.answers.calls import CallParser
from camshaft.frontend.text.answers.cursor import Cursor, Parsing
from camshaft.frontend.text.answers.events import Call, Event, Text, Thought
from camshaft.frontend.text.answers.harmony import HarmonyParser, without_markers
from camshaft.frontend.text.answers.syntaxes import (
    CALL_SYNTAXES,
    HARMONY_THOUGHTS,
    THOUGHT_SYNTAXES,
    ThoughtSyntax,
)

_LINE_BREAKS = re.compile(r"\n*")


class ThoughtParser:
    """Splits the thought that may open an answer from the rest, as the text streams."""

    def __init__(self, syntax: ThoughtSyntax, state: ThoughtState) -> None:
        self._syntax = syntax
        self._cursor = Cursor()
        self._thought: list[str] = []
        self.has_begun = state == "open"
        self.was_left_open = False  # the answer has ended inside the thought
        self.is_over = state == "over"  # all further text is the answer
        self._parsing = self._read_thought()

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns the new text of the thought, and the new text of the answer."""
        if self.is_over:
            return "", text
        self._cursor.extend(text, is_last)
        next(self._parsing, None)
        thought = "".join(self._thought)
        self._thought.clear()
        return thought, self._cursor.take(self._cursor.unread) if self.is_over else ""

    def _read_thought(self) -> Parsing[None]:
        cursor, syntax = self._cursor, self._syntax
        if not self.has_begun and (yield from cursor.is_next(syntax.start)):
            self.has_begun = True
            yield from cursor.space()
            yield from cursor.expect(syntax.start + syntax.label, syntax.start)
        if self.has_begun:
            ends = syntax.padding + syntax.end, syntax.end
            end = yield from cursor.pass_until(ends, self._thought.append)
            self.was_left_open = not cursor.take(len(end))
            yield from cursor.run(_LINE_BREAKS)
        for header in syntax.headers:
            yield from cursor.accept(header)
        self.is_over = True


class AnswerReader:
    """Turns one choice's text into events, as it streams or all at once."""

    def __init__(
        self,
        job: Job,
        schemas: Mapping[str, Any],
        forbidden: Container[str] = (),
        allows_several_calls: bool = True,
        strict: Container[str] = (),
    ) -> None:
        """`job` must already be tokenized. `CallParser` explains the other arguments."""
        assert isinstance(job.prompt, TokenPrompt)
        markup = job.markup
        self._thoughts: ThoughtParser | HarmonyParser | None = None
        self._calls = None
        self._calls_in_thought = None
        state = job.prompt.thought_state or "may_begin"
        if markup.thoughts == HARMONY_THOUGHTS:
            self._thoughts = HarmonyParser(state, strict)
        elif markup.thoughts:
            self._thoughts = ThoughtParser(THOUGHT_SYNTAXES[markup.thoughts], state)
        if markup.calls:
            syntax = CALL_SYNTAXES[markup.calls]
            self._calls = CallParser(syntax, schemas, forbidden, strict)
            with_opener = syntax._replace(may_be_bare=False)
            self._calls_in_thought = CallParser(with_opener, schemas, forbidden)
        self._trailing_calls: list[Call] = []  # the calls with which the thought ends so far
        self._allows_several_calls = allows_several_calls
        self.has_called = False

    def feed(self, text: str, is_last: bool, is_cut: bool = False) -> list[Event]:
        """Returns the new events. `is_cut` means that a limit, not the model, ended the answer."""
        found: list[Event] = []
        if self._thoughts and not self._thoughts.is_over:
            thought, text = self._thoughts.feed(text, is_last)
            found += self._read_thought(self._thoughts, thought, is_cut)
        if self._calls:
            found += self._calls.feed(text, is_last, is_cut)
        elif text:
            found.append(Text(text))
        if isinstance(self._thoughts, HarmonyParser):
            found = [
                Text(without_markers(each.text)) if isinstance(each, Text) else each
                for each in found
            ]
        events = []
        for event in found:
            if not isinstance(event, Call) or self._allows_several_calls or not self.has_called:
                events.append(event)
                self.has_called |= isinstance(event, Call)
        return join_neighbours(events)

    def read(self, choice: CompletionOutput) -> list[Event]:
        """Feeds `choice`, which is a delta of a stream or else the whole answer."""
        return self.feed(choice.text, choice.finished(), choice.finish_reason not in (None, "stop"))

    def _read_thought(
        self, thoughts: ThoughtParser | HarmonyParser, text: str, is_cut: bool
    ) -> list[Event]:
        """Returns a thought's events. A call in it counts only if the answer ends there."""
        if not self._calls_in_thought or isinstance(thoughts, HarmonyParser):
            return [Thought(text)] if text else []
        events: list[Event] = []
        for event in self._calls_in_thought.feed(text, thoughts.is_over, is_cut):
            if isinstance(event, Call):
                self._trailing_calls.append(event)
            else:
                events += (Thought(call.text) for call in self._trailing_calls)
                events.append(Thought(event.text))
                self._trailing_calls = []
        if thoughts.is_over:
            is_meant = thoughts.was_left_open and not is_cut
            events += (call if is_meant else Thought(call.text) for call in self._trailing_calls)
        return events


def join_neighbours(events: Iterable[Event]) -> list[Event]:
    """Merges each run of `Text` or `Thought` events into one."""
    joined: list[Event] = []
    for kind, same_kind in groupby(events, type):
        run = list(same_kind)
        joined += run if isinstance(run[0], Call) else [kind("".join(each.text for each in run))]
    return joined


def new_call_id(prefix: str = "call") -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def schemas_by_name(tools: Any) -> dict[str, Any]:
    return {name: function.get("parameters") for name, function in _functions(tools).items()}


def strict_names(tools: Any) -> set[str]:
    return {name for name, function in _functions(tools).items() if function.get("strict") is True}


def _functions(tools: Any) -> dict[str, Mapping[str, Any]]:
    """Returns the tools' functions by name. OpenAI's wrapper around each is optional."""
    functions = (tool.get("function", tool) for tool in tools or () if isinstance(tool, Mapping))
    return {str(each.get("name")): each for each in functions if isinstance(each, Mapping)}


def parse_output(choice: CompletionOutput, reader: AnswerReader) -> ChatOutput:
    """Splits a finished choice into text, reasoning and tool calls, for `LLM.chat`."""
    parsed = ChatOutput(**{name: getattr(choice, name) for name in choice.__dataclass_fields__})
    parsed.text = ""
    for event in reader.read(choice):
        match event:
            case Text(text):
                parsed.text += text
            case Thought(text):
                parsed.reasoning = text
            case Call(name, arguments):
                parsed.tool_calls.append(ToolCall(new_call_id(), name, arguments))
    return parsed
