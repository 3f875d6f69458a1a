"""Turns a stream of tokens into a stream of text, and ends that text at a stop string."""

from collections.abc import Container, Iterator, Sequence

from camshaft.frontend.text.answers.reader import ThoughtParser
from camshaft.frontend.text.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 4
_MAX_PENDING_TOKENS = 16  # a character has at most 4 bytes, so a longer run is invalid UTF-8


class Detokenizer:
    """Decodes one choice's tokens incrementally.

    A token's text depends on its neighbours: a character may span several, and a decoder may drop a
    leading space. So new tokens are decoded behind a few old ones, whose text is cut off.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        skip_special: bool,
        markers: Container[int] = (),
    ) -> None:
        """`markers` are special tokens that are never skipped."""
        self._tokenizer = tokenizer
        self._markers = markers
        self._skipped = tokenizer.control_token_ids if skip_special else frozenset()
        self._pending: list[int] = []
        self._context: list[int] = []
        self._context_text = ""
        for length in range(_CONTEXT_TOKENS, 0, -1):  # the longest tail made of whole characters
            if _INCOMPLETE not in (text := self._decode(prompt[-length:])):
                self._context = list(prompt[-length:])
                self._context_text = text
                break

    def add(self, token: int) -> str:
        """Returns the new text, which is empty while a character is incomplete."""
        self._pending.append(token)
        text = self._pending_text()
        if not text.endswith(_INCOMPLETE):
            return self._emit(len(self._pending), text)
        if len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        # Emit the older tokens as they are, up to a point that splits no character.
        for count in range(len(self._pending) - _CONTEXT_TOKENS, 0, -1):
            older = self._pending_text(count)
            if older + self._decode(self._pending[count:]) == text:
                return self._emit(count, older)
        return ""

    def flush(self) -> str:
        return self._emit(len(self._pending), self._pending_text())

    def _pending_text(self, count: int | None = None) -> str:
        tokens = self._pending[:count]
        text = self._decode(self._context + tokens)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._decode(tokens)  # a bad byte has spoilt the characters before it

    def _emit(self, count: int, text: str) -> str:
        emitted = self._pending[:count]
        self._pending = self._pending[count:]
        if text:  # a skipped special token leaves no text, so keep the older context
            self._context = emitted
            self._context_text = self._decode(emitted)
        return text

    def _decode(self, tokens: Sequence[int]) -> str:
        shown = [token for token in tokens if token not in self._skipped or token in self._markers]
        return self._tokenizer.decode(shown)


class StopString:
    """One string's table for the Knuth-Morris-Pratt search. A request's choices share it.

    The table is built only as far as the output has ever matched, which is rarely far.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._fallbacks = [-1]
        self._further_fallbacks = self._build_fallbacks()

    def advance(self, matched: int, character: str) -> int:
        """Given the length of the match so far, returns its length after one more character."""
        text = self.text
        while matched >= 0 and (matched == len(text) or text[matched] != character):
            while len(self._fallbacks) <= matched:
                self._fallbacks.append(next(self._further_fallbacks))
            matched = self._fallbacks[matched]
        return matched + 1

    def _build_fallbacks(self) -> Iterator[int]:
        """Yields the failure function in Knuth's form, which skips fallbacks that would fail again.

        That bounds the fallbacks for one character by the logarithm of the string's length.
        """
        border = 0  # the longest proper prefix that the text so far also ends with
        for character in self.text[1:]:
            yield self._fallbacks[border] if self.text[border] == character else border
            border = self.advance(border, character)
        yield border


class StopStrings:
    """Passes one choice's text on, holding back only what may yet become a stop string."""

    def __init__(self, stops: Sequence[StopString], include: bool) -> None:
        self._stops = stops
        self._include = include
        self._lengths = [0] * len(stops)  # the length of each stop string's partial match
        self._held = ""
        self.matched: str | None = None  # the stop string that ended the text

    def add(self, new: str, may_stop: bool = True) -> str:
        if not self._stops:
            return new
        text = self._held + new
        matches = []
        for index, stop in enumerate(self._stops):
            length = self._lengths[index]
            if not length and stop.text[0] not in new:
                continue
            for end, character in enumerate(new, len(self._held) + 1):
                length = stop.advance(length, character)
                if length == len(stop.text) and may_stop:
                    matches.append((end, end - length, stop.text))
                    break
            self._lengths[index] = length
        if matches:
            end, start, self.matched = min(matches)  # the first to be complete
            self._held = ""
            return text[: end if self._include else start]
        cut = len(text) - max(self._lengths)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held


class StopStringsAfterThought(StopStrings):
    """Lets a thought pass untouched, and looks for stop strings only in the answer after it."""

    def __init__(self, stops: Sequence[StopString], include: bool, thoughts: ThoughtParser) -> None:
        super().__init__(stops, include)
        self._thoughts = thoughts
        self._undecided = ""  # the text so far, while it may still turn out to open a thought

    def add(self, new: str, may_stop: bool = True) -> str:
        if self._thoughts.is_over:
            return super().add(new, may_stop)
        text = self._undecided + new
        _, answer = self._thoughts.feed(new, is_last=False)
        self._undecided = "" if self._thoughts.has_begun or self._thoughts.is_over else text
        thought_length = len(text) - len(answer or self._undecided)
        return text[:thought_length] + super().add(answer, may_stop)

    def flush(self) -> str:
        undecided = self._undecided
        self._undecided = ""
        return super().add(undecided) + super().flush()
