"""Puts a tokenizer's special tokens around a text or a pair, and truncates to fit.

Texts are tokenized bare, and tokens such as [CLS] and [SEP] are added here. So truncation never
takes the closing token, and a query is tokenized once for all its documents.
"""

from itertools import takewhile
from typing import NamedTuple


class Truncation(NamedTuple):
    max_tokens: int | None = None  # special tokens included. None: no truncation
    from_left: bool = False

    def keep(self, tokens: list[int], count: int) -> list[int]:
        return tokens[max(len(tokens) - count, 0) :] if self.from_left else tokens[:count]


class SpecialTokens(NamedTuple):
    opening: list[int]
    closing: list[int]

    @classmethod
    def of(cls, tokens: list[int], bare: list[int]) -> "SpecialTokens":
        """Finds them from one text's tokens with and without them."""
        start = next(n for n in range(len(tokens) + 1) if tokens[n : n + len(bare)] == bare)
        return cls(tokens[:start], tokens[start + len(bare) :])

    @property
    def size(self) -> int:
        return len(self.opening) + len(self.closing)

    def around(self, text: list[int], truncation: Truncation) -> list[int]:
        if truncation.max_tokens is not None:
            text = truncation.keep(text, truncation.max_tokens - self.size)
        return [*self.opening, *text, *self.closing]

    def is_around(self, tokens: list[int]) -> bool:
        begins = tokens[: len(self.opening)] == self.opening
        ends = tokens[len(tokens) - len(self.closing) :] == self.closing
        return begins and ends and len(tokens) >= self.size

    def truncate(self, tokens: list[int], truncation: Truncation) -> list[int]:
        """Truncates a caller's token ids, and keeps these special tokens if they are there."""
        kept = self if self.is_around(tokens) else NO_SPECIAL_TOKENS
        return kept.around(tokens[len(kept.opening) : len(tokens) - len(kept.closing)], truncation)


NO_SPECIAL_TOKENS = SpecialTokens([], [])


class PairSpecialTokens(NamedTuple):
    opening: list[int]
    middle: list[int]
    closing: list[int]
    second_segment: int | None  # where token type 1 begins, counted from the end of the query

    @classmethod
    def of(
        cls, tokens: list[int], token_types: list[int], first: list[int], second: list[int]
    ) -> "PairSpecialTokens":
        """Finds them from a pair's tokens and token types, and each text's bare tokens."""
        opening, rest = SpecialTokens.of(tokens, first)
        middle, closing = SpecialTokens.of(rest, second)
        after_query = token_types[len(tokens) - len(rest) :]
        return cls(opening, middle, closing, after_query.index(1) if 1 in after_query else None)

    @property
    def size(self) -> int:
        return len(self.opening) + len(self.middle) + len(self.closing)

    def around(
        self, query: list[int], document: list[int], truncation: Truncation
    ) -> tuple[list[int], int | None]:
        """Returns the pair's tokens, and the index at which token type 1 begins.

        As in transformers, the longer text is truncated first.
        """
        if truncation.max_tokens is not None:
            room = truncation.max_tokens - self.size
            for_shorter = min(len(query), len(document), room // 2)
            for_query = for_shorter if len(query) <= len(document) else room - for_shorter
            query = truncation.keep(query, for_query)
            document = truncation.keep(document, room - for_query)
        tokens = [*self.opening, *query, *self.middle, *document, *self.closing]
        if self.second_segment is None:
            return tokens, None
        return tokens, len(self.opening) + len(query) + self.second_segment


def common_prefix(first: list[int], second: list[int]) -> list[int]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [token for token, _ in pairs]
