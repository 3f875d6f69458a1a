"""The order in which cached blocks are reclaimed, and which of them less urgent work must leave.

Blocks go by age, except those that are *protected*: used lately by work that is more urgent than
bulk. So a conversation still has its prefix at its next turn, however much bulk work ran between.
"""

from collections import OrderedDict

_MOST_PROTECTED_PRIORITIES = 16  # which bounds the work of each look-up


class FreeCachedBlocks:
    def __init__(self, num_blocks: int, bulk_priority: int, protection_seconds: float) -> None:
        self._most_protected = num_blocks // 2
        self._bulk_priority, self._protection_seconds = bulk_priority, protection_seconds
        self._now = 0.0
        self._by_age: OrderedDict[int, None] = OrderedDict()
        self._protected: dict[int, OrderedDict[int, None]] = {}  # by priority, and then by age
        self._num_protected = 0
        # By block: the priority of its most urgent user, and until when that counts
        self._claims: dict[int, tuple[int, float]] = {}

    def advance_clock(self, now: float) -> None:
        self._now = now
        for priority, blocks in list(self._protected.items()):
            while blocks and self._claims[next(iter(blocks))][1] <= now:
                self._unprotect_oldest(priority)

    def note_user(self, block: int, priority: int) -> None:
        """Call for each request that lets go of a cached block, before `add`."""
        if priority < self._bulk_priority:
            claimant, until = self._claims.get(block, (priority, 0.0))
            if priority <= claimant or until <= self._now:
                self._claims[block] = priority, self._now + self._protection_seconds

    def add(self, block: int, is_wanted: bool) -> None:
        priority, until = self._claims.get(block, (0, 0.0))
        if until <= self._now:
            self._claims.pop(block, None)
            self._by_age[block] = None
            self._by_age.move_to_end(block, last=is_wanted)
            return
        if priority not in self._protected:
            self._protected[priority] = OrderedDict()
        self._protected[priority][block] = None
        self._num_protected += 1
        while (
            self._num_protected > self._most_protected
            or len(self._protected) > _MOST_PROTECTED_PRIORITIES
        ):
            self._unprotect_oldest(max(self._protected))

    def remove(self, block: int) -> None:
        """A request has taken it back. Its claim stands, in case that request is less urgent."""
        if block in self._by_age:
            del self._by_age[block]
            return
        priority = self._claims[block][0]
        del self._protected[priority][block]
        self._num_protected -= 1
        if not self._protected[priority]:
            del self._protected[priority]

    def forget(self, block: int) -> None:
        self.remove(block)
        self._claims.pop(block, None)

    def count_protected_from(self, priority: int) -> int:
        return sum(len(blocks) for its, blocks in self._protected.items() if its < priority)

    def pop(self) -> int:
        if not self._by_age:
            self._unprotect_oldest(max(self._protected))
        return self._by_age.popitem(last=False)[0]

    def _unprotect_oldest(self, priority: int) -> None:
        self.forget(block := next(iter(self._protected[priority])))
        self._by_age[block] = None
