"""Orders transfers to and from the disk: one small one at a time, and by priority.

A transfer runs beside the steps, and holds no block. If the scheduler takes one of its blocks back,
the next step cancels the transfer, and workers obey that before they run the step. So neither a
step nor an allocation ever waits for the disk.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from camshaft.config import EngineConfig
from camshaft.engine_core.cache.holdings import Holdings
from camshaft.engine_core.scheduling.disk.reads import DiskReads, Read
from camshaft.engine_core.scheduling.disk.writes import DiskWrites
from camshaft.engine_core.scheduling.policies.step_cost import StepCost
from camshaft.engine_core.scheduling.waiting import WaitingQueue
from camshaft.protocol.messages import DiskCache
from camshaft.protocol.steps import Step
from camshaft.protocol.transfers import STATE_SUFFIX, Transfer, Transferred

# A transfer ends once it has this much. That bounds how long an urgent request can be disturbed.
TRANSFER_BYTES = 4 << 20
_MAX_KEYS = 256
# Beside more urgent work, transfers rest so as to use only this part of what `max_slowdown` allows.
# Riders may use all of it as well.
_SHARE_OF_SLOWDOWN = 0.25
_MIN_DUTY = 0.02  # the share of one core that they get even if `max_slowdown` is 1


@dataclass
class _InFlight:
    transfer: Transfer
    sent: float
    priority: int = 0
    read: Read | None = None
    is_cancelled: bool = False
    answers: list[Transferred] = field(default_factory=list)


class DiskTier:
    """Without a disk, it knows of no keys and is offered none."""

    def __init__(
        self,
        config: EngineConfig,
        sizes: DiskCache,
        holdings: Holdings,
        waiting: WaitingQueue,
        cost: StepCost,
    ) -> None:
        self.keys: set[bytes] = set()  # those that every rank has on the disk
        self.reads = DiskReads(self.keys, holdings, waiting, cost, sizes)
        self.writes = DiskWrites(self.keys, holdings, cost, sizes, config.bulk_priority)
        self.wake_at: float | None = None  # when to call `end_waits` and `plan` at the latest
        self._config = config
        self._sizes = sizes
        self._holdings = holdings
        self._last_id = 0
        # Workers begin by listing what they found, as the answer to this.
        self._in_flight: _InFlight | None = _InFlight(Transfer(0, True, [], []), 0.0)
        self._rest_until = 0.0
        self._other_model: int | None = None

    def end_waits(self, now: float) -> None:
        """Requeue the requests that should wait no longer. Call it before planning steps."""
        self.reads.end_waits(now - self._in_flight.sent if self._in_flight else 0.0, now)

    def plan(self, now: float, steps_in_flight: int, other_model: int | None) -> Transfer | None:
        """Choose the next transfer, if one should begin now, and set `wake_at`.

        `other_model` is the priority of more urgent work that has taken the device, if any has.
        """
        self._other_model = other_model
        self.wake_at = transfer = None
        if not self._in_flight and ((read := self._choose_read(steps_in_flight)) or self.writes):
            if now < self._rest_until and self._would_disturb(read):
                self.wake_at = self._rest_until
            else:
                self._in_flight = self._plan_read(read, now) if read else self._plan_write(now)
                transfer = self._in_flight.transfer if self._in_flight else None
        if self._in_flight and (slack := self.reads.least_slack()) is not None:
            self.wake_at = self._in_flight.sent + slack
        return transfer

    def note_step(self, step: Step) -> None:
        """Have a new step cancel the transfer in flight, if it may use that transfer's blocks."""
        self.reads.last_step = step.id
        self.reads.unblocked.clear()
        if flight := self._in_flight:
            transfer = flight.transfer
            if flight.read:
                flight.is_cancelled = not flight.read.is_live
            else:
                flight.is_cancelled |= list(map(self.writes.find, transfer.keys)) != transfer.blocks
            step.cancelled_transfer = transfer.id if flight.is_cancelled else 0

    def commit(self, answer: Transferred, now: float) -> None:
        """Take one rank's answer. The transfer has ended once all have answered."""
        flight = self._in_flight
        assert flight
        flight.answers.append(answer)
        if len(flight.answers) < self._config.tensor_parallel_size:
            return
        self._in_flight = None
        done = set(answer.done).intersection(*(each.done for each in flight.answers))
        self.keys.difference_update(*(each.lost for each in flight.answers))
        if not flight.read:
            self.keys |= done
            if flight.is_cancelled:  # the other blocks get another turn
                self.writes.add(flight.transfer.keys, flight.priority)
        elif flight.read.is_live:
            self.reads.receive(flight.read, len(flight.transfer.keys), done, now - flight.sent)
        if slowdown := self._config.max_slowdown:
            duty = max(_SHARE_OF_SLOWDOWN * (slowdown - 1), _MIN_DUTY)
            cpu_seconds = max(each.cpu_seconds for each in flight.answers)
            self._rest_until = now + cpu_seconds * (1 / duty - 1)

    def _choose_read(self, steps_in_flight: int) -> Read | None:
        """Reads go first, but one that must rest would keep more urgent writes waiting for long."""
        read = self.reads.choose(steps_in_flight)
        if read and self.writes and self.writes.first_priority < read.lease.request.priority:
            return None if self._would_disturb(read) else read
        return read

    def _would_disturb(self, read: Read | None) -> bool:
        """Whether work is running that isn't bulk, and is more urgent than this read or a write."""
        priority = self._config.bulk_priority
        if read:
            priority = min(priority, read.lease.request.priority)
        if self._other_model is not None and self._other_model < priority:
            return True
        return any(lease.request.priority < priority for lease in self._holdings.running.values())

    def _plan_read(self, read: Read, now: float) -> _InFlight:
        keys = list(self._fitting(each.key for each in read.unread))
        blocks = [read.unread[index].block for index in range(len(keys))]
        self._last_id += 1
        return _InFlight(Transfer(self._last_id, False, keys, blocks), now, read=read)

    def _plan_write(self, now: float) -> _InFlight | None:
        priority = self.writes.first_priority
        if not (keys := list(self._fitting(self.writes.take()))):
            return None
        self._last_id += 1
        blocks = list(map(self.writes.find, keys))
        return _InFlight(Transfer(self._last_id, True, keys, blocks), now, priority)

    def _fitting(self, keys: Iterable[bytes]) -> Iterator[bytes]:
        """Yield as many leading keys as make one transfer, and consume no more."""
        size = 0
        for count, key in enumerate(keys, 1):
            yield key
            is_state = key.endswith(STATE_SUFFIX)
            size += self._sizes.state_bytes if is_state else self._sizes.block_bytes
            if size >= TRANSFER_BYTES or count == _MAX_KEYS:
                return
