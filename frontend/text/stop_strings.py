"""Finds stop strings in a stream of text, at a cost that doesn't grow with their length."""

from collections.abc import Iterator, Sequence

from camshaft.frontend.text.answers.thoughts import ThoughtParser


class StopString:
    """One string's table for the Knuth-Morris-Pratt search. A request's choices share it.

    The table is built only as far as the output has ever matched, which is rarely far.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._fallbacks = [-1]
        self._further_fallbacks = self._build_fallbacks()

    def advance(self, matched: int, character: str) -> int:
        """From how much of the string the output ends with, to how much after one more
        character.
        """
        text = self.text
        while matched >= 0 and (matched == len(text) or text[matched] != character):
            while len(self._fallbacks) <= matched:
                self._fallbacks.append(next(self._further_fallbacks))
            matched = self._fallbacks[matched]
        return matched + 1

    def _build_fallbacks(self) -> Iterator[int]:
        """Knuth's form, which skips a fallback that would fail on the same character. That bounds
        the fallbacks for any one character by the logarithm of the length.
        """
        border = 0  # the longest proper prefix that the text so far also ends with
        for character in self.text[1:]:
            yield self._fallbacks[border] if self.text[border] == character else border
            border = self.advance(border, character)
        yield border


class StopStrings:
    """Passes one choice's text on, holding back only what may yet become a stop string."""

    def __init__(self, stops: Sequence[StopString], include: bool) -> None:
        self._stops, self._include = stops, include
        self._lengths = [0] * len(stops)  # how much of each the text ends with
        self._held = ""
        self.matched: str | None = None

    def add(self, new: str, may_stop: bool = True) -> str:
        if not self._stops:
            return new
        text, matches = self._held + new, []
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
        held, self._held = self._held, ""
        return held


class StopStringsAfterThought(StopStrings):
    """Lets a thought pass untouched. Stop strings are for the answer that follows it."""

    def __init__(self, stops: Sequence[StopString], include: bool, thoughts: ThoughtParser) -> None:
        super().__init__(stops, include)
        self._thoughts = thoughts
        self._undecided = ""  # the start of the text, which may yet open a thought

    def add(self, new: str, may_stop: bool = True) -> str:
        if self._thoughts.is_over:
            return super().add(new, may_stop)
        text, (_, answer) = self._undecided + new, self._thoughts.feed(new, is_last=False)
        self._undecided = "" if self._thoughts.has_begun or self._thoughts.is_over else text
        return text[: len(text) - len(answer or self._undecided)] + super().add(answer, may_stop)

    def flush(self) -> str:
        undecided, self._undecided = self._undecided, ""
        return super().add(undecided) + super().flush()
