"""Runs a work file's unanswered lines, and saves their results."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from camshaft.frontend.batches.answering import Answer, answer_entry
from camshaft.frontend.batches.records import Entry, Result
from camshaft.frontend.batches.stored.lanes import Lanes
from camshaft.frontend.batches.work_file import Request

_SECONDS_BETWEEN_SAVES = 0.2  # each waits for the disk several times
_MOST_UNSAVED_BYTES = 8 << 20  # beyond this, no further line starts

Results = list[tuple[int, Result]]


class Feeder:
    def __init__(
        self,
        read: Callable[[Request | None], Awaitable[list[Request]]],
        save: Callable[[Results], Awaitable[int]],
        answer: Answer,
        lanes: Lanes,
    ) -> None:
        """`read` and `save` may wait for a long time, as when the disk is full.

        `save` may take only the first few results, and returns their number.
        """
        self._read, self._save, self._answer, self._lanes = read, save, answer, lanes
        self.unsaved: Results = []  # what is left here after a cancellation is the caller's to save
        self._unsaved_bytes = 0
        self._has_results, self._has_room = asyncio.Event(), asyncio.Event()
        self._has_room.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            saving = tasks.create_task(self._save_as_they_come())
            await self._run_lines()
            saving.cancel()
        while self.unsaved:
            await self._save_some()

    async def _run_lines(self) -> None:
        async with asyncio.TaskGroup() as lines:
            last = None
            while page := await self._read(last):
                for last in page:
                    await self._has_room.wait()
                    taken = await self._lanes.take(last)
                    line = lines.create_task(self._run_line(last.entry))
                    line.add_done_callback(partial(self._give_back, taken))
                    await asyncio.sleep(0)  # other callers' streams go on

    def _give_back(self, lanes: int, line: object) -> None:
        self._lanes.give_back(lanes)

    async def _run_line(self, entry: Entry) -> None:
        result = await answer_entry(entry, self._answer)
        self.unsaved.append((entry.number, result))
        self._unsaved_bytes += len(result.record)
        self._has_results.set()
        if self._unsaved_bytes > _MOST_UNSAVED_BYTES:
            self._has_room.clear()

    async def _save_as_they_come(self) -> None:
        while await self._has_results.wait():
            self._has_results.clear()
            await self._save_some()
            await asyncio.sleep(_SECONDS_BETWEEN_SAVES)

    async def _save_some(self) -> None:
        saved = self.unsaved[: await self._save(self.unsaved.copy())]
        del self.unsaved[: len(saved)]
        self._unsaved_bytes -= sum(len(result.record) for _, result in saved)
        if self._unsaved_bytes <= _MOST_UNSAVED_BYTES:
            self._has_room.set()
        if self.unsaved:
            self._has_results.set()
