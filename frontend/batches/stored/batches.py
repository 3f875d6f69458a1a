"""Creates, lists and cancels a daemon's stored batches, and runs a task for each until it ends."""

import asyncio
import contextlib
import heapq
import logging
import os
import re
import reprlib
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from functools import partial
from itertools import count, dropwhile
from typing import Any

import msgspec

from camshaft.errors import ConfigError, EngineDeadError, InvalidRequestError, ModelError
from camshaft.frontend.apis.api import Api, Caller, OnModel
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.dialects import check_batch_route, task_of
from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.apis.keys import Allowance
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.batches.lines import full_route, read_line_number
from camshaft.frontend.batches.stored.batch import COLUMNS, ModelIdentity, Problem, StoredBatch
from camshaft.frontend.batches.stored.files import StoredFiles, read_lifetime
from camshaft.frontend.batches.stored.folder import (
    WORK_GLOB,
    DamageError,
    OutOfRoomError,
    Page,
    StateFolder,
    StorageError,
    new_id,
    sync_folder,
)
from camshaft.frontend.batches.stored.identity import Identities
from camshaft.frontend.batches.stored.run import BatchRun, estimate_room
from camshaft.frontend.batches.stored.validation import estimate_lines, estimate_record_bytes
from camshaft.frontend.engine.engines import Choice, ServedModel
from camshaft.frontend.requests import checks
from camshaft.frontend.service.status import BatchStatus
from camshaft.protocol.messages import Adapter

logger = logging.getLogger(__name__)

MAX_UNFINISHED_FOR_OWNER = 256
MAX_RUNNING_FOR_OWNER = 4  # later ones wait for their turn
MAX_ENDED = 10_000  # older ones are forgotten. Their files stay
_MAX_METADATA_KEYS = 16  # these three are OpenAI's limits
_MAX_KEY_LENGTH = 64
_MAX_VALUE_LENGTH = 512
_FORGET_OLDEST = """
    DELETE FROM batches WHERE id IN
    (SELECT id FROM batches WHERE has_ended ORDER BY id DESC LIMIT -1 OFFSET ?)
"""
_SELECT = f"SELECT {COLUMNS} FROM batches"
_ROWS_IN_READ = 256
_BYTES_IN_EXPORT_PIECE = 1 << 16


class StoredBatches:
    def __init__(self, folder: StateFolder, files: StoredFiles) -> None:
        self._folder = folder
        self._files = files
        self._runs: dict[str, BatchRun] = {}  # the unfinished ones
        self._tasks: set[asyncio.Task[None]] = set()
        self._working: dict[str, asyncio.Task[None]] = {}  # the subtask that `cancel` interrupts
        # Limits how many run at once, for each owner and priority.
        self._turns = defaultdict[tuple[str, int], asyncio.Semaphore](
            partial(asyncio.Semaphore, MAX_RUNNING_FOR_OWNER)
        )
        self._validating = asyncio.Lock()  # one at a time, since it takes a core from the model
        self._tenants: set[str] = set()
        self._is_stopping = False

    async def recover(self) -> None:
        """Load the unfinished stored batches, and remove work files that belong to none."""
        folder = self._folder
        async for row in self._rows("TRUE"):  # damage could make an unfinished one look ended
            batch = StoredBatch.load(row)
            if batch.has_ended and not row[2] and (folder.work / batch.id).exists():
                # Its row is damaged, but its results may not be.
                batch = msgspec.structs.replace(batch, status="finalizing")
            if row[:3] != (batch.id, batch.owner, batch.has_ended):
                with contextlib.suppress(StorageError):
                    await folder.write(batch.upsert())
            if not batch.has_ended:
                run = self._runs[batch.id] = BatchRun(batch, folder, self._validating)
                await run.recover()
        with folder.translating_errors():
            for path in folder.work.glob(WORK_GLOB):
                if re.split("[.-]", path.name)[0] not in self._runs:
                    path.unlink()
        folder.count_file_bytes()
        for run in self._runs.values():
            run.reserve_expected()

    def start(self, api: Api, identities: Identities) -> None:
        """Resume the recovered batches. Call this once the daemon takes requests."""
        self._api = api
        self._identities = identities
        for run in list(self._runs.values()):
            run.adapters = self._current_adapters()
            self._begin(run)

    async def stop(self) -> None:
        """Stop all work. Lines in flight are dropped, and run again after the next start."""
        self._is_stopping = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def change_owner(self, old: str, new: str) -> None:
        for run in [run for run in self._runs.values() if run.batch.owner == old]:
            await run.update(owner=new)
        async for row in self._rows("owner = ?", old):
            if (batch := StoredBatch.load(row)).has_ended:
                await self._folder.write(msgspec.structs.replace(batch, owner=new).upsert())

    async def create(self, allowance: Allowance, body: Json) -> Json:
        folder = self._folder
        batch = self._read_request(allowance, body, await self._first_identity())
        adapters = self._current_adapters()
        batch.adapters = {name: adapter.digest for name, adapter in adapters.items()}
        file = await self._files.find(batch.owner, batch.input_file_id)
        if file.purpose != "batch":
            raise InvalidRequestError('The file\'s purpose must be "batch".', "input_file_id")
        with await self._files.open(batch.owner, file.id) as content, folder.translating_errors():
            lines = await asyncio.to_thread(estimate_lines, content)
            vector_size = await self._vector_size(batch.endpoint)
            record_bytes = await asyncio.to_thread(estimate_record_bytes, content, vector_size)
        batch.input_bytes = file.bytes
        batch.input_checksum = file.checksum
        batch.first_reservation = estimate_room(file.bytes, lines, record_bytes)
        unfinished = sum(run.batch.owner == batch.owner for run in self._runs.values())
        if unfinished >= MAX_UNFINISHED_FOR_OWNER:
            raise StatusError(
                f"A key may have {MAX_UNFINISHED_FOR_OWNER} unfinished batches. Wait for some.",
                status=429,
            )
        folder.room.check("The batch, with its results,", batch.first_reservation)
        run = BatchRun(batch, folder, self._validating)
        run.adapters = adapters
        run.reserve_expected()
        try:
            with folder.translating_errors():
                os.link(folder.files / file.id, run.input_path)  # the file may be deleted at once
                await asyncio.to_thread(sync_folder, folder.work)
            await folder.write(batch.upsert(), (_FORGET_OLDEST, [MAX_ENDED]))
        except StorageError:
            folder.room.release(batch.id)
            await folder.unlink(run.input_path)
            raise
        self._runs[batch.id] = run
        self._begin(run)
        return batch.describe()

    async def list(self, owner: str, page: Page) -> Json:
        rows = await self._folder.read_page(f"{_SELECT} WHERE owner = ?", page, owner)
        return page.wrap([self._describe(StoredBatch.load(row)) for row in rows])

    async def retrieve(self, owner: str, id: str) -> Json:
        return self._describe(await self._find(owner, id))

    async def cancel(self, owner: str | None, id: str) -> Json:
        """Cancel a stored batch. An owner of None is the daemon's own user, who may cancel any."""
        batch = await self._find(owner, id)
        run = self._runs.get(id) or BatchRun(batch, self._folder, self._validating)
        await run.begin_cancelling()
        if batch.status != "cancelling" and (working := self._working.get(id)):
            working.cancel()
        return run.batch.describe()

    async def export(self, owner: str | None, id: str) -> AsyncGenerator[bytes, None]:
        """Yield a batch's results so far, as JSON lines in the input's order.

        They come from its work file while it runs, and from its output files once it has ended.
        """
        await self._find(owner, id)
        last = 0
        run = self._runs.get(id)
        while run and (records := await run.read_records(last)) is not None:
            if not records:
                return
            last = records[-1][0]
            yield b"".join(record + b"\n" for _, record in records)
        batch = await self._find(owner, id)
        with contextlib.ExitStack() as files:
            outputs = [
                files.enter_context(await self._files.open(batch.owner, file_id))
                for file_id in filter(None, (batch.output_file_id, batch.error_file_id))
            ]
            merged = heapq.merge(*outputs, key=read_line_number)
            rest = dropwhile(lambda record: read_line_number(record) <= last, merged)
            while piece := await asyncio.to_thread(_take_piece, rest):
                yield piece

    def unfinished(self, owner: str | None = None) -> tuple[BatchStatus, ...]:
        return tuple(
            _summarize(run.batch, run.seconds_left(), run.wait_reason)
            for run in self._runs.values()
            if owner in (None, run.batch.owner)
        )

    async def latest_ended(self, limit: int) -> tuple[BatchStatus, ...]:
        query = f"{_SELECT} WHERE has_ended ORDER BY id DESC LIMIT ?"
        batches = [StoredBatch.load(row) for row in await self._folder.read(query, limit)]
        return tuple(
            _summarize(batch, None, next(iter(batch.problems), None))
            for batch in reversed(batches)
            if batch.id not in self._runs
        )

    async def _first_identity(self) -> ModelIdentity:
        """With several models, each is recorded only once a line uses it."""
        engines = self._api.engines
        if engines.lone_engine:
            return await self._identities.of(engines.models[0])
        configs = [each.named.config for each in engines.models] or [engines.config]
        seed = next((each.seed for each in configs if each.seed is not None), None)
        return ModelIdentity([""], "", {"seed": seed})

    async def _vector_size(self, endpoint: str) -> int:
        """Guess the size of a batch's embeddings, from the first model that makes any."""
        engines = self._api.engines
        if task_of(endpoint) == "embed" and (model := engines.find_default("embed")):
            with contextlib.suppress(ModelError, ConfigError):
                return (await engines.open(model)).info.vector_size
        return 0

    def _read_request(self, allowance: Allowance, body: Json, model: ModelIdentity) -> StoredBatch:
        endpoint = full_route(fields.text(body, "endpoint"))
        check_batch_route(endpoint, "endpoint")
        window = body.get("completion_window", "24h")
        if not isinstance(window, str) or not re.fullmatch("[0-9]{1,4}[hd]", window):
            checks.refuse("completion_window", window, 'a time such as "24h"')
        expiry = fields.section(body, "output_expires_after")
        return StoredBatch(
            id=new_id("batch_"),
            owner=allowance.owner,
            endpoint=endpoint,
            input_file_id=fields.text(body, "input_file_id"),
            completion_window=window,
            metadata=_read_metadata(body.get("metadata")),
            output_life_seconds=read_lifetime(
                "output_expires_after", expiry.get("anchor"), expiry.get("seconds")
            ),
            priority=max(self._api.tiers["flex"], allowance.most_urgent),
            model=model,
            created_at=int(time.time()),
        )

    async def _rows(self, condition: str, *values: object) -> AsyncIterator[tuple[Any, ...]]:
        """Yield rows, oldest first. They are read in pages, since one with many errors is large."""
        query = f"{_SELECT} WHERE {condition}"
        page = Page(None, _ROWS_IN_READ, is_ascending=True)
        while rows := await self._folder.read_page(query, page, *values):
            for row in rows:
                yield row
            page = page._replace(after=rows[-1][0])

    async def _find(self, owner: str | None, id: str) -> StoredBatch:
        self._folder.check_usable()
        if (run := self._runs.get(id)) and owner in (None, run.batch.owner):
            return run.batch
        query = f"{_SELECT} WHERE id = ? AND coalesce(owner = ?, TRUE)"
        if not (rows := await self._folder.read(query, id, owner)):
            raise StatusError(f"There is no batch {reprlib.repr(id)}.", "id", status=404)
        return StoredBatch.load(rows[0])

    def _describe(self, stored: StoredBatch) -> Json:
        run = self._runs.get(stored.id)
        return run.batch.describe(run.wait_reason) if run else stored.describe()

    def _begin(self, run: BatchRun) -> None:
        if not self._is_stopping:
            self._tasks.add(task := asyncio.create_task(self._run_to_end(run)))
            task.add_done_callback(self._tasks.discard)

    async def _run_to_end(self, run: BatchRun) -> None:
        id = run.batch.id
        try:
            while not run.batch.has_ended:
                await self._try_to_finish(run)
            done = run.batch.progress
            summary = "%s is %s. Of %d results, %d are errors, and %d answers were cut short."
            logger.info(summary, id, run.batch.status, done.results, done.errors, done.cut_short)
        except* EngineDeadError:
            pass  # the daemon is about to exit
        except* Exception as errors:
            logger.error("%s has stopped because of a bug.", id, exc_info=errors)
            run.set_wait_reason(
                "server_error", "The server failed on it. A restart will try again."
            )
            self._folder.room.stalled.add(id)
        finally:
            await run.close()
            if run.batch.has_ended:
                del self._runs[id]

    async def _try_to_finish(self, run: BatchRun) -> None:
        """Run a batch and write its output. Return early on cancellation, damage or no room."""
        working = self._working[run.batch.id] = asyncio.create_task(self._work(run))
        try:
            await asyncio.wait([working])
            if not working.cancelled():
                working.result()
                if not run.batch.has_ended:
                    await run.finish()
        except* DamageError as errors:
            await run.note_damage(_first_error(errors))
        except* OutOfRoomError as errors:
            await run.give_up("storage_full", str(_first_error(errors)))
        finally:
            self._working.pop(run.batch.id).cancel()
            await asyncio.wait([working])

    async def _work(self, run: BatchRun) -> None:
        """Validate or repair a stored batch, wait for its turn, and run its unanswered lines."""
        await run.prepare()
        batch = run.batch
        if batch.status != "in_progress" or batch.progress.results == batch.total:
            return
        turn = self._turns[batch.owner, batch.priority]
        with self._folder.room.stalling(batch.id):
            for name in batch.all_models:
                await self._wait_if_changed(run, name)
            if lost := run.missing_adapter:
                on_wait = partial(run.set_wait_reason, "model_changed")
                run.adapters[lost] = await self._api.engines.wait_for_adapter(
                    lost, batch.adapters[lost], on_wait
                )
                run.missing_adapter = run.wait_reason = None
            default = self._api.engines.find_default(task_of(batch.endpoint))
            if default and batch.model.weights and batch.model.max_model_len is None:
                # Complete the identity that format 1 recorded.
                model = await self._identities.of(default)
                with contextlib.suppress(StorageError):
                    await run.update(model=msgspec.structs.replace(model, names=batch.model.names))
            await turn.acquire()
        # Numbers are reused, so that metrics need only a few labels.
        tenant = next(name for n in count(1) if (name := f"stored-batch:{n}") not in self._tenants)
        self._tenants.add(tenant)
        try:
            allowance = Allowance(batch.priority, batch.priority, tenant, batch.owner)
            on_model = None if self._api.engines.lone_engine else self._watch_models(run)
            choose = partial(self._choose_as_at_first, run)

            async def answer(route: str, body: bytes, name: str) -> tuple[int, bytes]:
                caller = Caller(allowance=allowance, choose=choose, batch_line=f"{batch.id}/{name}")
                return await self._api.answer(route, body, caller, on_model)

            await run.feed(answer, self._api.engines.feeder)
        finally:
            self._tenants.remove(tenant)
            turn.release()

    def _current_adapters(self) -> dict[str, Adapter]:
        named = self._api.engines.list_adapters()
        return {name: its.adapter for name, its in named.items() if its.adapter}

    async def _choose_as_at_first(self, run: BatchRun, name: str) -> Choice | None:
        """A name keeps the adapter that it had when the batch was made, or at its first use."""
        engines = self._api.engines
        if name not in run.batch.adapters:
            if not (found := engines.choose(name)) or not found.adapter:
                return found
            await run.record_adapter(name, found.adapter)
        if found := engines.choose_again(name, run.batch.adapters[name]):
            return found
        # Waiting here would keep other batches' lines out, so `_work` begins again and waits.
        run.missing_adapter = name
        self._working[run.batch.id].cancel()
        return await asyncio.Future()

    def _watch_models(self, run: BatchRun) -> OnModel:
        """Record each model before its first line runs. A model may be replaced at any time."""
        checked: dict[str, ServedModel] = {}
        recording = asyncio.Lock()

        async def on_model(model: ServedModel, is_named: bool) -> None:
            name = model.name if is_named else ""
            async with recording:
                if checked.get(name) is not model:
                    if name not in run.batch.all_models:
                        await run.record_model(name, await self._identities.of(model))
                    await self._wait_if_changed(run, name)
                    checked[name] = model

        return on_model

    async def _wait_if_changed(self, run: BatchRun, name: str) -> None:
        batch = run.batch
        task = task_of(batch.endpoint)
        found = await self._identities.find_again(batch.all_models[name], name, task)
        if isinstance(found, str):
            run.set_wait_reason("model_changed", found)
            await asyncio.Future()  # until it is cancelled, or the daemon stops


def _first_error(error: BaseException) -> BaseException:
    return _first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _take_piece(lines: Iterator[bytes]) -> bytes:
    piece = bytearray()
    while len(piece) < _BYTES_IN_EXPORT_PIECE and (line := next(lines, None)):
        piece += line
    return bytes(piece)


def _read_metadata(given: object) -> dict[str, str] | None:
    if given is None:
        return None
    if not isinstance(given, dict) or len(given) > _MAX_METADATA_KEYS:
        checks.refuse("metadata", given, f"an object with at most {_MAX_METADATA_KEYS} strings")
    for key, value in given.items():
        if len(key) > _MAX_KEY_LENGTH or len(checks.text("metadata", value)) > _MAX_VALUE_LENGTH:
            keys = f"made of keys of up to {_MAX_KEY_LENGTH} characters"
            checks.refuse("metadata", given, f"{keys}, and values of up to {_MAX_VALUE_LENGTH}")
    return given


def _summarize(
    batch: StoredBatch, seconds_left: float | None, problem: Problem | None
) -> BatchStatus:
    done = batch.progress
    return BatchStatus(
        batch.id,
        batch.status,
        batch.created_at,
        batch.total,
        completed=done.results - done.errors,
        failed=done.errors,
        seconds_left=seconds_left,
        note=problem.message if problem else None,
        cut_short=done.cut_short,
        first_error=batch.first_error,
    )
