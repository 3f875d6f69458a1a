"""The special tokens that a tokenizer puts around a text or a pair, and cutting to fit in them.

Texts are tokenized bare and framed here. So a cut never takes the closing token, and a query is
tokenized once for all its documents.
"""

from typing import NamedTuple

from camshaft.frontend.text.tokenizer_file import LoadedTokenizer, encode_pair, encode_text


class Frame(NamedTuple):
    opening: list[int]
    closing: list[int]

    @classmethod
    def of(cls, tokenizer: LoadedTokenizer) -> "Frame":
        return cls(*_split(encode_text(tokenizer, "a", True), encode_text(tokenizer, "a", False)))

    @property
    def size(self) -> int:
        return len(self.opening) + len(self.closing)

    def around(self, text: list[int], most: int | None) -> list[int]:
        kept = text if most is None else text[: most - self.size]
        return [*self.opening, *kept, *self.closing]

    def is_around(self, tokens: list[int]) -> bool:
        begins = tokens[: len(self.opening)] == self.opening
        return begins and tokens[len(tokens) - len(self.closing) :] == self.closing


class PairFrame(NamedTuple):
    opening: list[int]
    middle: list[int]
    closing: list[int]
    has_segments: bool  # the document is in the second

    @classmethod
    def of(cls, tokenizer: LoadedTokenizer) -> "PairFrame":
        tokens, segments = encode_pair(tokenizer, "a", "b")
        opening, rest = _split(tokens, encode_text(tokenizer, "a", False))
        return cls(opening, *_split(rest, encode_text(tokenizer, "b", False)), any(segments))

    @property
    def size(self) -> int:
        return len(self.opening) + len(self.middle) + len(self.closing)

    def around(
        self, query: list[int], document: list[int], most: int | None
    ) -> tuple[list[int], int]:
        """The tokens, and where the document begins. As in transformers, the longer is cut."""
        if most is not None:
            room = most - self.size
            for_shorter = min(len(query), len(document), room // 2)
            for_query = for_shorter if len(query) <= len(document) else room - for_shorter
            query, document = query[:for_query], document[: room - for_query]
        first = [*self.opening, *query, *self.middle]
        return [*first, *document, *self.closing], len(first)


def _split(tokens: list[int], text: list[int]) -> tuple[list[int], list[int]]:
    """What comes before the text, and after it."""
    start = next(n for n in range(len(tokens) + 1) if tokens[n : n + len(text)] == text)
    return tokens[:start], tokens[start + len(text) :]
