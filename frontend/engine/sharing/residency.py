"""Says which of a device's models are loaded, and how large their KV caches may grow.

It does no I/O and reads no clock. To make room for a *newcomer*, a model that has work and isn't
loaded, it takes memory in this order:

1. What other models only have cached, and the KV of less urgent work.
2. Idle models, least recently used first. One that was just in use gets a moment to be used again,
   unless the newcomer is more urgent than that use.
3. Models whose work is strictly less urgent. Their requests go on later, as after a crash.

Otherwise the newcomer waits. Once an equal has had its time, that one is *closed*: its new requests
are held back, so that it finishes what it has and becomes idle. Nothing starves, then, and each
load serves all the work that has gathered for it.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass

from camshaft.frontend.engine.demand import aged

# How long a model may keep an equal waiting, in multiples of the time that it took to load
_TIME_FOR_URGENT_WORK = 2
_TIME_FOR_BULK_WORK = 20


@dataclass(eq=False)
class Resident:
    """One model, as `Residency` sees it."""

    least_bytes: int  # its weights, its processes, and the KV of one request of full length
    most_bytes: int  # likewise, with all the KV that it could use
    bulk_priority: int
    aging_seconds: float | None = None
    keep_alive: float = math.inf  # the seconds for which it stays loaded while idle
    usual_keep_alive: float = math.inf  # what that returns to when it has expired
    used_bytes: int = 0  # at the last count: `least_bytes`, or more if live requests hold more KV
    # Set by `note_demand` and `note_ready`
    priority: int | None = None
    last_priority: int = 0  # the most urgent since it was last idle
    since: float = 0.0  # when it became idle, or began to wait for memory
    ready_at: float = math.inf
    load_seconds: float = 0.0
    # Set by `Residency.plan`
    is_loaded: bool = False  # or loading
    loaded_at: float = 0.0
    allowed_bytes: int = 0
    closed_from: int | None = None  # new requests of this priority and beyond are held back

    def note_demand(self, priority: int | None, now: float) -> None:
        if (priority is None) != (self.priority is None):
            self.since = now
        if priority is not None:
            is_new = self.priority is None
            self.last_priority = priority if is_new else min(priority, self.last_priority)
        self.priority = priority

    def note_ready(self, now: float) -> None:
        if self.ready_at == math.inf:
            self.ready_at = now
            self.load_seconds = now - self.loaded_at

    def note_unloaded(self, now: float) -> None:
        self.is_loaded = False
        self.since = now
        self.ready_at = math.inf
        self.allowed_bytes = self.used_bytes = 0
        self.closed_from = None

    @property
    def expires_at(self) -> float:
        is_idle = self.is_loaded and self.priority is None
        return self.since + self.keep_alive if is_idle else math.inf

    @property
    def is_waiting(self) -> bool:
        return not self.is_loaded and self.priority is not None


class Residency:
    """Call `plan` after every change, when a model expires, and now and then while any waits."""

    def __init__(self, budget: int, max_loaded: int | None) -> None:
        self.members: list[Resident] = []
        self.budget = budget
        self.max_loaded = max_loaded or math.inf

    def plan(self, now: float) -> None:
        for member in self.members:
            member.closed_from = None
            if member.expires_at <= now:
                member.keep_alive = member.usual_keep_alive
                member.note_unloaded(now)
        most_urgent = min((m.priority for m in self.members if m.priority is not None), default=0)
        levels = {
            each: aged(each.priority, now - each.since, each.aging_seconds, most_urgent)
            for each in self.members
            if each.priority is not None and not each.is_loaded
        }
        is_first_in_line = True
        for newcomer in sorted(levels, key=lambda each: (levels[each], each.since)):
            # It couldn't run yet, and loading takes the cores from whatever does.
            outranked_below = min(levels[newcomer], newcomer.bulk_priority)
            if any(_has_work_before(each, outranked_below) for each in self._loaded()):
                break
            if is_first_in_line:
                self._make_room(newcomer, levels[newcomer], now)
            if self._fits(newcomer, self._loaded()):
                self._load(newcomer, now)
            else:
                is_first_in_line = False
        self._share_spare_memory()

    def _loaded(self) -> list[Resident]:
        return [each for each in self.members if each.is_loaded]

    def _fits(self, newcomer: Resident, others: list[Resident]) -> bool:
        needed = newcomer.least_bytes + sum(_bytes_kept(each, newcomer) for each in others)
        return needed <= self.budget and len(others) < self.max_loaded

    def _make_room(self, newcomer: Resident, level: int, now: float) -> None:
        """Unload as few models as suffice, or close those that must become idle first."""
        loaded = self._loaded()
        ranks = {m: rank for m in loaded if (rank := _rank_as_victim(m, newcomer, level, now))}
        staying = [each for each in loaded if each not in ranks]
        if not self._fits(newcomer, staying):
            return
        victims = []
        for member in sorted(ranks, key=ranks.__getitem__, reverse=True):
            if self._fits(newcomer, [*staying, member]):
                staying.append(member)
            else:
                victims.append(member)
        if any(ranks[each][0] == _MUST_FINISH for each in victims):
            for member in victims:
                member.closed_from = level
        else:
            for member in victims:
                member.note_unloaded(now)

    def _load(self, newcomer: Resident, now: float) -> None:
        for member in self._loaded():
            member.allowed_bytes = _bytes_kept(member, newcomer)
        newcomer.is_loaded = True
        newcomer.loaded_at = now
        newcomer.allowed_bytes = newcomer.least_bytes

    def _share_spare_memory(self) -> None:
        """Let the smallest caches grow until the budget is used. No model with work loses any."""
        loaded = self._loaded()

        def bytes_at(spare: int, member: Resident) -> int:
            kept = 0 if member.priority is None else member.allowed_bytes
            return max(min(member.least_bytes + spare, member.most_bytes), kept)

        def total_at(spare: int) -> int:
            return sum(bytes_at(spare, each) for each in loaded)

        most = max((each.most_bytes - each.least_bytes for each in loaded), default=0)
        spare = bisect_right(range(1, most + 1), self.budget, key=total_at)
        for member in loaded:
            member.allowed_bytes = bytes_at(spare, member)


_IDLE, _LESS_URGENT, _MUST_FINISH = range(3)


def _rank_as_victim(
    member: Resident, newcomer: Resident, level: int, now: float
) -> tuple[int, float] | None:
    """Rank a loaded model, the lowest going first. Returns None if the newcomer can't have it."""
    assert newcomer.priority is not None
    is_bulk = newcomer.priority >= newcomer.bulk_priority
    its_time = member.load_seconds * (_TIME_FOR_BULK_WORK if is_bulk else _TIME_FOR_URGENT_WORK)
    has_had_its_time = now - max(member.ready_at, newcomer.since) >= its_time
    if member.priority is None:
        # Waiting for as long as a reload would take costs at most twice the best choice.
        lingers = now - member.since < member.load_seconds
        must_yield = newcomer.priority < member.last_priority or (
            has_had_its_time and level <= member.last_priority
        )
        return (_IDLE, member.since) if must_yield or not lingers else None
    if newcomer.priority < member.priority:
        return _LESS_URGENT, -member.priority
    is_equal = level <= member.priority
    return (_MUST_FINISH, member.ready_at) if is_equal and has_had_its_time else None


def _has_work_before(member: Resident, priority: int) -> bool:
    return member.priority is not None and member.priority < priority


def _bytes_kept(member: Resident, newcomer: Resident) -> int:
    """What a loaded model keeps beside a newcomer, which takes KV only from less urgent work."""
    assert newcomer.priority is not None
    if _has_work_before(member, newcomer.priority + 1):
        return min(max(member.used_bytes, member.least_bytes), member.allowed_bytes)
    return member.least_bytes
