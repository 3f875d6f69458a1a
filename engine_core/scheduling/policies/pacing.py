"""Limits how much less urgent work may slow a step.

A step's most urgent requests are its *leaders*, and any others are *riders*. Riders may lengthen
the step only by `max_slowdown`, or while the leaders keep their target rate. Leaders have no limit,
unless more urgent work has run recently and may return. Then their prefills are cut into short
steps.
"""

from bisect import bisect_right
from dataclasses import dataclass

from camshaft.config import EngineConfig
from camshaft.engine_core.scheduling.policies.step_cost import StepCost, Work

_URGENT_WORK_MEMORY_SECONDS = 30.0
# The length of a short step, in multiples of a one-token step. An urgent arrival has to wait for a
# step that can't be interrupted, so that kind is shorter.
_SHORT_STEP = 10
_SHORT_INTERRUPTIBLE_STEP = 24
_MAX_HALVINGS = 4  # how often a short step is halved if it keeps being interrupted
_MIN_PROMPT_TOKENS = 16  # a short step gets this many, even if they are predicted not to fit
# A step may take this fraction of the time between two tokens at the target rate. The rest covers
# messages and prediction errors.
_SHARE_OF_TARGET = 0.9
# New leaders have just waited for a less urgent step to end or be dropped. That counts against
# `max_slowdown`, or their first token would pay twice.
_SLOWDOWN_OF_ARRIVING = 0.1


@dataclass(slots=True)
class Pace:
    """A limit on a step's predicted time. Once it has cut one request short, it is `spent`."""

    _cost: StepCost
    _work: Work
    _seconds: float
    only_prompts: bool = False  # decodes are neither limited nor counted
    spent: bool = False

    def fit(self, computed: int, tokens: int) -> int:
        """The number of a request's tokens that fit. The pace is spent if not all of them do."""
        if self.only_prompts and tokens == 1:
            return 1
        if self.spent:
            return 0
        fitting = self.count_fitting(computed, tokens)
        self.spent = fitting < tokens
        return fitting

    def count_fitting(self, computed: int, tokens: int) -> int:
        """The same as `fit`, without spending the pace."""

        def seconds_with(rows: int) -> float:
            return self._cost.predict(self._work.plus(computed, rows))

        if seconds_with(tokens) <= self._seconds:
            return tokens
        fitting = bisect_right(range(1, tokens), self._seconds, key=seconds_with)
        if self.only_prompts and not self._work.rows:
            return min(max(fitting, _MIN_PROMPT_TOKENS), tokens)
        return fitting

    def set_aside(self, seconds: float) -> None:
        """Reserve time for work that the cost model doesn't know of, such as a grammar's masks."""
        self._seconds -= seconds

    def charge(self, computed: int, tokens: int) -> None:
        if tokens > 1 or not self.only_prompts:
            self._work = self._work.plus(computed, tokens)


class Pacer:
    def __init__(self, cost: StepCost, config: EngineConfig, is_interruptible: bool) -> None:
        self._cost = cost
        self._max_slowdown = config.max_slowdown
        self._bulk_priority = config.bulk_priority
        target = config.target_tokens_per_second
        self._target_seconds = _SHARE_OF_TARGET / target if target else 0.0
        self._short_step = _SHORT_INTERRUPTIBLE_STEP if is_interruptible else _SHORT_STEP
        self._most_urgent: tuple[int, float] | None = None  # a priority, and when it last ran
        self._interrupted_priority = 0
        self._interruptions = 0  # recent ones: each step that finishes cancels one

    def observe(self, priority: int, was_interrupted: bool) -> None:
        """Note how a step ended. `priority` is that of its leaders."""
        if was_interrupted:
            self._interrupted_priority = priority
            self._interruptions = min(self._interruptions + 1, _MAX_HALVINGS + 1)
        elif self._interruptions and priority >= self._interrupted_priority:
            self._interruptions -= 1

    def for_leaders(self, priority: int, now: float) -> Pace | None:
        """The pace for a step's most urgent work: none, unless work more urgent still may return.

        Then prompts go in short chunks, so that an arrival waits for little, or wastes little.
        """
        if not self._max_slowdown:
            return None
        recent = self._most_urgent
        priority = min(priority, self._bulk_priority)
        if not recent or priority <= recent[0] or now - recent[1] > _URGENT_WORK_MEMORY_SECONDS:
            self._most_urgent = priority, now
            return None
        seconds = self._short_step * self._cost.predict(Work().plus(0, 1))
        # If steps outlast the gaps between urgent requests, none ever ends. So they shrink to fit.
        seconds /= 2 ** max(self._interruptions - 1, 0)
        return Pace(self._cost, Work(), seconds, only_prompts=True)

    def protects(self, leaders_priority: int) -> bool:
        """Whether leaders of this priority hold back less urgent work. Bulk leaders don't."""
        return bool(self._max_slowdown) and leaders_priority < self._bulk_priority

    def for_riders(self, leaders: Work, are_new: bool) -> Pace:
        """The pace for all other work in the step. `are_new` says that no leader has run before."""
        assert self._max_slowdown
        alone = self._cost.predict(leaders)
        if not alone:  # no step has been measured, so no rider is known to fit
            return Pace(self._cost, leaders, -1.0)
        slowdown = self._max_slowdown - (_SLOWDOWN_OF_ARRIVING if are_new else 0.0)
        seconds = max(slowdown * alone, self._target_seconds)
        return Pace(self._cost, leaders, seconds)
