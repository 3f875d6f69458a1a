"""Estimates a request's draft acceptance rate. Its counts decay, so it follows changes."""

from dataclasses import dataclass

# The fraction of the counts that is kept after each step
_DECAY_WITH_DRAFTS = 0.85
_DECAY_WITHOUT_DRAFTS = 0.985
# Always added, so that the estimate is never 0 or 1
_PRIOR_HITS = 1.5
_PRIOR_MISSES = 0.1


@dataclass(slots=True)
class Acceptance:
    _hits: float = 0.0
    _misses: float = 0.7  # a new request starts at a rate of about 2/3

    def chance(self) -> float:
        """The probability that a draft is accepted, given that the drafts before it were."""
        hits = self._hits + _PRIOR_HITS
        return hits / (hits + self._misses + _PRIOR_MISSES)

    def record(self, drafted: int, accepted: int) -> None:
        self._hits = _DECAY_WITH_DRAFTS * self._hits + accepted
        self._misses *= _DECAY_WITH_DRAFTS
        if accepted < drafted:  # only the first rejection counts: later drafts never had a chance
            self._misses += 1

    def record_no_drafts(self) -> None:
        """Record a step without drafts. Misses fade, so that drafting is eventually tried again."""
        self._misses *= _DECAY_WITHOUT_DRAFTS
