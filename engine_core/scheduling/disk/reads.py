"""Requests that wait for their prefixes to come from the disk.

Such a request is admitted as if its prefix were cached, and gets no tokens until it is. Blocks
enter the prefix cache as they arrive. So whenever a read can't go on, the request simply returns to
the queue, and its next admission finds all that there is by then.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from camshaft.engine_core.cache.holdings import Holdings
from camshaft.engine_core.cache.prefixes import Prefix
from camshaft.engine_core.request import Lease, Request
from camshaft.engine_core.scheduling.policies.step_cost import StepCost, Work
from camshaft.engine_core.scheduling.waiting import WaitingQueue
from camshaft.protocol.messages import DiskCache
from camshaft.protocol.transfers import STATE_SUFFIX

MIN_TOKENS = 64  # a read must save this many
MIN_SHARED_BLOCKS = 16  # a request waits for another's read if it wants this many of its next
# A read may fall behind computing by a tenth of the time that it saves, within these bounds.
_PATIENCE_SHARE = 0.1
_MIN_PATIENCE_SECONDS = 0.5
_MAX_PATIENCE_SECONDS = 3.0
_UNMEASURED_BYTES_PER_SECOND = 25e6  # KV that a few cores compute, until a step has been timed
_SLOW_DISK_SECONDS = 60.0  # no read begins for this long after one was too slow


class Unread(NamedTuple):
    key: bytes
    block: int
    logical: int


@dataclass(slots=True, eq=False)
class Read:
    lease: Lease
    unread: deque[Unread]
    after_step: int  # steps up to this one may still use the blocks, for their former holders
    key_seconds: float  # the computing that each key saves
    patience: float
    lateness: float = 0.0  # how far it has fallen behind computing

    @property
    def is_live(self) -> bool:
        return self.lease.request.lease is self.lease


class DiskReads:
    def __init__(
        self,
        on_disk: set[bytes],
        holdings: Holdings,
        waiting: WaitingQueue,
        cost: StepCost,
        sizes: DiskCache,
    ) -> None:
        self._on_disk = on_disk
        self._holdings = holdings
        self._waiting = waiting
        self._cost = cost
        self._sizes = sizes
        self._reads: list[Read] = []
        self._followers: list[Lease] = []  # they wait for blocks that another is reading
        self._too_slow_until = 0.0
        self.last_step = 0  # the id of the last step planned
        self.unblocked: list[Request] = []  # those whose reads have ended since then

    def find_prefix(self, request: Request, now: float) -> Prefix:
        """What a waiting request would start from, with the disk's part if that is worthwhile."""
        holdings = self._holdings
        in_memory = holdings.find_computed_prefix(request)
        if not self._on_disk or now < self._too_slow_until or request in holdings.paused:
            return in_memory
        # Copies for the host tier run with the next step, and could meet a read in a freed block.
        if holdings.pool.host.has_copies or self._is_being_read(request):
            return in_memory
        prefix = holdings.prefixes.find(request, uses_host=True, on_disk=self._on_disk)
        return prefix if prefix.tokens - in_memory.tokens >= MIN_TOKENS else in_memory

    def begin(self, lease: Lease, prefix: Prefix) -> None:
        """Make a new lease wait, if its prefix is on the disk or another is reading it."""
        count_logical = self._holdings.groups.count_logical
        size = self._holdings.block_size
        unread = deque(
            Unread(key, lease.blocks[index], count_logical(index))
            for index, key in prefix.on_disk.items()
        )
        if prefix.state_on_disk:
            unread.append(Unread(prefix.state_on_disk, lease.states[0], prefix.tokens // size - 1))
        if unread:
            first = unread[0].logical * size
            saved = self._cost.predict(Work().plus(first, prefix.tokens - first))
            saved = saved or len(unread) * self._sizes.block_bytes / _UNMEASURED_BYTES_PER_SECOND
            patience = max(_PATIENCE_SHARE * saved, _MIN_PATIENCE_SECONDS)
            patience = min(patience, _MAX_PATIENCE_SECONDS)
            self._reads.append(Read(lease, unread, self.last_step, saved / len(unread), patience))
        elif self._is_being_read(lease.request):
            self._followers.append(lease)
        else:
            return
        lease.waits_for_disk = lease.request.has_waited_for_disk = True

    def choose(self, steps_in_flight: int) -> Read | None:
        """The most urgent read that can go on, and of equals the shortest."""
        last_finished_step = self.last_step - steps_in_flight
        return min(
            (each for each in self._live_reads() if each.after_step <= last_finished_step),
            key=lambda each: (each.lease.request.priority, len(each.unread)),
            default=None,
        )

    def receive(self, read: Read, count: int, done: set[bytes], seconds: float) -> None:
        """Take the outcome of a transfer of a read's next `count` keys."""
        arrived = [read.unread.popleft() for _ in range(count)]
        for key, block, _ in arrived:
            if key not in done:
                self._on_disk.discard(key)
            elif key.endswith(STATE_SUFFIX):
                self._holdings.states.pool.index(key.removesuffix(STATE_SUFFIX), block)
            else:
                self._holdings.pool.index(key, block)
        read.lateness = max(read.lateness + seconds - count * read.key_seconds, 0.0)
        if len(done) < count:
            self._requeue(read.lease)
        elif not read.unread:
            self._reads.remove(read)
            read.lease.waits_for_disk = False
            self.unblocked.append(read.lease.request)

    def least_slack(self) -> float | None:
        """How long a transfer may take before some read gives up."""
        return min((read.patience - read.lateness for read in self._live_reads()), default=None)

    def end_waits(self, transfer_seconds: float, now: float) -> None:
        """Requeue those for whom the disk is too slow, and those with nobody left to follow."""
        for read in self._live_reads():
            if read.lateness + transfer_seconds >= read.patience:
                self._too_slow_until = now + _SLOW_DISK_SECONDS
                self._requeue(read.lease)
        for lease in self._followers:
            if lease.request.lease is lease and not self._is_being_read(lease.request):
                self._requeue(lease)
        self._followers = [lease for lease in self._followers if lease.request.lease is lease]

    def _live_reads(self) -> list[Read]:
        self._reads = [read for read in self._reads if read.is_live]
        return self._reads

    def _is_being_read(self, request: Request) -> bool:
        """Whether a request that is at least as urgent is about to read this one's prefix."""
        for read in self._live_reads():
            reader = read.lease.request
            logical = read.unread[min(MIN_SHARED_BLOCKS, len(read.unread)) - 1].logical
            if (
                reader.priority <= request.priority
                and logical < request.reusable_tokens // request.block_size
                and reader.block_hash(logical) == request.block_hash(logical)
            ):
                return True
        return False

    def _requeue(self, lease: Lease) -> None:
        self._holdings.release(lease.request)
        self._waiting.add(lease.request, was_preempted=True)
