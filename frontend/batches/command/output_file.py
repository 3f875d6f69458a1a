"""The output file: one record for each input line, in the same order.

That order is all the state that resuming needs. Each record carries a digest of its line, so the
two files can be walked side by side to see what is done, and that they belong together.

A result that arrives early waits in a work file beside the output, under its line's index.
"""

import codecs
import contextlib
import fcntl
import os
import sqlite3
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from camshaft.errors import ConfigError
from camshaft.frontend.batches.lines import (
    RECORD_FORMAT_VERSION,
    Line,
    Record,
    Result,
    is_cut_short,
    read_error_message,
)
from camshaft.frontend.batches.work_file import WorkFile

_RECORD_START = b'{"format_version":'
_RESULTS_BETWEEN_CLEAN_UPS = 1024


class OutputFile(contextlib.AbstractContextManager["OutputFile"]):
    def __init__(self, path: str) -> None:
        self._path = path
        self.records = self.errors = self.cut_short = 0
        self.first_error: str | None = None
        self._waiting: set[int] = set()  # the indexes of this run's results in the work file
        is_new = not Path(path).exists()
        # A descriptor, because nothing may wait in a buffer when the process is killed.
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._fd = os.dup(sys.stdout.fileno()) if path == "-" else os.open(path, flags, 0o666)
        self._resumable = path != "-" and stat.S_ISREG(os.fstat(self._fd).st_mode)
        try:
            if self._resumable:
                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another run is writing {path}. Wait for it, or stop it.") from None
        real_path = Path(path).resolve()
        self._work_path = None
        if self._resumable and os.access(real_path.parent, os.W_OK):
            self._work_path = real_path.with_name(f"{real_path.name}.pending")
            if is_new:  # whoever removed the output wants a fresh start
                self._work_path.unlink(missing_ok=True)
        with self._translating_errors():
            self._work = WorkFile(self._work_path, survives_power_loss=False)
            self._work.repair()

    def skip_done(self, lines: Iterator[Line]) -> None:
        """Advance `lines` past those that have a record, and drop a record that was cut short."""
        for _, text, record in self._read(lines):
            self._count(text, bool(record.error))

    def take_back_errors(self, lines: Iterator[Line]) -> None:
        """Truncate the file at its first error, and move the later answers to the work file."""
        cut = None

        def later_answers() -> Iterator[tuple[int, Result]]:
            nonlocal cut
            for index, (offset, text, record) in enumerate(self._read(lines)):
                if record.error and cut is None:
                    cut = offset
                elif not record.error and cut is not None:
                    yield index, Result(text, is_error=False)

        if not self._resumable:
            return
        if not self._work_path:
            raise ConfigError(
                f"--retry-errors needs to make a file beside {self._path}, and can't."
            )
        with self._translating_errors():
            self._work.add_results(later_answers())
        if cut is not None:
            with self._work_path.open("rb") as file:
                os.fsync(file.fileno())
            os.ftruncate(self._fd, cut)

    def find_early(self, index: int, line: Line) -> Result | None:
        """Return the result that an earlier run got for this line but couldn't write yet."""
        with self._translating_errors():
            result = self._work.find_result(index)
        if result and msgspec.json.decode(result.record, type=Record).line_digest == line.digest:
            return result
        return None

    def add(self, index: int, result: Result, is_kept: bool = False) -> None:
        """Write a result, or hold it until its turn. `is_kept` means the work file has it."""
        with self._translating_errors():
            if index > self.records:
                self._work.add_results([] if is_kept else [(index, result)])
                self._waiting.add(index)
                return
            self._write(result)
            while self.records in self._waiting and (early := self._work.find_result(self.records)):
                self._waiting.remove(self.records)
                self._write(early)

    def __exit__(self, error_type: object, *_: object) -> None:
        """Close the file. After an error, keep the work file if results still wait in it."""
        if self._resumable:
            os.fsync(self._fd)
        with contextlib.closing(self._work), self._translating_errors():
            self._work.drop_results(up_to=self.records - 1)
            is_needed = error_type and self._work.sum_results()[0]
        if self._work_path and not is_needed:
            self._work_path.unlink(missing_ok=True)
        os.close(self._fd)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise ConfigError(
                f"Can't keep finished lines in {self._work_path or 'a temporary file'}: {error}. "
                "If the disk is full, free some space. If that file is damaged, remove it."
            ) from None

    def _write(self, result: Result) -> None:
        data = memoryview(result.record + b"\n")
        while data:
            data = data[os.write(self._fd, data) :]
        self._count(result.record, result.is_error)
        if self.records % _RESULTS_BETWEEN_CLEAN_UPS == 0:
            self._work.drop_results(up_to=self.records - 1)

    def _read(self, lines: Iterator[Line]) -> Iterator[tuple[int, bytes, Record]]:
        """Yield each record's offset, text and fields, once it is checked against its line."""
        if not self._resumable:
            return
        with Path(self._path).open("rb") as file:
            offset = 0
            for number, raw in enumerate(file, 1):
                text = raw.removeprefix(codecs.BOM_UTF8).strip(b"\0 \r\n")
                if not raw.endswith(b"\n") and _RECORD_START.startswith(text[: len(_RECORD_START)]):
                    os.ftruncate(self._fd, offset)
                    return
                if text:
                    yield offset, text, self._check(text, number, next(lines, None))
                offset += len(raw)

    def _check(self, text: bytes, number: int, line: Line | None) -> Record:
        try:
            record = msgspec.json.decode(text, type=Record)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            problem = "is not a record that run-batch wrote"
        else:
            if record.format_version > RECORD_FORMAT_VERSION:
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

    def _count(self, record: bytes, is_error: bool) -> None:
        self.records += 1
        self.cut_short += is_cut_short(record)
        if is_error:
            self.errors += 1
            self.first_error = self.first_error or read_error_message(record)
