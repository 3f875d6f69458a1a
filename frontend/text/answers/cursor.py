"""Lets a parser read a stream of text as if all of it were there.

A parser is a generator. Where the text so far doesn't settle a question, it yields, and it is
resumed when there is more. So how the text was chunked can't change what it finds.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

Result = TypeVar("Result")
Parsing: TypeAlias = Generator[None, None, Result]

_SPACE = re.compile(r"\s*")


class MismatchError(Exception):
    """The text isn't what the parser expected."""


class Cursor:
    """A position in streamed text. It can rewind as far as the last `mark`."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._is_complete = False
        self._taken: list[str] = []  # since the mark
        self.is_cut = False  # the text is complete, but the model had more to say

    def extend(self, text: str, is_last: bool, is_cut: bool = False) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        self._is_complete = is_last
        self.is_cut = is_cut

    @property
    def unread(self) -> int:
        return len(self._text) - self._position

    def mark(self) -> None:
        self._taken = []

    def since_mark(self) -> str:
        return "".join(self._taken)

    @property
    def place(self) -> int:
        """A position that `rewind` can return to, until the next mark."""
        return len(self._taken)

    def rewind(self, place: int = 0) -> None:
        """Goes back to a place, or to the mark."""
        taken = "".join(self._taken[place:])
        del self._taken[place:]
        if len(taken) <= self._position:
            self._position -= len(taken)
        else:
            self._text = taken + self._text[self._position :]
            self._position = 0

    def take(self, count: int) -> str:
        piece = self._text[self._position : self._position + count]
        self._position += len(piece)
        self._taken.append(piece)
        return piece

    def peek(self, count: int = 1) -> Parsing[str]:
        """Returns the next `count` characters without taking them, or fewer at the end."""
        while self.unread < count and not self._is_complete:
            yield
        return self._text[self._position : self._position + count]

    def is_at(self, marker: str) -> Parsing[bool]:
        """Checks for the marker here. It waits only while the text may still grow into it."""
        while self._may_become(marker, self._position):
            yield
        return self._text.startswith(marker, self._position)

    def is_next(self, *markers: str, or_end: bool = False) -> Parsing[bool]:
        """Checks whether one of the markers follows, after any white space. It takes nothing."""
        place = self.place
        yield from self.space()
        is_found = (yield from self.accept(*markers)) or (or_end and not (yield from self.peek()))
        self.rewind(place)
        return bool(is_found)

    def looks_like(self, parser: Parsing[None]) -> Parsing[bool]:
        """Checks whether the parser can read what follows. It takes nothing."""
        place = self.place
        fits = True
        try:
            yield from parser
        except MismatchError:
            fits = False
        self.rewind(place)
        return fits

    def accept(self, *markers: str) -> Parsing[str]:
        """Takes the first of the markers that is here, if any is."""
        for marker in markers:
            if marker and (yield from self.is_at(marker)):
                return self.take(len(marker))
        return ""

    def expect(self, *markers: str) -> Parsing[str]:
        if not (found := (yield from self.accept(*markers))):
            raise MismatchError
        return found

    def run(self, characters: re.Pattern[str]) -> Parsing[str]:
        """Takes all that a pattern of the form `[...]*` matches."""
        pieces = []
        while True:
            match = characters.match(self._text, self._position)
            pieces.append(self.take(match.end() - self._position if match else 0))
            if self.unread or self._is_complete:
                return "".join(pieces)
            yield

    def space(self) -> Parsing[str]:
        return self.run(_SPACE)

    def pass_until(self, markers: tuple[str, ...], give: Callable[[str], None]) -> Parsing[str]:
        """Passes text to `give` up to a marker. Returns the marker, untaken, or "" at the end."""
        while True:
            match = _any_of(markers).search(self._text, self._position)
            end = match.start() if match else len(self._text)
            # The match may be only a part of a longer marker that starts earlier and is incomplete.
            earliest = max(len(self._text) - max(map(len, markers), default=0), self._position)
            doubtful = (
                start
                for start in range(earliest, end)
                if any(self._may_become(marker, start) for marker in markers)
            )
            safe_end = next(doubtful, end)
            if safe_end > self._position:
                give(self.take(safe_end - self._position))
            if match and safe_end == end:
                return match[0]
            if self._is_complete:
                return ""
            yield

    def _may_become(self, marker: str, start: int) -> bool:
        is_short = len(self._text) - start < len(marker)
        return is_short and not self._is_complete and marker.startswith(self._text[start:])


@lru_cache(64)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
