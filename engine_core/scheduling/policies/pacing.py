"""Limits how much one request's work may slow another's step.

A step's most urgent requests are its *leaders*, and any others are *riders*. Riders may lengthen
the step only by `max_slowdown`, or while the leaders keep their target rate. The leaders' own
prompts are cut short in two cases: more urgent work has run recently and may return, or another
leader is streaming its answer.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

from camshaft.config import EngineConfig
from camshaft.engine_core.request import Lease
from camshaft.engine_core.scheduling.policies.step_cost import StepCost, Work
from camshaft.protocol.steps import StepResult

_URGENT_WORK_MEMORY_SECONDS = 30.0
# The length of a short step, in multiples of a one-token step. An urgent arrival has to wait for a
# step that can't be interrupted, so that kind is shorter.
_SHORT_STEP = 10
_SHORT_INTERRUPTIBLE_STEP = 24
_MAX_HALVINGS = 4  # how often a short step is halved if it keeps being interrupted
# A leader's prompt gets this many, even if they are predicted not to fit. Each chunk reads all of
# the prompt's KV, and fewer rows would leave the kernels' tiles half empty.
_MIN_PROMPT_TOKENS = 16
# A step may take this fraction of the time between two tokens at the target rate. The rest covers
# messages and prediction errors.
_SHARE_OF_TARGET = 0.9
# New leaders have just waited for a less urgent step to end or be dropped. That counts against
# `max_slowdown`, or their first token would pay twice.
_SLOWDOWN_OF_ARRIVING = 0.1
_STREAM_SLOWDOWN = 3.75  # the factor by which its equals' prompts may slow a stream
_SHORT_PROMPT_TOKENS = 256
_MAX_RESTS = 32  # in a row, so that a wrong prediction can't starve a prompt
_STEPS_BETWEEN_RESTS = 32  # at most: only a rest shows the cost model what the decodes take alone
_FIRST_TOWER_SECONDS = 0.05  # in a step, until the cost model knows what a prompt's chunk takes


@dataclass(slots=True)
class Pace:
    """A limit on a step's predicted time. Once it has cut one request short, it is `spent`."""

    _cost: StepCost
    _work: Work
    seconds: float
    min_tokens: int = 0  # for the request that it cuts short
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
        return max(fitting, min(self.min_tokens, tokens))

    def count_fitting(self, computed: int, tokens: int) -> int:
        def seconds_with(rows: int) -> float:
            return self._cost.predict(self._work.plus(computed, rows))

        if seconds_with(tokens) <= self.seconds:
            return tokens
        return bisect_right(range(1, tokens), self.seconds, key=seconds_with)

    def overrun(self) -> float:
        """The predicted time beyond the limit, as a fraction of the limit."""
        return max(self._cost.predict(self._work) / self.seconds - 1, 0)

    def set_aside(self, seconds: float) -> None:
        """Reserve time for work that the cost model doesn't know of, such as a grammar's masks."""
        self.seconds -= seconds

    def set_aside_for_weights(self, share: float) -> None:
        """Reserve the time to read further weights, given as a fraction of the model's."""
        self.seconds -= share * self._cost.predict(Work().plus(0, 1))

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
        self._drafts = 0  # in the last step
        self._rests_due = 1.0  # a *rest* is a step in which the prompts beside a stream get nothing

    def observe(self, priority: int, result: StepResult) -> None:
        """Note how a step ended. `priority` is that of its leaders."""
        self._drafts = sum(result.num_drafts)
        if result.interrupted:
            self._interrupted_priority = priority
            self._interruptions = min(self._interruptions + 1, _MAX_HALVINGS + 1)
        elif self._interruptions and priority >= self._interrupted_priority:
            self._interruptions -= 1

    def note_work(self, priority: int, now: float) -> bool:
        """Note that work runs, of any model. Returns whether it is the most urgent of late."""
        recent = self._most_urgent
        priority = min(priority, self._bulk_priority)
        if recent and priority > recent[0] and now - recent[1] <= _URGENT_WORK_MEMORY_SECONDS:
            return False
        self._most_urgent = priority, now
        return True

    def for_leaders(self, priority: int, now: float) -> Pace | None:
        """The pace for a step's most urgent work: none, unless work more urgent still may return.

        Then prompts go in short chunks, so that an arrival waits for little, or wastes little.
        """
        if not self._max_slowdown or self.note_work(priority, now):
            return None
        seconds = self._short_step * self._cost.predict(Work().plus(0, 1))
        # If steps outlast the gaps between urgent requests, none ever ends. So they shrink to fit.
        seconds /= 2 ** max(self._interruptions - 1, 0)
        return Pace(self._cost, Work(), seconds, _MIN_PROMPT_TOKENS, only_prompts=True)

    def protects_streams(self, decodes: Iterable[Lease], prompts: list[Lease]) -> bool:
        """Whether a step's leading `decodes` hold back the `prompts` of their own priority.

        They don't if all of those are short and streamed too. Such prompts soon join the decodes,
        and cutting them up would cost a burst of chats its throughput.
        """
        return (
            self.protects(prompts[0].request.priority)
            and any(lease.request.is_streamed for lease in decodes)
            and not all(
                lease.request.is_streamed and len(lease.request.tokens) <= _SHORT_PROMPT_TOKENS
                for lease in prompts
            )
        )

    def beside_streams(self, decodes: Work, leaders_pace: Pace | None) -> Pace:
        """The pace for prompts beside `decodes`. Pass it to `schedule_rests` once it is used."""
        assert self._max_slowdown
        # Drafts are granted after prompts, so the last step's stand in for them.
        decodes = decodes.plus_drafts(self._drafts, decodes.context // decodes.outputs)
        alone = self._cost.predict(decodes)
        # Equals may always have what less urgent work could.
        seconds = max(max(_STREAM_SLOWDOWN, self._max_slowdown) * alone, self._target_seconds)
        if leaders_pace:
            seconds = min(seconds, alone + leaders_pace.seconds)
        if self._rests_due >= 1 or not alone:
            self._rests_due = max(self._rests_due - 1, 0)
            return Pace(self._cost, decodes, seconds, spent=True)
        return Pace(self._cost, decodes, seconds, _MIN_PROMPT_TOKENS)

    def schedule_rests(self, pace: Pace) -> None:
        """Make up for a step that its smallest chunk made too long, so streams keep their rate."""
        rests = pace.overrun() / (1 - 1 / _STREAM_SLOWDOWN)  # a rest saves this much of a limit
        self._rests_due += min(max(rests, 1 / _STEPS_BETWEEN_RESTS), _MAX_RESTS)

    def seconds_for_tower(self, tokens: int) -> float:
        """The time that a chunk of a prompt would take, which a picture gets in its place."""
        return self._cost.predict(Work().plus(0, tokens)) or _FIRST_TOWER_SECONDS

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
