"""Estimates a request's draft acceptance rate, from counts that decay so that it follows
changes.
"""

# The share of the counts that is kept after a step with drafts, and after one without
_KEPT_PER_DRAFT_STEP, _KEPT_PER_REST = 0.85, 0.985
_PRIOR_HITS, _PRIOR_MISSES = 1.5, 0.1  # always added, so that the estimate is never 0 or 1


class Acceptance:
    __slots__ = ("_hits", "_misses")

    def __init__(self) -> None:
        self._hits, self._misses = 0.0, 0.7  # a new request gets about two chances in three

    def chance(self) -> float:
        """The probability that a draft is accepted, given that the drafts before it were."""
        hits = self._hits + _PRIOR_HITS
        return hits / (hits + self._misses + _PRIOR_MISSES)

    def record(self, drafted: int, accepted: int) -> None:
        self._hits = _KEPT_PER_DRAFT_STEP * self._hits + accepted
        self._misses *= _KEPT_PER_DRAFT_STEP
        if accepted < drafted:  # only the first rejection counts: later drafts never had a chance
            self._misses += 1

    def rest(self) -> None:
        """A step without drafts. Misses fade, so that drafting is tried again in time."""
        self._misses *= _KEPT_PER_REST
