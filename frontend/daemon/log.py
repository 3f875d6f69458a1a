"""The daemon's log: standard error, which a detached daemon points at a file of bounded size."""

import contextlib
import logging
import os
import shutil
from pathlib import Path

MAX_LOG_BYTES = 16 << 20
_STDOUT, _STDERR = 1, 2


def log_to_standard_error() -> None:
    layout = "%(asctime)s %(levelname)s %(message)s"
    logging.basicConfig(format=layout, datefmt="%Y-%m-%d %H:%M:%S", force=True)
    logging.getLogger("camshaft").setLevel(logging.INFO)


def log_to_file(path: Path) -> None:
    """By descriptor, so that the engine's processes write there too."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for stream in (_STDOUT, _STDERR):
        os.dup2(descriptor, stream)

    def rotate_above(size: int) -> bool:
        if os.fstat(descriptor).st_size > size:
            with contextlib.suppress(OSError):  # a full disk, or a log that somebody removed
                shutil.copyfile(path, f"{path}.old")
            os.ftruncate(descriptor, 0)
        return True

    rotate_above(0)
    log_to_standard_error()
    logging.root.handlers[0].addFilter(lambda record: rotate_above(MAX_LOG_BYTES))
