"""Turns the text of one choice into events."""

import uuid
from collections.abc import Container, Mapping
from typing import Any

from camshaft.frontend.outputs import ChatOutput, CompletionOutput, ToolCall
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.service.interface import Job
from camshaft.frontend.text.answers.calls import CallParser
from camshaft.frontend.text.answers.events import Call, Event, Text, Thought, join_neighbours
from camshaft.frontend.text.answers.syntaxes import CALL_SYNTAXES, THOUGHT_SYNTAXES
from camshaft.frontend.text.answers.thoughts import ThoughtParser


class AnswerReader:
    def __init__(
        self,
        job: Job,
        schemas: Mapping[str, Any],
        forbidden: Container[str] = (),
        allows_several_calls: bool = True,
        strict: Container[str] = (),
    ) -> None:
        """`job` must have been checked, so that its prompt is tokens."""
        assert isinstance(job.prompt, TokenPrompt)
        markup, self._thoughts, self._calls, self._calls_in_thought = job.markup, None, None, None
        if markup.thoughts:
            state = job.prompt.thought_state or "may_begin"
            self._thoughts = ThoughtParser(THOUGHT_SYNTAXES[markup.thoughts], state)
        if markup.calls:
            syntax = CALL_SYNTAXES[markup.calls]
            self._calls = CallParser(syntax, schemas, forbidden, strict)
            self._calls_in_thought = CallParser(
                syntax._replace(may_be_bare=False), schemas, forbidden
            )
        self._undecided: list[Call] = []  # the calls with which the thought ends so far
        self._allows_several_calls = allows_several_calls
        self.has_called = False

    def feed(self, text: str, is_last: bool, is_cut: bool = False) -> list[Event]:
        """`is_cut` means that the answer ends here although the model had more to say."""
        found: list[Event] = []
        if self._thoughts and not self._thoughts.is_over:
            thought, text = self._thoughts.feed(text, is_last)
            found += self._read_thought(self._thoughts, thought, is_cut)
        if self._calls:
            found += self._calls.feed(text, is_last, is_cut)
        elif text:
            found.append(Text(text))
        events = []
        for event in found:
            if not isinstance(event, Call) or self._allows_several_calls or not self.has_called:
                events.append(event)
                self.has_called |= isinstance(event, Call)
        return join_neighbours(events)

    def read(self, choice: CompletionOutput) -> list[Event]:
        """`choice` is a delta of a stream, or else the whole answer."""
        return self.feed(choice.text, choice.finished(), choice.finish_reason not in (None, "stop"))

    def _read_thought(self, thoughts: ThoughtParser, text: str, is_cut: bool) -> list[Event]:
        """A call in a thought is only thought of, unless the model ends its answer there."""
        if not self._calls_in_thought:
            return [Thought(text)] if text else []
        events: list[Event] = []
        for event in self._calls_in_thought.feed(text, thoughts.is_over, is_cut):
            if isinstance(event, Call):
                self._undecided.append(event)
            else:
                events += [*(Thought(call.text) for call in self._undecided), Thought(event.text)]
                self._undecided = []
        if thoughts.is_over:
            is_meant = thoughts.was_left_open and not is_cut
            events += (call if is_meant else Thought(call.text) for call in self._undecided)
        return events


def new_call_id(prefix: str = "call") -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def schemas_by_name(tools: Any) -> dict[str, Any]:
    return {name: function.get("parameters") for name, function in _functions(tools).items()}


def strict_names(tools: Any) -> set[str]:
    return {name for name, function in _functions(tools).items() if function.get("strict") is True}


def _functions(tools: Any) -> dict[str, Mapping[str, Any]]:
    """Takes tools as chat templates do, with or without the wrapper of OpenAI's format."""
    functions = (tool.get("function", tool) for tool in tools or () if isinstance(tool, Mapping))
    return {str(each.get("name")): each for each in functions if isinstance(each, Mapping)}


def parse_output(choice: CompletionOutput, reader: AnswerReader) -> ChatOutput:
    """For `LLM.chat`."""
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
