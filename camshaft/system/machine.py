"""Finds the cores, memory and folders that this process may use, within cgroups v1 and v2."""

import math
import os
import platform
import re
import resource
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil

_CPUS = Path("/sys/devices/system/cpu")
_SLOWEST_USEFUL = 0.45  # of the fastest core's speed. Tasks are sized for a core at half of it
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_MOUNTS = Path("/sys/fs/cgroup")
_CGROUP_V2 = ""  # the unified hierarchy is listed with no controller's name


def usable_cores() -> int:
    """Counts the cores that are worth a thread.

    Two threads on one core would share its vector units. A very slow core would hold the others up.
    Threads spin, so any beyond a quota's whole cores would get all of them throttled.
    """
    speeds = {_core_of(cpu): _speed_of(cpu) for cpu in _allowed_cpus()}
    cores = sum(speed >= _SLOWEST_USEFUL * max(speeds.values()) for speed in speeds.values())
    return max(min([cores, *map(math.floor, _cpu_quotas())]), 1)


def numa_nodes() -> dict[int, set[int]]:
    """Returns the CPUs that this process may use, by their NUMA node."""
    nodes = defaultdict(set)
    for cpu in _allowed_cpus():
        for link in (_CPUS / f"cpu{cpu}").glob("node[0-9]*"):
            nodes[int(link.name.removeprefix("node"))].add(cpu)
    return dict(nodes)


def describe_cpu() -> str:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return name[1] if name else platform.machine()


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *_memory_headrooms()])


def resident_memory(pid: int) -> int | None:
    """Returns the bytes that a process and its children have in memory, unless one has died."""
    try:
        parent = psutil.Process(pid)
        return sum(each.memory_info().rss for each in (parent, *parent.children()))
    except psutil.Error:
        return None


def mappable_memory() -> int:
    """Returns the bytes that `ulimit -v` and `-d` still let this process reserve, used or not."""
    held = psutil.Process().memory_info()
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(
        sys.maxsize if limit == resource.RLIM_INFINITY else max(limit - used, 0)
        for limit, used in zip(limits, (held.vms, held.data), strict=True)
    )


@cache
def _allowed_cpus() -> set[int]:
    """Returns those at the start. A worker may later keep to its own share of them."""
    return os.sched_getaffinity(0)


def _core_of(cpu: int) -> str:
    """Returns a name that logical CPUs share if they are threads of one core."""
    return " ".join(_read_words(_CPUS / f"cpu{cpu}/topology/thread_siblings_list")) or str(cpu)


def _speed_of(cpu: int) -> int:
    """Returns the kernel's rating, which it has where there are several kinds of core."""
    [capacity] = _read_words(_CPUS / f"cpu{cpu}/cpu_capacity") or ["1024"]
    return int(capacity)


def cache_folder() -> Path:
    """Returns the folder for files that can be rebuilt. Raises `RuntimeError` without a home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "camshaft"


def kv_folder() -> Path:
    """Returns the folder for KV on the disk. Raises `RuntimeError` without a home."""
    return Path(os.environ.get("CAMSHAFT_KV_DIR") or cache_folder() / "kv").absolute()


def models_folder() -> Path:
    """Returns the folder that lists the pulled models. Raises `RuntimeError` without a home."""
    if chosen := os.environ.get("CAMSHAFT_MODELS_DIR"):
        return Path(chosen)
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Path(data) / "camshaft" / "models"


def state_folder() -> Path:
    """Returns the folder for files that must be kept. Raises `RuntimeError` without a home."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "camshaft"


def _cpu_quotas() -> Iterator[float]:
    """Yields each cgroup quota that applies, in cores."""
    for folder in _cgroup_folders(_CGROUP_V2):
        quota, period = _read_words(folder / "cpu.max") or ("max", "")
        if quota != "max":
            yield int(quota) / int(period)
    for folder in _cgroup_folders("cpu"):
        [quota] = _read_words(folder / "cpu.cfs_quota_us") or ["-1"]
        if quota != "-1":
            yield int(quota) / int(_read_words(folder / "cpu.cfs_period_us")[0])


def _memory_headrooms() -> Iterator[int]:
    """Yields the bytes left under each cgroup limit. Page cache can be dropped, so it is free."""
    for hierarchy, limit_file, used_field in (
        (_CGROUP_V2, "memory.max", "anon"),
        ("memory", "memory.limit_in_bytes", "total_rss"),  # "no limit" is a huge number here
    ):
        for folder in _cgroup_folders(hierarchy):
            [limit] = _read_words(folder / limit_file) or ["max"]
            if limit != "max":
                words = _read_words(folder / "memory.stat")  # sandboxes such as gVisor have none
                used = dict(zip(words[::2], words[1::2], strict=True)).get(used_field, 0)
                yield int(limit) - int(used)


def _cgroup_folders(controller: str) -> list[Path]:
    """Returns the folders of this process's cgroup and its ancestors, whose limits apply too.

    In a container the cgroup's own folder may be mounted as the top one. Then the deeper paths
    don't exist, and read as having no limit.
    """
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            return [_CGROUP_MOUNTS / controller / folder for folder in (own, *own.parents)]
    return []


def _read_words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
