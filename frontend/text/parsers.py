"""Finds reasoning and tool calls in an answer as it streams, alike however its text is cut.

A call is given out whole, once it is known to be one. Text that only looked like one is content.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from camshaft.frontend.text.tokenizer import THINK_END, THINK_START

_CALL_START, _CALL_END = "<tool_call>", "</tool_call>"
_CALL_ENDS = re.compile(_CALL_END)
_PYTHON_TAG = "<|python_tag|>"
_BETWEEN_CALLS = re.compile(r"[\s;,]*")


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass
class Parsed:
    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Parser:
    """The base class, which passes all text on as content."""

    def feed(self, text: str, is_last: bool) -> Parsed:
        return Parsed(text)


class HermesParser(Parser):
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>, anywhere in the text."""

    def __init__(self) -> None:
        self._held, self._follows_call = "", False
        self._searched = 0  # in the call that is held: no end tag before this closes it

    def feed(self, text: str, is_last: bool) -> Parsed:
        parsed, self._held = Parsed(), self._held + text
        while True:
            if self._follows_call:
                self._held = self._held.lstrip()
                self._follows_call = not self._held
            start = self._held.find(_CALL_START)
            cut = start if start >= 0 else _start_of_partial(self._held, _CALL_START)
            before = self._held[:cut].rstrip()  # white space goes with a call that follows
            parsed.content, self._held = parsed.content + before, self._held[len(before) :]
            if start < 0 or not (call := self._take_call(is_last)):
                break
            parsed.calls.append(call)
        if is_last:
            parsed.content += self._held
        return parsed

    def _take_call(self, is_last: bool) -> ToolCall | None:
        inside = self._held.partition(_CALL_START)[2]
        # The end tag may also stand inside a string, and a model may leave out the last one.
        ends = [match.start() for match in _CALL_ENDS.finditer(inside, self._searched)]
        self._searched = max(len(inside) - len(_CALL_END) + 1, 0)
        if is_last:
            ends.append(len(inside))
        for end in ends:
            if len(calls := _read_calls(inside[:end])) == 1:
                self._held, self._follows_call = inside[end + len(_CALL_END) :], True
                self._searched = 0
                return calls[0]
        return None


class JsonParser(Parser):
    """An answer that is nothing but {"name": ..., "parameters": ...}, once or more."""

    def __init__(self) -> None:
        self._held: str | None = ""  # None once the answer is known to be content

    def feed(self, text: str, is_last: bool) -> Parsed:
        if self._held is None:
            return Parsed(text)
        self._held = text = self._held + text
        body = text.lstrip().removeprefix(_PYTHON_TAG).lstrip()
        if not is_last and (body[:1] in ("", "{") or _PYTHON_TAG.startswith(text.lstrip())):
            return Parsed()
        self._held, calls = None, _read_calls(body) if is_last else []
        return Parsed(calls=calls) if calls else Parsed(text)


class ThinkingParser(Parser):
    """<think>...</think> at the start. The prompt may have opened it. The rest goes to `then`."""

    def __init__(self, then: Parser, has_begun: bool) -> None:
        self._then, self._held = then, ""
        self._state = "thought" if has_begun else "start"

    def feed(self, text: str, is_last: bool) -> Parsed:
        text, reasoning, self._held = self._held + text, "", ""
        if self._state == "start":
            if text.lstrip().startswith(THINK_START):
                self._state, text = "thought", text.lstrip().removeprefix(THINK_START)
            elif THINK_START.startswith(text.lstrip()) and not is_last:
                self._held, text = text, ""
            else:
                self._state = "answer"
        if self._state == "thought":
            reasoning, found, text = text.partition(THINK_END)
            if found:
                self._state = "gap"
            elif not is_last:
                cut = _start_of_partial(reasoning, THINK_END)
                reasoning, self._held = reasoning[:cut], reasoning[cut:]
        if self._state == "gap" and (text := text.lstrip("\n")):
            self._state = "answer"
        parsed = self._then.feed(text, is_last)
        parsed.reasoning = reasoning
        return parsed


TOOL_PARSERS: dict[str, type[Parser]] = {"hermes": HermesParser, "llama3_json": JsonParser}


def _start_of_partial(text: str, tag: str) -> int:
    """Where the longest tail of `text` begins that could still grow into `tag`; else its end."""
    start = text.find(tag[0], max(len(text) - len(tag) + 1, 0))
    while start >= 0 and not tag.startswith(text[start:]):
        start = text.find(tag[0], start + 1)
    return start if start >= 0 else len(text)


def _read_calls(text: str) -> list[ToolCall]:
    """The calls in `text`. Empty unless the whole text consists of calls."""
    calls, decode, rest = [], json.JSONDecoder().raw_decode, text.strip()
    while rest:
        try:
            value, end = decode(rest)
            calls.append(_to_call(value))
        except (ValueError, RecursionError):
            return []
        rest = _BETWEEN_CALLS.sub("", rest[end:], count=1)
    return calls


def _to_call(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("no name")
    arguments = value.get("arguments", value.get("parameters", {} if len(value) == 1 else None))
    if not isinstance(arguments, dict):
        raise ValueError("no arguments")
    call = ToolCall(value["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # an escape may have spelt a lone surrogate
    return call
