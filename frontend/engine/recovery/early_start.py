"""Starts an engine core's process, if possible while the frontend is still importing its own code.

This module is imported before nearly all others, so it must import little.
"""

import atexit
import os
import shutil
import tempfile
from typing import NamedTuple

from camshaft.system.children import Child

_LONGEST_TEMP_FOLDER = 70  # a socket's whole path must fit in 107 bytes


class StartedCore(NamedTuple):
    child: Child
    folder: str
    endpoint: str  # it keeps trying to connect until the frontend listens there


_waiting: dict[int, StartedCore] = {}  # by the number of workers


def start_early(workers: int) -> None:
    """Have a core with so many workers wait for `take_or_start`, in place of any other."""
    if workers not in _waiting:
        stop_unused()
        _waiting[workers] = take_or_start(workers)


def take_or_start(workers: int) -> StartedCore:
    if workers in _waiting:
        return _waiting.pop(workers)
    fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER
    folder = tempfile.mkdtemp(prefix="camshaft-", dir=None if fits else "/tmp")
    endpoint = f"ipc://{folder}/core"
    child = Child("engine core", "camshaft.engine_core", f"{workers} {endpoint}")
    return StartedCore(child, folder, endpoint)


@atexit.register
def stop_unused() -> None:
    while _waiting:
        _, started = _waiting.popitem()
        started.child.stop()
        shutil.rmtree(started.folder, ignore_errors=True)
