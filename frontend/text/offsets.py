"""Finds each token's character offset in a text. Tokens that share a character get its offset."""

import codecs

from camshaft.frontend.text.tokenizer import Tokenizer


class TextOffsets:
    def __init__(self, tokenizer: Tokenizer, start: int, skips_special: bool) -> None:
        self._tokenizer = tokenizer
        self.length = start
        self._skipped = tokenizer.control_token_ids if skips_special else frozenset()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> int:
        """Returns the token's offset, and advances `length` past its text."""
        if token in self._skipped:
            return self.length
        data = self._tokenizer.token_bytes(token)
        if data and not 0x80 <= data[0] < 0xC0:  # no continuation byte, so a partial character ends
            self.length += len(self._decoder.decode(b"", final=True))
        offset = self.length
        self.length += len(self._decoder.decode(data))
        return offset


def offsets_in_prompt(token_ids: list[int], text: str, tokenizer: Tokenizer) -> list[int]:
    """Returns each token's offset, allowing for a BOS or a space that the tokenizer has added."""
    counter = TextOffsets(tokenizer, 0, skips_special=False)
    offsets = []
    for token in token_ids:
        offsets.append(offset := min(counter.add(token), len(text)))
        piece = tokenizer.token_text(token)
        if token in tokenizer.control_token_ids and not text.startswith(piece, offset):
            counter.length = offset
        elif piece.startswith(" ") and not text.startswith(" ", offset):
            counter.length -= 1
    return offsets
