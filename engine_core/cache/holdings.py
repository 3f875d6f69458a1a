"""Which requests hold slots and KV blocks, and how they get them and give them up."""

from camshaft.engine_core.cache.blocks import BlockPool
from camshaft.engine_core.request import Lease, Request


class Holdings:
    def __init__(self, pool: BlockPool, num_slots: int) -> None:
        self.pool = pool
        self.free_slots = list(range(num_slots - 1, -1, -1))
        self.running: dict[int, Lease] = {}  # by slot
        self.paused: dict[Request, Lease] = {}  # ended leases that have kept their blocks
        self._in_prompt: list[Lease] = []  # leases that may still lack blocks for their prompts

    def leases(self) -> list[Lease]:
        """All that hold blocks."""
        return [*self.running.values(), *self.paused.values()]

    def promised_blocks(self, priority: int | None = None) -> int:
        """The blocks that admitted prompts have yet to take, since they take them chunk by chunk.

        With `priority`, only prompts that are at least that urgent count.
        """
        owed = {
            lease: blocks
            for lease in self._in_prompt
            if lease.request.lease is lease and (blocks := self.blocks_to_come(lease)) > 0
        }
        self._in_prompt = list(owed)
        return sum(
            blocks
            for lease, blocks in owed.items()
            if priority is None or lease.request.priority <= priority
        )

    def blocks_to_come(self, lease: Lease) -> int:
        return self.pool.blocks_for(len(lease.request.tokens)) - len(lease.blocks)

    def find_computed_prefix(self, request: Request) -> tuple[list[int], int]:
        """The blocks that a waiting request would begin with, and how many tokens it could skip.

        They are its own if it was paused. Otherwise they are prefix cache hits, and the count of
        tokens includes hits in the host tier.
        """
        if kept := self.paused.get(request):
            return kept.blocks, kept.confirmed
        cached = self.pool.find_prefix(request)
        on_host = self.pool.count_on_host(request, len(cached))
        return cached, (len(cached) + on_host) * self.pool.block_size

    def start(self, request: Request, blocks: list[int], computed: int) -> Lease:
        kept = self.paused.pop(request, None)
        indexed = kept.blocks_indexed if kept else len(blocks)
        if not kept:
            self.pool.share(blocks)
            blocks += self.pool.restore(
                request, indexed, computed // self.pool.block_size - indexed
            )
        lease = Lease(request, self.free_slots.pop(), blocks, computed, computed, indexed)
        request.lease = self.running[lease.slot] = lease
        self._in_prompt.append(lease)
        return lease

    def take_cached_blocks(self, lease: Lease) -> None:
        """Before a lease starts, skip whatever has reached the prefix cache since its admission."""
        if lease.can_take_cached_block(self.pool.block_size):
            self.pool.share(cached := self.pool.find_prefix(lease.request, len(lease.blocks)))
            lease.blocks += cached
            lease.confirmed = lease.planned = len(lease.blocks) * self.pool.block_size

    def grow(self, lease: Lease, tokens: int) -> None:
        """Take the blocks for this many tokens in all."""
        lease.blocks += self.pool.allocate(max(self.pool.blocks_for(tokens) - len(lease.blocks), 0))

    def pause(self, lease: Lease) -> None:
        """Give up the slot, and keep the KV."""
        self._end(lease)
        self.paused[lease.request] = lease

    def release(self, request: Request) -> None:
        """Give up whatever it holds. Its full blocks stay in the prefix cache."""
        if lease := request.lease:
            self._end(lease)
        if lease := lease or self.paused.pop(request, None):
            self.pool.release(lease.blocks, request.given_priority)

    def _end(self, lease: Lease) -> None:
        lease.request.lease = None
        del self.running[lease.slot]
        self.free_slots.append(lease.slot)
