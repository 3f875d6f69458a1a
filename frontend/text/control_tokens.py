"""Keeps a conversation's text from being read as control tokens. Only the template writes those.

A tokenizer looks for control tokens first, and normalizes the rest of the text afterwards. So a
mark is put inside each control token that a message spells, and the tokenizer is given a normalizer
that takes the mark out again. The text is then tokenized like any other.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

# Secret, so that no text has it by itself. Digits pass unchanged through a template's filters.
MARK = str(10**24 + secrets.randbelow(10**24))


class ControlTokens:
    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = {text for text in texts if len(text) > 1}
        self._lengths = sorted({len(text) for text in self._texts})
        # Some vocabularies have thousands. They begin in few ways, which makes a quick search.
        starts = sorted({text[:2] for text in self._texts})
        self._start = re.compile(f"(?={'|'.join(map(re.escape, starts)) or '(?!)'})")

    def escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        """A copy of any JSON-like value, with the mark in every control token but `keep`."""
        if isinstance(value, str):
            return self._escape_text(value, keep)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(each, keep) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(each, keep) for each in value]
        return value

    def _escape_text(self, text: str, keep: Collection[str]) -> str:
        pieces, end = [], 0
        for match in self._start.finditer(text):
            start = match.start()
            found = self._texts.intersection(text[start : start + n] for n in self._lengths)
            if found.difference(keep):
                pieces += [text[end : start + 1], MARK]
                end = start + 1
        return "".join([*pieces, text[end:]]) if pieces else text
