"""Allocates recurrent states, and decides where to take snapshots of them for the prefix cache.

Writing KV twice is harmless, but advancing a state twice is not. So each step reads one state and
writes a new one, and the old one is freed only when the step is committed. Pausing and interruption
then need no rollback. Workers handle rejected drafts: they keep the drafts' inputs beside the
state, and apply the accepted ones at the start of the next step.
"""

from collections.abc import Iterable

from camshaft.config import EngineConfig
from camshaft.engine_core.cache.blocks import BlockPool
from camshaft.engine_core.request import Lease, Request
from camshaft.protocol.cache_groups import NO_BLOCK
from camshaft.protocol.messages import Ready
from camshaft.protocol.steps import Snapshot, Step

# Besides those at its resume points, a request keeps its latest snapshots, at this interval of
# logical blocks. They bound what an eviction loses, and how much of an answer a chat's next turn
# recomputes. Two are kept, since the next turn may differ just before the later one.
_SNAPSHOT_INTERVAL = 4
_LATEST_SNAPSHOTS = 2


class RecurrentStates:
    def __init__(self, config: EngineConfig, ready: Ready, num_slots: int) -> None:
        self.pool = BlockPool(config, ready.groups.num_states)
        self._block_size = config.block_size
        self._takes_snapshots = config.enable_prefix_caching
        # Running requests must never lack a state. Paused ones and snapshots share the rest.
        spare = self.pool.num_blocks - num_slots * (1 + ready.steps_in_flight)
        self.max_paused = spare // 2
        self._room_for_snapshots = spare - self.max_paused

    def find(self, request: Request, point: int) -> int:
        """The cached snapshot of a request's state after `point` logical blocks, or `NO_BLOCK`."""
        return self.pool.find(request.block_hash(point - 1))

    def assign(self, step: Step, leases: Iterable[Lease], rows: list[int]) -> None:
        """Add source states, target states and snapshots to a sealed step."""
        for lease in leases:
            step.source_states.append(lease.states[-1])
            lease.states += self.pool.allocate(1)
            step.target_states.append(lease.states[-1])
            lease.snapshots.append([])
        for index, (lease, count) in enumerate(zip(leases, rows, strict=True)):
            for point in self._wanted_snapshots(lease, lease.planned - count):
                if self._room_for_snapshots > 0 and self.pool.free_for(lease.request.priority):
                    self._room_for_snapshots -= 1
                    snapshot = Snapshot(index, point * self._block_size, *self.pool.allocate(1))
                    step.snapshots.append(snapshot)
                    lease.snapshots[-1].append(snapshot)

    def commit(self, lease: Lease, confirmed_before: int) -> None:
        """Free the state that a finished step read, and cache the snapshots that it took."""
        request = lease.request
        self.pool.release([lease.states.pop(0)], request.given_priority)
        for snapshot in lease.snapshots.pop(0):
            self._room_for_snapshots += 1
            # With drafts, the step may have begun earlier than was planned, or ended earlier.
            if confirmed_before < snapshot.tokens <= min(lease.confirmed, len(request.tokens)):
                self._keep(request, snapshot.tokens // self._block_size, snapshot.state)
            self.pool.release([snapshot.state], request.given_priority)

    def drop_in_flight(self, lease: Lease) -> None:
        """Keep only the confirmed state of a lease that has ended, or whose steps are dropped."""
        dropped = [snapshot.state for taken in lease.snapshots for snapshot in taken]
        self._room_for_snapshots += len(dropped)
        self.pool.release(lease.states[1:] + dropped, None)
        del lease.states[1:], lease.snapshots[:]

    def release(self, lease: Lease) -> None:
        """Free a lease's state. Touch its snapshots, so they stay cached as long as its blocks."""
        request = lease.request
        kept = sorted({*request.resume_points, *request.latest_snapshots})
        written = min(lease.confirmed, len(request.tokens)) // self._block_size
        snapshots = [self.find(request, point) for point in kept if 0 < point <= written]
        self.pool.share(snapshots)
        self.pool.release(snapshots + lease.states, request.given_priority)

    def _wanted_snapshots(self, lease: Lease, computed: int) -> list[int]:
        request = lease.request
        size = self._block_size
        first = computed // size + 1
        last = lease.planned // size
        if first > last or not self._takes_snapshots:
            return []
        wanted = {*request.resume_points, last - last % _SNAPSHOT_INTERVAL}
        return [
            point
            for point in sorted(wanted)
            if first <= point <= last
            and (point * size > len(request.tokens) or self.find(request, point) == NO_BLOCK)
        ]

    def _keep(self, request: Request, point: int, state: int) -> None:
        self.pool.index(request.block_hash(point - 1), state)
        if point not in request.resume_points and self.find(request, point) == state:
            request.latest_snapshots.append(point)
        if len(request.latest_snapshots) > _LATEST_SNAPSHOTS:
            oldest = request.latest_snapshots.pop(0)
            if oldest not in request.resume_points:
                self.pool.discard(request.block_hash(oldest - 1))
