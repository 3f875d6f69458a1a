"""The Files API: uploaded files, and the output files of stored batches."""

import asyncio
import contextlib
import json
import os
import reprlib
import time
import zlib
from collections.abc import AsyncIterator, Iterable, Mapping
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.batches.stored.folder import (
    FILE_GLOB,
    DamageError,
    Page,
    StateFolder,
    Statement,
    StorageError,
    new_id,
    read_whole_number,
    sync_folder,
)
from camshaft.frontend.requests import checks

MAX_FILES = 100_000
MAX_FILENAME_CHARACTERS = 1024
_PURPOSES = "batch", "user_data", "assistants", "fine-tune", "vision", "evals"
_MAX_LIFETIME_SECONDS = 10**9
_COLUMNS = "id, owner, filename, purpose, bytes, created_at, expires_at, checksum"
_VISIBLE = f"""
    SELECT {_COLUMNS} FROM files WHERE owner = ? AND coalesce(expires_at > ?, TRUE)
    AND id NOT IN (SELECT value FROM json_each(?))
"""


class FileRow(NamedTuple):
    id: str
    owner: str
    filename: str  # the client's text, which is never used in a path or a header
    purpose: str
    bytes: int
    created_at: int
    expires_at: int | None
    checksum: int | None  # format 1 has none

    def insertion(self) -> Statement:
        return f"INSERT INTO files ({_COLUMNS}) VALUES (?,?,?,?,?,?,?,?)", self

    def describe(self) -> Json:
        fields = self._asdict() | {"object": "file", "status": "processed", "status_details": None}
        del fields["owner"], fields["checksum"]
        return fields


def read_lifetime(name: str, anchor: Any, seconds: Any) -> int | None:
    """Check the two fields of an `expires_after`, and return its seconds."""
    if anchor is None and seconds is None:
        return None
    if anchor != "created_at":
        checks.refuse(f"{name}.anchor", anchor, '"created_at"')
    return read_whole_number(f"{name}.seconds", seconds, _MAX_LIFETIME_SECONDS)


def lifespan(lifetime: int | None) -> tuple[int, int | None]:
    """Return the `created_at` and `expires_at` of a new file."""
    now = int(time.time())
    return now, lifetime and now + lifetime


class StoredFiles:
    def __init__(self, folder: StateFolder, max_file_bytes: int) -> None:
        self._folder = folder
        self._max_file_bytes = max_file_bytes
        self._deleted: set[str] = set()  # ids of deleted files whose rows a full disk has kept

    async def recover(self) -> None:
        """Remove what a crash has left of an upload, an output or a deletion."""
        folder = self._folder
        listed = {row[0] for row in await folder.read(f"SELECT {_COLUMNS} FROM files")}
        with folder.translating_errors():
            for path in folder.files.glob(FILE_GLOB):
                if path.name not in listed:
                    path.unlink()

    async def remove_expired(self) -> None:
        rows = await self._folder.read("SELECT id FROM files WHERE expires_at <= ?", time.time())
        await self._remove(self._deleted | {id for (id,) in rows})

    async def change_owner(self, old: str, new: str) -> None:
        await self._folder.write(("UPDATE files SET owner = ? WHERE owner = ?", [new, old]))

    @contextlib.asynccontextmanager
    async def upload(self, expected_bytes: int) -> AsyncIterator["_Upload"]:
        """Begin an upload, which leaves nothing behind unless its `keep` is called."""
        folder = self._folder
        await folder.open()
        await self.remove_expired()
        if (await folder.read("SELECT count(*) FROM files"))[0][0] >= MAX_FILES:
            raise StorageError(f"There are {MAX_FILES} files, the limit. Delete some.", status=507)
        with folder.translating_errors():
            upload = _Upload(folder, self._max_file_bytes)
        try:
            upload.check_room(expected_bytes)
            yield upload
        finally:
            await asyncio.to_thread(upload.close)
            folder.room.file_bytes -= 0 if upload.is_kept else upload.size

    async def list(self, owner: str, page: Page, purpose: str | None) -> Json:
        query = f"{_VISIBLE} AND coalesce(purpose = ?, TRUE)"
        rows = await self._folder.read_page(query, page, *self._visible_to(owner), purpose)
        return page.wrap([FileRow(*row).describe() for row in rows])

    async def retrieve(self, owner: str, id: str) -> Json:
        return (await self.find(owner, id)).describe()

    async def open(self, owner: str, id: str) -> BufferedReader:
        """Open a file once its checksum is verified, so that no part of a damaged one is sent."""
        row = await self.find(owner, id)

        def open_if_intact() -> BufferedReader:
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as undo:
                file = undo.enter_context((self._folder.files / row.id).open("rb"))
                if is_intact(file, row.bytes, row.checksum):
                    undo.pop_all()
                    return file
            raise DamageError(f"The file {row.id} is damaged or missing on the server's disk.")

        with self._folder.translating_errors():
            return await asyncio.to_thread(open_if_intact)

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
        """Delete files. The row goes first, so that a row without content always means damage."""
        folder = self._folder
        for id in ids:
            self._deleted.add(id)
            await self._delete_row(id)
            await folder.unlink(folder.files / id)
            if id in self._deleted:  # on a full disk, deleting the row may need the freed space
                await self._delete_row(id)

    async def _delete_row(self, id: str) -> None:
        with contextlib.suppress(StorageError):  # the next sweep tries again
            await self._folder.write(("DELETE FROM files WHERE id = ?", [id]))
            self._deleted.discard(id)


def is_intact(file: BinaryIO, size: int | None, checksum: int | None) -> bool:
    """Verify a file's size and checksum, where they are known, and rewind it."""
    file.seek(0)
    found = 0
    for piece in iter(partial(file.read, 1 << 20), b""):
        found = zlib.crc32(piece, found)
    found_size = file.tell()
    file.seek(0)
    return size in (None, found_size) and checksum in (None, found)


def write_file(path: Path, lines: Iterable[bytes]) -> tuple[int, int]:
    """Write and sync a file, and return its size and its checksum."""
    checksum = 0
    with path.open("wb") as file:
        for line in lines:
            file.write(data := line + b"\n")
            checksum = zlib.crc32(data, checksum)
        _sync(file, path)
        return file.tell(), checksum


def _sync(file: BinaryIO, path: Path) -> None:
    file.flush()
    os.fsync(file.fileno())
    sync_folder(path.parent)


class _Upload:
    def __init__(self, folder: StateFolder, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._path = folder.files / new_id("file-")
        self._file = self._path.open("xb")
        self.size = 0
        self.is_kept = False
        self._checksum = 0

    def check_room(self, more_bytes: int) -> None:
        if self.size + more_bytes > self._max_bytes:
            problem = f"The file is over the limit of {self._max_bytes} bytes."
            raise StatusError(f"{problem} Split it, or raise --max-file-bytes.", "file", status=413)
        self._folder.room.check("The rest of the file" if self.size else "The file", more_bytes)

    async def write(self, data: bytes) -> None:
        self.check_room(len(data))
        self.size += len(data)
        self._folder.room.file_bytes += len(data)
        with self._folder.translating_errors():
            await asyncio.to_thread(self._file.write, data)
        self._checksum = zlib.crc32(data, self._checksum)

    async def keep(self, owner: str, filename: str, fields: Mapping[str, str]) -> Json:
        """Return once the file is safely on the disk. `fields` are the form's other fields."""
        purpose = checks.one_of("purpose", fields.get("purpose", ""), _PURPOSES)
        if len(filename) > MAX_FILENAME_CHARACTERS:
            problem = f"The file's name is over the limit of {MAX_FILENAME_CHARACTERS} characters."
            raise InvalidRequestError(problem, "file")
        expiry = (fields.get(f"expires_after[{part}]") for part in ("anchor", "seconds"))
        lifetime = read_lifetime("expires_after", *expiry)
        with self._folder.translating_errors():
            await asyncio.to_thread(_sync, self._file, self._path)
        times = lifespan(lifetime)
        row = FileRow(self._path.name, owner, filename, purpose, self.size, *times, self._checksum)
        await self._folder.write(row.insertion())
        self.is_kept = True
        return row.describe()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # closing retries a write that a full disk refused
            self._file.close()
        if not self.is_kept:
            self._path.unlink(missing_ok=True)
