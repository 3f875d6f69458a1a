"""Reads Harmony, the format of gpt-oss, in which an answer is a series of messages:

    <|channel|>analysis<|message|>a thought<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}

A message with a recipient is a call. Of the others, those on the analysis channel are thoughts, and
the rest are text. The prompt has already written the first one's `<|start|>assistant`.
"""

import re
from collections.abc import Container

from camshaft.frontend.requests.prompts import ThoughtState
from camshaft.frontend.text.answers.cursor import Cursor, Parsing
from camshaft.frontend.text.answers.syntaxes import CALL_SYNTAXES, HARMONY_CALLS, NAME

_OPENERS = CALL_SYNTAXES[HARMONY_CALLS].openers
_HEADER_STARTS = "<|start|>", "<|channel|>"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_RECIPIENT = re.compile(rf" to=(?:functions\.)?({NAME.pattern})")


def without_markers(text: str) -> str:
    """Makes a call readable that has stayed text, because it was malformed or not allowed."""
    return text.replace(_OPENERS[0], "to=").replace(_MESSAGE, " ")


class HarmonyParser:
    """Stands in for `ThoughtParser`. It leaves calls to `CallParser`, all in one spelling."""

    is_over = False  # a thought may come at any time

    def __init__(self, state: ThoughtState, strict: Container[str] = ()) -> None:
        self._strict = strict
        self._cursor = Cursor()
        self._thought: list[str] = []
        self._answer: list[str] = []
        self._parsing = self._read_messages(state)

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns the new text of the thoughts, and the new text of the answer."""
        self._cursor.extend(text, is_last)
        next(self._parsing, None)
        new = "".join(self._thought), "".join(self._answer)
        self._thought.clear()
        self._answer.clear()
        return new

    def _read_messages(self, state: ThoughtState) -> Parsing[None]:
        cursor = self._cursor
        target = self._thought if state == "open" else self._answer
        if state == "may_begin" and (yield from cursor.is_at(" to=")):
            target = yield from self._read_header()
        while marker := (yield from cursor.pass_until((_END, *_HEADER_STARTS), target.append)):
            if marker == _END:
                cursor.take(len(_END))
                target = self._answer
            else:
                target = yield from self._read_header()

    def _read_header(self) -> Parsing[list[str]]:
        """Returns the list that the message's text goes to."""
        pieces: list[str] = []
        self._cursor.take(
            len((yield from self._cursor.pass_until((_MESSAGE, _END), pieces.append)))
        )
        header = "".join(pieces)
        if not (recipient := _RECIPIENT.search(header)):
            return self._thought if "<|channel|>analysis" in header else self._answer
        # The grammar of strict tools has constrained only the calls that began with an opener.
        if recipient[1] not in self._strict or header.startswith(_OPENERS):
            self._answer.append(_OPENERS[0] + recipient[1] + _MESSAGE)
        return self._answer
