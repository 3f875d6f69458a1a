"""Decides how many drafts are worth their time, for each request in a step."""

from bisect import bisect_left

from camshaft.engine_core.request import Lease
from camshaft.engine_core.scheduling.policies.step_cost import StepCost, Work
from camshaft.protocol.steps import StepResult

_REFUSALS_BEFORE_A_TRIAL = 8


class DraftLengths:
    """A draft is worth it if it would add tokens faster than the step makes them without it."""

    def __init__(self, cost: StepCost) -> None:
        self._cost = cost
        self._drafter_cost = StepCost()  # of one turn of the drafter, after its first
        self._refusals = 0  # steps in a row without a draft

    def observe(self, result: StepResult) -> None:
        turns = max(result.num_drafts, default=0) - 1
        if turns > 0 and result.draft_seconds:
            rows = round(sum(max(drafts - 1, 0) for drafts in result.num_drafts) / turns)
            self._drafter_cost.observe(Work(rows, rows), result.draft_seconds / turns)

    def choose(self, limits: dict[Lease, int], work: Work, budget: int) -> dict[Lease, int]:
        """Turn by turn, one more for each request that gains most, while that pays."""
        chosen: dict[Lease, int] = {}
        chance = {lease: lease.request.acceptance.chance() for lease in limits}
        context = work.context // work.outputs
        candidates = sorted(limits, key=chance.__getitem__, reverse=True)
        tokens, drafter_seconds, turn = float(work.outputs), 0.0, 1
        while candidates := [lease for lease in candidates if limits[lease] >= turn][:budget]:
            gains = [chance[lease] ** turn for lease in candidates]  # all before it must hold too
            seconds_so_far = self._cost.predict(work) + drafter_seconds
            count = self._count_worthwhile(gains, work, context, turn, seconds_so_far / tokens)
            if turn == 1:
                count = self._at_least_a_trial(count)
            candidates = candidates[:count]
            chosen |= dict.fromkeys(candidates, turn)
            work, tokens = work.plus_drafts(count, context), tokens + sum(gains[:count])
            drafter_seconds += self._drafting_seconds(count, turn)
            budget, turn = budget - count, turn + 1
        for lease in limits.keys() - chosen.keys():
            lease.request.acceptance.rest()
        return chosen

    def _at_least_a_trial(self, count: int) -> int:
        """Or one slow step with drafts would rule them out for good: none would correct it."""
        self._refusals = 0 if count else self._refusals + 1
        return count or int(self._refusals % _REFUSALS_BEFORE_A_TRIAL == 0)

    def _count_worthwhile(
        self, gains: list[float], work: Work, context: int, turn: int, token_seconds: float
    ) -> int:
        def seconds(count: int) -> float:
            return self._cost.predict(work.plus_drafts(count, context))

        def is_a_loss(index: int) -> bool:
            return gains[index] * token_seconds < seconds(index + 1) - seconds(index)

        count = bisect_left(range(len(gains)), True, key=is_a_loss)
        cost = seconds(count) - seconds(0) + self._drafting_seconds(count, turn)
        return count if sum(gains[:count]) * token_seconds >= cost else 0

    def _drafting_seconds(self, count: int, turn: int) -> float:
        return self._drafter_cost.predict(Work(count, count)) if count and turn > 1 else 0.0
