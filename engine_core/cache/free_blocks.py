"""Orders free cached blocks for reclaiming, and protects urgent work's blocks from bulk work.

The least recently used block goes first, unless it is *protected*: recently used by work that is
more urgent than bulk. So a chat still has its prefix at its next turn, however much bulk work ran
in between.
"""

from collections import OrderedDict, defaultdict

from camshaft.config import EngineConfig

_MAX_PROTECTED_PRIORITIES = 16  # bounds the work of `count_protected_from`


class FreeCachedBlocks:
    def __init__(self, config: EngineConfig, num_blocks: int) -> None:
        self._max_protected = num_blocks // 2
        self._bulk_priority = config.bulk_priority
        self._protection_seconds = config.prefix_protection_seconds
        self._now = 0.0
        self._by_age: OrderedDict[int, None] = OrderedDict()
        self._protected = defaultdict[int, OrderedDict[int, None]](OrderedDict)  # by priority, age
        self._num_protected = 0
        # By block: the priority of its most urgent user, and when that claim expires
        self._claims: dict[int, tuple[int, float]] = {}

    def resize(self, num_blocks: int) -> None:
        self._max_protected = num_blocks // 2
        while self._num_protected > self._max_protected:
            self._unprotect_oldest(max(self._protected))

    def advance_clock(self, now: float) -> None:
        self._now = now
        for priority, blocks in list(self._protected.items()):
            while blocks and self._claims[next(iter(blocks))][1] <= now:
                self._unprotect_oldest(priority)

    def note_user(self, block: int, priority: int) -> None:
        """Record that a request of this priority has released the block. Call it before `add`."""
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
        self._protected[priority][block] = None
        self._num_protected += 1
        while (
            self._num_protected > self._max_protected
            or len(self._protected) > _MAX_PROTECTED_PRIORITIES
        ):
            self._unprotect_oldest(max(self._protected))

    def remove(self, block: int) -> None:
        """Remove a block that was taken. Its claim stays, for the taker may be less urgent."""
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
        return sum(len(blocks) for owner, blocks in self._protected.items() if owner < priority)

    def pop(self) -> int:
        if not self._by_age:
            self._unprotect_oldest(max(self._protected))
        return self._by_age.popitem(last=False)[0]

    def _unprotect_oldest(self, priority: int) -> None:
        self.forget(block := next(iter(self._protected[priority])))
        self._by_age[block] = None
