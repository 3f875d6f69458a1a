"""Watching processes by events, never by sleeping."""

import os
import select
import subprocess
import sys
import time
from pathlib import Path

import psutil

from camshaft.system.syscalls import pidfd_open

CHECKOUT = Path(__file__).parents[2]
CAMSHAFT = str(Path(sys.executable).with_name("camshaft"))


def run(*command, timeout=200, **options):
    arguments = [str(argument) for argument in command]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=timeout, **options)


def engine_processes(parent_pid, known=()):
    """The core and then the workers of the one engine under this parent that isn't `known`
    already.
    """
    [core] = [child for child in psutil.Process(parent_pid).children() if child not in known]
    return [core, *sorted(core.children(), key=lambda worker: worker.pid)]


class ExitWatch:
    """Make one while the processes live. Unlike psutil, a pidfd counts a zombie as gone."""

    def __init__(self, processes):
        self._pidfds = [pidfd_open(process.pid) for process in processes]

    def all_gone_within(self, seconds):
        deadline, gone = time.monotonic() + seconds, []
        for pidfd in self._pidfds:
            gone += select.select([pidfd], [], [], max(deadline - time.monotonic(), 0))[0]
            os.close(pidfd)
        return len(gone) == len(self._pidfds)
