"""Prompt lookup: finds an earlier match of the last few tokens, and drafts what followed it."""

from camshaft.config import SpeculativeConfig
from camshaft.protocol.steps import Step
from camshaft.workers.drafters.interface import Drafter
from camshaft.workers.interruptions import Interruptions
from camshaft.workers.slots import SlotTables

_MAX_MATCH = 16  # matches are compared only up to this length
_DRAFTS_PER_MATCHED_TOKEN = 2


class NgramDrafter(Drafter):
    """Searches a request's tokens afresh in each step.

    That takes far less time than attention spends on them. An index would delay the first token
    of a long prompt that comes from the prefix cache.
    """

    makes_offers = True

    def __init__(self, settings: SpeculativeConfig) -> None:
        self._sizes = settings.ngram_sizes
        self._distances: dict[int, int] = {}  # by slot, back to the passage that was last copied

    def propose(self, step: Step, tables: SlotTables, interruptions: Interruptions) -> float:
        self._distances |= {admission.slot: 0 for admission in step.admissions}
        for index, granted in enumerate(step.num_drafts):
            if not granted:
                continue
            slot = step.slots[index]
            table = tables.tokens[slot]
            end = tables.states[slot].computed + step.num_tokens[index]
            step.num_drafts[index] = min(granted, self._search(slot, table[:end].data))
            for position in range(end, end + step.num_drafts[index]):
                table[position] = table[position - self._distances[slot]]
        return 0.0

    def offer(self, slot: int, tables: SlotTables) -> int:
        return self._search(slot, tables.tokens[slot, : tables.states[slot].length].data)

    def _search(self, slot: int, tokens: memoryview) -> int:
        """Choose the passage to copy from, and return how many drafts its match is good for."""
        # In repetitive text, the passage being copied is a better source than the latest match.
        distances = [self._distances[slot]]
        text = tokens.tobytes()
        width = tokens.itemsize
        for size in self._sizes:
            ngram = text[-size * width :]
            # A find that straddles tokens is rare, and `_match_length` rejects it.
            if (start := text.rfind(ngram, 0, -width)) < 0:
                break
            distances.append((len(text) - len(ngram) - start) // width)
        distance = max(distances, key=lambda distance: _match_length(tokens, distance))
        matched = _match_length(tokens, distance)
        if matched < self._sizes[0]:
            return 0
        self._distances[slot] = distance
        return _DRAFTS_PER_MATCHED_TOKEN * matched


def _match_length(tokens: memoryview, distance: int) -> int:
    length = 0
    limit = min(_MAX_MATCH, len(tokens) - distance) if distance else 0
    while length < limit and tokens[-1 - length] == tokens[-1 - length - distance]:
        length += 1
    return length
