"""Finds tool calls in an answer.

A call is emitted only when it is complete and what follows shows that it ended there, since a
stream can't take it back. A syntax error is forgiven if the call has only one possible meaning.
Otherwise the call is emitted as text.
"""

import re
from collections.abc import Container, Mapping
from typing import Any

from camshaft.frontend.text.answers.cursor import Cursor, MismatchError, Parsing
from camshaft.frontend.text.answers.events import Call, Text
from camshaft.frontend.text.answers.syntaxes import (
    ARGUMENTS_KEYS,
    BEFORE_BARE_NAME,
    NAME,
    CallSyntax,
    JsonCalls,
    NamedCall,
    PythonCalls,
    Spelling,
    XmlCall,
)
from camshaft.frontend.text.answers.values import Values, read_whole_value, to_json
from camshaft.frontend.text.answers.xml_arguments import XmlArguments, properties_of

_AFTER_CALL = re.compile(r"[\s;,}\])]*")  # separators, and brackets that close a list or nothing
_LABEL_KEYS = {"type", "id"}


class CallParser:
    def __init__(
        self,
        syntax: CallSyntax,
        schemas: Mapping[str, Any],
        forbidden: Container[str] = (),
        strict: Container[str] = (),
    ) -> None:
        """`schemas` maps each tool's name to its parameters.

        A call of a `forbidden` tool is text. So is a call of a `strict` tool that begins in a way
        that doesn't trigger its grammar.
        """
        self._syntax = syntax
        self._schemas = schemas
        self._forbidden = forbidden
        self._strict = strict
        self._cursor = Cursor()
        self._values = Values(self._cursor, syntax.quote)
        self._events: list[Text | Call] = []
        self._spaces: list[str] = []  # trailing white space, dropped if a call follows
        self._is_bare = False  # no opener came before the calls that are being read
        self._is_in_arguments = False
        self._parsing = self._read_answer()

    def feed(self, text: str, is_last: bool, is_cut: bool = False) -> list[Text | Call]:
        """Returns the new events. `is_cut` means that a limit, not the model, ended the answer."""
        self._cursor.extend(text, is_last, is_cut)
        next(self._parsing, None)
        events = self._events
        self._events = []
        return events

    def _read_answer(self) -> Parsing[None]:
        cursor, syntax = self._cursor, self._syntax
        if syntax.may_be_bare:
            self._emit_text((yield from cursor.space()))
            yield from self._try_calls(opener="")
        starts = syntax.openers + syntax.bare_starts
        while start := (yield from cursor.pass_until(starts, self._emit_text)):
            if not (yield from self._try_calls(opener=start if start in syntax.openers else "")):
                self._emit_text(cursor.take(len(start)))
        if spaces := "".join(self._spaces):
            self._events.append(Text(spaces))

    def _emit_text(self, text: str) -> None:
        if visible := text.rstrip():
            self._events.append(Text("".join(self._spaces) + visible))
            self._spaces = []
        self._spaces.append(text[len(visible) :])

    def _try_calls(self, opener: str) -> Parsing[bool]:
        """Reads the calls that begin here. If there are none, it leaves the cursor where it was."""
        cursor = self._cursor
        self._is_bare = not opener
        for spelling in self._syntax.spellings:
            cursor.mark()
            cursor.take(len(opener))
            has_read = False
            has_more = True
            is_constrained = False
            try:
                while has_more:
                    name, arguments = yield from self._read_call(spelling, is_first=not has_read)
                    is_constrained |= not has_read and self._triggers_grammar(spelling, name)
                    if name in self._forbidden or (name in self._strict and not is_constrained):
                        raise MismatchError
                    has_more = yield from self._read_ending(spelling, arguments)
                    self._emit_call(name, arguments)
                    has_read = True
            except MismatchError:
                if self._is_in_arguments:
                    yield from self._abandon_call()
                    return True
                cursor.rewind()  # to the opener, or to the end of the last call
            if has_read:
                return True
        return False

    def _triggers_grammar(self, spelling: Spelling, name: str) -> bool:
        """Checks whether the grammar of strict tools saw a call begin where this first one did."""
        if not (self._is_bare and isinstance(spelling, JsonCalls)):
            return True
        trigger = BEFORE_BARE_NAME + re.escape(to_json(name))
        return bool(re.match(trigger, self._cursor.since_mark()))

    def _emit_call(self, name: str, arguments: str) -> None:
        as_written = "".join(self._spaces) + self._cursor.since_mark()
        self._events.append(Call(name, arguments, as_written))
        self._spaces = []
        self._is_in_arguments = False
        self._cursor.mark()

    def _abandon_call(self) -> Parsing[None]:
        """Emits a malformed call as text, without searching its arguments for other calls."""
        cursor, syntax = self._cursor, self._syntax
        yield from cursor.pass_until(syntax.closers + syntax.openers, lambda skipped: None)
        self._emit_text(cursor.since_mark())
        self._is_in_arguments = False

    def _check_name(self, name: str) -> str:
        """Accepts an unknown name only after an opener, so the client can report the mistake."""
        if not name or (self._is_bare and name not in self._schemas):
            raise MismatchError
        return name

    def _read_call(self, spelling: Spelling, is_first: bool) -> Parsing[tuple[str, str]]:
        """Returns the name, and the arguments as JSON."""
        cursor = self._cursor
        yield from cursor.space()
        match spelling:
            case JsonCalls():
                if is_first and (yield from cursor.accept("[")):
                    yield from cursor.space()
                return (yield from self._read_json_call())
            case NamedCall(before_name, before_id, before_arguments, fillers):
                name = yield from self._read_name(before_name)
                for filler in fillers:
                    yield from cursor.accept(filler)
                if (yield from cursor.accept(before_id)):
                    yield from cursor.run(NAME)
                if (yield from cursor.accept(before_arguments)):
                    yield from cursor.space()
                yield from self._begin_arguments("{")
                return name, (yield from self._values.members("}"))
            case XmlCall():
                name = yield from self._read_name(XmlCall.START)
                yield from self._begin_arguments(">")
                reader = XmlArguments(cursor, self._syntax, self._schemas.get(name))
                return name, (yield from reader.read())
            case PythonCalls():
                if is_first:
                    yield from cursor.expect("[")
                    yield from cursor.space()
                name = yield from self._read_name()
                yield from self._begin_arguments("(")
                return name, (yield from self._values.members(")"))

    def _read_name(self, before: str = "") -> Parsing[str]:
        if before:
            yield from self._cursor.expect(before)
        return self._check_name((yield from self._cursor.run(NAME)))

    def _begin_arguments(self, bracket: str) -> Parsing[None]:
        yield from self._cursor.expect(bracket)
        self._is_in_arguments = True

    def _read_json_call(self) -> Parsing[tuple[str, str]]:
        cursor, values = self._cursor, self._values
        name = ""
        arguments = ""
        keys = list[str]()
        yield from cursor.expect("{")
        # Qwen2.5's template shows a call in doubled braces.
        is_doubled = not self._is_bare and (yield from cursor.accept("{"))
        while (yield from values.has_more("}", is_first=not keys)):
            keys.append(key := (yield from values.key()))
            if key == "name" and not name:
                name = self._check_name((yield from values.string()) or "")
            elif key in ARGUMENTS_KEYS and not arguments:
                arguments = yield from self._read_json_arguments(is_named=bool(name))
                if name and (yield from self._lacks_last_brace(arguments)):
                    break
            elif key in ("name", *ARGUMENTS_KEYS):
                raise MismatchError
            elif self._is_bare and not arguments and key not in _LABEL_KEYS:
                raise MismatchError  # an ordinary JSON answer, which must not be held back
            else:
                yield from values.value()
        if is_doubled:
            yield from cursor.accept("}")
        # Other keys are dropped, unless they may be arguments that have strayed from their object.
        others = set(keys) - {"name", *ARGUMENTS_KEYS}
        parameters = properties_of(self._schemas.get(name)).keys()
        if not name or (not arguments and (others - _LABEL_KEYS or others & parameters)):
            raise MismatchError
        if (others - _LABEL_KEYS) & parameters or (others and (yield from cursor.is_next("}"))):
            raise MismatchError
        self._is_in_arguments = True
        return name, arguments or "{}"

    def _read_json_arguments(self, is_named: bool) -> Parsing[str]:
        """Reads the arguments, which are an object or a string that holds one."""
        if (in_string := (yield from self._values.string())) is None:
            yield from self._cursor.expect("{")
            self._is_in_arguments = is_named
            return (yield from self._values.members("}"))
        if not (arguments := read_whole_value(in_string.strip() or "{}") or "").startswith("{"):
            raise MismatchError
        return arguments

    def _lacks_last_brace(self, arguments: str) -> Parsing[bool]:
        """Checks whether the call ends here without its closing brace, which is forgiven.

        It isn't if the arguments end with an object. The missing brace may be that object's, which
        has then swallowed the arguments after it.
        """
        syntax = self._syntax
        return not arguments.endswith("}}") and (
            yield from self._cursor.is_next(*syntax.closers, *syntax.openers, or_end=True)
        )

    def _read_ending(self, spelling: Spelling, arguments: str) -> Parsing[bool]:
        """Takes what closes a call. Returns whether another follows without an opener of its own.

        It raises if the rest of the arguments follows, because a stray bracket or quote has ended
        the call early.
        """
        cursor, syntax = self._cursor, self._syntax
        skipped = yield from cursor.run(_AFTER_CALL)
        if "}" in skipped and "{" in arguments[1:]:  # the spare one may have closed an inner object
            raise MismatchError
        is_closed = isinstance(spelling, PythonCalls) and "]" in skipped
        if not is_closed and (yield from cursor.looks_like(self._read_start_of_next(spelling))):
            return True
        if not (yield from cursor.is_next(*syntax.closers, *syntax.openers, or_end=True)):
            if isinstance(spelling, XmlCall):
                # An XML value may hold anything, so what looks like prose may be the rest of one.
                is_early = not self._is_bare or (yield from cursor.is_next(*XmlCall.INNER_TAGS))
            else:
                is_early = "," in skipped or (yield from cursor.is_next(*":\"'", syntax.quote))
            if is_early:
                raise MismatchError
        while (yield from cursor.accept(*syntax.closers)):
            yield from cursor.space()
        if isinstance(spelling, XmlCall) and (yield from cursor.is_next(*XmlCall.INNER_TAGS)):
            raise MismatchError
        return False

    def _read_start_of_next(self, spelling: Spelling) -> Parsing[None]:
        match spelling:
            case JsonCalls():
                yield from self._cursor.expect("{")
            case XmlCall():
                yield from self._cursor.expect(XmlCall.START)
            case PythonCalls():
                yield from self._cursor.run(NAME)
                yield from self._cursor.expect("(")
            case NamedCall():
                raise MismatchError
