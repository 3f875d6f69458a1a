"""How well a request's drafts have been doing lately."""

_KEPT_PER_DRAFT_STEP, _KEPT_PER_REST = 0.85, 0.985
_PRIOR_HITS, _PRIOR_MISSES = 1.5, 0.1


class Acceptance:
    __slots__ = ("_hits", "_misses")

    def __init__(self) -> None:
        self._hits, self._misses = 0.0, 0.7  # a new request gets about two chances in three

    def chance(self) -> float:
        """That a draft is accepted, given that those before it were."""
        hits = self._hits + _PRIOR_HITS
        return hits / (hits + self._misses + _PRIOR_MISSES)

    def record(self, drafted: int, accepted: int) -> None:
        self._hits = _KEPT_PER_DRAFT_STEP * self._hits + accepted
        self._misses = _KEPT_PER_DRAFT_STEP * self._misses + (accepted < drafted)

    def rest(self) -> None:
        """A step without drafts. Misses fade, so that drafting is tried again in time."""
        self._misses *= _KEPT_PER_REST
