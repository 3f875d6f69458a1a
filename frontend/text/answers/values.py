"""Reads a value as models write them, and writes it out as JSON while it comes.

One reader serves every syntax. It takes JSON, Python's literals and Gemma's bare keys, and forgives
raw line breaks in strings and trailing commas. What it writes is always the start of valid JSON.
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from camshaft.frontend.text.answers.cursor import Cursor, MismatchError, Parsing
from camshaft.frontend.text.answers.events import CallArguments

Write = Callable[[CallArguments], None]

MAX_DEPTH = 48  # a client sends the value back inside a body, whose nesting has a limit too
_WORD = re.compile(r"[\w.+$@/-]*")
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]{4}")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_LITERALS = {"true": "true", "false": "false", "null": "null"}
_LITERALS |= {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("nrtbf\"'\\/", "\n\r\t\b\f\"'\\/", strict=True))


def _is_number(word: str) -> bool:
    """One that overflows a float couldn't be sent back in a later request."""
    return bool(_NUMBER.fullmatch(word)) and (
        word.lstrip("-").isdigit() or math.isfinite(float(word))
    )


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def string_piece(text: str) -> CallArguments:
    return CallArguments(to_json(text)[1:-1], text)


def read_whole_value(text: str) -> str | None:
    """As JSON, if `text` is one value and nothing else."""
    cursor, pieces = Cursor(), list[CallArguments]()
    cursor.extend(text.strip(), is_last=True)
    try:
        next(Values(cursor).value(pieces.append), None)
    except MismatchError:
        return None
    return None if cursor.unread else "".join(piece.json for piece in pieces)


class Values:
    def __init__(self, cursor: Cursor, raw_quote: str = "") -> None:
        self._cursor, self._raw_quote = cursor, raw_quote

    def value(self, write: Write, depth: int = 0) -> Parsing[None]:
        cursor = self._cursor
        yield from cursor.space()
        first = yield from cursor.peek()
        if first in ("{", "[", "("):
            cursor.take(1)
            if depth >= MAX_DEPTH:
                raise MismatchError
            if first == "{":
                yield from self.members(write, ":", "}", depth + 1)
            else:
                yield from self._items(write, "]" if first == "[" else ")", depth + 1)
        elif quote := (yield from self._accept_quote()):
            write(CallArguments('"'))
            yield from self._string(quote, lambda text: write(string_piece(text)))
            write(CallArguments('"'))
        else:
            word = yield from cursor.run(_WORD)
            if word not in _LITERALS and not _is_number(word):
                raise MismatchError
            write(CallArguments(_LITERALS.get(word, word)))

    def members(self, write: Write, equals: str, closer: str, depth: int = 1) -> Parsing[None]:
        """An object whose opening bracket has been taken."""
        write(CallArguments("{"))
        comma = ""
        while (yield from self.has_more(closer, is_first=not comma)):
            write(CallArguments(f"{comma}{to_json((yield from self.key(equals)))}: "))
            yield from self.value(write, depth)
            comma = ", "
        write(CallArguments("}"))

    def has_more(self, closer: str, is_first: bool) -> Parsing[bool]:
        """Takes the comma before the next entry, or else the closing bracket."""
        cursor = self._cursor
        yield from cursor.space()
        if not is_first and (yield from cursor.expect(",", closer)) == closer:
            return False
        yield from cursor.space()
        return not (yield from cursor.accept(closer))

    def key(self, equals: str) -> Parsing[str]:
        name = yield from self.string()
        if name is None and not (name := (yield from self._cursor.run(_WORD))):
            raise MismatchError
        yield from self._cursor.space()
        yield from self._cursor.expect(equals)
        yield from self._cursor.space()
        return name

    def string(self) -> Parsing[str | None]:
        """The whole of a string, if one begins here."""
        if not (quote := (yield from self._accept_quote())):
            return None
        pieces: list[str] = []
        yield from self._string(quote, pieces.append)
        return "".join(pieces)

    def _items(self, write: Write, closer: str, depth: int) -> Parsing[None]:
        write(CallArguments("["))
        is_first = True
        while (yield from self.has_more(closer, is_first)):
            if not is_first:
                write(CallArguments(", "))
            yield from self.value(write, depth)
            is_first = False
        write(CallArguments("]"))

    def _accept_quote(self) -> Parsing[str]:
        return self._cursor.accept(self._raw_quote, '"' * 3, '"', "'" * 3, "'")

    def _string(self, quote: str, give: Callable[[str], None]) -> Parsing[None]:
        stops = (quote,) if quote == self._raw_quote else (quote, "\\")
        while True:
            yield from self._cursor.pass_until(stops, give)
            if (yield from self._cursor.expect(*stops)) == quote:
                return
            give((yield from self._escaped()))

    def _escaped(self) -> Parsing[str]:
        """What follows a backslash. An unknown escape, as in a regex or a path, stands as it is."""
        cursor = self._cursor
        if (letter := (yield from cursor.peek())) in _ESCAPES:
            return _ESCAPES[cursor.take(1)]
        if letter != "u" or not _HEX_DIGITS.fullmatch((yield from cursor.peek(5))[1:]):
            return "\\"
        units = cursor.take(5)[1:]
        if "d800" <= units.lower() < "dc00" and (yield from cursor.is_at("\\u")):
            second = (yield from cursor.peek(6))[2:]
            if _HEX_DIGITS.fullmatch(second) and "dc00" <= second.lower() < "e000":
                units += cursor.take(6)[2:]
        return bytes.fromhex(units).decode("utf-16-be", errors="replace")
