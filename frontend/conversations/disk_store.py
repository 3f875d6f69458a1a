"""Keeps finished responses in the state folder, behind a `MemoryStore` of the recent ones.

Each is a file, `responses/ID.OWNER.PARENT.whole`, so listing the folder gives the whole index. Its
three parts are the history, the response and its events. The history leaves out what it shares
with its *parent's*, the response that it continues, so a conversation is written only once. A
response that is removed before its children is cut down to its history, and ends in `.history`.

They get the room that files and batches leave free, and give it back when those want it.
"""

import asyncio
import contextlib
import logging
import os
import re
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from camshaft.errors import CamshaftError
from camshaft.frontend.apis.response_store import MAX_STORED_BYTES, MemoryStore, StoredResponse
from camshaft.frontend.batches.stored.folder import (
    DamageError,
    StateFolder,
    StorageError,
    sync_folder,
)
from camshaft.frontend.conversations.parts import DAMAGED, pack_part, read_part, skip_part
from camshaft.frontend.service.threads import in_background

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

MAX_FILES = 100_000
LIFETIME_SECONDS = 30 * 24 * 3600  # as at OpenAI
_MAX_UNWRITTEN_BYTES = 64 << 20
_MAX_READERS = 16
# A reply waits this long for its file, so that a kill just after it loses nothing. Once a write
# has taken longer, no reply waits until one is quick again.
_QUICK_SECONDS = 0.025
_FIRST_WRITE_SECONDS = 0.5  # it may have to make the state folder
_LAST_WRITES_SECONDS = 5.0
_SECONDS_BETWEEN_SWEEPS = 3600
_NAME = re.compile(r"(resp_\w+)\.(\w*)\.(\w*)\.(whole|history)")
_PARTIAL = "partial"  # the name of the file that is being written


@dataclass
class _File:
    id: str
    owner: str
    parent: str  # an id, or empty
    is_whole: bool
    size: int
    written_at: float
    children: int = 0

    @property
    def name(self) -> str:
        return f"{self.id}.{self.owner}.{self.parent}.{'whole' if self.is_whole else 'history'}"


class DiskStore:
    """A `ResponseStore`. A response that can't be written stays in memory alone."""

    def __init__(self, folder: StateFolder) -> None:
        self._folder = folder
        self._path = folder.path / "responses"
        self._memory = MemoryStore()
        self._files: dict[str, _File] = {}
        self._whole: dict[str, OrderedDict[str, _File]] = {}  # by owner, and oldest first
        self._bytes = Counter[str]()  # by owner
        self._is_open = False
        self._changing = asyncio.Lock()  # held for every change to the folder
        self._readers = asyncio.Semaphore(_MAX_READERS)
        self._writes: set[asyncio.Task[None]] = set()
        self._unwritten_bytes = 0
        self._seconds_to_wait = _FIRST_WRITE_SECONDS
        self._has_warned = False

    async def open(self) -> None:
        """List the files, making the state folder if need be."""
        if not self._is_open:
            await self._folder.open()
            self._index(await self._on_disk(_list_files, self._path))
            self._is_open = True
            with contextlib.suppress(StorageError):  # these are what a crash has left
                await self._on_disk((self._path / _PARTIAL).unlink, True)
                for file in [f for f in self._files.values() if not f.is_whole and not f.children]:
                    await self._remove(file)

    async def close(self) -> None:
        if self._writes:
            await asyncio.wait(self._writes, timeout=_LAST_WRITES_SECONDS)

    async def put(self, owner: str, stored: StoredResponse) -> None:
        await self._memory.put(owner, stored)
        if self._unwritten_bytes > _MAX_UNWRITTEN_BYTES:
            self._warn("The disk is too slow.")
            return
        self._unwritten_bytes += stored.size
        self._writes.add(write := asyncio.create_task(self._write_behind(owner, stored)))
        write.add_done_callback(self._writes.discard)
        if self._seconds_to_wait:
            await asyncio.wait([write], timeout=self._seconds_to_wait)
            self._seconds_to_wait = _QUICK_SECONDS if write.done() else 0

    async def put_and_sync(self, owner: str, stored: StoredResponse) -> None:
        """Return once the response is safely on the disk, or raise `StorageError`."""
        await self._write(owner, stored)
        if file := self._files.get(stored.id):  # else there is no room for it
            await self._on_disk(_sync, self._path / file.name)
        await self._memory.put(owner, stored)

    async def get(
        self, owner: str, ids: Collection[str], in_full: str = ""
    ) -> dict[str, StoredResponse]:
        found = await self._memory.get(owner, ids)
        bytes_read = 0
        for id in ids:
            if id in found or bytes_read > MAX_STORED_BYTES:  # a few ids could name gigabytes
                continue
            try:
                stored = await self._read(owner, id, id == in_full)
            except CamshaftError:  # it may have been renamed or removed just then
                async with self._changing:
                    stored = await self._read(owner, id, id == in_full)
            if stored:
                found[id] = stored
                bytes_read += stored.size
        return found

    async def delete(self, owner: str, id: str) -> bool:
        async with self._changing:  # which also waits for its write
            if file := self._find(owner, id):
                await self._remove(file)
            return await self._memory.delete(owner, id) or bool(file)

    async def change_owner(self, old: str, new: str) -> None:
        def rename(files: list[_File]) -> None:
            for file in files:
                (self._path / file.name).rename(self._path / replace(file, owner=new).name)
                file.owner = new

        await self._memory.change_owner(old, new)
        async with self._changing:
            if self._bytes[old]:
                try:
                    await self._on_disk(rename, [f for f in self._files.values() if f.owner == old])
                finally:
                    self._index(self._files.values())

    async def sweep(self) -> None:
        """Remove responses as they expire, and as files and batches take their room."""
        room_was_taken = self._folder.room.was_taken
        while True:
            room_was_taken.clear()
            with contextlib.suppress(StorageError):  # the next sweep tries again
                async with self._changing:
                    await self._remove_expired()
                    await self._make_room()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_BETWEEN_SWEEPS):
                    await room_was_taken.wait()

    def _find(self, owner: str, id: str) -> _File | None:
        return self._whole[owner].get(id) if owner in self._whole else None

    async def _read(self, owner: str, id: str, in_full: bool) -> StoredResponse | None:
        if not (file := self._find(owner, id)):
            return None
        chain = [file]
        while in_full and chain[-1].parent:
            if chain[-1].parent not in self._files or len(chain) > len(self._files):
                raise DamageError(DAMAGED)
            chain.append(self._files[chain[-1].parent])
        paths = [self._path / each.name for each in reversed(chain)]
        async with self._readers:
            stored = await self._on_disk(_read_response, id, paths, in_full)
        if in_full and self._find(owner, id):
            await self._memory.put(owner, stored)
        return stored

    async def _write_behind(self, owner: str, stored: StoredResponse) -> None:
        started = time.monotonic()
        try:
            await self._write(owner, stored)
        except CamshaftError as error:
            self._warn(str(error))
        finally:
            self._unwritten_bytes -= stored.size
        if time.monotonic() - started < _QUICK_SECONDS:
            self._seconds_to_wait = _QUICK_SECONDS

    async def _write(self, owner: str, stored: StoredResponse) -> None:
        async with self._changing:
            await self.open()
            self._folder.check_usable()
            if stored.id in self._files:
                return
            # Unless it was truncated, it has all of its parent's history but the closing bracket.
            shared = b""
            if self._find(owner, stored.previous):
                for parent in (await self._memory.get(owner, [stored.previous])).values():
                    if stored.history.startswith(opening := parent.history[:-1]):
                        shared = opening
            file = _File(stored.id, owner, stored.previous if shared else "", True, 0, time.time())
            path = self._path / file.name
            free = self._folder.room.free
            file.size = await self._on_disk(_write_response, path, stored, len(shared), free)
            if not file.size:
                self._warn("The state folder has no room. Raise --max-state-bytes.")
                return
            self._has_warned = False
            self._add(file)
            if shared:
                self._files[file.parent].children += 1
            await self._make_room()

    async def _remove_expired(self) -> None:
        for owner in list(self._whole):
            while owner in self._whole:
                if (oldest := self._oldest(owner)).written_at > time.time() - LIFETIME_SECONDS:
                    break
                await self._remove(oldest)
                await self._memory.delete(owner, oldest.id)

    async def _make_room(self) -> None:
        room = self._folder.room
        while self._whole and (self._bytes.total() > room.free or len(self._files) > MAX_FILES):
            await self._remove(self._oldest(max(self._whole, key=self._bytes.__getitem__)))

    def _oldest(self, owner: str) -> _File:
        return next(iter(self._whole[owner].values()))

    async def _remove(self, file: _File) -> None:
        if file.children:
            cut = replace(file, is_whole=False)
            cut.size = await self._on_disk(_cut, self._path / file.name, self._path / cut.name)
            self._forget(file)
            self._add(cut)
            return
        while True:
            await self._on_disk((self._path / file.name).unlink, True)
            self._forget(file)
            if not (parent := self._files.get(file.parent)):
                return
            parent.children -= 1
            if parent.children or parent.is_whole:
                return
            file = parent

    def _index(self, files: Iterable[_File]) -> None:
        by_age = sorted(files, key=lambda file: file.written_at)
        children = Counter(file.parent for file in by_age)
        self._files = {}
        self._whole = {}
        self._bytes.clear()
        for file in by_age:
            file.children = children[file.id]
            self._add(file)

    def _add(self, file: _File) -> None:
        self._files[file.id] = file
        self._bytes[file.owner] += file.size
        if file.is_whole:
            self._whole.setdefault(file.owner, OrderedDict())[file.id] = file

    def _forget(self, file: _File) -> None:
        del self._files[file.id]
        self._bytes[file.owner] -= file.size
        if file.is_whole:
            del self._whole[file.owner][file.id]
            if not self._whole[file.owner]:
                del self._whole[file.owner]

    async def _on_disk(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Call `function` in a thread of its own, so that it waits behind no upload or batch."""
        with self._folder.translating_errors():
            return await in_background(function, *arguments)

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            logger.warning("New responses won't outlive the daemon. %s", cause)
        self._has_warned = True


def _list_files(folder: Path) -> list[_File]:
    files = []
    for entry in os.scandir(folder) if folder.exists() else ():
        if named := _NAME.fullmatch(entry.name):
            id, owner, parent, kind = named.groups()
            found = entry.stat()
            files.append(_File(id, owner, parent, kind == "whole", found.st_size, found.st_mtime))
    return files


def _write_response(path: Path, stored: StoredResponse, shared: int, max_bytes: int) -> int:
    """Return the file's size, or 0 if it would be too large. `shared` counts bytes of history."""
    parts = (shared, stored.history[shared:]), stored.response, stored.events
    if len(data := b"".join(map(pack_part, parts))) > max_bytes:
        return 0
    path.parent.mkdir(0o700, exist_ok=True)
    partial = path.with_name(_PARTIAL)
    try:
        partial.write_bytes(data)
        partial.rename(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise
    return len(data)


def _read_response(id: str, chain: list[Path], in_full: bool) -> StoredResponse:
    """`chain` has the files of its ancestors, oldest first, and then its own."""
    history = bytearray()
    try:
        for path in chain if in_full else ():
            with path.open("rb") as file:
                shared, rest = read_part(file, tuple[int, bytes])
                history[shared:] = rest
        with chain[-1].open("rb") as file:
            skip_part(file)
            response = read_part(file, bytes)
            events = read_part(file, list[bytes]) if in_full else []
    except (EOFError, FileNotFoundError):
        raise DamageError(DAMAGED) from None
    return StoredResponse(id, response, bytes(history), events=events)


def _cut(path: Path, new_path: Path) -> int:
    """Cut a file down to its history, and return its size. A damaged one is left empty."""
    with contextlib.suppress(FileNotFoundError):
        path.rename(new_path)
    with new_path.open("ab+") as file:
        size = file.tell()
        file.seek(0)
        try:
            skip_part(file)
        except (EOFError, DamageError):
            file.seek(0)
        return file.truncate(min(file.tell(), size))


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
    sync_folder(path.parent)
    sync_folder(path.parent.parent)
