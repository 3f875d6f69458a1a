"""The special tokens that a tokenizer puts around a text or a pair, and cutting to fit in them.

Texts are tokenized bare and framed here. So a cut never takes the closing token, and a query is
tokenized once for all its documents.
"""

from itertools import takewhile
from typing import NamedTuple


class Truncation(NamedTuple):
    max_tokens: int | None = None  # special tokens included. None: no truncation
    from_left: bool = False

    def keep(self, tokens: list[int], count: int) -> list[int]:
        return tokens[max(len(tokens) - count, 0) :] if self.from_left else tokens[:count]


class Frame(NamedTuple):
    opening: list[int]
    closing: list[int]

    @classmethod
    def of(cls, framed: list[int], bare: list[int]) -> "Frame":
        """Finds the frame from one text's tokens with and without it."""
        return cls(*_split(framed, bare))

    @property
    def size(self) -> int:
        return len(self.opening) + len(self.closing)

    def around(self, text: list[int], cut: Truncation) -> list[int]:
        kept = text if cut.max_tokens is None else cut.keep(text, cut.max_tokens - self.size)
        return [*self.opening, *kept, *self.closing]

    def is_around(self, tokens: list[int]) -> bool:
        begins = tokens[: len(self.opening)] == self.opening
        ends = tokens[len(tokens) - len(self.closing) :] == self.closing
        return begins and ends and len(tokens) >= self.size

    def inside(self, tokens: list[int]) -> list[int]:
        return tokens[len(self.opening) : len(tokens) - len(self.closing)]


class PairFrame(NamedTuple):
    opening: list[int]
    middle: list[int]
    closing: list[int]
    second_segment: int | None  # where it begins, counted from the end of the query

    @classmethod
    def of(
        cls, tokens: list[int], segments: list[int], first: list[int], second: list[int]
    ) -> "PairFrame":
        """Finds the frame from a pair's tokens and segment ids, and each text's bare tokens."""
        opening, rest = _split(tokens, first)
        middle, closing = _split(rest, second)
        after_query = segments[len(tokens) - len(rest) :]
        return cls(opening, middle, closing, after_query.index(1) if 1 in after_query else None)

    @property
    def size(self) -> int:
        return len(self.opening) + len(self.middle) + len(self.closing)

    def around(
        self, query: list[int], document: list[int], cut: Truncation
    ) -> tuple[list[int], int | None]:
        """The tokens, and where their second segment begins.

        As in transformers, the longer text is cut first.
        """
        if cut.max_tokens is not None:
            room = cut.max_tokens - self.size
            for_shorter = min(len(query), len(document), room // 2)
            for_query = for_shorter if len(query) <= len(document) else room - for_shorter
            query, document = cut.keep(query, for_query), cut.keep(document, room - for_query)
        tokens = [*self.opening, *query, *self.middle, *document, *self.closing]
        if self.second_segment is None:
            return tokens, None
        return tokens, len(self.opening) + len(query) + self.second_segment


def common_prefix(first: list[int], second: list[int]) -> list[int]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [token for token, _ in pairs]


def _split(tokens: list[int], text: list[int]) -> tuple[list[int], list[int]]:
    """What comes before the text, and after it."""
    start = next(n for n in range(len(tokens) + 1) if tokens[n : n + len(text)] == text)
    return tokens[:start], tokens[start + len(text) :]
