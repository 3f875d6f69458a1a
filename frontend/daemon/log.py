"""The daemon's log: standard error, which a detached daemon points at a file of bounded size."""

import contextlib
import logging
import os
import queue
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

MAX_LOG_BYTES = 16 << 20
MAX_UNWRITTEN_LINES = 10_000
_FLUSH_SECONDS = 1.0
_STDOUT, _STDERR = 1, 2


def log_to_standard_error(before_each_line: Callable[[], None] = lambda: None) -> None:
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        handlers=[_BackgroundWriter(before_each_line)],
        force=True,
    )
    logging.getLogger("camshaft").setLevel(logging.INFO)


def log_to_file(path: Path, begins_afresh: bool = True) -> None:
    """Point the standard descriptors at the file, so that child processes write there too."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for stream in (_STDOUT, _STDERR):
        os.dup2(descriptor, stream)

    def rotate_above(size: int) -> None:
        if os.fstat(descriptor).st_size > size:
            with contextlib.suppress(OSError):  # a full disk, or a log that somebody removed
                shutil.copyfile(path, f"{path}.old")
            os.ftruncate(descriptor, 0)

    rotate_above(0 if begins_afresh else MAX_LOG_BYTES)
    log_to_standard_error(lambda: rotate_above(MAX_LOG_BYTES))


def flush_log() -> None:
    for handler in logging.root.handlers:
        handler.flush()


class _BackgroundWriter(logging.Handler):
    """Writes on a thread of its own, so that a slow disk or an unread pipe stalls no request.

    The standard library's `QueueListener` won't do: at exit it waits for ever on such a pipe.
    """

    def __init__(self, before_each_line: Callable[[], None]) -> None:
        super().__init__()
        self._before_each_line = before_each_line
        self._lines = queue.Queue[str | threading.Event](MAX_UNWRITTEN_LINES)
        self._dropped = 0
        threading.Thread(target=self._write_lines, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        gap = (
            f"({self._dropped} lines were dropped: the log wasn't read.)\n" if self._dropped else ""
        )
        try:
            self._lines.put_nowait(f"{gap}{self.format(record)}\n")
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def flush(self) -> None:
        """Wait a little for the lines so far. `logging` calls this at exit too."""
        with contextlib.suppress(queue.Full):
            self._lines.put(reached := threading.Event(), timeout=_FLUSH_SECONDS)
            reached.wait(_FLUSH_SECONDS)

    def _write_lines(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, threading.Event):
                line.set()
                continue
            data = line.encode(errors="backslashreplace")
            with contextlib.suppress(OSError):
                self._before_each_line()
                while data:
                    data = data[os.write(_STDERR, data) :]
