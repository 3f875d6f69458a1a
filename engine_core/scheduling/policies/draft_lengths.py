"""Decides how many drafts are worth their time, for each request in a step."""

from bisect import bisect_left

from camshaft.engine_core.request import Lease
from camshaft.engine_core.scheduling.policies.step_cost import StepCost, Work
from camshaft.protocol.steps import StepResult

_REFUSALS_BEFORE_A_TRIAL = 8


class DraftLengths:
    """Grants a draft only if it raises the step's expected tokens per second.

    Drafts are made in *turns*: turn n makes the nth draft of every request that gets that many.
    """

    def __init__(self, cost: StepCost) -> None:
        self._cost = cost
        self._drafter_cost = StepCost()  # the time of one turn, from the second on
        self._refusals = 0  # steps in a row without a draft

    def observe(self, result: StepResult) -> None:
        turns = max(result.num_drafts, default=0) - 1
        if turns > 0 and result.draft_seconds:
            rows = round(sum(max(drafts - 1, 0) for drafts in result.num_drafts) / turns)
            self._drafter_cost.observe(Work(rows, rows), result.draft_seconds / turns)

    def choose(self, limits: dict[Lease, int], work: Work, budget: int) -> dict[Lease, int]:
        """Choose each request's number of drafts, within its limit and the step's token budget.

        Each turn gives one more draft to the requests with the best acceptance rates, for as long
        as that is worthwhile. `work` is the step without drafts.
        """
        chosen: dict[Lease, int] = {}
        chance = {lease: lease.request.acceptance.chance() for lease in limits}
        context = work.context // work.outputs
        candidates = sorted(limits, key=chance.__getitem__, reverse=True)
        tokens = float(work.outputs)
        drafter_seconds = 0.0
        turn = 1
        while candidates := [lease for lease in candidates if limits[lease] >= turn][:budget]:
            gains = [chance[lease] ** turn for lease in candidates]  # expected tokens from each
            seconds_so_far = self._cost.predict(work) + drafter_seconds
            count = self._count_worthwhile(gains, work, context, turn, seconds_so_far / tokens)
            if turn == 1:
                self._refusals = 0 if count else self._refusals + 1
                # Try a draft now and then, or one slow step would turn drafting off for ever.
                if not count and self._refusals % _REFUSALS_BEFORE_A_TRIAL == 0:
                    count = 1
            candidates = candidates[:count]
            chosen |= dict.fromkeys(candidates, turn)
            work = work.plus_drafts(count, context)
            tokens += sum(gains[:count])
            drafter_seconds += self._drafting_seconds(count, turn)
            budget -= count
            turn += 1
        for lease in limits.keys() - chosen.keys():
            lease.request.acceptance.record_no_drafts()
        return chosen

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
