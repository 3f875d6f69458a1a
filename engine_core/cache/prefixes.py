"""Finds how much of a request the prefix cache holds, and adds what requests have computed.

A request can resume after some entry only if every kind of cache has its part: the full groups all
entries before it, the windowed groups the last window, and the recurrent layers a snapshot there.
"""

from typing import NamedTuple

from camshaft.config import EngineConfig
from camshaft.engine_core.cache.blocks import BlockPool
from camshaft.engine_core.request import Request
from camshaft.protocol.cache_groups import NO_BLOCK, CacheGroups


class Prefix(NamedTuple):
    """What a request can begin with."""

    tokens: int
    blocks: list[int]  # its table, from the entry at which the search began
    state: int
    on_host: dict[int, bytes]  # the places in `blocks` to fill from the host tier
    shared_entries: int = 0  # what the full groups hold, which may be more than can be used


class PrefixCache:
    def __init__(
        self, config: EngineConfig, groups: CacheGroups, pool: BlockPool, states: BlockPool
    ) -> None:
        self._groups, self._pool, self._states = groups, pool, states
        self.is_on = config.enable_prefix_caching and groups.keeps_tokens
        self._block_size = config.block_size
        # A block's key is the hash of its entry, and then its group.
        self._suffixes = [group.to_bytes(2) for group in range(groups.count)]

    def find(self, request: Request, first: int = 0, uses_host: bool = False) -> Prefix:
        """The longest prefix that it can resume from. It has the entries before `first`."""
        groups, size, pool = self._groups, self._block_size, self._pool

        def holds(entry: int, suffixes: list[bytes]) -> bool:
            for suffix in suffixes:
                key = request.block_hash(entry, size) + suffix
                if pool.find(key) == NO_BLOCK and not (uses_host and key in pool.host):
                    return False
            return True

        full, windowed = self._suffixes[: groups.full], self._suffixes[groups.full :]
        end, most = first, request.reusable_tokens // size if self.is_on else 0
        while end < most and holds(end, full):
            end += 1
        shared_entries = end if full else 0
        while end > first:
            if groups.num_states and self._find_state(request, end) == NO_BLOCK:
                end -= 1
                continue
            window = range(max(groups.window_start(end), first), end) if windowed else range(0)
            gap = next((entry for entry in reversed(window) if not holds(entry, windowed)), None)
            if gap is None:
                break
            end = gap
        return self._gather(request, first, end)._replace(shared_entries=shared_entries)

    def add(self, request: Request, table: list[int], entries: range) -> None:
        for entry in entries if self.is_on else ():
            digest = request.block_hash(entry, self._block_size)
            for place, suffix in enumerate(self._suffixes, entry * len(self._suffixes)):
                self._pool.index(digest + suffix, table[place])

    def _find_state(self, request: Request, entries: int) -> int:
        return self._states.find(request.block_hash(entries - 1, self._block_size))

    def _gather(self, request: Request, first: int, end: int) -> Prefix:
        groups, blocks, on_host = self._groups, list[int](), {}
        window_start = groups.window_start(end)
        for entry in range(first, end):
            needed = self._suffixes if entry >= window_start else self._suffixes[: groups.full]
            for suffix in needed:
                key = request.block_hash(entry, self._block_size) + suffix
                if (block := self._pool.find(key)) == NO_BLOCK:
                    on_host[len(blocks)] = key
                blocks.append(block)
            blocks += [NO_BLOCK] * (groups.count - len(needed))
        state = self._find_state(request, end) if end > first else NO_BLOCK
        return Prefix(end * self._block_size, blocks, state, on_host)
