"""Shares `--max-state-bytes` out among the files and the unfinished batches.

A batch reserves room for its work file and its output files before it is accepted, so that nothing
that comes later can keep it from finishing. The size of its answers is only an estimate at first,
so it reserves more, or less, as they come in.
"""

import contextlib
from collections.abc import Iterator

from camshaft.frontend.apis.errors import StatusError


class OutOfRoomError(StatusError):
    def __init__(self, message: str) -> None:
        super().__init__(message, status=507)


class Room:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.file_bytes = 0  # with those of uploads in progress
        self.reserved: dict[str, int] = {}  # by batch
        self.stalled: set[str] = set()  # the batches that aren't getting any nearer to their end

    @property
    def free(self) -> int:
        return max(self._max_bytes - self.file_bytes - sum(self.reserved.values()), 0)

    @property
    def will_be_freed(self) -> bool:
        return bool(self.reserved.keys() - self.stalled)

    def reserve(self, batch_id: str, wanted: int) -> int:
        """Changes a batch's reservation to `wanted`, or as near as there is room. Returns it."""
        self.reserved[batch_id] = min(wanted, self.reserved.get(batch_id, 0) + self.free)
        return self.reserved[batch_id]

    def release(self, batch_id: str) -> None:
        self.reserved.pop(batch_id, None)

    def check(self, what: str, needed: int) -> None:
        if needed > self.free:
            raise OutOfRoomError(self.explain(what, needed))

    def explain(self, what: str, needed: int, batch_id: str | None = None) -> str:
        """It advises only what would help."""
        others = sum(size for id, size in self.reserved.items() if id != batch_id)
        remedies = ["raise --max-state-bytes"]
        if needed <= self._max_bytes:
            remedies[:0] = ["delete files"] if self.file_bytes else []
            remedies[:0] = ["let other batches end"] if others else []
        return (
            f"{what} needs about {needed} bytes in the state folder, whose limit is "
            f"{self._max_bytes}. Files take {self.file_bytes}, and other batches have reserved "
            f"{others}. To make room, {' or '.join(remedies)}."
        )

    @contextlib.contextmanager
    def stalling(self, batch_id: str) -> Iterator[None]:
        self.stalled.add(batch_id)
        try:
            yield
        finally:
            self.stalled.discard(batch_id)
