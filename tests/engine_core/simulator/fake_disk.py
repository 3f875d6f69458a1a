"""A fake worker's disk thread. It moves one record at a time, so steps can come between any two."""

from collections import Counter, deque

import msgspec

from camshaft.protocol.transfers import STATE_SUFFIX, Transfer, Transferred


class FakeDisk:
    def __init__(self, worker):
        self.worker = worker
        self.records = {}  # they outlive a crash. One that a test deletes is damaged or missing
        self.record_seconds = 1e-4
        self.is_stuck = False
        self.counts = Counter()
        self.transfer = None

    def restart(self):
        self.transfer = None
        self.worker.cancelled_transfer = 0
        return Transferred(list(self.records), [])

    def begin(self, transfer):
        assert not self.transfer
        self.transfer = msgspec.msgpack.decode(msgspec.msgpack.encode(transfer), type=Transfer)
        self.left = deque(zip(transfer.keys, transfer.blocks, strict=True))
        self.answer = Transferred([], [], len(self.left) * self.record_seconds)

    def move_one(self):
        """Returns the answer, if that was the transfer's last record."""
        key, block = self.left.popleft()
        memory = self.worker.memory
        places = [(block, offset) for offset in range(self.worker.block_size)]
        places = [("state", block)] if key.endswith(STATE_SUFFIX) else places
        kind = "snapshot" if key.endswith(STATE_SUFFIX) else "block"
        if self.worker.cancelled_transfer >= self.transfer.id:
            self.counts[
                "a write was cancelled" if self.transfer.is_write else "a read was cancelled"
            ] += 1
        elif self.transfer.is_write:
            self.records[key] = [memory[place] for place in places]
            self.answer.done.append(key)
            self.counts[f"wrote a {kind}"] += 1
        elif key in self.records:
            memory.update(zip(places, self.records[key], strict=True))
            self.answer.done.append(key)
            self.counts[f"read a {kind}"] += 1
        else:
            self.answer.lost.append(key)
            self.counts["a record was lost"] += 1
        if self.left:
            return None
        self.transfer = None
        return self.answer
