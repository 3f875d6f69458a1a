"""The records of GPUs' self-checks: workers write them, and `camshaft check` reads them."""

import os
from pathlib import Path

import msgspec

from camshaft.system.machine import cache_folder


class Findings(msgspec.Struct):
    passed: set[str] = set()
    failures: dict[str, str] = {}  # what failed, and how
    is_complete: bool = False  # not if a failure has cost the process its GPU


def records_folder() -> Path | None:
    try:
        return cache_folder() / "self-checks"
    except RuntimeError:  # there is no home folder
        return None


def load_findings(record: Path | None) -> Findings:
    """A record that is missing or damaged says that nothing has been checked."""
    try:
        return msgspec.json.decode(record.read_bytes(), type=Findings) if record else Findings()
    except (OSError, msgspec.DecodeError):
        return Findings()


def save_findings(record: Path | None, findings: Findings) -> bool:
    """Returns False if they can't be kept."""
    if not record:
        return False
    unfinished = record.with_suffix(f".{os.getpid()}")
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(msgspec.json.encode(findings))
        unfinished.replace(record)
    except OSError:
        return False
    return True
