"""Allocates slots, KV blocks and recurrent states to requests, and frees them."""

from camshaft.config import EngineConfig
from camshaft.engine_core.cache.blocks import BlockPool
from camshaft.engine_core.cache.prefixes import Prefix, PrefixCache, mark_resume_points
from camshaft.engine_core.cache.states import RecurrentStates
from camshaft.engine_core.request import Lease, Request
from camshaft.protocol.cache_groups import NO_BLOCK
from camshaft.protocol.messages import Ready


class Holdings:
    def __init__(self, config: EngineConfig, ready: Ready) -> None:
        self.groups = ready.groups
        self.block_size = config.block_size
        self.num_slots = self.groups.max_running(config.max_num_seqs, ready.steps_in_flight)
        self.pool = BlockPool(config, ready.num_blocks, ready.num_host_blocks)
        self.states = RecurrentStates(config, ready, self.num_slots)
        self.prefixes = PrefixCache(config, self.groups, self.pool, self.states)
        self.free_slots = list(range(self.num_slots - 1, -1, -1))
        self.running: dict[int, Lease] = {}  # by slot
        self.paused: dict[Request, Lease] = {}  # ended leases that have kept their blocks
        self._in_prompt: list[Lease] = []  # leases that may still lack blocks for their prompts

    def advance_clock(self, now: float) -> None:
        self.pool.free_cached.advance_clock(now)
        self.states.pool.free_cached.advance_clock(now)

    def leases(self) -> list[Lease]:
        """Every lease that holds blocks, whether running or paused."""
        return [*self.running.values(), *self.paused.values()]

    def peak_blocks(self, tokens: int) -> int:
        """The most blocks that a request of this length holds at once."""
        return self.groups.peak_blocks(self._logical_blocks_for(tokens))

    def missing_blocks(self, lease: Lease, tokens: int) -> int:
        """The number of blocks that a lease must add in order to hold this many tokens."""
        return self._logical_blocks_for(tokens) * self.groups.count - len(lease.blocks)

    def promised_blocks(self, priority: int | None = None) -> int:
        """The number of blocks that admitted prompts have yet to take, as they do chunk by chunk.

        With `priority`, only prompts that are at least that urgent count.
        """
        self._in_prompt = [
            lease
            for lease in self._in_prompt
            if lease.request.lease is lease and lease.capacity < len(lease.request.tokens)
        ]
        return sum(
            self.blocks_to_come(lease.request, lease.blocks, lease.confirmed)
            for lease in self._in_prompt
            if priority is None or lease.request.priority <= priority
        )

    def blocks_to_come(self, request: Request, table: list[int], computed: int) -> int:
        """The number of further blocks that a request will hold at the peak of its prefill."""
        groups = self.groups
        logical_blocks = self._logical_blocks_for(len(request.tokens))
        behind_window = groups.windowed * groups.window_start(computed // self.block_size)
        to_take = logical_blocks * groups.count - len(table)
        held = len(table) - behind_window
        return max(min(to_take, groups.peak_blocks(logical_blocks) - held), 0)

    def find_computed_prefix(self, request: Request) -> Prefix:
        """What a waiting request would start from: its own blocks if paused, else cache hits."""
        if kept := self.paused.get(request):
            return Prefix(kept.confirmed, kept.blocks, kept.states[0], {}, {})
        return self.prefixes.find(request, uses_host=True)

    def start(self, request: Request, prefix: Prefix) -> Lease:
        """Admit a request: give it a slot, and the blocks and state of its computed prefix."""
        blocks = prefix.blocks
        state = prefix.state
        groups = self.groups
        if kept := self.paused.pop(request, None):
            indexed = kept.logical_indexed
        else:
            indexed = groups.count_logical(min(prefix.on_host, default=len(blocks)))
            self.pool.share(blocks)
            self.states.pool.share([prefix.state])
            # A read may fill its blocks before the next step could save what they hold.
            restored = self.pool.allocate(len(prefix.on_disk), saves_to_host=False)
            restored += self.pool.host.load(list(prefix.on_host.values()), self.pool.allocate)
            for index, block in zip([*prefix.on_disk, *prefix.on_host], restored, strict=True):
                blocks[index] = block
            if prefix.state_on_disk:
                [state] = self.states.pool.allocate(1)
            if self.prefixes.is_on and (groups.windowed or groups.num_states):
                mark_resume_points(request, prefix, self.running.values())
        lease = Lease(
            request,
            slot=self.free_slots.pop(),
            blocks=blocks,
            capacity=groups.count_logical(len(blocks)) * self.block_size,
            states=[state],
            confirmed=prefix.tokens,
            planned=prefix.tokens,
            logical_indexed=indexed,
        )
        request.lease = self.running[lease.slot] = lease
        self._in_prompt.append(lease)
        return lease

    def take_cached_blocks(self, lease: Lease) -> None:
        """Before a lease starts, skip whatever has reached the prefix cache since its admission."""
        if not lease.can_take_cached_block():
            return
        first = lease.confirmed // self.block_size
        if (prefix := self.prefixes.find(lease.request, first)).blocks:
            self.pool.share(prefix.blocks)
            self.states.pool.share([prefix.state])
            self.states.pool.release(lease.states, lease.request.given_priority)
            lease.blocks += prefix.blocks
            lease.states = [prefix.state]
            lease.confirmed = lease.planned = lease.capacity = prefix.tokens
            self._slide_window(lease, first, prefix.tokens // self.block_size)

    def grow(self, lease: Lease, tokens: int) -> None:
        """Allocate blocks until the lease can hold this many tokens."""
        if tokens > lease.capacity:
            lease.blocks += self.pool.allocate(self.missing_blocks(lease, tokens))
            lease.capacity = self._logical_blocks_for(tokens) * self.block_size

    def settle_full_blocks(self, lease: Lease) -> None:
        """Add newly confirmed blocks to the prefix cache, and free any that left the window."""
        request = lease.request
        first = lease.logical_indexed
        end = lease.logical_indexed = min(lease.confirmed, len(request.tokens)) // self.block_size
        self.prefixes.add(request, lease.blocks, range(first, end))
        self._slide_window(lease, first, end)

    def can_pause(self) -> bool:
        return not self.groups.num_states or len(self.paused) < self.states.max_paused

    def pause(self, lease: Lease) -> None:
        """Free a lease's slot, but keep its KV and its state."""
        self._end(lease)
        self.paused[lease.request] = lease

    def release(self, request: Request) -> None:
        """Free all that a request holds. Its full blocks and snapshots stay in the prefix cache."""
        if lease := request.lease:
            self._end(lease)
        if lease := lease or self.paused.pop(request, None):
            self.pool.release(lease.blocks, request.given_priority)
            if self.groups.num_states:
                self.states.release(lease)

    def _logical_blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _slide_window(self, lease: Lease, old_end: int, new_end: int) -> None:
        """Free the windowed groups' blocks that have left the window.

        Those far from any resume point are reclaimed first, or one long prompt would push whole
        conversations out of the cache. Without full groups, nothing shows where prompts branch, so
        all are kept alike.
        """
        groups = self.groups
        request = lease.request
        for logical in range(groups.window_start(old_end), groups.window_start(new_end)):
            near = range(logical + 1, logical + 2 * groups.window_blocks + 1)
            is_wanted = not groups.full or any(each in near for each in request.resume_points)
            indexes = slice(logical * groups.count + groups.full, (logical + 1) * groups.count)
            self.pool.release(lease.blocks[indexes], request.given_priority if is_wanted else None)
            lease.blocks[indexes] = [NO_BLOCK] * groups.windowed

    def _end(self, lease: Lease) -> None:
        lease.request.lease = None
        del self.running[lease.slot]
        self.free_slots.append(lease.slot)
        if self.groups.num_states:
            self.states.drop_in_flight(lease)
