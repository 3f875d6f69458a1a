"""Which tokens a request may sample next, as one bit for each token."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from camshaft.protocol.messages import Sampling

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.uint32]
Tokens = NDArray[np.int32]


class Constraint:
    """One request's place in its thought and its grammar, and the words that it must avoid.

    It catches up by reading the slot's tokens, so it needs no saved state after a preemption.

    A model that reasons may think freely first, within its budget: the grammar begins after the
    thought. An answer that begins as a tool call leaves the grammar behind.

    The grammar of strict tools doesn't constrain a thought either. But a call that ends an unclosed
    thought is made, so the answer may end there only if that grammar would have allowed it.
    """

    def __init__(
        self,
        sampling: Sampling,
        matcher: "LLMatcher | None",
        start: int,
        eos: list[int],
        vocab_size: int,
        suppressed: Iterable[int] = (),
        calls: "StrictCalls | None" = None,
    ) -> None:
        self._matcher, self._thinking, self._eos = matcher, sampling.thinking, eos
        self._consumed = self._thought_start = start
        self._words = -(-vocab_size // 32)
        self._unsuppressed = ~_only(suppressed, self._words)
        self._is_thinking = bool(self._thinking and self._thinking.has_begun)
        self._may_think = bool(self._thinking) and not self._is_thinking
        self._openings = sampling.call_openings  # what is left of those that the answer still fits
        self._banned = _BannedSequences(sampling.banned_sequences, start)
        self._calls, self._stops = calls, [*eos, *sampling.stop_token_ids]
        self._is_stuck = False

    @property
    def has_failed(self) -> bool:
        """No token is left, or the grammar went over one of llguidance's limits on work."""
        if self._is_stuck or (self._calls and self._calls.has_failed):
            return True
        return bool(self._matcher and self._matcher.is_error())

    def masks(self, tokens: Tokens, length: int, drafts: int) -> list[Mask]:
        """The mask for the token at `length`, and one for the token after each draft.

        The list ends early at the first draft that is ruled out, or that would change the phase.
        """
        for token in tokens[self._consumed : length].tolist():
            self._consumed += 1
            self._consume(token)
        masks, tried, followed = [self._mask(tokens[:length])], 0, 0
        if not masks[0].any():
            self._is_stuck = True
            return [~masks[0]]  # the sample is thrown away, but a sampler needs some token
        for end, draft in enumerate(tokens[length : length + drafts].tolist(), length + 1):
            if self._may_change_phase(draft) or not allows(masks[-1], draft):
                break
            if self._matcher and not self._is_thinking and self._matcher.consume_token(draft):
                tried += 1
            if self._calls:
                self._calls.follow(draft)
                followed += 1
            if not (mask := self._mask(tokens[:end])).any():
                break
            masks.append(mask)
        if self._matcher and tried:
            self._matcher.rollback(tried)
        if self._calls:
            self._calls.take_back(followed)
        return masks

    def _may_change_phase(self, draft: int) -> bool:
        if self._thinking and self._is_thinking:
            return draft == self._thinking.end_token
        return self._may_think or bool(self._openings) or draft in self._eos

    def _consume(self, token: int) -> None:
        may_think, self._may_think = self._may_think, False
        was_thinking = self._is_thinking
        if self._thinking and self._is_thinking:
            self._is_thinking = token != self._thinking.end_token
        elif self._thinking and may_think and token == self._thinking.start_token:
            self._is_thinking, self._thought_start = True, self._consumed
        elif self._matcher and token not in self._eos:  # only a step that ran ahead gets past one
            rests = [opening[1:] for opening in self._openings if opening[0] == token]
            if [] in rests or (rests and not allows(self._grammar_mask(self._matcher), token)):
                self._matcher, self._openings = None, []
            else:
                self._openings = rests
                self._matcher.consume_token(token)
                if not rests:  # the answer is in the format, so it is no call
                    self._calls = None
        if self._calls:
            self._calls.follow(token)
            if self._is_thinking != was_thinking:
                self._calls.restart()

    def _mask(self, tokens: Tokens) -> Mask:
        """For the token that follows `tokens`."""
        thinking, mask = self._thinking, np.full(self._words, 0xFFFFFFFF, np.uint32)
        if thinking and self._is_thinking:
            if thinking.budget is not None and len(tokens) - self._thought_start >= thinking.budget:
                return _with(np.zeros_like(mask), [thinking.end_token]) & self._unsuppressed
            if self._matcher:  # it owes an answer
                mask = _without(mask, self._eos)
            if self._calls and not self._calls.may_end:
                mask = _without(mask, self._stops)
        elif self._matcher:
            further = [opening[0] for opening in self._openings]
            if thinking and self._may_think:
                further.append(thinking.start_token)
            mask = _with(self._grammar_mask(self._matcher), further)
        if self._calls and not self._is_thinking:
            mask = mask & self._calls.mask()
        return _without(mask, self._banned.after(tokens)) & self._unsuppressed

    def _grammar_mask(self, matcher: "LLMatcher") -> Mask:
        return np.frombuffer(matcher.compute_bitmask(), np.uint32, self._words)


class StrictCalls:
    """Follows an answer through the grammar of its strict tools, which lets prose pass.

    The grammar is about the text that the frontend's parser will see, where llguidance takes no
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


class _BannedSequences:
    def __init__(self, sequences: list[list[int]], start: int) -> None:
        self._start = start  # of the output. As in vLLM, the prompt doesn't count
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}
        for *before, last in sequences:
            self._last_tokens.setdefault(tuple(before), []).append(last)
        self._lengths = sorted(set(map(len, self._last_tokens)))

    def after(self, tokens: Tokens) -> list[int]:
        """The tokens that would complete one."""
        if not self._lengths:
            return []
        tail = tuple(tokens[max(len(tokens) - self._lengths[-1], self._start) :].tolist())
        ends = (tail[len(tail) - length :] for length in self._lengths if length <= len(tail))
        return [token for end in ends for token in self._last_tokens.get(end, ())]


def allows(mask: Mask, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


def _with(mask: Mask, tokens: list[int]) -> Mask:
    return mask | _only(tokens, len(mask)) if tokens else mask


def _without(mask: Mask, tokens: list[int]) -> Mask:
    return mask & ~_only(tokens, len(mask)) if tokens else mask


def _only(tokens: Iterable[int], words: int) -> Mask:
    mask, listed = np.zeros(words, np.uint32), np.fromiter(tokens, np.uint32)
    listed = listed[listed < 32 * words]  # a tokenizer may know more tokens than its model
    np.bitwise_or.at(mask, listed // 32, np.uint32(1) << listed % 32)
    return mask
