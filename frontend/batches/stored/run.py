"""Takes one batch from wherever it has got to, through to its end.

    validating -> in_progress -> finalizing -> completed
         |             |
       failed          +-------> cancelling -> cancelled      (also from validating)

A status is saved before it is shown, and each phase can be done again from its start. So after a
crash, a batch simply takes up the phase that it was in.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import add
from typing import Any, TypeVar

from msgspec.structs import astuple, replace

from camshaft.errors import InvalidRequestError
from camshaft.frontend.batches.answering import Answer
from camshaft.frontend.batches.stored.batch import Batch, Problem, Progress
from camshaft.frontend.batches.stored.feeding import Feeder, Results
from camshaft.frontend.batches.stored.files import FileRow, write_file
from camshaft.frontend.batches.stored.folder import (
    StateFolder,
    Statement,
    StorageError,
    new_id,
    sync_folder,
)
from camshaft.frontend.batches.stored.lanes import Lanes
from camshaft.frontend.batches.stored.validation import read_input
from camshaft.frontend.batches.work_file import Request, WorkFile

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

_RETRY_SECONDS = 2.0


class BatchRun:
    def __init__(self, batch: Batch, folder: StateFolder) -> None:
        self.batch, self._folder = batch, folder
        self.waits_because: Problem | None = None
        self.work_path, self.input_path = folder.work / batch.id, folder.work / f"{batch.id}.input"
        self._work: WorkFile | None = None
        self._feeder: Feeder | None = None
        # One thread for the work file, so its calls stay in order even if a caller is cancelled.
        self._thread, self._stop_reading = ThreadPoolExecutor(1), threading.Event()
        self._changing = asyncio.Lock()
        self._began: tuple[float, int] | None = None  # the time, and the results there were

    async def count_results(self) -> None:
        """After a restart."""
        if self.batch.total:
            self.batch.progress = Progress(*await self._with_work(WorkFile.sum_results))
            await self._in_thread(self._close_work)

    def seconds_left(self) -> float | None:
        results = self.batch.progress.results
        if not self._began or results == self._began[1] or self.waits_because:
            return None
        seconds_each = (time.monotonic() - self._began[0]) / (results - self._began[1])
        return seconds_each * (self.batch.total - results)

    def wait_because(self, code: str, message: str) -> None:
        if self.waits_because != (problem := Problem(code, message)):
            logger.warning("%s is waiting. %s", self.batch.id, message)
        self.waits_because = problem

    async def validate(self) -> None:
        total, problems = await self._patiently(self._read_input)

        def move(batch: Batch) -> Batch:
            if batch.status != "validating":
                return batch
            if problems:
                return batch.moved_to("failed", problems=problems)
            return batch.moved_to("in_progress", total=total)

        await self._patiently(partial(self._change, move))
        if self.batch.total:
            self.input_path.unlink(missing_ok=True)

    async def feed(self, answer: Answer, lanes: Lanes) -> None:
        self._began = time.monotonic(), self.batch.progress.results
        self._feeder = Feeder(self._read_page, self._save_patiently, answer, lanes)
        await self._feeder.run()

    async def change_owner(self, owner: str) -> None:
        await self._change(partial(replace, owner=owner))

    async def begin_cancelling(self) -> None:
        def move(batch: Batch) -> Batch:
            if batch.status not in ("validating", "in_progress", "cancelling", "cancelled"):
                raise InvalidRequestError(f"The batch is {batch.status}, so it can't be cancelled.")
            return batch if batch.has_ended else batch.moved_to("cancelling")

        await self._change(move)
        self._stop_reading.set()

    async def finish(self) -> None:
        """Write the output files, of a batch that is done or is being cancelled."""

        def move(batch: Batch) -> Batch:
            return batch.moved_to("finalizing") if batch.status == "in_progress" else batch

        await self._patiently(self._save_the_rest)
        await self._patiently(partial(self._change, move))
        await self._patiently(self._write_outputs)

    async def close(self) -> None:
        self._stop_reading.set()
        with contextlib.suppress(StorageError):  # those lines will run again
            await self._save_the_rest()
        await self._in_thread(self._remove_work if self.batch.has_ended else self._close_work)
        if self.batch.has_ended:
            self.input_path.unlink(missing_ok=True)
        self._thread.shutdown(wait=False)

    async def _change(self, move: Callable[[Batch], Batch], *also: Statement) -> None:
        async def change() -> None:
            async with self._changing:
                await self._folder.write((moved := move(self.batch)).saving(), *also)
                moved.progress, self.batch = self.batch.progress, moved

        await asyncio.shield(change())  # what is shown must not fall behind what is saved

    async def _read_input(self) -> tuple[int, list[Problem]]:
        def read() -> tuple[int, list[Problem]]:
            self._remove_work()  # what an earlier try has left
            try:
                with contextlib.closing(WorkFile(self.work_path, survives_power_loss=True)) as work:
                    found = read_input(self.batch, self.input_path, work, self._stop_reading)
            except BaseException:
                self._remove_work()
                raise
            sync_folder(self._folder.work)
            return found

        return await self._in_thread(read)

    async def _read_page(self, after: Request | None) -> list[Request]:
        async def read() -> list[Request]:
            if page := await self._with_work(WorkFile.unanswered, after):
                self._folder.check_room()
            return page

        return await self._patiently(read)

    async def _save_patiently(self, results: Results) -> None:
        await self._patiently(partial(self._with_work, WorkFile.add_results, results))
        sums = map(sum, zip(*((1, *result[1:]) for _, result in results), strict=True))
        self.batch.progress = Progress(*map(add, astuple(self.batch.progress), sums))

    async def _save_the_rest(self) -> None:
        if self._feeder:
            await self._with_work(WorkFile.add_results, self._feeder.unsaved)
            self._feeder = None
            await self.count_results()

    async def _write_outputs(self) -> None:
        batch, rows = self.batch, dict[str, FileRow]()
        counts = {
            "output": batch.progress.results - batch.progress.errors,
            "error": batch.progress.errors,
        }
        paths = {kind: self._folder.files / new_id("file-") for kind in counts if counts[kind]}

        def write(work: WorkFile, kind: str) -> int:
            return write_file(paths[kind], work.records(are_errors=kind == "error"))

        def move(batch: Batch) -> Batch:
            ids = {f"{kind}_file_id": row.id for kind, row in rows.items()}
            return batch.moved_to(
                "cancelled" if batch.status == "cancelling" else "completed", **ids
            )

        try:
            for kind, path in paths.items():
                size, name = await self._with_work(write, kind), f"{batch.id}_{kind}.jsonl"
                life = batch.output_life_seconds
                rows[kind] = FileRow.new(path.name, batch.owner, name, "batch_output", size, life)
            await self._change(move, *(row.insertion() for row in rows.values()))
        except StorageError:
            for path in paths.values():
                path.unlink(missing_ok=True)
            raise
        self._folder.file_bytes += sum(row.bytes for row in rows.values())

    async def _patiently(self, attempt: Callable[[], Awaitable[Value]]) -> Value:
        """A full disk only delays a batch."""
        has_waited = False
        while True:
            try:
                value = await attempt()
            except StorageError as error:
                has_waited = True
                self.wait_because(
                    "storage_full" if error.status == 507 else "storage_failed", str(error)
                )
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self.waits_because = None if has_waited else self.waits_because
                return value

    async def _with_work(self, use: Callable[..., Value], *arguments: Any) -> Value:
        def open_and_use() -> Value:
            if not self._work:
                self.work_path.stat()  # a missing file must not be taken for an empty one
                self._work = WorkFile(self.work_path, survives_power_loss=True)
            return use(self._work, *arguments)

        return await self._in_thread(open_and_use)

    async def _in_thread(self, function: Callable[[], Value]) -> Value:
        with self._folder.explaining():
            return await asyncio.wrap_future(self._thread.submit(function))

    def _close_work(self) -> None:
        if self._work:
            self._work.close()
            self._work = None

    def _remove_work(self) -> None:
        self._close_work()
        for path in (self.work_path.with_name(f"{self.batch.id}-journal"), self.work_path):
            path.unlink(missing_ok=True)
