"""A ring in shared memory with one writer and any number of readers, each of which sees everything.

A message is cut into chunks of one slot each. Two eventfd counters per reader say how many slots
were filled and freed. They are the only synchronization: a system call orders memory on every CPU,
which a polled flag doesn't, and a sleeper can wait on them together with other descriptors.
The memory is a memfd, so it has no name to leak and doesn't depend on the size of /dev/shm.
"""

import mmap
import os
import select
import struct
from collections import deque
from itertools import cycle

import msgspec

from camshaft.system.syscalls import memfd_create

_HEADER = struct.Struct("=I?3x")  # the chunk's length; whether it ends its message


class RingEnd(msgspec.Struct):
    """The descriptors that the writer or a reader needs. A child inherits the same numbers."""

    memory: int
    num_slots: int
    slot_bytes: int
    filled: list[int]
    freed: list[int]

    def for_reader(self, index: int) -> "RingEnd":
        return msgspec.structs.replace(self, filled=[self.filled[index]], freed=[self.freed[index]])

    def descriptors(self) -> list[int]:
        return [self.memory, *self.filled, *self.freed]


def create_ring(readers: int, num_slots: int = 16, slot_bytes: int = 1 << 16) -> RingEnd:
    """Make a ring, and return the writer's end."""
    memory = memfd_create("camshaft-ring")
    os.posix_fallocate(memory, 0, num_slots * slot_bytes)  # fail here, not with SIGBUS on a write
    counters = [os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC) for _ in range(2 * readers)]
    return RingEnd(memory, num_slots, slot_bytes, counters[:readers], counters[readers:])


def _take_count(counter: int) -> int:
    try:
        return os.eventfd_read(counter)
    except BlockingIOError:
        return 0


def _wait_for_any(counters: list[int]) -> None:
    poller = select.poll()
    for counter in counters:
        poller.register(counter, select.POLLIN)
    poller.poll()


class RingWriter:
    """Writes messages without blocking: what doesn't fit yet waits in a backlog."""

    def __init__(self, end: RingEnd) -> None:
        self._end = end
        self._memory = mmap.mmap(end.memory, end.num_slots * end.slot_bytes)
        self._slot_starts = cycle(range(0, len(self._memory), end.slot_bytes))
        self._room = dict.fromkeys(end.freed, end.num_slots)
        self._backlog: deque[memoryview] = deque()

    def send(self, message: bytes) -> None:
        self._backlog.append(memoryview(message))
        self.flush()

    def send_and_wait(self, message: bytes) -> None:
        self.send(message)
        while full := self.blocked_on():
            _wait_for_any(full)
            self.flush()

    def blocked_on(self) -> list[int]:
        """Descriptors to wait on before calling `flush`. Empty when everything is written."""
        return [freed for freed, room in self._room.items() if not room] if self._backlog else []

    def flush(self) -> None:
        while self._backlog and self._has_room():
            message = self._backlog.popleft()
            chunk = message[: self._end.slot_bytes - _HEADER.size]
            is_last = len(chunk) == len(message)
            if not is_last:
                self._backlog.appendleft(message[len(chunk) :])
            self._publish(chunk, is_last)

    def _has_room(self) -> bool:
        for freed, room in self._room.items():
            if not room:
                self._room[freed] = _take_count(freed)
        return all(self._room.values())

    def _publish(self, chunk: memoryview, is_last: bool) -> None:
        start = next(self._slot_starts) + _HEADER.size
        _HEADER.pack_into(self._memory, start - _HEADER.size, len(chunk), is_last)
        self._memory[start : start + len(chunk)] = chunk
        for filled, freed in zip(self._end.filled, self._end.freed, strict=True):
            self._room[freed] -= 1
            os.eventfd_write(filled, 1)


class RingReader:
    def __init__(self, end: RingEnd) -> None:
        self._memory = mmap.mmap(end.memory, end.num_slots * end.slot_bytes, prot=mmap.PROT_READ)
        self._slot_starts = cycle(range(0, len(self._memory), end.slot_bytes))
        self._chunks: list[bytes] = []
        [self.doorbell] = end.filled
        [self._freed] = end.freed

    def receive(self) -> list[bytes]:
        """The messages that have arrived whole since the last call."""
        messages = []
        count = _take_count(self.doorbell)
        for _ in range(count):
            start = next(self._slot_starts) + _HEADER.size
            length, is_last = _HEADER.unpack_from(self._memory, start - _HEADER.size)
            self._chunks.append(self._memory[start : start + length])
            if is_last:
                messages.append(b"".join(self._chunks))
                self._chunks.clear()
        if count:
            os.eventfd_write(self._freed, count)
        return messages

    def wait_and_receive(self) -> list[bytes]:
        while not (messages := self.receive()):
            _wait_for_any([self.doorbell])
        return messages
