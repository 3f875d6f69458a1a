"""Chooses who gives up their blocks for a more urgent request."""

from collections import Counter

from camshaft.engine_core.cache.blocks import BlockPool
from camshaft.engine_core.request import Lease


def choose_victims(
    candidates: list[Lease], missing: int, pool: BlockPool, reused: list[int]
) -> list[Lease] | None:
    """The fewest that free `missing` blocks, from the worst priority up. None if all would not.

    The newcomer will share the `reused` blocks, so freeing those gains nothing.
    """
    if sum(len(lease.blocks) for lease in candidates) < missing:
        return None
    gain = _Gain(pool, set(reused))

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
    """The blocks that a set of victims would free. A shared block needs all of its holders."""

    def __init__(self, pool: BlockPool, reused: set[int]) -> None:
        self._holders, self._reused = pool.holders, reused
        self._leaving = Counter[int]()
        self._freed = 0

    def change(self, lease: Lease, by: int) -> int:
        for block in lease.blocks:
            if block not in self._reused:
                self._freed -= self._leaving[block] == self._holders[block]
                self._leaving[block] += by
                self._freed += self._leaving[block] == self._holders[block]
        return self._freed
