"""The state folder: its lock, its database, and the room that is left in it.

    state.sqlite3     a row for each file and each batch
    files/ID          a file's content
    work/ID           an unfinished batch's `WorkFile`
    work/ID.input     a link to its input, until that has been read

Content is always on the disk before the row that names it. So whatever has no row was left by a
crash, and is removed at the next start.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
import secrets
import sqlite3
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from camshaft.errors import ConfigError
from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.apis.storage import Page

SCHEMA_VERSION = 1
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE files (
        id TEXT PRIMARY KEY, owner TEXT, filename TEXT, purpose TEXT, bytes INTEGER,
        created_at INTEGER, expires_at INTEGER
    );
    CREATE TABLE batches (id TEXT PRIMARY KEY, owner TEXT, has_ended INTEGER, batch BLOB);
    PRAGMA user_version = {SCHEMA_VERSION};
    COMMIT;
"""
_IN_USE = "Another daemon has the state folder. Restart this one with a --state-dir of its own."
ID_PATTERN = "[0-9a-f]" * 32

Statement = tuple[str, Sequence[Any]]


class StorageError(StatusError):
    """The folder can't be used just now. Nothing that was stored is lost."""


class FolderInUseError(StorageError):
    pass


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list can go on after one that has been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def sync_folder(folder: Path) -> None:
    """A new file survives a power loss only once its folder has been written too."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class StateFolder:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path, self.files, self.work = path, path / "files", path / "work"
        self._max_bytes = max_bytes
        self.file_bytes = 0  # with those of uploads in progress
        self._database_path = path / "state.sqlite3"
        self._database: sqlite3.Connection | None = None
        self._thread = ThreadPoolExecutor(1)  # the database's

    async def open_if_there(self) -> bool:
        if is_there := self._exists():
            await self.open(may_exist=True)
        return is_there

    async def open(self, may_exist: bool = False) -> None:
        """Makes the folder if need be."""
        with self.explaining():
            await asyncio.wrap_future(self._thread.submit(self._open, may_exist))

    async def close(self) -> None:
        if self._database:
            await asyncio.wrap_future(self._thread.submit(self._database.close))
            os.close(self._lock)

    async def read(self, query: str, *values: Any) -> list[Any]:
        return await self.write((query, values))

    async def read_page(self, query: str, page: Page, *values: Any) -> list[Any]:
        """`query` ends in a WHERE clause. One row beyond the page is included."""
        beyond, order = (">", "ASC") if page.is_ascending else ("<", "DESC")
        query += f" AND (? IS NULL OR id {beyond} ?) ORDER BY id {order} LIMIT ?"
        return await self.read(query, *values, page.after, page.after, page.limit + 1)

    async def write(self, *statements: Statement) -> list[Any]:
        """All or none. A folder that hasn't been made reads as empty."""

        def run(database: sqlite3.Connection) -> list[Any]:
            with database:
                return [row for each in statements for row in database.execute(*each).fetchall()]

        if self._database is None:
            return []
        with self.explaining():
            return await asyncio.wrap_future(self._thread.submit(run, self._database))

    def check_room(self, more_bytes: int = 0) -> None:
        used = self.file_bytes
        for path in self.work.glob(f"batch_{ID_PATTERN}"):
            with contextlib.suppress(FileNotFoundError):
                used += path.stat().st_size
        if used + more_bytes > self._max_bytes:
            raise StorageError(
                f"Files and batches would take more than the limit of {self._max_bytes} bytes. "
                "Delete some files, or raise --max-state-bytes.",
                status=507,
            )

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Messages go to clients too, so they don't say where the folder is."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            if is_full or getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                problem = "The server's disk is full. Free some space there, or delete some files."
                raise StorageError(problem, status=507) from None
            cause = getattr(error, "strerror", None) or error
            problem = f"The server can't use its state folder (--state-dir): {cause}."
            raise StorageError(problem, status=500) from None

    def _exists(self) -> bool:
        return os.access(self._database_path, os.F_OK) and self._database_path.stat().st_size > 0

    def _open(self, may_exist: bool) -> None:
        if self._database:
            return
        if self._exists() and not may_exist:  # it would have to be recovered first
            raise FolderInUseError(_IN_USE, status=503)
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:
            self._lock = os.open(self.path, os.O_RDONLY)
            undo.callback(os.close, self._lock)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FolderInUseError(_IN_USE, status=503) from None
            if not self._exists():
                self._database_path.touch(0o600)
            database = undo.enter_context(contextlib.closing(sqlite3.connect(self._database_path)))
            self._prepare(database)
            undo.pop_all()
        self._database = database

    def _prepare(self, database: sqlite3.Connection) -> None:
        [version] = database.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            raise ConfigError(
                f"{self.path} was written by a newer Camshaft (format {version}; this one reads "
                f"{SCHEMA_VERSION}), and is left alone. Upgrade, or give another --state-dir."
            )
        database.execute("PRAGMA synchronous = EXTRA")
        for folder in (self.files, self.work):
            folder.mkdir(0o700, exist_ok=True)
        if not version:
            if any(self.files.glob(f"file-{ID_PATTERN}")):  # they would be taken for leftovers
                raise ConfigError(
                    f"{self.path} holds files, but its state.sqlite3 is missing or empty. Restore "
                    "that, or move the folder away."
                )
            sync_folder(self.path.parent)
            database.executescript(_SCHEMA)
