"""A SQLite file that holds a batch file's requests and results until the output is written.

Lines finish in any order. `run-batch` saves here each result that is ahead of its turn, and a
stored batch saves all of its results, several at a time. Each row has a checksum, because SQLite
notices damage only to its own structure. Either kind of damage raises `DatabaseError`.
"""

import sqlite3
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from camshaft.frontend.batches.lines import ParsedLine, Result, is_cut_short, read_error_message

FORMAT_VERSION = 2
PAGE_BYTES = 4096
_SCHEMA = f"""
    PRAGMA page_size = {PAGE_BYTES};
    BEGIN;
    CREATE TABLE requests (
        number INTEGER PRIMARY KEY, place BLOB, sequences INTEGER, digest TEXT,
        custom_id BLOB UNIQUE, route TEXT, body BLOB, checksum INTEGER
    );
    CREATE INDEX running_order ON requests (place, number);
    CREATE TABLE results (
        number INTEGER PRIMARY KEY, is_error INTEGER, input_tokens INTEGER, cached_tokens INTEGER,
        output_tokens INTEGER, reasoning_tokens INTEGER, record BLOB, checksum INTEGER
    );
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
_NO_CHECKSUM = -1  # in rows that were written in format 1
_FROM_FORMAT_1 = f"""
    BEGIN;
    ALTER TABLE requests ADD COLUMN checksum INTEGER DEFAULT {_NO_CHECKSUM};
    ALTER TABLE results ADD COLUMN checksum INTEGER DEFAULT {_NO_CHECKSUM};
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
_MAX_READ_BYTES = 1 << 20
_MAX_READ_ROWS = 256


class Request(NamedTuple):
    """A row of the `requests` table."""

    line: ParsedLine
    sort_key: bytes  # requests run in this order. Its column is `place`
    sequences: int  # how many it puts in the engine's queue


def check_integrity(database: sqlite3.Connection) -> None:
    [verdict] = database.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(verdict.splitlines()[-1])


def _with_checksum(*values: Any) -> tuple[Any, ...]:
    return *values, zlib.crc32(msgspec.msgpack.encode(values))


def _matches_checksum(row: tuple[Any, ...]) -> bool:
    return row[-1] == _NO_CHECKSUM or row == _with_checksum(*row[:-1])


class WorkFile:
    """An open work file. Any thread may use it, but only one at a time."""

    def __init__(self, path: Path | None, survives_power_loss: bool) -> None:
        """Open, create or upgrade the file. With no path, make a temporary one."""
        self._database = database = sqlite3.connect(path or "", check_same_thread=False)
        try:
            [version] = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise sqlite3.DatabaseError(f"it has the format {version}, of a newer Camshaft")
            database.execute(f"PRAGMA synchronous = {'EXTRA' if survives_power_loss else 'OFF'}")
            if version < FORMAT_VERSION:
                database.executescript(_FROM_FORMAT_1 if version else _SCHEMA)
        except BaseException:
            database.close()
            raise

    def close(self) -> None:
        self._database.close()

    def size(self) -> int:
        """Return the file's size in bytes, including what isn't committed yet."""
        return int(self._database.execute("PRAGMA page_count").fetchone()[0]) * PAGE_BYTES

    def repair(self) -> int:
        """Drop the damaged results, so that their lines run again, and return their number."""
        check_integrity(self._database)
        rows = self._database.execute("SELECT * FROM results")
        damaged = [row[:1] for row in rows if not _matches_checksum(row)]
        with self._database:
            self._database.executemany("DELETE FROM results WHERE number = ?", damaged)
        return len(damaged)

    def check_requests(self, total: int) -> None:
        if (found := sum(1 for _ in self._read("SELECT * FROM requests"))) != total:
            raise sqlite3.DatabaseError(f"it has {found} of its {total} requests")

    def add_request(self, request: Request) -> int | None:
        """Add a request. If an earlier line has its `custom_id`, return that line's number."""
        number, digest, custom_id, route, body = request.line
        name = msgspec.json.encode(custom_id)
        row = _with_checksum(number, request.sort_key, request.sequences, digest, name, route, body)
        insert = "INSERT OR IGNORE INTO requests VALUES (?,?,?,?,?,?,?,?)"
        if self._database.execute(insert, row).rowcount:
            return None
        earlier = self._database.execute("SELECT number FROM requests WHERE custom_id = ?", [name])
        return int(earlier.fetchone()[0])

    def commit_requests(self) -> None:
        self._database.commit()

    def unanswered(self, after: Request | None) -> list[Request]:
        """Return the next few requests that have no result, in running order."""
        query = """
            SELECT * FROM requests
            WHERE (place, number) > (?, ?) AND number NOT IN (SELECT number FROM results)
            ORDER BY place, number
        """
        start = (after.sort_key, after.line.number) if after else (b"", 0)
        return [
            Request(ParsedLine(number, digest, msgspec.json.decode(name), route, body), key, count)
            for number, key, count, digest, name, route, body in self._read_few(query, *start)
        ]

    def add_results(self, results: Iterable[tuple[int, Result]]) -> None:
        """Save (line number, result) pairs in one transaction."""
        rows = (
            _with_checksum(number, *map(int, result[1:]), result.record)
            for number, result in results
        )
        with self._database:
            self._database.executemany("REPLACE INTO results VALUES (?,?,?,?,?,?,?,?)", rows)

    def find_result(self, number: int) -> Result | None:
        query = "SELECT record, is_error FROM results WHERE number = ?"
        row = self._database.execute(query, [number]).fetchone()
        return Result(*row) if row else None

    def drop_results(self, up_to: int) -> None:
        with self._database:
            self._database.execute("DELETE FROM results WHERE number <= ?", [up_to])

    def sum_results(self) -> list[int]:
        """Return the number of results, and then the sum of each field of `Result` but `record`."""
        sums = ", ".join(f"total({field})" for field in Result._fields[1:])
        row = self._database.execute(f"SELECT count(*), {sums} FROM results").fetchone()
        return list(map(int, row))

    def count_cut_short(self) -> int:
        return sum(is_cut_short(row[-1]) for row in self._read("SELECT * FROM results"))

    def first_error(self) -> str | None:
        rows = self._read_few("SELECT * FROM results WHERE is_error ORDER BY number LIMIT 1")
        return read_error_message(rows[0][-1]) if rows else None

    def output_bytes(self) -> int:
        """Return the size of all records, with a newline after each."""
        query = "SELECT total(length(record) + 1) FROM results"
        return int(self._database.execute(query).fetchone()[0])

    def records(self, are_errors: bool, expected: int) -> Iterator[bytes]:
        """Yield records in the input's order. Raise at the end unless there were `expected`."""
        query = "SELECT * FROM results WHERE is_error = ? ORDER BY number"
        found = 0
        for row in self._read(query, are_errors):
            found += 1
            yield row[-1]
        if found != expected:
            raise sqlite3.DatabaseError(f"it has {found} of {expected} results")

    def records_after(self, number: int) -> list[tuple[int, bytes]]:
        """Return the next few records in the input's order, each with its line's number."""
        rows = self._read_few("SELECT * FROM results WHERE number > ? ORDER BY number", number)
        return [(row[0], row[-1]) for row in rows]

    def _read(self, query: str, *values: Any) -> Generator[tuple[Any, ...], None, None]:
        """Verify the rows of a `SELECT *`, and yield them without their checksums."""
        with closing(self._database.execute(query, values)) as rows:
            for row in rows:
                if not _matches_checksum(row):
                    raise sqlite3.DatabaseError("a row doesn't match its checksum")
                yield row[:-1]

    def _read_few(self, query: str, *values: Any) -> list[tuple[Any, ...]]:
        few = []
        size = 0
        with closing(self._read(query, *values)) as rows:
            for row in rows:
                few.append(row)
                size += len(row[-1])
                if size >= _MAX_READ_BYTES or len(few) == _MAX_READ_ROWS:
                    break
        return few
