"""Turns a stream of tokens into a stream of text."""

from collections.abc import Container, Sequence

from camshaft.frontend.text.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 4
_MAX_PENDING_TOKENS = 16  # a character has at most 4 bytes, so a longer run is invalid UTF-8


class Detokenizer:
    """A token's text depends on its neighbours: a character may span several, and a decoder may
    drop a leading space. So new tokens are decoded behind a few old ones, whose text is cut off.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        skip_special: bool,
        markers: Container[int] = (),
    ) -> None:
        """`markers` are special tokens that are never skipped."""
        self._tokenizer, self._markers = tokenizer, markers
        self._skipped = tokenizer.control_token_ids if skip_special else frozenset()
        self._pending: list[int] = []
        self._context: list[int] = []
        self._context_text = ""
        for length in range(_CONTEXT_TOKENS, 0, -1):  # the longest tail made of whole characters
            if _INCOMPLETE not in (text := self._decode(prompt[-length:])):
                self._context, self._context_text = list(prompt[-length:]), text
                break

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if not text.endswith(_INCOMPLETE):
            return self._settle(len(self._pending), text)
        if len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        # Give up the older part, cutting where that splits no character.
        for count in range(len(self._pending) - _CONTEXT_TOKENS, 0, -1):
            older = self._pending_text(count)
            if older + self._decode(self._pending[count:]) == text:
                return self._settle(count, older)
        return ""

    def flush(self) -> str:
        return self._settle(len(self._pending), self._pending_text())

    def _pending_text(self, count: int | None = None) -> str:
        tokens = self._pending[:count]
        text = self._decode(self._context + tokens)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._decode(tokens)  # a bad byte has spoilt the characters before it

    def _settle(self, count: int, text: str) -> str:
        settled, self._pending = self._pending[:count], self._pending[count:]
        if text:  # a skipped special token leaves no text, so keep the older context
            self._context, self._context_text = settled, self._decode(settled)
        return text

    def _decode(self, tokens: Sequence[int]) -> str:
        shown = [token for token in tokens if token not in self._skipped or token in self._markers]
        return self._tokenizer.decode(shown)
