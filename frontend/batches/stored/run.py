"""The state machine of one stored batch.

    validating -> in_progress -> finalizing -> completed
         |             |             |
       failed          |             +------> failed         (out of room, or damaged)
                       +-------> cancelling -> cancelled      (also from validating)

A status is saved before it is shown, and each phase can be done again from its start. So after a
crash, a batch simply takes up the phase that it was in. It does the same after it meets damage:
`prepare` drops the results that are damaged, or makes the work file again from the input.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BufferedReader
from itertools import accumulate
from operator import add
from typing import Any, TypeVar

from msgspec.structs import astuple, replace

from camshaft.errors import InvalidRequestError
from camshaft.frontend.batches.lines import Answer, ParsedLine, answer_line, is_cut_short
from camshaft.frontend.batches.stored.batch import (
    ModelIdentity,
    Phase,
    Problem,
    Progress,
    StoredBatch,
)
from camshaft.frontend.batches.stored.files import FileRow, is_intact, lifespan, write_file
from camshaft.frontend.batches.stored.folder import (
    DamageError,
    OutOfRoomError,
    StateFolder,
    StorageError,
    new_id,
    sync_folder,
)
from camshaft.frontend.batches.stored.unsaved import Results, UnsavedResults
from camshaft.frontend.batches.stored.validation import USUAL_RECORD_BYTES, read_input
from camshaft.frontend.batches.work_file import PAGE_BYTES, WorkFile
from camshaft.frontend.service.feeder import Feeder
from camshaft.protocol.messages import Adapter

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

_RETRY_SECONDS = 2.0
_LINE_BYTES_PER_SEQUENCE = 1 << 18  # a longer line weighs more in the feeder, to bound memory
_MAX_REPAIRS = 3  # a disk that goes on damaging the work file fails the batch
_SPARE_BYTES = 8 * PAGE_BYTES  # for SQLite's journal, and the inner pages of its trees
_BYTES_BESIDE_REQUEST = 200  # a request's other columns, and its keys in two indexes
_BYTES_PER_STORED_BYTE = 1.5  # SQLite leaves its pages partly empty
_DAMAGED_INPUT = Problem(
    "damaged_input", "The input file is damaged or missing on the server's disk. Upload it again."
)


def estimate_room(input_bytes: int, lines: int, record_bytes: int) -> int:
    """Estimate the bytes that a new stored batch should reserve."""
    requests = int(input_bytes * _BYTES_PER_STORED_BYTE) + lines * _BYTES_BESIDE_REQUEST
    return 3 * _SPARE_BYTES + requests + _room_for_results(lines, record_bytes)


def _room_for_results(lines: int, record_bytes: int) -> int:
    """Estimate the bytes of results, which are in the work file and then in an output file too."""
    return int(lines * max(record_bytes, USUAL_RECORD_BYTES) * (_BYTES_PER_STORED_BYTE + 1))


class BatchRun:
    def __init__(self, batch: StoredBatch, folder: StateFolder, validating: asyncio.Lock) -> None:
        self.batch = batch
        self.wait_reason: Problem | None = None
        self.adapters: dict[str, Adapter] = {}  # keeps them alive, whatever becomes of their names
        self.missing_adapter: str | None = None  # one that a line needs, and a restart has lost
        self.work_path = folder.work / batch.id
        self.input_path = folder.work / f"{batch.id}.input"
        self._folder = folder
        self._room = folder.room
        self._validating = validating
        self._work: WorkFile | None = None
        self._work_bytes = self._output_bytes = 0
        self._unsaved = UnsavedResults(self._save)
        self._repairs = 0
        self._has_warned = False
        # One thread for the work file, so its calls stay in order even if a caller is cancelled.
        self._thread = ThreadPoolExecutor(1)
        self._stop_reading = threading.Event()
        self._changing = asyncio.Lock()
        self._rate_start: tuple[float, int] | None = None  # the time and result count at `feed`

    async def recover(self) -> None:
        """Count the saved results after a restart, and retake the room even if over the limit."""
        if self.batch.status != "validating":
            with contextlib.suppress(StorageError, DamageError):  # `prepare` will meet it again
                await self._count_results()
        with contextlib.suppress(OSError):
            self._work_bytes = self.work_path.stat().st_size
        self._room.reserved[self.batch.id] = max(
            self._bytes_to_end_now(), self.batch.first_reservation
        )

    def reserve_expected(self) -> None:
        """Reserve the room that the batch is expected to need, or as much of that as is free."""
        id = self.batch.id
        expected = self._expected_bytes()
        if self._room.reserve(id, expected) < expected and not self._has_warned:
            self._has_warned = True  # early, while the operator can still make room
            logger.warning("%s may run out of room. %s", id, self._room.explain("It", expected, id))

    def seconds_left(self) -> float | None:
        if not self._rate_start or self.wait_reason:
            return None
        start_time, start_results = self._rate_start
        if (results := self.batch.progress.results) <= start_results:
            return None
        seconds_each = (time.monotonic() - start_time) / (results - start_results)
        return seconds_each * (self.batch.total - results)

    def set_wait_reason(self, code: str, message: str) -> None:
        if not self.wait_reason or self.wait_reason.code != code:
            logger.warning("%s is waiting. %s", self.batch.id, message)
        self.wait_reason = Problem(code, message)

    async def prepare(self) -> None:
        """Build or repair the work file. A batch that must end without results is left none."""
        self.wait_reason = None
        if self.batch.status == "validating":
            await self._validate()
            return
        if self.batch.total and not self.batch.problems:
            try:
                await self._repair()
                await self._retry(self._with_work, WorkFile.check_requests, self.batch.total)
            except DamageError as damage:
                await self._start_over(damage)
        if self.batch.problems or not self.batch.total:
            try:
                await self._repair()
            except DamageError:
                await self._discard_work()
        elif self.batch.status == "finalizing" and self.batch.progress.results < self.batch.total:
            await self._retry(self._change, lambda batch: batch.moved_to("in_progress"))

    async def feed(self, answer: Answer, feeder: Feeder) -> None:
        """Run every unanswered line, and save the results."""
        self._rate_start = time.monotonic(), self.batch.progress.results
        unsaved = self._unsaved

        async def run_line(line: ParsedLine) -> None:
            unsaved.add(line.number, await answer_line(line, answer))

        async with unsaved.saving(), feeder.feed(self.batch.priority) as feed:
            last = None
            while page := await self._retry(self._with_work, WorkFile.unanswered, last):
                last = page[-1]
                for line, _, sequences in page:
                    weight = max(sequences, len(line.body) // _LINE_BYTES_PER_SEQUENCE)
                    await unsaved.has_room.wait()
                    await feed.start(partial(run_line, line), weight)
                    await asyncio.sleep(0)  # lets other callers' streams go on

    async def finish(self) -> None:
        """Write the output files of a batch that is done, has failed or is being cancelled."""

        def move(batch: StoredBatch) -> StoredBatch:
            return batch.moved_to("finalizing") if batch.status == "in_progress" else batch

        await self._retry(self._change, move)
        await self._retry(self._write_outputs)

    async def give_up(self, code: str, message: str) -> None:
        """Make the batch end with this error, and with the results that it has so far."""

        def move(batch: StoredBatch) -> StoredBatch:
            status = batch.status if batch.status == "cancelling" else "finalizing"
            return batch.moved_to(status, problems=batch.problems or [Problem(code, message)])

        logger.warning("%s can't be completed. %s", self.batch.id, message)
        await self._retry(self._change, move)

    async def note_damage(self, damage: BaseException) -> None:
        self._repairs += 1
        if self._repairs > _MAX_REPAIRS:
            await self._discard_work()
            await self.give_up("damaged_work_file", f"{damage} Repairs didn't last.")

    async def update(self, **changes: str | ModelIdentity) -> None:
        await self._change(partial(replace, **changes))

    async def record_model(self, name: str, model: ModelIdentity) -> None:
        def with_model(batch: StoredBatch) -> StoredBatch:
            return replace(batch, models={name: model} | batch.models)

        await self._retry(self._change, with_model)

    async def record_adapter(self, name: str, adapter: Adapter) -> None:
        def with_adapter(batch: StoredBatch) -> StoredBatch:
            return replace(batch, adapters={name: adapter.digest} | batch.adapters)

        self.adapters.setdefault(name, adapter)
        await self._retry(self._change, with_adapter)

    async def begin_cancelling(self) -> None:
        def move(batch: StoredBatch) -> StoredBatch:
            if batch.status not in ("validating", "in_progress", "cancelling", "cancelled"):
                raise InvalidRequestError(f"The batch is {batch.status}, so it can't be cancelled.")
            return batch if batch.has_ended else batch.moved_to("cancelling")

        await self._change(move)
        self._stop_reading.set()

    async def read_records(self, after_line: int) -> list[tuple[int, bytes]] | None:
        """Return the next few records with their line numbers, or None if the batch has ended."""
        async with self._changing:
            if self.batch.has_ended:
                return None
            if not self.batch.progress.results:
                return []
            return await self._with_work(WorkFile.records_after, after_line)

    async def close(self) -> None:
        self._stop_reading.set()
        async with self._changing:
            with contextlib.suppress(StorageError, DamageError):  # those lines will run again
                await self._save_leftovers()
            await self._in_thread(self._close_work)

    async def _change(self, move: Callable[[StoredBatch], StoredBatch], *outputs: FileRow) -> None:
        """Apply `move` to the batch, and save that with its output files' rows before it shows."""

        async def change() -> None:
            async with self._changing:
                moved = move(self.batch)
                insertions = (row._replace(owner=moved.owner).insertion() for row in outputs)
                await self._folder.write(moved.upsert(), *insertions)
                if moved.has_ended:  # whoever sees that may count on its room being free
                    with contextlib.suppress(StorageError):  # the next start removes them
                        await self._in_thread(self._remove_work)
                        await self._folder.unlink(self.input_path)
                    self._room.release(moved.id)
                    self._room.file_bytes += sum(row.bytes for row in outputs)
                moved.progress = self.batch.progress
                moved.first_error = self.batch.first_error
                self.batch = moved

        await asyncio.shield(change())  # what is shown must not fall behind what is saved

    async def _validate(self) -> None:
        total, problems = await self._fill_work_file()

        def move(batch: StoredBatch) -> StoredBatch:
            if batch.status != "validating":
                return batch
            if problems:
                return batch.moved_to("failed", problems=problems)
            return batch.moved_to("in_progress", total=total)

        await self._retry(self._change, move)
        if self.batch.total:
            await self._retry(self._folder.unlink, self.input_path)
            self.reserve_expected()

    async def _repair(self) -> None:
        await self._retry(self._save_leftovers)
        await self._in_thread(self._close_work)  # its cache could hide damage
        if dropped := await self._retry(self._with_work, WorkFile.repair):
            logger.warning("%s has dropped %d damaged results.", self.batch.id, dropped)
        await self._retry(self._count_results)

    async def _start_over(self, damage: DamageError) -> None:
        """Rebuild a damaged work file from the input, or give up if that can't be done."""

        def can_read_input() -> bool:
            with contextlib.suppress(FileNotFoundError), self._open_input() as file:
                return is_intact(file, self.batch.input_bytes, self.batch.input_checksum)
            return False

        if self.batch.status == "cancelling":
            return await self.give_up("damaged_work_file", str(damage))
        if await self._retry(self._in_thread, can_read_input):
            logger.warning("%s runs again from its input. %s", self.batch.id, damage)
            if await self._fill_work_file() == (self.batch.total, []):
                return self.reserve_expected()
        problem = f"{damage} It can't run again, because its input file is deleted or damaged."
        return await self.give_up("damaged_work_file", problem)

    async def _fill_work_file(self) -> tuple[int, list[Problem]]:
        """Read the input into a new work file, doubling the reservation until it fits."""

        async def read(max_bytes: int) -> tuple[int, list[Problem]] | None:
            async with self._validating:
                return await self._in_thread(partial(self._read_input, max_bytes))

        await self._discard_work()
        needed = 2 * _SPARE_BYTES
        wanted = self.batch.first_reservation
        while True:
            reserved = await self._wait_for_room(needed, wanted)
            if found := await self._retry(read, reserved - _SPARE_BYTES):
                return found
            needed = reserved + PAGE_BYTES
            wanted = 2 * reserved

    def _read_input(self, max_bytes: int) -> tuple[int, list[Problem]] | None:
        """Return the line count and the problems, or None if `max_bytes` is too little room."""
        batch = self.batch
        found = None
        self._remove_work()  # what an earlier try has left
        try:
            file = self._open_input()
        except FileNotFoundError:
            return 0, [_DAMAGED_INPUT]
        try:
            with (
                file,
                contextlib.closing(WorkFile(self.work_path, survives_power_loss=True)) as work,
            ):
                found = read_input(batch, file, work, max_bytes, self._stop_reading)
                self._work_bytes = work.size()
                if not is_intact(file, batch.input_bytes, batch.input_checksum):
                    found = None
                    return 0, [_DAMAGED_INPUT]
        finally:
            if not found:
                self._remove_work()
        sync_folder(self._folder.work)
        return found

    def _open_input(self) -> BufferedReader:
        with contextlib.suppress(FileNotFoundError):
            return self.input_path.open("rb")
        return (self._folder.files / self.batch.input_file_id).open("rb")

    def _bytes_to_end_now(self) -> int:
        return self._work_bytes + self._output_bytes + _SPARE_BYTES

    def _expected_bytes(self) -> int:
        batch = self.batch
        results = batch.progress.results
        rest = _room_for_results(batch.total - results, self._output_bytes // (results or 1))
        return max(self._bytes_to_end_now() + rest + _SPARE_BYTES, batch.first_reservation)

    async def _wait_for_room(self, needed: int, wanted: int) -> int:
        """Reserve at least `needed` bytes, and `wanted` if possible, and return the reservation.

        Waiting helps only while another batch is on its way to an end, so otherwise this raises.
        """
        room = self._room
        id = self.batch.id
        with room.stalling(id):
            while (reserved := room.reserve(id, max(needed, wanted))) < needed:
                problem = room.explain("The batch", max(needed, self._expected_bytes()), id)
                if not room.will_be_freed:
                    raise OutOfRoomError(problem)
                self.set_wait_reason("storage_full", problem)
                await asyncio.sleep(_RETRY_SECONDS)
        self.wait_reason = None
        return reserved

    def _max_bytes_after_each(self, results: Results) -> list[int]:
        """Bound the batch's room after saving each result in turn. Each may split a page."""
        most = (2 * len(result.record) + PAGE_BYTES for _, result in results)
        return list(accumulate(most, initial=self._bytes_to_end_now()))[1:]

    async def _save(self, results: Results) -> int:
        """Save as many results as there is room for, at least one, and return their number."""
        sizes = self._max_bytes_after_each(results)
        reserved = await self._wait_for_room(sizes[0], max(sizes[-1], self._expected_bytes()))
        results = results[: sum(size <= reserved for size in sizes)]
        await self._retry(self._with_work, WorkFile.add_results, results)
        self._work_bytes = await self._retry(self._with_work, WorkFile.size)
        if not self.batch.first_error and any(result.is_error for _, result in results):
            self.batch.first_error = await self._retry(self._with_work, WorkFile.first_error)
        self._output_bytes += sum(len(result.record) + 1 for _, result in results)
        counts = ((1, *result[1:], is_cut_short(result.record)) for _, result in results)
        sums = map(sum, zip(*counts, strict=True))
        self.batch.progress = Progress(*map(add, astuple(self.batch.progress), sums))
        self.reserve_expected()
        return len(results)

    async def _save_leftovers(self) -> None:
        """Save the results that an interrupted `feed` has left, as far as there is room for it."""
        unsaved = self._unsaved.results
        if sizes := self._max_bytes_after_each(unsaved):
            reserved = self._room.reserve(self.batch.id, max(sizes[-1], self._expected_bytes()))
            fitting = unsaved[: sum(size <= reserved for size in sizes)]
            await self._with_work(WorkFile.add_results, fitting)
        self._unsaved = UnsavedResults(self._save)

    async def _count_results(self) -> None:
        def count(work: WorkFile) -> tuple[Progress, int, int]:
            progress = Progress(*work.sum_results())
            progress.cut_short = work.count_cut_short()
            return progress, work.size(), work.output_bytes()

        self.batch.progress, self._work_bytes, self._output_bytes = await self._with_work(count)
        self.batch.first_error = await self._with_work(WorkFile.first_error)
        await self._in_thread(self._close_work)  # a batch may wait long for its turn

    async def _write_outputs(self) -> None:
        batch = self.batch
        results = batch.progress.results
        errors = batch.progress.errors
        rows = []
        if batch.status == "finalizing" and not batch.problems and results != batch.total:
            raise DamageError("The batch's work file has lost some lines.")
        counts = {"output": results - errors, "error": errors}
        paths = {kind: self._folder.files / new_id("file-") for kind in counts if counts[kind]}

        def write(work: WorkFile, kind: str) -> tuple[int, int]:
            return write_file(paths[kind], work.records(kind == "error", counts[kind]))

        def move(batch: StoredBatch) -> StoredBatch:
            ids = {f"{kind}_file_id": path.name for kind, path in paths.items()}
            if batch.status == "cancelling":
                return batch.moved_to("cancelled", **ids)
            status: Phase = "failed" if batch.problems else "completed"
            return batch.moved_to(status, total=max(batch.total, results), **ids)

        try:
            for kind, path in paths.items():
                size, checksum = await self._with_work(write, kind)
                name = f"{batch.id}_{kind}.jsonl"
                times = lifespan(batch.output_life_seconds)
                row = FileRow(path.name, batch.owner, name, "batch_output", size, *times, checksum)
                rows.append(row)
            await self._change(move, *rows)
        except (StorageError, DamageError):
            for path in paths.values():
                path.unlink(missing_ok=True)
            raise

    async def _retry(self, attempt: Callable[..., Awaitable[Value]], *arguments: Any) -> Value:
        """Retry on `StorageError` until it works, so that a full disk only delays a batch."""
        has_waited = False
        while True:
            try:
                value = await attempt(*arguments)
            except StorageError as error:
                has_waited = True
                code = "storage_full" if error.status == 507 else "storage_failed"
                self.set_wait_reason(code, str(error))
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self.wait_reason = None if has_waited else self.wait_reason
                return value

    async def _with_work(self, use: Callable[..., Value], *arguments: Any) -> Value:
        """Call `use(work_file, *arguments)` on the work file's thread, opening it if need be."""

        def open_and_use() -> Value:
            if not self._work:
                if not self.work_path.exists():  # it must not be taken for an empty one
                    raise DamageError("The batch's work file is missing on the server's disk.")
                self._work = WorkFile(self.work_path, survives_power_loss=True)
            return use(self._work, *arguments)

        return await self._in_thread(open_and_use)

    async def _in_thread(self, function: Callable[[], Value]) -> Value:
        with self._folder.translating_errors(self.work_path, "The batch's work file"):
            return await asyncio.wrap_future(self._thread.submit(function))

    async def _discard_work(self) -> None:
        await self._retry(self._in_thread, self._remove_work)
        self.batch.progress = Progress()
        self.batch.first_error = None
        self._unsaved = UnsavedResults(self._save)
        self._work_bytes = self._output_bytes = 0

    def _close_work(self) -> None:
        if self._work:
            self._work.close()
            self._work = None

    def _remove_work(self) -> None:
        self._close_work()
        journals = self._folder.work.glob(f"{self.batch.id}-*")
        for path in (*journals, self.work_path):  # in this order, so no journal is left alone
            path.unlink(missing_ok=True)
