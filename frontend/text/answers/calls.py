"""Finds tool calls in an answer, and passes their arguments on as they come.

A call is announced once its name and the start of its arguments have been read. Until then nothing
is given out, so text that only looked like a call comes as text.
"""

import re
from collections.abc import Container, Mapping
from typing import Any

from camshaft.frontend.text.answers.cursor import Cursor, MismatchError, Parsing
from camshaft.frontend.text.answers.events import CallArguments, CallBegun, CallEnded, Event, Text
from camshaft.frontend.text.answers.syntaxes import (
    CallSyntax,
    JsonCalls,
    NamedCall,
    PythonCalls,
    Spelling,
    XmlCall,
)
from camshaft.frontend.text.answers.values import Values, read_whole_value
from camshaft.frontend.text.answers.xml_arguments import read_xml_arguments

_NAME = re.compile(r"[\w.:/-]*")
_BETWEEN_CALLS = re.compile(r"[\s;,]*")
_ARGUMENTS_KEYS = "arguments", "parameters"


class CallParser:
    def __init__(
        self, syntax: CallSyntax, schemas: Mapping[str, Any], forbidden: Container[str] = ()
    ) -> None:
        """`schemas` has each tool's parameters, by its name. A `forbidden` tool's call is text."""
        self._syntax, self._schemas, self._forbidden = syntax, schemas, forbidden
        self._cursor = Cursor()
        self._values = Values(self._cursor, syntax.quote)
        self._events: list[Event] = []
        self._spaces: list[str] = []  # white space at the end of the text. A call would drop it
        self._dropped_spaces = ""  # those before the latest call
        self._calls_begun = 0
        self._is_in_call = self._is_bare = False
        self._parsing = self._read_answer()

    def feed(self, text: str, is_last: bool) -> list[Event]:
        self._cursor.extend(text, is_last)
        next(self._parsing, None)
        events, self._events = self._events, []
        return events

    def _read_answer(self) -> Parsing[None]:
        cursor = self._cursor
        if self._syntax.may_be_bare:
            self._give_text((yield from cursor.space()))
            yield from self._try_calls(opener="")
        while opener := (yield from cursor.pass_until(self._syntax.openers, self._give_text)):
            if not (yield from self._try_calls(opener)):
                self._give_text(cursor.take(len(opener)))
        if spaces := "".join(self._spaces):
            self._events.append(Text(spaces))

    def _give_text(self, text: str) -> None:
        if visible := text.rstrip():
            self._events.append(Text("".join(self._spaces) + visible))
            self._spaces = []
        self._spaces.append(text[len(visible) :])

    def _try_calls(self, opener: str) -> Parsing[bool]:
        """Reads the calls that begin here. If there are none, it leaves the cursor where it was."""
        cursor, before, self._is_bare = self._cursor, self._calls_begun, not opener
        for spelling in self._syntax.spellings:
            cursor.mark()
            cursor.take(len(opener))
            try:
                yield from cursor.space()
                yield from self._read_calls(spelling)
            except MismatchError:
                if self._is_in_call:
                    yield from self._give_up_call()
                else:
                    cursor.rewind()  # to the opener, or to the end of the last call
            if self._calls_begun > before:
                yield from cursor.space()
                yield from cursor.accept(*self._syntax.closers)
                yield from cursor.space()
                return True
        return False

    def _begin_call(self, name: str) -> None:
        self._check_name(name)
        self._calls_begun, self._is_in_call = self._calls_begun + 1, True
        self._dropped_spaces, self._spaces = "".join(self._spaces), []
        self._events.append(CallBegun(name))

    def _check_name(self, name: str) -> None:
        """Behind an opener even an unknown name is a call, so that the client can say so."""
        if not name or name in self._forbidden or (self._is_bare and name not in self._schemas):
            raise MismatchError

    def _write(self, piece: CallArguments) -> None:
        self._events.append(piece)

    def _end_call(self) -> None:
        self._is_in_call = False
        self._events.append(CallEnded())
        self._cursor.mark()

    def _give_up_call(self) -> Parsing[None]:
        cursor, syntax = self._cursor, self._syntax
        yield from cursor.pass_until(syntax.closers + syntax.openers, lambda skipped: None)
        yield from cursor.accept(*syntax.closers)
        self._is_in_call = False
        self._events.append(CallEnded(broken_text=self._dropped_spaces + cursor.since_mark()))

    def _read_calls(self, spelling: Spelling) -> Parsing[None]:
        match spelling:
            case JsonCalls():
                return self._read_json_calls()
            case NamedCall():
                return self._read_named_call(spelling)
            case XmlCall():
                return self._read_xml_calls(spelling)
            case PythonCalls():
                return self._read_python_calls(spelling)

    def _read_json_calls(self) -> Parsing[None]:
        cursor = self._cursor
        is_list = yield from cursor.accept("[")
        yield from cursor.space()
        while True:
            yield from self._read_json_call()
            cursor.mark()
            yield from cursor.run(_BETWEEN_CALLS)
            if (yield from cursor.peek()) != "{":
                break
        if is_list:
            yield from cursor.accept("]")

    def _read_json_call(self) -> Parsing[None]:
        values, keys, name, before = self._values, list[str](), "", self._calls_begun
        early: list[CallArguments] = []  # arguments that come before the name
        yield from self._cursor.expect("{")
        while (yield from values.has_more("}", is_first=not keys)):
            keys.append(key := (yield from values.key(":")))
            is_read = self._calls_begun > before  # what follows the arguments is dropped
            if key == "name" and not is_read:
                self._check_name(name := (yield from values.string()) or "")
            elif key in _ARGUMENTS_KEYS and not is_read:
                yield from self._read_json_arguments(name, early)
            elif self._is_bare and not is_read and key not in ("type", "id"):
                raise MismatchError  # an answer in JSON, which should stream
            else:
                yield from values.value(lambda dropped: None)
        if self._calls_begun == before:
            if not early and set(keys) - {"name", "type", "id"}:
                raise MismatchError
            self._begin_call(name)
            self._events += early or [CallArguments("{}")]
            self._end_call()

    def _read_json_arguments(self, name: str, early: list[CallArguments]) -> Parsing[None]:
        """Until the name is known, they go to `early`."""
        in_string = yield from self._values.string()
        if in_string is None:
            yield from self._cursor.expect("{")
        elif not (in_string := read_whole_value(in_string.strip() or "{}") or "").startswith("{"):
            raise MismatchError
        if name:
            self._begin_call(name)
        early.clear()
        write = self._write if name else early.append
        if in_string is None:
            yield from self._values.members(write, ":", "}")
        else:
            write(CallArguments(in_string))
        if name:
            self._end_call()

    def _read_named_call(self, spelling: NamedCall) -> Parsing[None]:
        cursor = self._cursor
        if spelling.before_name:
            yield from cursor.expect(spelling.before_name)
        name = yield from cursor.run(_NAME)
        if (yield from cursor.accept(spelling.before_id)):
            yield from cursor.run(_NAME)
        if (yield from cursor.accept(spelling.before_arguments)):
            yield from cursor.space()
        yield from cursor.expect("{")
        self._begin_call(name)
        yield from self._values.members(self._write, ":", "}")
        self._end_call()

    def _read_xml_calls(self, tags: XmlCall) -> Parsing[None]:
        cursor = self._cursor
        while True:  # until what follows is no further call
            yield from cursor.space()
            yield from cursor.expect(f"<{tags.function}=")
            name = yield from cursor.run(_NAME)
            yield from cursor.expect(">")
            self._begin_call(name)
            yield from read_xml_arguments(cursor, tags, self._schemas.get(name), self._write)
            self._end_call()

    def _read_python_calls(self, spelling: PythonCalls) -> Parsing[None]:
        cursor, (opening, closing) = self._cursor, spelling.brackets
        yield from cursor.expect(opening)
        yield from cursor.space()
        while True:
            name = yield from cursor.run(_NAME)
            yield from cursor.expect("(")
            self._begin_call(name)
            yield from self._values.members(self._write, "=", ")")
            self._end_call()
            if not (yield from self._values.has_more(closing, is_first=False)):
                return
