"""The prefix cache: finds how much of a request is cached, and adds what requests have computed.

A request can resume at some position only if every kind of cache has its part. Full groups need all
blocks before it, windowed groups the last window, and recurrent layers a snapshot of the state
there.

Windows and snapshots are too large to keep everywhere. So they are kept at a request's *resume
points*: the positions, counted in logical blocks, where later requests are likely to resume.
"""

from bisect import bisect_left
from collections.abc import Container, Iterable
from typing import NamedTuple

from camshaft.config import EngineConfig
from camshaft.engine_core.cache.blocks import BlockPool
from camshaft.engine_core.cache.states import RecurrentStates
from camshaft.engine_core.request import Lease, Request
from camshaft.protocol.cache_groups import NO_BLOCK, CacheGroups
from camshaft.protocol.transfers import STATE_SUFFIX


class Prefix(NamedTuple):
    """The computed tokens that a request can start from."""

    tokens: int
    blocks: list[int]  # its block table, from the logical block at which the search began
    state: int
    on_host: dict[int, bytes]  # keys to load from the host tier, by index in `blocks`
    on_disk: dict[int, bytes]  # likewise, keys to read from the disk
    state_on_disk: bytes = b""  # the key of a snapshot to read, in place of `state`
    branch_point: int = 0  # logical blocks that the full groups hold, even if not all are usable


class PrefixCache:
    def __init__(
        self, config: EngineConfig, groups: CacheGroups, pool: BlockPool, states: RecurrentStates
    ) -> None:
        self._groups = groups
        self._pool = pool
        self._states = states
        self.is_on = config.enable_prefix_caching and groups.keeps_tokens
        self._block_size = config.block_size
        # A block's key is the hash of its logical block, followed by its group.
        self._suffixes = [group.to_bytes(2) for group in range(groups.count)]

    def find(
        self,
        request: Request,
        first: int = 0,
        uses_host: bool = False,
        on_disk: Container[bytes] = (),
    ) -> Prefix:
        """Find the longest prefix to resume from. The request has `first` logical blocks."""
        groups = self._groups
        pool = self._pool

        def holds(logical: int, suffixes: list[bytes]) -> bool:
            for suffix in suffixes:
                key = request.block_hash(logical) + suffix
                is_in_memory = pool.find(key) != NO_BLOCK or (uses_host and key in pool.host)
                if not is_in_memory and key not in on_disk:
                    return False
            return True

        def holds_snapshot(point: int) -> bool:
            is_in_memory = self._states.find(request, point) != NO_BLOCK
            return is_in_memory or request.block_hash(point - 1) + STATE_SUFFIX in on_disk

        full = self._suffixes[: groups.full]
        windowed = self._suffixes[groups.full :]
        end = first
        limit = request.reusable_tokens // self._block_size if self.is_on else 0
        while end < limit and holds(end, full):
            end += 1
        branch_point = end if full else 0
        while end > first:
            if groups.num_states and not holds_snapshot(end):
                end -= 1
                continue
            window = range(max(groups.window_start(end), first), end) if windowed else range(0)
            gap = next(
                (logical for logical in reversed(window) if not holds(logical, windowed)), None
            )
            if gap is None:
                break
            end = gap
        return self._gather(request, first, end)._replace(branch_point=branch_point)

    def keys_of(self, request: Request, logical: int) -> list[bytes]:
        """The keys of a logical block, one for each group."""
        digest = request.block_hash(logical)
        return [digest + suffix for suffix in self._suffixes]

    def add(self, request: Request, table: list[int], logical_blocks: range) -> None:
        for logical in logical_blocks if self.is_on else ():
            for index, key in enumerate(
                self.keys_of(request, logical), logical * self._groups.count
            ):
                self._pool.index(key, table[index])

    def _gather(self, request: Request, first: int, end: int) -> Prefix:
        groups = self._groups
        blocks = list[int]()
        on_host = dict[int, bytes]()
        on_disk = dict[int, bytes]()
        window_start = groups.window_start(end)
        for logical in range(first, end):
            needed = self._suffixes if logical >= window_start else self._suffixes[: groups.full]
            for suffix in needed:
                key = request.block_hash(logical) + suffix
                if (block := self._pool.find(key)) == NO_BLOCK:
                    (on_host if key in self._pool.host else on_disk)[len(blocks)] = key
                blocks.append(block)
            blocks += [NO_BLOCK] * (groups.count - len(needed))
        state = self._states.find(request, end) if end > first else NO_BLOCK
        lacks_state = groups.num_states and end > first and state == NO_BLOCK
        state_on_disk = request.block_hash(end - 1) + STATE_SUFFIX if lacks_state else b""
        return Prefix(end * self._block_size, blocks, state, on_host, on_disk, state_on_disk)


def mark_resume_points(request: Request, prefix: Prefix, running: Iterable[Lease]) -> None:
    """Guess where later requests will resume the prompt of a request that is being admitted."""
    block_size = request.block_size
    # A chat's next turn differs a few tokens before the end, where the template opens a thought.
    request.resume_points.add(request.prompt_length // block_size - 1)
    # This prompt branches off an earlier one here, so the next prompt may too.
    request.resume_points.update([prefix.tokens // block_size, prefix.branch_point])
    for lease in running:
        if lease.is_prefilling and (shared := _count_shared(request, lease.request)):
            request.resume_points.add(shared)
            lease.request.resume_points.add(shared)


def _count_shared(first: Request, second: Request) -> int:
    """The number of leading logical blocks that two requests have in common."""

    def differ(logical: int) -> bool:
        return first.block_hash(logical) != second.block_hash(logical)

    limit = min(first.reusable_tokens, second.reusable_tokens) // first.block_size
    return bisect_left(range(limit), True, key=differ) if limit and not differ(0) else 0
