"""Chooses the blocks and snapshots that are worth writing, and queues them by priority.

The queue holds only keys. A block that is reclaimed before its turn is not written.
"""

import heapq
from collections.abc import Iterator
from itertools import count

from camshaft.engine_core.cache.holdings import Holdings
from camshaft.engine_core.request import Lease, Request
from camshaft.engine_core.scheduling.policies.step_cost import StepCost, Work
from camshaft.protocol.cache_groups import NO_BLOCK
from camshaft.protocol.messages import DiskCache, Sampling
from camshaft.protocol.transfers import STATE_SUFFIX

MIN_TOKENS = 256  # a shorter context is quick to compute again
# While an answer grows, its window and a snapshot are written at this interval of tokens.
POINT_INTERVAL = 256
# KV that is computed faster than this isn't worth its writing. It is half of a modest SSD's speed.
_MAX_BYTES_PER_SECOND = 500e6


class DiskWrites:
    def __init__(
        self,
        on_disk: set[bytes],
        holdings: Holdings,
        cost: StepCost,
        sizes: DiskCache,
        bulk_priority: int,
    ) -> None:
        self._on_disk = on_disk
        self._holdings = holdings
        self._cost = cost
        self._sizes = sizes
        self._bulk_priority = bulk_priority
        self._heap: list[tuple[int, int, bytes]] = []  # priority, arrival and key
        self._queued: set[bytes] = set()
        self._arrivals = count()
        self._max_queued = holdings.pool.num_blocks + holdings.groups.num_states

    def __bool__(self) -> bool:
        return bool(self._heap)

    def offer(self, lease: Lease, has_ended: bool = False) -> None:
        """Queue what a lease has added to the prefix cache since the last call, if it is costly."""
        request = lease.request
        end = lease.logical_indexed
        if not request.stats:
            return
        if request.given_priority >= self._bulk_priority or not isinstance(request.task, Sampling):
            end = min(end, request.stats.cached_tokens // request.block_size)  # what was reused
        first = request.logical_offered
        if not first and not self._is_costly(end * request.block_size):
            return
        groups = self._holdings.groups
        keys_of = self._holdings.prefixes.keys_of
        keys = [key for each in range(first, end) for key in keys_of(request, each)[: groups.full]]
        for point in self._choose_points(request, first, end, has_ended):
            for logical in range(groups.window_start(point), point) if groups.windowed else ():
                keys += keys_of(request, logical)[groups.full :]
            if groups.num_states:
                keys.append(request.block_hash(point - 1) + STATE_SUFFIX)
        request.logical_offered = max(first, end)
        self.add(keys, request.priority)

    def add(self, keys: list[bytes], priority: int) -> None:
        for key in keys:
            is_new = key not in self._on_disk and key not in self._queued
            if is_new and len(self._heap) < self._max_queued:
                self._queued.add(key)
                heapq.heappush(self._heap, (priority, next(self._arrivals), key))

    @property
    def first_priority(self) -> int:
        return self._heap[0][0]

    def take(self) -> Iterator[bytes]:
        """Remove and yield the keys that are still to be written, while the caller goes on."""
        while self._heap:
            _, _, key = heapq.heappop(self._heap)
            self._queued.remove(key)
            if key not in self._on_disk and self.find(key) != NO_BLOCK:
                yield key

    def find(self, key: bytes) -> int:
        """The block or state that has this key in the prefix cache, or `NO_BLOCK`."""
        if key.endswith(STATE_SUFFIX):
            return self._holdings.states.pool.find(key.removesuffix(STATE_SUFFIX))
        return self._holdings.pool.find(key)

    def _is_costly(self, tokens: int) -> bool:
        if tokens < MIN_TOKENS:
            return False
        size = self._holdings.peak_blocks(tokens) * self._sizes.block_bytes
        seconds = self._cost.predict(Work().plus(0, tokens))
        return size + self._sizes.state_bytes <= _MAX_BYTES_PER_SECOND * seconds

    def _choose_points(self, request: Request, first: int, end: int, has_ended: bool) -> list[int]:
        """The positions, in logical blocks, at which to write the window and a snapshot."""
        groups = self._holdings.groups
        size = request.block_size
        if not groups.windowed and not groups.num_states:
            return []
        points = [point for point in sorted(request.resume_points) if first < point <= end]
        interval = max(POINT_INTERVAL // size, 1)
        if has_ended or (request.has_output and first // interval < end // interval):
            # The next turn may differ in the last tokens, so the very end alone won't do.
            earlier = [point for point in request.latest_snapshots if point < end]
            points += earlier[-1:] if groups.num_states else [end - 1, end]
        return [point for point in points if point * size >= MIN_TOKENS]
