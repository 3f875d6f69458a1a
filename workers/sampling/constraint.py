"""Which tokens a request's grammar allows next, as one bit for each token."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from camshaft.protocol.messages import Thinking

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.uint32]


class Constraint:
    """One request's place in its grammar.

    It catches up by reading the slot's tokens, so it needs no saved state after a preemption.

    A model that reasons may think freely first: the grammar begins after the thought.
    """

    def __init__(
        self,
        matcher: "LLMatcher",
        start: int,
        thinking: Thinking | None,
        eos: list[int],
        vocab_size: int,
    ) -> None:
        self._matcher, self._consumed, self._thinking, self._eos = matcher, start, thinking, eos
        self._words = -(-vocab_size // 32)
        self._is_thinking = bool(thinking and thinking.has_begun)
        self._may_think = bool(thinking) and not self._is_thinking

    @property
    def has_failed(self) -> bool:
        """The grammar went over one of llguidance's limits on work."""
        return self._matcher.is_error()

    def masks(self, tokens: NDArray[np.int32], length: int, drafts: int) -> list[Mask]:
        """The mask for the token at `length`, and one for the token after each draft.

        The list ends early at the first draft that the grammar rules out.
        """
        for token in tokens[self._consumed : length].tolist():
            self._consume(token)
        self._consumed = length
        masks, tried = [self._mask()], 0
        for draft in tokens[length : length + drafts].tolist():
            ends_thought = self._thinking and draft == self._thinking.end_token
            if self._may_think or ends_thought or draft in self._eos:
                break
            if not int(masks[-1][draft // 32]) >> draft % 32 & 1:
                break
            if not self._is_thinking and self._matcher.consume_token(draft):
                tried += 1
            masks.append(self._mask())
        if tried:
            self._matcher.rollback(tried)
        return masks

    def _consume(self, token: int) -> None:
        may_think, self._may_think = self._may_think, False
        if self._thinking and self._is_thinking:
            self._is_thinking = token != self._thinking.end_token
        elif self._thinking and may_think and token == self._thinking.start_token:
            self._is_thinking = True
        elif token not in self._eos:  # only a step that ran ahead gets past an EOS
            self._matcher.consume_token(token)

    def _mask(self) -> Mask:
        if self._is_thinking:
            mask = np.full(self._words, 0xFFFFFFFF, np.uint32)
            for token in self._eos:
                mask[token // 32] &= ~np.uint32(1 << token % 32)
            return mask
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, self._words)
        if self._thinking and self._may_think:
            mask, token = mask.copy(), self._thinking.start_token
            mask[token // 32] |= np.uint32(1 << token % 32)
        return mask
