"""The cores and the memory that this process may use, within its control groups."""

import math
import os
from pathlib import Path

import psutil

from camshaft.config import EngineConfig

_CGROUP_ROOT = Path("/sys/fs/cgroup")


def _cgroups() -> list[Path]:
    """This process's control group and those above it. The limits of all of them apply."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = next((Path(line.removeprefix("0::/")) for line in lines if line[:3] == "0::"), Path())
    return [_CGROUP_ROOT / group for group in (own, *own.parents)]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def usable_cores() -> int:
    """Physical cores, because two threads on one core would share its vector units."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cpus = os.sched_getaffinity(0)
    cores = len({tuple(_words(Path(topology.format(cpu)))) or cpu for cpu in cpus})
    for group in _cgroups():
        quota, period = _words(group / "cpu.max") or ("max", "")
        if quota != "max":
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def available_memory() -> int:
    available = psutil.virtual_memory().available
    for group in _cgroups():
        [limit] = _words(group / "memory.max") or ["max"]
        if limit != "max":
            usage = _words(group / "memory.stat")  # not memory.current: page cache can be dropped
            available = min(available, int(limit) - int(usage[usage.index("anon") + 1]))
    return available


def threads_for(config: EngineConfig) -> int:
    return config.num_threads or max(usable_cores() // config.tensor_parallel_size, 1)
