"""The disk cache's folder, which all of a user's engines share, and the limits on it.

A file has its full size from the moment it is made, under a lock on the folder. So the limits hold
however many processes write, and wherever one of them is killed.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

SUFFIX = ".kv"  # other files are never counted or deleted
WRITES_PER_DAY = 8  # in multiples of the size limit
_LEDGER = "written"  # holds a day's number, and the bytes of the files made on it
_LEFT_FREE = 1 << 30  # for everything else on the disk
_PAGE = 4096


class Folder:
    def __init__(self, path: Path, limit: int) -> None:
        self.path = path
        self.limit = limit

    def trim(self) -> None:
        """Delete what exceeds the limit, which may be lower than when the files were made."""
        with self._lock():
            self._make_room(0)

    def create(self, name: str, size: int) -> None:
        """Make a sparse file in place of the least recently used. Raises `OSError` if it can't."""
        if _in_pages(size) + _PAGE > self.limit:
            raise OSError(errno.EFBIG, "kv_disk_bytes is too small for one block or snapshot")
        with self._lock():
            today = int(time.time() // 86400)
            written = self._written_on(today) + size
            if written > WRITES_PER_DAY * self.limit:
                raise OSError(errno.EDQUOT, "Today's allowance of writes is used up")
            self._make_room(size)
            if shutil.disk_usage(self.path).free < size + _LEFT_FREE:
                raise OSError(errno.ENOSPC, "The disk is nearly full")
            with self.open(_LEDGER, os.O_WRONLY | os.O_CREAT) as ledger:
                os.write(ledger, today.to_bytes(8) + written.to_bytes(8))
            with self.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                os.ftruncate(file, size)

    def names(self) -> list[str]:
        return [path.name for path in self.path.iterdir() if path.suffix == SUFFIX]

    @contextlib.contextmanager
    def open(self, name: str, flags: int) -> Iterator[int]:
        """Open a file briefly. One that stayed open would keep its space after it was deleted."""
        file = os.open(self.path / name, flags, 0o600)
        try:
            yield file
        finally:
            os.close(file)

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self.open(".", os.O_RDONLY) as folder:
            status = os.fstat(folder)
            if status.st_uid != os.getuid() or status.st_mode & 0o022:
                raise OSError(errno.EPERM, "The folder must be yours, and closed to others' writes")
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield

    def _written_on(self, day: int) -> int:
        with contextlib.suppress(FileNotFoundError):
            ledger = (self.path / _LEDGER).read_bytes()
            if ledger[:8] == day.to_bytes(8):
                return int.from_bytes(ledger[8:16])
        return 0

    def _make_room(self, size: int) -> None:
        files = []
        for name in self.names():
            with contextlib.suppress(FileNotFoundError):
                status = (self.path / name).stat()
                files.append((status.st_mtime_ns, name, _in_pages(status.st_size)))
        used = _PAGE + _in_pages(size) + sum(its_size for _, _, its_size in files)
        for _, name, its_size in sorted(files):
            if used <= self.limit:
                break
            (self.path / name).unlink(missing_ok=True)
            used -= its_size


def _in_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE
