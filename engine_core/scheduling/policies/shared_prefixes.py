"""Keeps prompts with a common prefix from each computing it at the same time.

The prefix cache holds only blocks that are written already. So a prompt that is about to start
looks for a running one that will write its next block, and waits to take that from the cache. With
recurrent layers it waits for a snapshot, which is taken where the two prompts diverge.
"""

from collections.abc import Container

from camshaft.engine_core.cache.holdings import Holdings
from camshaft.engine_core.request import Lease


class PrefixWriters:
    """The prompts in progress that one priority's new prompts may wait for, during one pass."""

    def __init__(self, holdings: Holdings, leases: list[Lease], in_step: Container[Lease]) -> None:
        """Pass no less urgent `leases`: they may not run for a long time."""
        self._holdings = holdings
        self._writers = [
            lease
            for lease in (leases if holdings.prefixes.is_on else ())
            if lease.confirmed < len(lease.request.tokens) - 1
            and (lease.has_started or lease in in_step)
        ]

    def add(self, lease: Lease) -> None:
        if self._holdings.prefixes.is_on:
            self._writers.append(lease)

    def find(self, lease: Lease) -> Lease | None:
        """Find a running lease that will compute the next part of this unstarted one."""
        size = self._holdings.block_size
        request = lease.request
        if not lease.can_take_cached_block():
            return None
        wanted = range(lease.confirmed // size + 1, request.reusable_tokens // size + 1)
        for writer in self._writers:
            other = writer.request
            ends = [wanted[0]]
            if self._holdings.groups.num_states:
                ends = [end for end in request.resume_points & other.resume_points if end in wanted]
            for end in ends:
                if (
                    writer.confirmed < end * size <= len(other.tokens)
                    and other.lease is writer  # it may have been evicted during this pass
                    and other.block_hash(end - 1) == request.block_hash(end - 1)
                ):
                    return writer
        return None
