"""Finds the GPUs, and says why if they can't be used.

Another process asks torch, so that this one never starts CUDA. Nothing here makes a context on a
GPU, which would take memory on each, and fail on one that is full or in exclusive use.
"""

import ctypes
import logging
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

import msgspec

from camshaft.errors import ConfigError, warn_once

logger = logging.getLogger(__name__)

PROBE_SECONDS = 60.0  # importing torch from a cold network disk can take 30 s
_MIN_CAPABILITY = 8, 0  # Ampere. Triton supports nothing earlier
_PROBE = """
import json, torch
torch.cuda.init()
gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(json.dumps([[g.name, str(g.uuid), g.total_memory, [g.major, g.minor]] for g in gpus]))
"""
_USE_THE_CPU = 'Or use device="cpu".'


class Gpu(msgspec.Struct, array_like=True, frozen=True):
    name: str
    uuid: str
    total_bytes: int
    capability: tuple[int, int]


def has_usable_gpu() -> bool:
    """Decides device="auto". It warns if the machine seems to have a GPU that can't be used."""
    if not _may_have_gpus():
        return False
    try:
        find_gpus(1)
    except ConfigError as error:
        warn_once(logger, f"Running on the CPU. {error}")
        return False
    return True


def find_gpus(needed: int) -> list[Gpu]:
    """Returns the first `needed` visible GPUs, which the workers will use, or says why it can't."""
    found = _probe(os.environ.get("CUDA_VISIBLE_DEVICES")) if _may_have_gpus() else []
    if isinstance(found, str):
        raise ConfigError(
            f"torch can't use CUDA: {found} Check the driver, and that torch is a CUDA build. "
            + _USE_THE_CPU
        )
    if len(found) < needed:
        raise ConfigError(
            f"CUDA GPUs needed: {needed}; found: {len(found)}. Check the driver and "
            f"CUDA_VISIBLE_DEVICES. {_USE_THE_CPU}"
        )
    for number, gpu in enumerate(found[:needed]):
        if gpu.capability < _MIN_CAPABILITY:
            raise ConfigError(
                f"GPU {number} ({gpu.name}) has compute capability {gpu.capability[0]}."
                f"{gpu.capability[1]}, and Triton needs 8.0 (Ampere) or later. Choose another "
                f"with CUDA_VISIBLE_DEVICES. {_USE_THE_CPU}"
            )
    return found[:needed]


def free_bytes(gpus: list[Gpu]) -> list[int]:
    """Returns each GPU's free memory, or its total if the driver won't say, as for a MIG slice."""
    command = ["nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"]
    try:
        report = subprocess.run(command, capture_output=True, timeout=PROBE_SECONDS).stdout
    except (OSError, subprocess.SubprocessError):
        report = b""
    rows = re.findall(rb"^GPU-(\S+), *(\d+)", report, re.MULTILINE)
    free = {uuid.decode(): int(mebibytes) << 20 for uuid, mebibytes in rows}
    return [free.get(gpu.uuid, gpu.total_bytes) for gpu in gpus]


def describe_driver() -> str:
    version = Path("/proc/driver/nvidia/version")
    return (
        " ".join(version.read_text().partition("\n")[0].split()) if version.exists() else "unknown"
    )


def check_triton_can_build() -> None:
    """Checks for the C compiler and headers with which Triton builds its launcher at first use."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise ConfigError(
            f"Triton needs a C compiler to run on a GPU, and there is no {' or '.join(compilers)}. "
            f"Install one (on Debian or Ubuntu: apt install gcc), or set CC. {_USE_THE_CPU}"
        )
    folder = sysconfig.get_path("include", "posix_prefix")
    folders = [folder, *os.environ.get("CPATH", "").split(os.pathsep)]
    if not any(Path(each, "Python.h").is_file() for each in folders):
        raise ConfigError(
            f"Triton needs Python.h to run on a GPU, and {folder} has none. Install Python's "
            f"headers (on Debian or Ubuntu: apt install python3-dev). {_USE_THE_CPU}"
        )


def _may_have_gpus() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


@cache
def _probe(visible: str | None) -> list[Gpu] | str:
    """Returns the GPUs, or what went wrong. `visible` is only the key of the cache."""
    command = [sys.executable, "-P", "-c", _PROBE]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it gave no answer in {PROBE_SECONDS:g} s."
    if done.returncode:
        # A traceback's own lines are indented, and the error follows them.
        lines = [line for line in done.stderr.rpartition("\n  ")[2].splitlines()[1:] if line]
        return (lines[0] if lines else f"it ended with status {done.returncode}").rstrip(".") + "."
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=list[Gpu])
