"""One unfinished background response: generates it, saves it, and streams it to any clients.

Its log, `work/ID.OWNER`, has the request and then each further `Progress`. An event is shown only
once it is synced to the log, and a restart goes on from the log's last token. So no client sees two
events with one number, even where the answer depends on the schedule, as it may on a GPU. The last
events are shown once the response is in the `DiskStore` and the log is gone.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

import msgspec

from camshaft.errors import EngineDeadError, OverloadedError
from camshaft.frontend.apis.bodies import encode
from camshaft.frontend.apis.response_store import StoredResponse
from camshaft.frontend.apis.responses.resumable import Progress, ResumableResponse, SavedRequest
from camshaft.frontend.batches.stored.batch import ModelIdentity
from camshaft.frontend.batches.stored.folder import StateFolder, StorageError, sync_folder
from camshaft.frontend.batches.stored.identity import Identities
from camshaft.frontend.conversations.disk_store import DiskStore
from camshaft.frontend.conversations.parts import pack_part, read_part
from camshaft.frontend.engine.engines import Engines
from camshaft.frontend.engine.local_engine import LocalEngine
from camshaft.frontend.service.slow_work import SlowWork, estimate_cost
from camshaft.protocol.messages import Adapter

logger = logging.getLogger(__name__)

ROOM_FOR_ANSWER = 64 << 10  # bytes that it reserves beyond its log
_SECONDS_BETWEEN_SAVES = 0.05
_UNWATCHED_SAVES_SKIPPED = 40  # while nobody streams it, saving only spares work after a crash
_RETRY_SECONDS = 2.0
_EVENTS_IN_SEND = 256


class LogStart(msgspec.Struct):
    """A log's first part. It is saved by its field names."""

    request: SavedRequest
    model: ModelIdentity
    opening: Progress


def read_log(path: Path) -> tuple[LogStart, Progress, int] | None:
    """Return a log's start, all of its progress, and its size, without a part that was cut short.

    No client has seen what was cut short. If that is the start, return None.
    """
    log = None
    with path.open("rb") as file, contextlib.suppress(EOFError):
        start = read_part(file, LogStart)
        total = Progress([], start.opening.events.copy())
        while True:
            log = start, total, file.tell()
            more = read_part(file, Progress)
            total.tokens += more.tokens
            total.events += more.events
    return log


class BackgroundRun:
    def __init__(
        self, id: str, owner: str, start: LogStart, folder: StateFolder, store: DiskStore
    ) -> None:
        self.id = id
        self.owner = owner
        self.request = start.request
        self.saved = Progress([], start.opening.events.copy())
        self.log_bytes = 0
        self.ended: StoredResponse | None = None
        self.adapter: Adapter | None = None  # keeps it alive, whatever becomes of its name
        self._model = start.model
        self._folder = folder
        self._store = store
        self._wait_reason: dict[str, str] | None = None
        self._interruption: Exception | None = None  # why it won't go on in this daemon
        self._watchers = 0
        self._changed = asyncio.Event()  # replaced each time that it is set
        self._keeping_owner = asyncio.Lock()  # held by whatever uses the log's name
        self._generating: asyncio.Task[StoredResponse] | None = None
        self._response: ResumableResponse | None = None

    @property
    def _path(self) -> Path:
        return self._folder.work / f"{self.id}.{self.owner}"

    def describe(self) -> StoredResponse:
        """Return the response as it stands. It has no history yet, so nothing can continue it."""
        if self.ended:
            return self.ended
        status = "in_progress" if self.saved.tokens else "queued"
        response = self.request.describe(status=status, error=self._wait_reason)
        return StoredResponse(self.id, encode(response), b"")

    async def append(self, part: object) -> None:
        """Add a part to the log, and sync it. Its room is taken even if that is over the limit."""
        async with self._keeping_owner:
            with self._folder.translating_errors():
                self.log_bytes = await asyncio.to_thread(_append, self._path, self.log_bytes, part)
        self.reserve_room()

    def reserve_room(self) -> None:
        self._folder.room.take(self.id, self.log_bytes + ROOM_FOR_ANSWER)

    async def remove_log(self) -> None:
        with self._folder.translating_errors():
            await asyncio.to_thread(self._path.unlink, missing_ok=True)
            await asyncio.to_thread(sync_folder, self._folder.work)

    def begin(self, engines: Engines, identities: Identities) -> asyncio.Task[None]:
        """Return a task that lasts until the response has ended, or the engine has closed."""
        self._generating = asyncio.create_task(self._generate(engines, identities))
        return asyncio.create_task(self._end(self._generating, engines))

    async def cancel(self) -> StoredResponse:
        """Return the response once it has ended. It may complete first."""
        assert self._generating
        self._generating.cancel()
        while not self.ended:
            await self._wait_for_change()
            if not self.ended and self._wait_reason:  # it ends when the disk lets it
                raise StorageError(self._wait_reason["message"])
        return self.ended

    async def change_owner(self, new: str) -> None:
        async with self._keeping_owner:
            if not self.ended:
                with self._folder.translating_errors():
                    await asyncio.to_thread(self._path.rename, self._path.with_suffix(f".{new}"))
                self.owner = new

    def interrupt(self, error: Exception) -> None:
        """Stop it in this daemon. Its log stays for the next one, unless it is about to end."""
        self._interruption = error
        if self._generating and not (self._response and self._response.has_all_tokens):
            self._generating.cancel()
        self._notify()

    async def watch(self, first: int, idle_seconds: float) -> AsyncIterator[bytes]:
        """Yield the events from the number `first` on, and b"" after each idle period."""
        self._watchers += 1
        try:
            while True:
                if events := self.saved.events[first : first + _EVENTS_IN_SEND]:
                    first += len(events)
                    yield b"".join(events)
                elif self.ended:
                    return
                else:
                    try:
                        async with asyncio.timeout(idle_seconds):
                            await self._wait_for_change()
                    except TimeoutError:
                        yield b""
        finally:
            self._watchers -= 1

    async def _generate(self, engines: Engines, identities: Identities) -> StoredResponse:
        engine = await identities.find_again(self._model, self._model.names[0], "generate")
        if isinstance(engine, str):
            self._set_wait_reason("model_changed", engine)
            with self._folder.room.stalling(self.id):
                return await asyncio.Future()  # until it is cancelled, or the daemon stops
        if digest := self.request.adapter:
            name = str(self.request.describe()["model"])
            on_wait = partial(self._set_wait_reason, "model_changed")
            self.adapter = await engines.wait_for_adapter(name, digest, on_wait)
            self._wait_reason = None
        async with engines.feeder.place(self.request.urgency):
            while True:
                with contextlib.suppress(OverloadedError):
                    return await self._generate_the_rest(engine, engines.slow_work)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _generate_the_rest(self, engine: LocalEngine, slow_work: SlowWork) -> StoredResponse:
        response = self._response = ResumableResponse(self.request, engine, slow_work)
        await response.start(self.saved)
        try:
            while True:
                progress = await response.take()
                if stored := response.take_stored():
                    return stored._replace(events=self.saved.events + progress.events)
                await self._retry_on_storage_error(partial(self.append, progress))
                self.saved.tokens += progress.tokens
                self.saved.events += progress.events
                self._notify()
                for _ in range(_UNWATCHED_SAVES_SKIPPED):
                    await asyncio.sleep(_SECONDS_BETWEEN_SAVES)
                    if self._watchers or response.has_all_tokens:
                        break
        finally:
            response.abort()

    async def _end(self, generating: asyncio.Task[StoredResponse], engines: Engines) -> None:
        await asyncio.wait([generating])
        try:
            stored = generating.result()
        except (Exception, asyncio.CancelledError) as outcome:
            if isinstance(outcome, EngineDeadError):
                self.interrupt(outcome)
            if self._interruption:
                return
            error = outcome if isinstance(outcome, Exception) else None
            cost = estimate_cost(json_bytes=len(self.request.response))
            end_early = partial(self.request.end_early, self.saved.events, error)
            stored = await engines.slow_work.run(
                self.request.urgency, cost, end_early, never_shed=True
            )
        await self._retry_on_storage_error(partial(self._replace_log, stored))
        self.saved.events = list(stored.events)
        self.ended = stored
        self._notify()

    async def _replace_log(self, stored: StoredResponse) -> None:
        async with self._keeping_owner:
            self._folder.room.release(self.id)  # so that the response may have that room
            await self._store.put_and_sync(self.owner, stored)
            await self.remove_log()

    async def _retry_on_storage_error(self, save: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await save()
                self._wait_reason = None
                return
            except StorageError as error:
                self._set_wait_reason("storage_error", str(error))
                self._notify()
                with self._folder.room.stalling(self.id):
                    await asyncio.sleep(_RETRY_SECONDS)

    def _set_wait_reason(self, code: str, message: str) -> None:
        if not self._wait_reason:
            logger.warning("%s is waiting. %s", self.id, message)
        self._wait_reason = {"code": code, "message": message}

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _wait_for_change(self) -> None:
        if self._interruption:
            raise EngineDeadError(f"{self._interruption} The response goes on at the next start.")
        await self._changed.wait()


def _append(path: Path, size: int, part: object) -> int:
    """Write a part after a log's first `size` bytes, in place of any that was cut short there."""
    with path.open("r+b" if size else "wb") as file:
        file.truncate(file.seek(size))
        file.write(pack_part(part))
        file.flush()
        os.fdatasync(file.fileno())
        if not size:
            sync_folder(path.parent)
        return file.tell()
