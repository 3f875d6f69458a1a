"""Prompt lookup: finds an earlier match of the last few tokens, and drafts what followed it."""

from dataclasses import dataclass, field

from camshaft.config import SpeculativeConfig
from camshaft.protocol.steps import Step
from camshaft.workers.drafters.interface import Drafter
from camshaft.workers.interruptions import Interruptions
from camshaft.workers.slots import SlotTables

_MAX_MATCH = 16  # matches are compared only up to this length
_DRAFTS_PER_MATCHED_TOKEN = 2


@dataclass(slots=True)
class _History:
    tokens: list[int] = field(default_factory=list)
    # Where each n-gram last ended, by hash. A collision only costs a wrong guess.
    ends: dict[int, int] = field(default_factory=dict)
    distance: int = 0  # back to the passage that was last copied


class NgramDrafter(Drafter):
    """Indexes each token once, as it is computed, so a step's cost doesn't grow with context."""

    def __init__(self, settings: SpeculativeConfig) -> None:
        self._sizes = settings.ngram_sizes
        self._histories: dict[int, _History] = {}

    def propose(self, step: Step, tables: SlotTables, interruptions: Interruptions) -> float:
        self._histories |= {admission.slot: _History() for admission in step.admissions}
        counts = []
        for slot, count, granted in zip(step.slots, step.num_tokens, step.num_drafts, strict=True):
            history = self._histories[slot]
            table = tables.tokens[slot]
            end = tables.states[slot].computed + count
            self._extend(history, table[len(history.tokens) : end].tolist())
            drafts = self._guess(history, granted) if granted else []
            if drafts:
                table[end : end + len(drafts)] = drafts
            counts.append(len(drafts))
        step.num_drafts = counts
        return 0.0

    def _extend(self, history: _History, new_tokens: list[int]) -> None:
        """Index new tokens. An n-gram waits for a next token, so the end can't match itself."""
        tokens = history.tokens
        for token in new_tokens:
            for size in self._sizes:
                history.ends[hash(tuple(tokens[-size:]))] = len(tokens)
            tokens.append(token)

    def _guess(self, history: _History, limit: int) -> list[int]:
        tokens = history.tokens
        ends = (history.ends.get(hash(tuple(tokens[-size:]))) for size in self._sizes)
        # In repetitive text, the passage being copied is a better source than the latest match.
        distances = [history.distance, *(len(tokens) - end for end in ends if end)]
        distance = max(distances, key=lambda distance: _match_length(tokens, distance))
        matched = _match_length(tokens, distance)
        if matched < self._sizes[0]:
            return []
        history.distance = distance
        source = len(tokens) - distance
        count = min(limit, _DRAFTS_PER_MATCHED_TOKEN * matched)
        return [tokens[source + index % distance] for index in range(count)]


def _match_length(tokens: list[int], distance: int) -> int:
    length = 0
    limit = min(_MAX_MATCH, len(tokens) - distance) if distance else 0
    while length < limit and tokens[-1 - length] == tokens[-1 - length - distance]:
        length += 1
    return length
