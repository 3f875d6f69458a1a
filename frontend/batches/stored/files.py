"""Uploaded files, and batches' output files."""

import asyncio
import contextlib
import json
import os
import re
import reprlib
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.apis.storage import Page
from camshaft.frontend.batches.stored.folder import (
    ID_PATTERN,
    StateFolder,
    Statement,
    StorageError,
    new_id,
    sync_folder,
)
from camshaft.frontend.requests import checks

MAX_FILES = 100_000
MAX_FILENAME_CHARACTERS = 1024
_PURPOSES = "batch", "user_data", "assistants", "fine-tune", "vision", "evals"
_LONGEST_LIFE_SECONDS = 10**9
_VISIBLE = """
    SELECT * FROM files WHERE owner = ? AND coalesce(expires_at > ?, TRUE)
    AND id NOT IN (SELECT value FROM json_each(?))
"""


class FileRow(NamedTuple):
    id: str
    owner: str
    filename: str  # only ever text: it is no part of any path or header
    purpose: str
    bytes: int
    created_at: int
    expires_at: int | None

    @classmethod
    def new(
        cls, id: str, owner: str, filename: str, purpose: str, size: int, life: int | None
    ) -> "FileRow":
        now = int(time.time())
        return cls(id, owner, filename, purpose, size, now, life and now + life)

    def insertion(self) -> Statement:
        return "INSERT INTO files VALUES (?,?,?,?,?,?,?)", self

    def describe(self) -> Json:
        fields = self._asdict() | {"object": "file", "status": "processed", "status_details": None}
        del fields["owner"]
        return fields


def read_life(name: str, anchor: Any, seconds: Any) -> int | None:
    """The seconds of an `expires_after`."""
    if anchor is None and seconds is None:
        return None
    if anchor != "created_at":
        checks.refuse(f"{name}.anchor", anchor, '"created_at"')
    if (
        not re.fullmatch("[0-9]{1,10}", str(seconds))
        or not 1 <= int(seconds) <= _LONGEST_LIFE_SECONDS
    ):
        checks.refuse(
            f"{name}.seconds", seconds, f"a whole number from 1 to {_LONGEST_LIFE_SECONDS}"
        )
    return int(seconds)


class StoredFiles:
    def __init__(self, folder: StateFolder, max_file_bytes: int) -> None:
        self._folder, self._max_file_bytes = folder, max_file_bytes
        self._deleted: set[str] = set()  # whose rows a full disk has kept us from deleting

    async def recover(self) -> None:
        """Remove what a crash has left of an upload, an output or a deletion."""
        folder = self._folder
        sizes = dict(await folder.read("SELECT id, bytes FROM files"))
        with folder.explaining():
            present = {path.name for path in folder.files.glob(f"file-{ID_PATTERN}")}
            for id in present - sizes.keys():
                (folder.files / id).unlink()
        folder.file_bytes = sum(size for id, size in sizes.items() if id in present)
        await self._remove(sizes.keys() - present)

    async def remove_expired(self) -> None:
        rows = await self._folder.read("SELECT id FROM files WHERE expires_at <= ?", time.time())
        await self._remove(self._deleted | {id for (id,) in rows})

    async def change_owner(self, old: str, new: str) -> None:
        await self._folder.write(("UPDATE files SET owner = ? WHERE owner = ?", [new, old]))

    @contextlib.asynccontextmanager
    async def upload(self, expected_bytes: int) -> AsyncIterator["_Upload"]:
        folder = self._folder
        await folder.open()
        await self.remove_expired()
        if (await folder.read("SELECT count(*) FROM files"))[0][0] >= MAX_FILES:
            raise StorageError(f"There are {MAX_FILES} files, the limit. Delete some.", status=507)
        with folder.explaining():
            upload = _Upload(folder, self._max_file_bytes)
        try:
            upload.check_room(expected_bytes)
            yield upload
        finally:
            await asyncio.to_thread(upload.close)
            folder.file_bytes -= 0 if upload.is_kept else upload.size

    async def list(self, owner: str, page: Page, purpose: str | None) -> Json:
        query = f"{_VISIBLE} AND coalesce(purpose = ?, TRUE)"
        rows = await self._folder.read_page(query, page, *self._visible_to(owner), purpose)
        return page.wrap([FileRow(*row).describe() for row in rows])

    async def retrieve(self, owner: str, id: str) -> Json:
        return (await self.find(owner, id)).describe()

    async def open(self, owner: str, id: str) -> BinaryIO:
        path = self._folder.files / (await self.find(owner, id)).id
        with self._folder.explaining():
            return path.open("rb")

    async def delete(self, owner: str, id: str) -> Json:
        await self._remove([(await self.find(owner, id)).id])
        return {"id": id, "object": "file", "deleted": True}

    async def find(self, owner: str, id: str) -> FileRow:
        rows = await self._folder.read(f"{_VISIBLE} AND id = ?", *self._visible_to(owner), id)
        if not rows:
            raise StatusError(f"There is no file {reprlib.repr(id)}.", "id", status=404)
        return FileRow(*rows[0])

    def _visible_to(self, owner: str) -> tuple[str, float, str]:
        return owner, time.time(), json.dumps(sorted(self._deleted))

    async def _remove(self, ids: Iterable[str]) -> None:
        """The content goes first, because deleting the row takes room too."""
        folder = self._folder
        for id in ids:
            with folder.explaining(), contextlib.suppress(FileNotFoundError):
                size = (folder.files / id).stat().st_size
                await asyncio.to_thread((folder.files / id).unlink)
                folder.file_bytes -= size
            self._deleted.add(id)
            with contextlib.suppress(StorageError):  # the next sweep or start tries again
                await folder.write(("DELETE FROM files WHERE id = ?", [id]))
                self._deleted.discard(id)


def write_file(path: Path, lines: Iterable[bytes]) -> int:
    """Returns its size, once it is safely on the disk."""
    with path.open("wb") as file:
        for line in lines:
            file.write(line + b"\n")
        _sync(file, path)
        return file.tell()


def _sync(file: BinaryIO, path: Path) -> None:
    file.flush()
    os.fsync(file.fileno())
    sync_folder(path.parent)


class _Upload:
    def __init__(self, folder: StateFolder, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._path = folder.files / new_id("file-")
        self._file = self._path.open("xb")
        self.size, self.is_kept = 0, False

    def check_room(self, more_bytes: int) -> None:
        if self.size + more_bytes > self._max_bytes:
            problem = f"The file is over the limit of {self._max_bytes} bytes."
            raise StatusError(f"{problem} Split it, or raise --max-file-bytes.", "file", status=413)
        self._folder.check_room(max(more_bytes, 0))

    async def write(self, data: bytes) -> None:
        self.check_room(len(data))
        self.size += len(data)
        self._folder.file_bytes += len(data)
        with self._folder.explaining():
            await asyncio.to_thread(self._file.write, data)

    async def keep(self, owner: str, filename: str, fields: Mapping[str, str]) -> Json:
        if (purpose := fields.get("purpose", "")) not in _PURPOSES:
            checks.refuse("purpose", purpose, f"one of {', '.join(_PURPOSES)}")
        if len(filename) > MAX_FILENAME_CHARACTERS:
            problem = f"The file's name is over the limit of {MAX_FILENAME_CHARACTERS} characters."
            raise InvalidRequestError(problem, "file")
        expiry = (fields.get(f"expires_after[{part}]") for part in ("anchor", "seconds"))
        life = read_life("expires_after", *expiry)
        with self._folder.explaining():
            await asyncio.to_thread(_sync, self._file, self._path)
        row = FileRow.new(self._path.name, owner, filename, purpose, self.size, life)
        await self._folder.write(row.insertion())
        self.is_kept = True
        return row.describe()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # it tries again what a full disk has refused
            self._file.close()
        if not self.is_kept:
            self._path.unlink(missing_ok=True)
