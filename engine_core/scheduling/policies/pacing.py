"""Limits how long less urgent work may make a step.

A step's most urgent requests are its *leaders*, and any others are *riders*. Riders may lengthen
the step only by `max_slowdown`. Leaders have no limit, unless more urgent work has run lately and
may return. Then their prefills are cut into short steps.
"""

from bisect import bisect_right

from camshaft.engine_core.scheduling.policies.step_cost import StepCost, Work

_URGENT_WORK_MEMORY_SECONDS = 30.0
# The length of a short step, in multiples of a one-token step. An urgent arrival has to wait for a
# step that can't be interrupted, so that kind is shorter.
_SHORT_STEP, _SHORT_INTERRUPTIBLE_STEP = 10, 24
_FEWEST_PROMPT_TOKENS = 16  # a short step gets this many, even if they are predicted not to fit


class Pace:
    """A limit on a step's predicted time. Once it has cut one request short, it is `spent`.

    With `only_prompts`, decodes are neither limited nor counted.
    """

    def __init__(self, cost: StepCost, work: Work, seconds: float, only_prompts: bool) -> None:
        self._cost, self._work, self._seconds = cost, work, seconds
        self.only_prompts = only_prompts
        self.spent = False

    def fit(self, computed: int, tokens: int) -> int:
        """How many of a request's tokens fit."""
        if self.only_prompts and tokens == 1:
            return 1
        if self.spent:
            return 0

        def seconds_with(rows: int) -> float:
            return self._cost.predict(self._work.plus(computed, rows))

        if seconds_with(tokens) <= self._seconds:
            return tokens
        self.spent = True
        fitting = bisect_right(range(1, tokens), self._seconds, key=seconds_with)
        if self.only_prompts and not self._work.rows:
            return min(max(fitting, _FEWEST_PROMPT_TOKENS), tokens)
        return fitting

    def charge(self, computed: int, tokens: int) -> None:
        if tokens > 1 or not self.only_prompts:
            self._work = self._work.plus(computed, tokens)


class Pacer:
    def __init__(self, cost: StepCost, max_slowdown: float, is_interruptible: bool) -> None:
        self._cost, self._max_slowdown = cost, max_slowdown
        self._short_step = _SHORT_INTERRUPTIBLE_STEP if is_interruptible else _SHORT_STEP
        self._most_urgent: tuple[int, float] | None = None  # a priority, and when it last ran

    def for_leaders(self, priority: int, now: float) -> Pace | None:
        """The pace for a step's most urgent work: none, unless work more urgent still may return.

        Then prompts go in short chunks, so that an arrival waits for little, or wastes little.
        """
        recent = self._most_urgent
        if not recent or priority <= recent[0] or now - recent[1] > _URGENT_WORK_MEMORY_SECONDS:
            self._most_urgent = priority, now
            return None
        seconds = self._short_step * self._cost.predict(Work().plus(0, 1))
        return Pace(self._cost, Work(), seconds, only_prompts=True)

    def for_riders(self, leaders: Work) -> Pace:
        """The pace for all other work in the step."""
        seconds = self._max_slowdown * self._cost.predict(leaders)
        # With no step measured yet, nothing is known to fit.
        return Pace(self._cost, leaders, seconds or -1.0, only_prompts=False)
