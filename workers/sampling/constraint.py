"""Computes which tokens a request may sample next, as a mask with one bit for each token."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from camshaft.protocol.messages import Sampling, Start

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.uint32]
Tokens = NDArray[np.int32]


class Constraint:
    """Tracks one request's position in its thought and its grammar, and its banned sequences.

    It catches up by reading the slot's tokens, so it needs no saved state after a preemption.

    A reasoning model may first think freely, within its budget: the grammar begins after the
    thought. An answer that begins as a tool call is exempt from the grammar.

    The grammar of strict tools doesn't constrain a thought either. But a call at the end of an
    unclosed thought does count as a call, so the answer may end there only if that grammar allows
    it.
    """

    def __init__(
        self,
        start: Start,
        sampling: Sampling,
        prompt_length: int,
        matcher: "LLMatcher | None",
        calls: "StrictCalls | None" = None,
    ) -> None:
        self._matcher = matcher
        self._thinking = sampling.thinking
        self._eos = start.eos_token_ids
        self._consumed = self._thought_start = prompt_length
        self._words = -(-start.model.shape.vocab_size // 32)
        self._unsuppressed = ~_only(start.suppressed_token_ids, self._words)
        self._is_thinking = bool(self._thinking and self._thinking.has_begun)
        self._headers: list[Sequence[int]] = []  # the tokens of one of these must come next
        if self._thinking and self._thinking.thought_header and not self._is_thinking:
            self._headers = [self._thinking.thought_header]
            self._is_thinking = True
            self._thought_start += len(self._headers[0])
        self._may_think = bool(self._thinking) and not self._is_thinking
        self._openings = sampling.call_openings  # the rest of each opening that still matches
        self._banned = _BannedSequences(sampling.banned_sequences, prompt_length)
        self._calls = calls
        self._stops = self._eos + sampling.stop_token_ids
        self._is_stuck = False

    @property
    def has_failed(self) -> bool:
        """Whether no token is allowed, or the grammar exceeded one of llguidance's work limits."""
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
        masks = [self._mask(tokens[:length])]
        tried = 0
        followed = 0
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
            self._calls.rollback(followed)
        return masks

    def _may_change_phase(self, draft: int) -> bool:
        if self._headers:
            return True
        if self._thinking and self._is_thinking:
            return draft == self._thinking.end_token
        return self._may_think or bool(self._openings) or draft in self._eos

    def _consume(self, token: int) -> None:
        may_think = self._may_think
        self._may_think = False
        was_thinking = self._is_thinking
        if self._headers:
            self._consume_header(token)
        elif self._thinking and self._is_thinking:
            self._is_thinking = token != self._thinking.end_token
            if self._thinking.answer_header and not self._is_thinking:
                self._headers = [self._thinking.answer_header, *self._openings]
                self._openings = []
        elif self._thinking and may_think and token == self._thinking.start_token:
            self._is_thinking = True
            self._thought_start = self._consumed
        elif self._matcher and token not in self._eos:  # only a step that ran ahead passes an EOS
            rests = [opening[1:] for opening in self._openings if opening[0] == token]
            if [] in rests or (rests and not allows(_next_mask(self._matcher, self._words), token)):
                self._matcher = None
                self._openings = []
            else:
                self._openings = rests
                self._matcher.consume_token(token)
                if not rests:  # the answer follows the grammar, so it isn't a tool call
                    self._calls = None
        if self._calls:
            self._calls.follow(token)
            if self._is_thinking != was_thinking:
                self._calls.restart()

    def _consume_header(self, token: int) -> None:
        if token != self._headers[0][0]:  # only the first isn't a call's, and it is now ruled out
            self._matcher = None
        rests = [header[1:] for header in self._headers if header[0] == token]
        self._headers = rests if all(rests) else []

    def _mask(self, tokens: Tokens) -> Mask:
        """The mask for the token that follows `tokens`."""
        thinking = self._thinking
        mask = np.full(self._words, 0xFFFFFFFF, np.uint32)
        if self._headers:
            return _only([header[0] for header in self._headers], self._words) & self._unsuppressed
        if thinking and self._is_thinking:
            if thinking.budget is not None and len(tokens) - self._thought_start >= thinking.budget:
                return _only([thinking.end_token], self._words) & self._unsuppressed
            if self._matcher:  # the grammar's answer must still follow
                mask = _without(mask, self._eos)
            if self._calls and not self._calls.may_end:
                mask = _without(mask, self._stops)
        elif self._matcher:
            further = [opening[0] for opening in self._openings]
            if thinking and self._may_think:
                further.append(thinking.start_token)
            mask = _with(_next_mask(self._matcher, self._words), further)
        if self._calls and not self._is_thinking:
            mask = mask & self._calls.mask()
        return _without(mask, self._banned.after(tokens)) & self._unsuppressed


class StrictCalls:
    """Follows an answer through the grammar of its strict tools, which allows any prose.

    The grammar describes the text that the frontend's parser will see, but llguidance never treats
    a special token as text. So a special token that marks a call is fed to it spelt out in plain
    tokens. Any other special token is allowed only in prose, and isn't fed to it.
    """

    def __init__(self, matcher: "LLMatcher", special: Mask, markers: dict[int, list[int]]) -> None:
        self._matcher = matcher
        self._special = special
        self._markers = markers
        self._fed: list[int] = []  # for each token, how many the matcher was given for it
        self._first_rejected: int | None = None  # an index in `_fed`

    @property
    def has_failed(self) -> bool:
        return self._matcher.is_error()

    @property
    def may_end(self) -> bool:
        """Whether every call so far is complete and follows its schema."""
        return self._first_rejected is None and self._matcher.is_accepting()

    def mask(self) -> Mask:
        mask = _next_mask(self._matcher, len(self._special)).copy()
        if self.may_end:
            mask |= self._special
        for token, spelling in self._markers.items():
            bit = np.uint32(1 << token % 32)
            mask[token // 32] &= ~bit
            if self._matcher.validate_tokens(spelling) == len(spelling):
                mask[token // 32] |= bit
        return mask

    def follow(self, token: int) -> None:
        """Advance by a token, even one that the grammar rejects: a thought isn't masked."""
        spelling = self._markers.get(token, [] if allows(self._special, token) else [token])
        count = 0
        if spelling and self._first_rejected is None:
            count = self._matcher.try_consume_tokens(spelling)
            if count < len(spelling):
                self._first_rejected = len(self._fed)
        self._fed.append(count)

    def rollback(self, count: int) -> None:
        kept = len(self._fed) - count
        if fed := sum(self._fed[kept:]):
            self._matcher.rollback(fed)
        del self._fed[kept:]
        if self._first_rejected is not None and self._first_rejected >= kept:
            self._first_rejected = None

    def restart(self) -> None:
        self.rollback(len(self._fed))


class _BannedSequences:
    def __init__(self, sequences: list[list[int]], start: int) -> None:
        self._start = start  # where the output begins. As in vLLM, the prompt doesn't count
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}
        for *before, last in sequences:
            self._last_tokens.setdefault(tuple(before), []).append(last)
        self._lengths = sorted(set(map(len, self._last_tokens)))

    def after(self, tokens: Tokens) -> list[int]:
        """The tokens that would complete a banned sequence."""
        if not self._lengths:
            return []
        tail = tuple(tokens[max(len(tokens) - self._lengths[-1], self._start) :].tolist())
        ends = (tail[len(tail) - length :] for length in self._lengths if length <= len(tail))
        return [token for end in ends for token in self._last_tokens.get(end, ())]


def allows(mask: Mask, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


def _next_mask(matcher: "LLMatcher", words: int) -> Mask:
    return np.frombuffer(matcher.compute_bitmask(), np.uint32, words)


def _with(mask: Mask, tokens: list[int]) -> Mask:
    return mask | _only(tokens, len(mask)) if tokens else mask


def _without(mask: Mask, tokens: list[int]) -> Mask:
    return mask & ~_only(tokens, len(mask)) if tokens else mask


def _only(tokens: list[int], words: int) -> Mask:
    mask = np.zeros(words, np.uint32)
    listed = np.array(tokens, np.uint32)
    listed = listed[listed < 32 * words]  # a tokenizer may know more tokens than its model
    np.bitwise_or.at(mask, listed // 32, np.uint32(1) << listed % 32)
    return mask
