"""Keeps prompts that begin alike from computing that beginning side by side.

The prefix cache only holds blocks that are written already. So a prompt that is about to start
looks for a running one that will write its next block, and waits to take that from the cache.
"""

from collections.abc import Container

from camshaft.engine_core.cache.blocks import BlockPool
from camshaft.engine_core.request import Lease


class PrefixWriters:
    """The prompts in progress that one priority's new prompts may wait for, during one pass."""

    def __init__(self, pool: BlockPool, leases: list[Lease], in_step: Container[Lease]) -> None:
        """`leases` must leave out the less urgent ones, which may not run for a long time."""
        self._pool = pool
        self._writers = [
            lease
            for lease in (leases if pool.caches_prefixes else ())
            if lease.confirmed < len(lease.request.tokens) - 1
            and (lease.has_started or lease in in_step)
        ]

    def add(self, lease: Lease) -> None:
        if self._pool.caches_prefixes:
            self._writers.append(lease)

    def find(self, lease: Lease) -> Lease | None:
        """A lease that is going to write the next block of this one, which hasn't started."""
        pool, index = self._pool, len(lease.blocks)
        if not lease.can_take_cached_block(pool.block_size):
            return None
        for writer in self._writers:
            request = writer.request
            first, end = writer.confirmed // pool.block_size, len(request.tokens) // pool.block_size
            if (
                first <= index < end
                and request.lease is writer  # it may have been evicted during this pass
                and pool.block_hash(request, index) == pool.block_hash(lease.request, index)
            ):
                return writer
        return None
