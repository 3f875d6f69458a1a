"""The cores and the memory that this process may use."""

import math
import os
import resource
import sys
from pathlib import Path

import psutil

from camshaft.system import cgroups


def usable_cores() -> int:
    """Physical cores, because two threads on one core would share its vector units."""
    cores = len({_core_of(cpu) for cpu in os.sched_getaffinity(0)})
    return min([cores, *map(math.ceil, cgroups.cpu_limits())])


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *cgroups.memory_headrooms()])


def mappable_memory() -> int:
    """The bytes that `ulimit -v` and `-d` still let this process reserve, used or not."""
    held = psutil.Process().memory_info()
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(
        sys.maxsize if limit == resource.RLIM_INFINITY else max(limit - used, 0)
        for limit, used in zip(limits, (held.vms, held.data), strict=True)
    )


def _core_of(cpu: int) -> str:
    """A name that logical CPUs share if they are threads of one core."""
    try:
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def cache_folder() -> Path:
    """For what can be made again. Raises `RuntimeError` if the user has no home folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "camshaft"


def state_folder() -> Path:
    """For what can't be made again. Raises `RuntimeError` if the user has no home folder."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "camshaft"
