"""The output file: one record for each input line, in the same order.

That order is all the state that resuming needs. Each record carries a digest of its line, so the
two files can be walked side by side to see what is done, and that they belong together.
"""

import codecs
import fcntl
import os
import stat
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from camshaft.errors import ConfigError
from camshaft.frontend.batches.lines import Line

FORMAT_VERSION = 1
_RECORD_START = b'{"format_version":'


class Record(msgspec.Struct, kw_only=True):
    format_version: int
    line: int
    line_digest: str
    id: str
    custom_id: Any
    response: Any
    error: dict[str, Any] | None


def make_record(line: Line, custom_id: Any, status: int | None, body: bytes) -> Record:
    """`body` is the API's, in JSON. `status` is None if the line never got that far."""
    request_id, error, response = uuid.uuid4().hex, None, None
    if status:
        response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}
    if status != 200:
        cause = msgspec.json.decode(body)["error"]
        error = {
            "code": cause["type"],
            "message": f"Line {line.number}: {cause['message']}",
            "param": cause["param"],
            "line": line.number,
        }
    return Record(
        format_version=FORMAT_VERSION,
        line=line.number,
        line_digest=line.digest,
        id=f"batch_req_{request_id}",
        custom_id=custom_id,
        response=response,
        error=error,
    )


class ResultFile:
    def __init__(self, path: str) -> None:
        self._path = path
        self.records = self.errors = 0
        self.first_error: str | None = None
        # A descriptor, because nothing may wait in a buffer when the process is killed.
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._fd = os.dup(sys.stdout.fileno()) if path == "-" else os.open(path, flags, 0o666)
        self._resumable = path != "-" and stat.S_ISREG(os.fstat(self._fd).st_mode)
        try:
            if self._resumable:
                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another run is writing {path}. Wait for it, or stop it.") from None

    def skip_done(self, lines: Iterator[Line]) -> None:
        """Take from `lines` those that have a record, and drop a record that was cut short."""
        if not self._resumable:
            return
        with Path(self._path).open("rb") as file:
            kept_bytes = 0
            for number, raw in enumerate(file, 1):
                text = raw.removeprefix(codecs.BOM_UTF8).strip(b"\0 \r\n")
                if not raw.endswith(b"\n") and _RECORD_START.startswith(text[: len(_RECORD_START)]):
                    os.ftruncate(self._fd, kept_bytes)
                    return
                if text:
                    self._count(self._check(text, number, next(lines, None)))
                kept_bytes += len(raw)

    def write(self, record: Record) -> None:
        data = memoryview(msgspec.json.encode(record) + b"\n")
        while data:
            data = data[os.write(self._fd, data) :]
        self._count(record)

    def close(self) -> None:
        if self._resumable:
            os.fsync(self._fd)
        os.close(self._fd)

    def _check(self, text: bytes, number: int, line: Line | None) -> Record:
        try:
            record = msgspec.json.decode(text, type=Record)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            problem = "is not a record that run-batch wrote"
        else:
            if record.format_version > FORMAT_VERSION:
                problem = "was written by a newer Camshaft"
            elif line is None:
                problem = "answers a line that the input doesn't have"
            elif line.digest != record.line_digest:
                problem = f"answers something other than line {line.number} of the input"
            else:
                return record
        raise ConfigError(
            f"Can't resume: line {number} of {self._path} {problem}. The file is unchanged. "
            "Choose another output file, or remove this one."
        )

    def _count(self, record: Record) -> None:
        self.records += 1
        if record.error:
            self.errors += 1
            self.first_error = self.first_error or record.error.get("message")
