"""The state folder: its lock and its database.

    state.sqlite3     a row for each file and each batch
    files/ID          a file's content
    work/ID           an unfinished batch's `WorkFile`
    work/ID.input     a link to its input, until that has been read

Content is always on the disk before the row that names it. So whatever has no row was left by a
crash, and is removed at the next start. Files, batches' rows and the rows of work files have
checksums, so that damage is never taken for data.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
import re
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from camshaft.errors import ConfigError
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.batches.stored.room import Room
from camshaft.frontend.batches.work_file import check_integrity
from camshaft.frontend.requests import checks

# The script at index N takes a database from format N to the next.
_MIGRATIONS = (
    """
    CREATE TABLE files (
        id TEXT PRIMARY KEY, owner TEXT, filename TEXT, purpose TEXT, bytes INTEGER,
        created_at INTEGER, expires_at INTEGER
    );
    CREATE TABLE batches (id TEXT PRIMARY KEY, owner TEXT, has_ended INTEGER, batch BLOB);
    """,
    """
    ALTER TABLE files ADD COLUMN checksum INTEGER;
    ALTER TABLE batches ADD COLUMN checksum INTEGER;
    """,
)
SCHEMA_VERSION = len(_MIGRATIONS)
# SQLite's errors that say something of the machine, and nothing of the file.
_NOT_DAMAGE = (
    *(sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM),
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED),
)
_DATABASE = "The state folder's database, state.sqlite3,"
_IN_USE = "Another daemon has the state folder. Restart this one with a --state-dir of its own."
ID_PATTERN = "[0-9a-f]" * 32

Statement = tuple[str, Sequence[Any]]


class StorageError(StatusError):
    """The folder can't be used just now. Nothing that was stored is lost."""


class FolderInUseError(StorageError):
    pass


class DamageError(StatusError):
    """Something stored is missing, or isn't what was written. Trying again won't help."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=500)


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list can go on after one that has been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def time_of(id: str) -> int:
    return int(id[-32:-16], 16) // 10**9


def sync_folder(folder: Path) -> None:
    """A new file survives a power loss only once its folder has been written too."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Page(NamedTuple):
    """The part of a list of files or stored batches that a client asks for."""

    after: str | None
    limit: int
    is_ascending: bool

    @classmethod
    def read(cls, query: Mapping[str, str], default_limit: int, most: int) -> "Page":
        limit, order = query.get("limit", str(default_limit)), query.get("order", "desc")
        if not re.fullmatch("[0-9]{1,9}", limit) or not 1 <= int(limit) <= most:
            checks.refuse("limit", limit, f"a whole number from 1 to {most}")
        if order not in ("asc", "desc"):
            checks.refuse("order", order, "asc or desc")
        return cls(query.get("after") or None, int(limit), order == "asc")

    def wrap(self, items: list[Json]) -> Json:
        """Write OpenAI's list object. `items` has one beyond the limit, if there are more."""
        data = items[: self.limit]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        ends = {"first_id": first, "last_id": last, "has_more": len(items) > self.limit}
        return {"object": "list", "data": data, **ends}


class StateFolder:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path, self.files, self.work = path, path / "files", path / "work"
        self.room = Room(max_bytes)
        self._database_path = path / "state.sqlite3"
        self._is_ours = False
        self._database: sqlite3.Connection | None = None
        self._damage: str | None = None  # once the database is damaged, nothing more is done
        self._thread = ThreadPoolExecutor(1)  # the database's

    async def open_if_there(self) -> bool:
        if is_there := self._exists():
            await self.open(may_exist=True)
        return is_there

    async def open(self, may_exist: bool = False) -> None:
        """Makes the folder if need be."""
        await self._in_thread(partial(self._open, may_exist))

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

        self.check_usable()
        return await self._in_thread(partial(run, self._database)) if self._database else []

    async def unlink(self, path: Path) -> None:
        """Removes a file, or a batch's link to one. Its room is free once all of them are gone."""
        with self.explaining(), contextlib.suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                path.unlink()  # noqa: ASYNC240  (its blocks are freed only on closing)
                found = os.fstat(descriptor)
                self.room.file_bytes -= 0 if found.st_nlink else found.st_size
            finally:
                await asyncio.shield(asyncio.to_thread(os.close, descriptor))

    def count_file_bytes(self) -> None:
        with self.explaining():
            paths = *self.files.glob(f"file-{ID_PATTERN}"), *self.work.glob("*.input")
            sizes = {found.st_ino: found.st_size for found in map(os.stat, paths)}
        self.room.file_bytes = sum(sizes.values())

    def check_usable(self) -> None:
        if self._damage:
            raise StorageError(self._damage, status=500)
        if not self._database and not self._is_ours and self._exists():
            raise FolderInUseError(_IN_USE, status=503)

    @contextlib.contextmanager
    def explaining(self, database: Path | None = None, name: str = "") -> Iterator[None]:
        """Turns errors into a `StorageError`, or a `DamageError` about the SQLite file `database`.

        Messages go to clients too, so they don't say where the folder is.
        """
        try:
            yield
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            if is_full or getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                problem = "The server's disk is full. Free some space there, or delete some files."
                raise StorageError(problem, status=507) from None
            if database and _is_damage(error, database):
                # SQLite's message may quote what it couldn't read, which may be a user's text.
                cause = str(error).partition(" with text")[0]
                raise DamageError(f"{name} is damaged on the server's disk: {cause}.") from None
            cause = getattr(error, "strerror", None) or str(error)
            problem = f"The server can't use its state folder (--state-dir): {cause}."
            raise StorageError(problem, status=500) from None

    async def _in_thread(self, function: Callable[[], Any]) -> Any:
        try:
            with self.explaining(self._database_path, _DATABASE):
                return await asyncio.wrap_future(self._thread.submit(function))
        except DamageError as error:
            self._damage = f"{error} Restore it, or move the folder away."
            raise StorageError(self._damage, status=500) from None

    def _exists(self) -> bool:
        return (
            self._has_database()
            or any(self.files.glob(f"file-{ID_PATTERN}"))
            or any(self.work.glob(f"batch_{ID_PATTERN}*"))
        )

    def _has_database(self) -> bool:
        return os.access(self._database_path, os.F_OK) and self._database_path.stat().st_size > 0

    def _open(self, may_exist: bool) -> None:
        if self._database:
            return
        if not may_exist:
            self.check_usable()  # a folder that another daemon has made would need recovery first
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:
            self._lock = os.open(self.path, os.O_RDONLY)
            undo.callback(os.close, self._lock)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FolderInUseError(_IN_USE, status=503) from None
            if not self._has_database():
                if self._exists():  # all of it would be taken for leftovers
                    raise sqlite3.DatabaseError("it is missing or empty")
                self._database_path.touch(0o600)
            self._is_ours = True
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
        check_integrity(database)
        database.execute("PRAGMA synchronous = EXTRA")
        for folder in (self.files, self.work):
            folder.mkdir(0o700, exist_ok=True)
        if not version:
            if any(self.files.glob(f"file-{ID_PATTERN}")):
                raise sqlite3.DatabaseError("it is empty")
            sync_folder(self.path.parent)
        if version != SCHEMA_VERSION:
            steps = "".join(_MIGRATIONS[max(version, 0) :])
            database.executescript(f"BEGIN; {steps} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT")
        # A damaged name or owner affects only its own row.
        database.text_factory = partial(str, errors="replace")


def _is_damage(error: Exception, database: Path) -> bool:
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
    if code & 0xFF == sqlite3.SQLITE_READONLY and code != sqlite3.SQLITE_READONLY_DBMOVED:
        # A byte of its header can forbid writing too.
        return code == sqlite3.SQLITE_READONLY and os.access(database, os.W_OK)
    is_about_the_file = not isinstance(error, OSError | sqlite3.ProgrammingError)
    return is_about_the_file and code & 0xFF not in _NOT_DAMAGE
