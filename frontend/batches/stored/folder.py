"""The state folder: its lock, its database, and the room that its size limit leaves.

    state.sqlite3     a row for each file and each batch
    files/ID          a file's content
    work/ID           an unfinished batch's `WorkFile`
    work/ID.input     a link to its input, until that has been read
    work/resp_*       an unfinished background response's log: see `conversations/`
    responses/        the finished responses, which have no rows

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
# SQLite's errors that point to a problem with the machine, rather than damage to the file
_NOT_DAMAGE = (
    *(sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM),
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED),
)
_DATABASE = "The state folder's database, state.sqlite3,"
_IN_USE = "Another daemon has the state folder. Restart this one with a --state-dir of its own."
FILE_GLOB = "file-" + "[0-9a-f]" * 32
WORK_GLOB = "batch_" + "[0-9a-f]" * 32 + "*"

Statement = tuple[str, Sequence[Any]]


class StorageError(StatusError):
    """The folder can't be used just now. Nothing that was stored is lost."""

    status = 500


class FolderInUseError(StorageError):
    status = 503


class DamageError(StatusError):
    """Something stored is missing, or isn't what was written. Trying again won't help."""

    status = 500


class OutOfRoomError(StatusError):
    status = 507


def new_id(prefix: str) -> str:
    """Make an id that sorts by age, so that a listing can continue after a deleted one."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def time_of(id: str) -> int:
    return int(id[-32:-16], 16) // 10**9


def sync_folder(folder: Path) -> None:
    """Sync a folder, without which a new file in it may not survive a power loss."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_whole_number(name: str, given: Any, high: int) -> int:
    """Read a positive integer, which a query or a form gives as text."""
    if not re.fullmatch("[0-9]{1,10}", str(given)) or not 1 <= int(given) <= high:
        checks.refuse(name, given, f"a whole number from 1 to {high}")
    return int(given)


class Page(NamedTuple):
    """The part of a list of files or stored batches that a client asks for."""

    after: str | None
    limit: int
    is_ascending: bool

    @classmethod
    def read(cls, query: Mapping[str, str], default_limit: int, max_limit: int) -> "Page":
        limit = read_whole_number("limit", query.get("limit", str(default_limit)), max_limit)
        order = checks.one_of("order", query.get("order", "desc"), ("asc", "desc"))
        return cls(query.get("after") or None, limit, order == "asc")

    def wrap(self, items: list[Json]) -> Json:
        """Write OpenAI's list object. `items` has one beyond the limit, if there are more."""
        data = items[: self.limit]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        ends = {"first_id": first, "last_id": last, "has_more": len(items) > self.limit}
        return {"object": "list", "data": data, **ends}


class Room:
    """Shares `--max-state-bytes` out among the files and the unfinished stored batches.

    A batch reserves room for its work file and its output files before it is accepted, so that
    nothing that comes later can keep it from finishing. The size of its answers is only an estimate
    at first, so it adjusts the reservation as they come in. An unfinished background
    response has a reservation too. Finished responses use what is `free`, until it is taken.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.file_bytes = 0  # including uploads in progress
        self.reserved: dict[str, int] = {}  # bytes, by batch id
        self.stalled: set[str] = set()  # ids of batches that are waiting, and so won't free room
        self.was_taken = asyncio.Event()  # set whenever `free` may have shrunk

    @property
    def free(self) -> int:
        return max(self._max_bytes - self.file_bytes - sum(self.reserved.values()), 0)

    @property
    def will_be_freed(self) -> bool:
        return bool(self.reserved.keys() - self.stalled)

    def reserve(self, batch_id: str, wanted: int) -> int:
        """Set a batch's reservation to `wanted`, or to as much as is free, and return it."""
        self.take(batch_id, min(wanted, self.reserved.get(batch_id, 0) + self.free))
        return self.reserved[batch_id]

    def take(self, id: str, size: int) -> None:
        """Set a reservation, even if that goes over the limit."""
        self.reserved[id] = size
        self.was_taken.set()

    def release(self, batch_id: str) -> None:
        self.reserved.pop(batch_id, None)

    def check(self, what: str, needed: int) -> None:
        if needed > self.free:
            raise OutOfRoomError(self.explain(what, needed))
        self.was_taken.set()  # the caller is about to

    def explain(self, what: str, needed: int, batch_id: str | None = None) -> str:
        """Write the message for a lack of room, with only the remedies that would help."""
        others = sum(size for id, size in self.reserved.items() if id != batch_id)
        remedies = []
        if others and needed <= self._max_bytes:
            remedies.append("let other batches end")
        if self.file_bytes and needed <= self._max_bytes:
            remedies.append("delete files")
        remedies.append("raise --max-state-bytes")
        return (
            f"{what} needs about {needed} bytes in the state folder, whose limit is "
            f"{self._max_bytes}. Files take {self.file_bytes}, and other batches have reserved "
            f"{others}. To make room, {' or '.join(remedies)}."
        )

    @contextlib.contextmanager
    def stalling(self, batch_id: str) -> Iterator[None]:
        self.stalled.add(batch_id)
        try:
            yield
        finally:
            self.stalled.discard(batch_id)


class StateFolder:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path = path
        self.files = path / "files"
        self.work = path / "work"
        self.room = Room(max_bytes)
        self._database_path = path / "state.sqlite3"
        self._is_ours = False
        self._database: sqlite3.Connection | None = None
        self._damage: str | None = None  # once the database is damaged, nothing more is done
        self._thread = ThreadPoolExecutor(1)  # runs all of the database's calls

    async def open(self, may_exist: bool = False) -> None:
        """Lock the folder and open its database, creating both if need be."""
        if not self._database:  # or it would wait behind the database's other calls
            await self._in_thread(self._open, may_exist)

    async def close(self) -> None:
        if self._database:
            await asyncio.wrap_future(self._thread.submit(self._database.close))
            os.close(self._lock)

    async def read(self, query: str, *values: Any) -> list[Any]:
        return await self.write((query, values))

    async def read_page(self, query: str, page: Page, *values: Any) -> list[Any]:
        """Read a page of a query that ends in a WHERE clause, and one row beyond it."""
        beyond, order = (">", "ASC") if page.is_ascending else ("<", "DESC")
        query += f" AND (? IS NULL OR id {beyond} ?) ORDER BY id {order} LIMIT ?"
        return await self.read(query, *values, page.after, page.after, page.limit + 1)

    async def write(self, *statements: Statement) -> list[Any]:
        """Run statements in one transaction. A folder that doesn't exist yet gives no rows."""

        def run(database: sqlite3.Connection) -> list[Any]:
            with database:
                return [row for each in statements for row in database.execute(*each).fetchall()]

        self.check_usable()
        return await self._in_thread(run, self._database) if self._database else []

    async def unlink(self, path: Path) -> None:
        """Remove a file, or a batch's hard link to one. Its room is freed with its last link."""
        with self.translating_errors(), contextlib.suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                path.unlink()  # noqa: ASYNC240  (the slow part happens on closing)
                found = os.fstat(descriptor)
                self.room.file_bytes -= 0 if found.st_nlink else found.st_size
            finally:
                await asyncio.shield(asyncio.to_thread(os.close, descriptor))

    def count_file_bytes(self) -> None:
        with self.translating_errors():
            paths = *self.files.glob(FILE_GLOB), *self.work.glob("*.input")
            sizes = {found.st_ino: found.st_size for found in map(os.stat, paths)}
        self.room.file_bytes = sum(sizes.values())

    def check_usable(self) -> None:
        if self._damage:
            raise StorageError(self._damage)
        if not self._database and not self._is_ours and self.exists():
            raise FolderInUseError(_IN_USE)

    @contextlib.contextmanager
    def translating_errors(self, database: Path | None = None, name: str = "") -> Iterator[None]:
        """Turn errors into a `StorageError`, or a `DamageError` about the SQLite file `database`.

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
            raise StorageError(problem) from None

    async def _in_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with self.translating_errors(self._database_path, _DATABASE):
                return await asyncio.wrap_future(self._thread.submit(function, *arguments))
        except DamageError as error:
            self._damage = f"{error} Restore it, or move the folder away."
            raise StorageError(self._damage) from None

    def exists(self) -> bool:
        return (
            self._has_database()
            or any(self.files.glob(FILE_GLOB))
            or any(self.work.glob(WORK_GLOB))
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
                raise FolderInUseError(_IN_USE) from None
            if not self._has_database():
                if self.exists():  # all of it would be taken for leftovers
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
            if any(self.files.glob(FILE_GLOB)):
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
