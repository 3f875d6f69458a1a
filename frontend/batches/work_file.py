"""A batch's lines and results, in a SQLite file of its own, until they are in its output.

Lines finish in any order, and each result is kept here as soon as it is there.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import msgspec

from camshaft.errors import ConfigError
from camshaft.frontend.batches.records import Entry, Result

FORMAT_VERSION = 1
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE requests (
        number INTEGER PRIMARY KEY, place BLOB, sequences INTEGER, digest TEXT,
        custom_id BLOB UNIQUE, route TEXT, body BLOB
    );
    CREATE INDEX running_order ON requests (place, number);
    CREATE TABLE results (
        number INTEGER PRIMARY KEY, is_error INTEGER, input_tokens INTEGER, cached_tokens INTEGER,
        output_tokens INTEGER, reasoning_tokens INTEGER, record BLOB
    );
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
_BYTES_IN_PAGE, _REQUESTS_IN_PAGE = 1 << 20, 256


class Request(NamedTuple):
    entry: Entry
    place: bytes  # requests run in this order
    sequences: int  # that it puts in the engine's queue


class WorkFile:
    """Any thread may use it, but only one at a time."""

    def __init__(self, path: Path | None, survives_power_loss: bool) -> None:
        """Without a path, it is a temporary file."""
        self._database = database = sqlite3.connect(path or "", check_same_thread=False)
        try:
            [version] = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise ConfigError(f"{path} was written by a newer Camshaft, and is left alone.")
            database.execute(f"PRAGMA synchronous = {'EXTRA' if survives_power_loss else 'OFF'}")
            if not version:
                database.executescript(_SCHEMA)
        except BaseException:
            database.close()
            raise

    def close(self) -> None:
        self._database.close()

    def add_request(self, request: Request) -> int | None:
        """Returns the number of an earlier line with the same `custom_id`, if there is one."""
        number, digest, custom_id, route, body = request.entry
        name = msgspec.json.encode(custom_id)
        row = number, request.place, request.sequences, digest, name, route, body
        if self._database.execute(
            "INSERT OR IGNORE INTO requests VALUES (?,?,?,?,?,?,?)", row
        ).rowcount:
            return None
        earlier = self._database.execute("SELECT number FROM requests WHERE custom_id = ?", [name])
        return int(earlier.fetchone()[0])

    def commit_requests(self) -> None:
        self._database.commit()

    def unanswered(self, after: Request | None) -> list[Request]:
        """The next few that have no result, in running order."""
        query = """
            SELECT place, sequences, number, digest, custom_id, route, body FROM requests
            WHERE (place, number) > (?, ?) AND number NOT IN (SELECT number FROM results)
            ORDER BY place, number
        """
        start, page, size = (after.place, after.entry.number) if after else (b"", 0), [], 0
        with closing(self._database.execute(query, start)) as rows:
            for place, sequences, number, digest, name, route, body in rows:
                entry = Entry(number, digest, msgspec.json.decode(name), route, body)
                page.append(Request(entry, place, sequences))
                size += len(body)
                if size >= _BYTES_IN_PAGE or len(page) == _REQUESTS_IN_PAGE:
                    break
        return page

    def add_results(self, results: Iterable[tuple[int, Result]]) -> None:
        """All or none."""
        rows = ((number, *result[1:], result.record) for number, result in results)
        with self._database:
            self._database.executemany("REPLACE INTO results VALUES (?,?,?,?,?,?,?)", rows)

    def find_result(self, number: int) -> Result | None:
        query = "SELECT record, is_error FROM results WHERE number = ?"
        row = self._database.execute(query, [number]).fetchone()
        return Result(*row) if row else None

    def drop_results(self, up_to: int) -> None:
        with self._database:
            self._database.execute("DELETE FROM results WHERE number <= ?", [up_to])

    def sum_results(self) -> list[int]:
        """Their number, and then the sum of each field of `Result` after the record."""
        sums = ", ".join(f"total({field})" for field in Result._fields[1:])
        return list(
            map(int, self._database.execute(f"SELECT count(*), {sums} FROM results").fetchone())
        )

    def records(self, are_errors: bool) -> Iterator[bytes]:
        """In the input's order."""
        query = "SELECT record FROM results WHERE is_error = ? ORDER BY number"
        with closing(self._database.execute(query, [are_errors])) as rows:
            yield from (record for (record,) in rows)
