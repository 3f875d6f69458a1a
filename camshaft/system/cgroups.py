"""The limits that control groups put on this process, in cgroup v1, v2 or a mix of both."""

from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNTS = Path("/sys/fs/cgroup")
_V2 = ""  # the unified hierarchy is listed with no controller's name


def cpu_limits() -> Iterator[float]:
    """Each quota that applies, in cores."""
    for group in _groups(_V2):
        quota, period = _read_words(group / "cpu.max") or ("max", "")
        if quota != "max":
            yield int(quota) / int(period)
    for group in _groups("cpu"):
        [quota] = _read_words(group / "cpu.cfs_quota_us") or ["-1"]
        if quota != "-1":
            yield int(quota) / int(_read_words(group / "cpu.cfs_period_us")[0])


def memory_headrooms() -> Iterator[int]:
    """The bytes left under each limit. Page cache counts as free, since it can be dropped."""
    for hierarchy, limit_file, used_field in (
        (_V2, "memory.max", "anon"),
        ("memory", "memory.limit_in_bytes", "total_rss"),  # "no limit" is a huge number here
    ):
        for group in _groups(hierarchy):
            [limit] = _read_words(group / limit_file) or ["max"]
            if limit != "max":
                words = _read_words(group / "memory.stat")  # sandboxes such as gVisor have none
                used = dict(zip(words[::2], words[1::2], strict=True)).get(used_field, 0)
                yield int(limit) - int(used)


def _groups(controller: str) -> list[Path]:
    """The folders of this process's group and of those above it, whose limits apply too.

    In a container the group's own folder may be mounted as the top one. Then the deeper paths
    don't exist, and read as having no limit.
    """
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            return [_MOUNTS / controller / group for group in (own, *own.parents)]
    return []


def _read_words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
