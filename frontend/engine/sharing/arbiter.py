"""Says which of a device's models may run steps. It does no I/O and reads no clock.

The model with the most urgent work has the *turn*, and the others are paused. If that work isn't
bulk, it interrupts the step in flight and begins at once. Otherwise the step is left to finish
first. Models of equal priority share the time, so that each tenant gets as much, however many
models it uses. Models whose threads fit on the cores together have turns at once.

Nobody waits for a model that is *stalled*: one that has had the turn and made no progress.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from camshaft.frontend.engine.demand import aged
from camshaft.protocol.messages import Pause

# A model keeps the turn until it is this far ahead of an equal. A handover takes under 1 ms.
LEAD_SECONDS = 0.025


@dataclass(eq=False)
class Contender:
    """One model, as the arbiter sees it."""

    share: float  # of the device, that its steps occupy
    bulk_priority: int
    aging_seconds: float | None = None
    # Set through the arbiter's methods
    priority: int | None = None  # None without work, and while its processes are down
    tenants: frozenset[str] = frozenset()
    is_stalled: bool = False
    # Set by `Arbiter.plan`
    pause: Pause | None = None  # what its core must obey
    turn: Literal["none", "running", "ending"] = "none"  # ending: its last step is in flight
    turns_had: int = 0
    is_contested: bool = False  # it may run, and another model has work too
    level: int = 0  # its priority after aging
    last_served: float = 0.0
    lead: float = 0.0  # the time that it has had beyond the equal that has had least


class Arbiter:
    """Call `plan` after every change, and every `LEAD_SECONDS` while any model `is_contested`."""

    def __init__(self) -> None:
        self.members: list[Contender] = []
        self._now = 0.0

    def set_demand(
        self, member: Contender, priority: int | None, tenants: frozenset[str], now: float
    ) -> None:
        self._charge(now)
        if member.priority is None:
            member.last_served = now
        if priority is None:
            member.turn = "none"
            member.is_stalled = False
        elif priority != member.priority:
            member.level = priority
        member.priority = priority
        member.tenants = tenants

    def note_paused(self, member: Contender, now: float) -> None:
        self._charge(now)
        member.is_stalled = False
        if member.turn == "ending":
            member.turn = "none"

    def note_progress(self, member: Contender, is_stalled: bool, now: float) -> None:
        self._charge(now)
        member.is_stalled = is_stalled and member.priority is not None
        if is_stalled:
            member.turn = "none"

    def plan(self, now: float) -> None:
        self._charge(now)
        wanting = [each for each in self.members if each.priority is not None]
        order = self._order([each for each in wanting if not each.is_stalled], now)
        chosen = _as_many_as_fit(order)
        for member in wanting:
            if member not in chosen:
                self._hold_back(member, order[0] if order else None)
        is_awaited = any(_is_finishing_its_step(each) for each in order if each not in chosen)
        for member in chosen:
            if member.turn == "none" and is_awaited:
                member.pause = member.pause or Pause()
            else:
                member.turns_had += member.turn == "none"
                member.turn = "running"
                member.pause = None
        for member in self.members:
            may_run = member.turn != "none" or (member.is_stalled and not member.pause)
            member.is_contested = may_run and len(wanting) > 1

    def _order(self, members: list[Contender], now: float) -> list[Contender]:
        most_urgent = min((each.priority or 0 for each in members), default=0)
        for member in members:
            assert member.priority is not None
            if member.turn == "none":
                waited = now - member.last_served
                member.level = aged(member.priority, waited, member.aging_seconds, most_urgent)
            else:  # what it has gained by aging lasts for this turn
                member.level = max(member.level, most_urgent)
                member.last_served = now
        return sorted(
            members,
            key=lambda each: (each.level, each.lead - LEAD_SECONDS * (each.turn == "running")),
        )

    def _hold_back(self, member: Contender, first: Contender | None) -> None:
        if member.is_stalled and (not first or member.level <= first.level):
            member.pause = None  # it takes no time, and must be able to show that it is back
            return
        assert first
        interrupts = first.level < min(member.level, member.bulk_priority)
        member.pause = Pause(first.level if interrupts else None)
        if member.turn == "running":
            member.turn = "ending"

    def _charge(self, now: float) -> None:
        """Charge the time since the last call to those that had a turn while an equal waited."""
        seconds = now - self._now
        self._now = now
        live = [each for each in self.members if each.priority is not None and not each.is_stalled]
        first = min((each.level for each in live), default=0)
        if not (equals := [each for each in live if each.level == first]):
            return
        models_used = Counter(tenant for each in equals for tenant in each.tenants)
        for member in equals:
            if member.turn != "none":
                member.lead += seconds / sum(1 / models_used[each] for each in member.tenants)
        # Everybody's lead shrinks, and none becomes negative: time spent idle earns no credit.
        least = min(each.lead for each in equals)
        for member in self.members:
            member.lead = max(member.lead - least, 0.0)


def _as_many_as_fit(order: list[Contender]) -> list[Contender]:
    chosen = order[:1]
    for member in order[1:]:
        if sum(each.share for each in (*chosen, member)) > 1 + 1e-9:
            break
        chosen.append(member)
    return chosen


def _is_finishing_its_step(member: Contender) -> bool:
    return member.turn == "ending" and member.pause == Pause()
