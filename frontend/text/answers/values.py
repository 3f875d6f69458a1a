"""Reads a value as models write them, and returns it as JSON.

One reader serves every syntax. It takes JSON, Python's literals and Gemma's bare keys, and forgives
raw line breaks in strings, trailing commas, and `=` for `:`.
"""

import json
import math
import re
from typing import Any

from camshaft.frontend.text.answers.cursor import Cursor, MismatchError, Parsing

MAX_DEPTH = 48  # a client sends the value back inside a body, whose nesting has a limit too
_WORD = re.compile(r"[\w.+$@/-]*")
BARE_KEY = re.compile(r"[\w.+$@/ -]*")
# Gemma's template puts no key in quotes, whatever it holds.
GEMMA_KEY = re.compile(r'[^:=,{}\[\]<>"\n]*')
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]{4}")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_LITERALS = {"true": "true", "false": "false", "null": "null"}
_LITERALS |= {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("nrtbf\"'\\/", "\n\r\t\b\f\"'\\/", strict=True))


def _is_number(word: str) -> bool:
    """Rejects a number that overflows a float, since a later request couldn't send it back."""
    return bool(_NUMBER.fullmatch(word)) and (
        word.lstrip("-").isdigit() or math.isfinite(float(word))
    )


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def add_member(members: dict[str, str], key: str, value: str) -> None:
    """Adds a member, and rejects a key that is given two different values."""
    if members.setdefault(key, value) != value:
        raise MismatchError


def to_object(members: dict[str, str]) -> str:
    """Writes a JSON object from members whose values are already JSON."""
    return "{" + ", ".join(f"{to_json(key)}: {value}" for key, value in members.items()) + "}"


def read_whole_value(text: str) -> str | None:
    """Returns `text` as JSON if it is exactly one value, or else None."""
    cursor = Cursor()
    cursor.extend(text.strip(), is_last=True)
    try:
        next(Values(cursor).value())
    except StopIteration as finished:
        return None if cursor.unread else str(finished.value)
    except MismatchError:
        pass
    return None


class Values:
    def __init__(self, cursor: Cursor, raw_quote: str = "") -> None:
        self._cursor = cursor
        self._raw_quote = raw_quote

    def value(self, depth: int = 0) -> Parsing[str]:
        cursor = self._cursor
        yield from cursor.space()
        if bracket := (yield from cursor.accept("{", "[", "(")):
            if depth >= MAX_DEPTH:
                raise MismatchError
            if bracket == "{":
                return (yield from self.members("}", depth + 1))
            return (yield from self._items("]" if bracket == "[" else ")", depth + 1))
        if (text := (yield from self.string())) is not None:
            return to_json(text)
        word = yield from cursor.run(_WORD)
        if word not in _LITERALS and not _is_number(word):
            raise MismatchError
        return _LITERALS.get(word, word)

    def members(self, closer: str, depth: int = 1) -> Parsing[str]:
        """Reads an object whose opening bracket has been taken."""
        members: dict[str, str] = {}
        while (yield from self.has_more(closer, is_first=not members)):
            key = yield from self.key()
            add_member(members, key, (yield from self.value(depth)))
        return to_object(members)

    def has_more(self, closer: str, is_first: bool) -> Parsing[bool]:
        """Takes the comma before the next item, or else the closing bracket."""
        cursor = self._cursor
        yield from cursor.space()
        if not is_first and (yield from cursor.expect(",", closer)) == closer:
            return False
        yield from cursor.space()
        return not (yield from cursor.accept(closer))

    def key(self) -> Parsing[str]:
        cursor = self._cursor
        if (name := (yield from self.string())) is None:
            name = (yield from cursor.run(GEMMA_KEY if self._raw_quote else BARE_KEY)).rstrip()
            if not name:
                raise MismatchError
        yield from cursor.space()
        yield from cursor.expect(":", "=")
        yield from cursor.space()
        return name

    def string(self) -> Parsing[str | None]:
        """Reads a string, or returns None if none begins here."""
        cursor = self._cursor
        pieces = list[str]()
        if not (quote := (yield from cursor.accept(self._raw_quote, '"' * 3, '"', "'" * 3, "'"))):
            return None
        stops = (quote,) if quote == self._raw_quote else (quote, "\\")
        while True:
            yield from cursor.pass_until(stops, pieces.append)
            if (yield from cursor.expect(*stops)) == quote:
                return "".join(pieces)
            pieces.append((yield from self._escaped()))

    def _items(self, closer: str, depth: int) -> Parsing[str]:
        items: list[str] = []
        while (yield from self.has_more(closer, is_first=not items)):
            items.append((yield from self.value(depth)))
        return f"[{', '.join(items)}]"

    def _escaped(self) -> Parsing[str]:
        """Reads what follows a backslash. An unknown escape, as in a regex or a path, is kept."""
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
