"""Follows an answer through the grammar of its strict tools, which lets prose pass."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.uint32]


def allows(mask: Mask, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


class StrictCalls:
    """The grammar is about the text that the frontend's parser will see, where llguidance takes no
    special token for text. So a marker of calls is fed to it spelt out in plain tokens. Any other
    special token is allowed only in prose, and isn't fed to it.
    """

    def __init__(self, matcher: "LLMatcher", special: Mask, markers: dict[int, list[int]]) -> None:
        self._matcher, self._special, self._markers = matcher, special, markers
        self._fed: list[int] = []  # for each token, how many the matcher was given for it
        self._misfit: int | None = None  # the index of the first token that it didn't allow

    @property
    def has_failed(self) -> bool:
        return self._matcher.is_error()

    @property
    def may_end(self) -> bool:
        """Every call so far is whole, and follows its schema."""
        return self._misfit is None and self._matcher.is_accepting()

    def mask(self) -> Mask:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, len(self._special)).copy()
        if self.may_end:
            mask |= self._special
        for token, spelling in self._markers.items():
            bit = np.uint32(1 << token % 32)
            mask[token // 32] &= ~bit
            if self._matcher.validate_tokens(spelling) == len(spelling):
                mask[token // 32] |= bit
        return mask

    def follow(self, token: int) -> None:
        """It takes any token, since in a thought the masks aren't applied."""
        spelling = self._markers.get(token, [] if allows(self._special, token) else [token])
        count = 0
        if spelling and self._misfit is None:
            count = self._matcher.try_consume_tokens(spelling)
            if count < len(spelling):
                self._misfit = len(self._fed)
        self._fed.append(count)

    def take_back(self, count: int) -> None:
        kept = len(self._fed) - count
        if fed := sum(self._fed[kept:]):
            self._matcher.rollback(fed)
        del self._fed[kept:]
        if self._misfit is not None and self._misfit >= kept:
            self._misfit = None

    def restart(self) -> None:
        self.take_back(len(self._fed))
