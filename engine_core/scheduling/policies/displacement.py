"""Chooses which requests to evict so that a more urgent one can be admitted."""

from collections import Counter

from camshaft.engine_core.cache.blocks import BlockPool
from camshaft.engine_core.request import Lease
from camshaft.protocol.cache_groups import NO_BLOCK


def choose_victims(
    candidates: list[Lease], missing: int, pool: BlockPool, reused: list[int]
) -> list[Lease] | None:
    """Choose the fewest candidates whose eviction frees `missing` blocks, least urgent first.

    Returns None if evicting all of them would not be enough. `reused` is the newcomer's prefix
    cache hit. It will hold those blocks itself, so freeing them gains nothing.
    """
    if sum(len(lease.blocks) for lease in candidates) < missing:
        return None
    gain = _Gain(pool, {*reused, NO_BLOCK})

    def preference(lease: Lease) -> tuple[int, int, int]:
        alone = gain.change(lease, +1)
        gain.change(lease, -1)
        return lease.request.priority, min(alone, missing), lease.request.arrival

    victims = []
    for lease in sorted(candidates, key=preference, reverse=True):
        victims.append(lease)
        if gain.change(lease, +1) >= missing:
            break
    else:
        return None
    for lease in victims[-2::-1]:  # a later victim may have made an earlier one needless
        if gain.change(lease, -1) >= missing:
            victims.remove(lease)
        else:
            gain.change(lease, +1)
    return victims


class _Gain:
    """Counts the blocks that a set of victims would free.

    A shared block is freed only if all of its holders are victims.
    """

    def __init__(self, pool: BlockPool, reused: set[int]) -> None:
        self._ref_counts = pool.ref_counts
        self._reused = reused
        self._leaving = Counter[int]()
        self._freed = 0

    def change(self, lease: Lease, by: int) -> int:
        """Add a victim to the set (`by` is +1) or take one out (-1). Returns the new count."""
        for block in lease.blocks:
            if block in self._reused:
                continue
            if self._leaving[block] == self._ref_counts[block]:
                self._freed -= 1
            self._leaving[block] += by
            if self._leaving[block] == self._ref_counts[block]:
                self._freed += 1
        return self._freed
