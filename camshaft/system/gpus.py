"""Finds the GPUs. Another process asks torch, so that this one never starts CUDA."""

import ctypes
import os
import subprocess
import sys
from functools import cache

import msgspec

_PROBE = """
import json, torch
gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
print(json.dumps([[torch.cuda.get_device_name(n), *torch.cuda.mem_get_info(n)] for n in gpus]))
"""


class Gpu(msgspec.Struct, array_like=True):
    name: str
    free_bytes: int
    total_bytes: int


def find_gpus() -> list[Gpu]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [] if visible == "" else _probe(visible)


@cache
def _probe(visible: str | None) -> list[Gpu]:
    try:
        ctypes.CDLL("libcuda.so.1")
        found = subprocess.run(
            [sys.executable, "-P", "-c", _PROBE], capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return []
    return msgspec.json.decode(found.stdout.splitlines()[-1], type=list[Gpu])
