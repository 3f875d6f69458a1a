"""Turns the text of one choice into events."""

import uuid
from collections.abc import Container, Mapping
from typing import Any

from camshaft.frontend.outputs import ChatOutput, CompletionOutput, ToolCall
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.service.interface import Job
from camshaft.frontend.text.answers.calls import CallParser
from camshaft.frontend.text.answers.events import (
    CallArguments,
    CallBegun,
    CallEnded,
    Event,
    Text,
    Thought,
    broken_calls_as_text,
    join_neighbours,
)
from camshaft.frontend.text.answers.syntaxes import CALL_SYNTAXES, THOUGHT_SYNTAXES
from camshaft.frontend.text.answers.thoughts import ThoughtParser


class AnswerReader:
    def __init__(
        self,
        job: Job,
        schemas: Mapping[str, Any],
        forbidden: Container[str] = (),
        allows_several_calls: bool = True,
    ) -> None:
        """`job` must have been checked, so that its prompt is tokens."""
        assert isinstance(job.prompt, TokenPrompt)
        markup, self._thoughts, self._calls = job.markup, None, None
        if markup.thoughts:
            syntax = THOUGHT_SYNTAXES[markup.thoughts]
            self._thoughts = ThoughtParser(syntax, job.prompt.thought_state or "may_begin")
        if markup.calls:
            self._calls = CallParser(CALL_SYNTAXES[markup.calls], schemas, forbidden)
        self._allows_several_calls = allows_several_calls
        self.has_called = False  # a call has been read to its end

    def feed(self, text: str, is_last: bool) -> list[Event]:
        events: list[Event] = []
        if self._thoughts:
            thought, text = self._thoughts.feed(text, is_last)
            events += [Thought(thought)] if thought else []
        if not self._calls:
            return [*events, Text(text)] if text else events
        for event in self._calls.feed(text, is_last):
            if isinstance(event, Text) or self._allows_several_calls or not self.has_called:
                events.append(event)
                self.has_called |= isinstance(event, CallEnded) and event.broken_text is None
        return join_neighbours(events)

    def read(self, choice: CompletionOutput, is_streamed: bool) -> list[Event]:
        """`choice` is a delta of a stream, or else the whole answer."""
        events = self.feed(choice.text, choice.finished())
        return events if is_streamed else broken_calls_as_text(events)


def new_call_id(prefix: str = "call") -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def schemas_by_name(tools: Any) -> dict[str, Any]:
    """Of tools as chat templates take them, with or without the wrapper of OpenAI's format."""
    functions = (tool.get("function", tool) for tool in tools or () if isinstance(tool, Mapping))
    return {
        str(function.get("name")): function.get("parameters")
        for function in functions
        if isinstance(function, Mapping)
    }


def parse_output(choice: CompletionOutput, reader: AnswerReader) -> ChatOutput:
    """For `LLM.chat`."""
    parsed = ChatOutput(**{name: getattr(choice, name) for name in choice.__dataclass_fields__})
    parsed.text = ""
    for event in reader.read(choice, is_streamed=False):
        match event:
            case Text(text):
                parsed.text += text
            case Thought(text):
                parsed.reasoning = text
            case CallBegun(name):
                parsed.tool_calls.append(ToolCall(new_call_id(), name, ""))
            case CallArguments(json):
                parsed.tool_calls[-1].arguments += json
    return parsed
