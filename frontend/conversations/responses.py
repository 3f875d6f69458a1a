"""A daemon's responses: the background ones that are unfinished, in front of the finished ones."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Collection
from pathlib import Path

from camshaft.errors import EngineDeadError, ModelError
from camshaft.frontend.apis.bodies import encode
from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.apis.response_store import StoredResponse
from camshaft.frontend.apis.responses.items import not_stored
from camshaft.frontend.apis.responses.reply import ResponseReply
from camshaft.frontend.apis.responses.resumable import save_request
from camshaft.frontend.batches.stored.folder import DamageError, StateFolder, StorageError
from camshaft.frontend.batches.stored.identity import Identities
from camshaft.frontend.conversations.background_run import (
    ROOM_FOR_ANSWER,
    BackgroundRun,
    LogStart,
    read_log,
)
from camshaft.frontend.conversations.disk_store import DiskStore
from camshaft.frontend.engine.engines import Engines
from camshaft.frontend.service.slow_work import estimate_cost

logger = logging.getLogger(__name__)

MAX_UNFINISHED = 1024
MAX_UNFINISHED_FOR_OWNER = 256
_BYTES_PER_UNFINISHED = 1 << 19  # of memory for its request, on average
_LOG_GLOB = "resp_" + "[0-9a-f]" * 32 + ".*"
_LAST_SAVES_SECONDS = 2.0


class StoredResponses:
    """A `ResponseStore` that also creates, streams and cancels background responses."""

    def __init__(self, folder: StateFolder) -> None:
        self._folder = folder
        self._store = DiskStore(folder)
        self._runs: dict[str, BackgroundRun] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._sweeping: asyncio.Task[None] | None = None

    async def recover(self) -> None:
        """List the finished responses, and load the logs of the unfinished ones, oldest first."""
        await self._store.open()
        with self._folder.translating_errors():
            logs = await asyncio.to_thread(_list_logs, self._folder.work)
            for path in logs:
                await self._recover_log(path)

    def start(self, engines: Engines, identities: Identities) -> None:
        """Resume the recovered responses. Call this once the daemon takes requests."""
        self._engines = engines
        self._identities = identities
        self._sweeping = asyncio.create_task(self._store.sweep())
        for run in self._runs.values():
            self._begin(run)

    async def close(self) -> None:
        for run in self._runs.values():
            run.interrupt(EngineDeadError("The daemon has stopped."))
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_LAST_SAVES_SECONDS)
        await self._store.close()
        for task in filter(None, [*self._tasks, self._sweeping]):
            task.cancel()

    async def change_owner(self, old: str, new: str) -> None:
        for run in [run for run in self._runs.values() if run.owner == old]:
            await run.change_owner(new)
        await self._store.change_owner(old, new)

    async def put(self, owner: str, stored: StoredResponse) -> None:
        await self._store.put(owner, stored)

    async def get(
        self, owner: str, ids: Collection[str], in_full: str = ""
    ) -> dict[str, StoredResponse]:
        unfinished = {id: run.describe() for id in ids if (run := self._find_run(owner, id))}
        return await self._store.get(owner, {*ids} - unfinished.keys(), in_full) | unfinished

    async def delete(self, owner: str, id: str) -> bool:
        if run := self._find_run(owner, id):
            await run.cancel()
        return await self._store.delete(owner, id)

    async def create(self, owner: str, reply: ResponseReply) -> bytes:
        """Save a prepared request and start it. Return the first reply, whose status is queued."""
        [job] = reply.jobs
        await self._folder.open()
        self._folder.check_usable()
        cost = estimate_cost(tokens=reply.count_prompt_tokens())
        request, opening = await self._engines.slow_work.run(
            job.urgency, cost, save_request, reply, reply.engine.new_seed()
        )
        model = next((each for each in self._engines.models if each.engine is reply.engine), None)
        if not model:
            raise ModelError(f"{reply.engine.name} has been removed.")
        start = LogStart(request, await self._identities.of(model), opening)
        if reply.engine.failure:
            raise EngineDeadError(*reply.engine.failure.args)
        run = BackgroundRun(reply.id, owner, start, self._folder, self._store)
        run.adapter = job.adapter
        self._check_limits(run)
        self._runs[run.id] = run
        self._folder.room.take(run.id, request.size + ROOM_FOR_ANSWER)
        await asyncio.shield(self._save_and_begin(run, start))  # the client may leave meanwhile
        return request.response

    async def cancel(self, owner: str, id: str) -> bytes:
        """Return the response once it has ended. One that has ended already stays as it is."""
        if run := self._find_run(owner, id):
            return (await run.cancel()).response
        return (await self._find_ended(owner, id, "cancelled")).response

    async def stream(
        self, owner: str, id: str, first: int, idle_seconds: float
    ) -> AsyncIterator[bytes]:
        """Return the events from the number `first` on, as `BackgroundRun.watch` does."""
        if run := self._find_run(owner, id):
            return run.watch(first, idle_seconds)
        stored = await self._find_ended(owner, id, "streamed")

        async def events() -> AsyncIterator[bytes]:
            yield b"".join(stored.events[first:])

        return events()

    def _find_run(self, owner: str, id: str) -> BackgroundRun | None:
        run = self._runs.get(id)
        return run if run and run.owner == owner and not run.ended else None

    async def _find_ended(self, owner: str, id: str, verb: str) -> StoredResponse:
        if not (stored := (await self._store.get(owner, [id], in_full=id)).get(id)):
            raise not_stored(id)
        if not stored.history:
            raise DamageError("The response was damaged on the server's disk before it finished.")
        if not stored.events:
            raise StatusError(f"Only a response that was made with background=true can be {verb}.")
        return stored

    def _check_limits(self, new: BackgroundRun) -> None:
        runs = [*self._runs.values(), new]
        owned = [run for run in runs if run.owner == new.owner]
        for who, some, most in (
            ("A key", owned, MAX_UNFINISHED_FOR_OWNER),
            ("The server", runs, MAX_UNFINISHED),
        ):
            most_bytes = most * _BYTES_PER_UNFINISHED
            if len(some) > most or sum(run.request.size for run in some) > most_bytes:
                raise StatusError(
                    f"{who} may have {most} unfinished background responses, whose requests take "
                    f"{most_bytes >> 20} MiB. Wait for some, or cancel some.",
                    status=429,
                )
        self._folder.room.check("The response", new.request.size + ROOM_FOR_ANSWER)

    async def _save_and_begin(self, run: BackgroundRun, start: LogStart) -> None:
        try:
            await run.append(start)
        except StorageError:
            del self._runs[run.id]
            self._folder.room.release(run.id)
            with contextlib.suppress(StorageError):
                await run.remove_log()
            raise
        self._begin(run)

    def _begin(self, run: BackgroundRun) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if run.ended:
                del self._runs[run.id]

        self._tasks.add(task := run.begin(self._engines, self._identities))
        task.add_done_callback(forget)

    async def _recover_log(self, path: Path) -> None:
        id, _, owner = path.name.partition(".")
        await self._store.delete(owner, id)  # while the log was there, nobody could see the end
        try:
            log = await asyncio.to_thread(read_log, path)
        except DamageError as damage:
            # Nothing says how many events clients have seen, so it can have no further one.
            logger.error("%s has failed, because its log is damaged.", id)
            error = {"code": "server_error", "message": str(damage)}
            failed = {"id": id, "object": "response", "status": "failed", "output": []}
            stored = StoredResponse(id, encode(failed | {"error": error}), b"")
            await self._store.put(owner, stored)
            log = None
        if not log:
            await asyncio.to_thread(path.unlink)
            return
        run = self._runs[id] = BackgroundRun(id, owner, log[0], self._folder, self._store)
        _, run.saved, run.log_bytes = log
        run.reserve_room()


def _list_logs(folder: Path) -> list[Path]:
    return sorted(folder.glob(_LOG_GLOB), key=lambda path: path.stat().st_mtime)
