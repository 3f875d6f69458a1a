"""Holds a stored batch's results in memory, until they are saved several at a time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from camshaft.frontend.batches.lines import Result

_SECONDS_BETWEEN_SAVES = 0.2  # each save waits for the disk several times
_MAX_UNSAVED_BYTES = 8 << 20

Results = list[tuple[int, Result]]  # each with the number of its line


class UnsavedResults:
    def __init__(self, save: Callable[[Results], Awaitable[int]]) -> None:
        """`save` may wait long, as on a full disk. It returns how many of the results it saved."""
        self.results: Results = []  # after a cancellation, the owner must save what is left here
        self.has_room = asyncio.Event()  # while it is clear, no further line should start
        self.has_room.set()
        self._has_results = asyncio.Event()
        self._save = save
        self._bytes = 0

    def add(self, line_number: int, result: Result) -> None:
        self.results.append((line_number, result))
        self._bytes += len(result.record)
        self._has_results.set()
        if self._bytes > _MAX_UNSAVED_BYTES:
            self.has_room.clear()

    @asynccontextmanager
    async def saving(self) -> AsyncIterator[None]:
        """Save in the background while the block runs, and save the rest when it ends."""
        async with asyncio.TaskGroup() as tasks:
            saving = tasks.create_task(self._save_as_they_come())
            yield
            saving.cancel()
        while self.results:
            await self._save_some()

    async def _save_as_they_come(self) -> None:
        while await self._has_results.wait():
            self._has_results.clear()
            await self._save_some()
            await asyncio.sleep(_SECONDS_BETWEEN_SAVES)

    async def _save_some(self) -> None:
        count = await self._save(self.results.copy())
        self._bytes -= sum(len(result.record) for _, result in self.results[:count])
        del self.results[:count]
        if self._bytes <= _MAX_UNSAVED_BYTES:
            self.has_room.set()
        if self.results:
            self._has_results.set()
