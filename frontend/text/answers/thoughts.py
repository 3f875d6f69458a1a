"""Splits the thought that may open an answer from the rest."""

import re

from camshaft.frontend.requests.prompts import ThoughtState
from camshaft.frontend.text.answers.cursor import Cursor, Parsing
from camshaft.frontend.text.answers.syntaxes import ThoughtSyntax

_LINE_BREAKS = re.compile(r"\n*")


class ThoughtParser:
    def __init__(self, syntax: ThoughtSyntax, state: ThoughtState) -> None:
        self._syntax, self._cursor = syntax, Cursor()
        self._thought: list[str] = []
        self._parsing = self._read(state)
        self.has_begun = state == "open"
        self.was_left_open = False  # the answer has ended inside the thought
        self.is_over = state == "over"  # all further text is the answer

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """What is new of the thought, and of the answer."""
        if self.is_over:
            return "", text
        cursor = self._cursor
        cursor.extend(text, is_last)
        next(self._parsing, None)
        thought = "".join(self._thought)
        self._thought.clear()
        return thought, cursor.take(cursor.unread) if self.is_over else ""

    def _read(self, state: ThoughtState) -> Parsing[None]:
        cursor, syntax = self._cursor, self._syntax
        if state == "may_begin":
            yield from cursor.space()
            if not (yield from cursor.accept(syntax.start)):
                cursor.rewind()
                self.is_over = True
                return
            self.has_begun = True
            yield from cursor.accept(syntax.label)
        ends = syntax.padding + syntax.end, syntax.end
        end = yield from cursor.pass_until(ends, self._thought.append)
        self.was_left_open = not cursor.take(len(end))
        yield from cursor.run(_LINE_BREAKS)
        self.is_over = True


def state_after(prompt: str, syntax: ThoughtSyntax, begun_answer: str = "") -> ThoughtState:
    """Where a prompt leaves the model. It ends with `begun_answer`, if that is to be continued."""
    begun_answer = begun_answer.strip()
    if syntax.end in begun_answer:
        return "over"
    before = prompt.rstrip().removesuffix(begun_answer).rstrip()
    is_opened = before.removesuffix(syntax.label.strip()).endswith(syntax.start)
    if is_opened or begun_answer.startswith(syntax.start):
        return "open"
    return "over" if begun_answer else "may_begin"
