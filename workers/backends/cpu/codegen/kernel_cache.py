"""Caches compiled kernels on disk, in a folder named by a hash of their source and the CPU.

numba's own cache notices edits only to the outermost function's file, and it can't cope with a
missing home folder or a damaged file.
"""

import contextlib
import hashlib
import logging
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

from camshaft.protocol import cache_groups, signals
from camshaft.system.machine import cache_folder
from camshaft.workers.backends.cpu.codegen.host import FEATURES
from camshaft.workers.backends.cpu.codegen.simd import KERNEL_OPTIONS

logger = logging.getLogger(__name__)

_HASH_BYTES = 32


@cache
def compile_entry(function: Callable[..., Any], *argument_types: Any) -> Callable[..., Any]:
    """Compile a kernel that Python calls, for these types only, so that no request compiles."""
    entry = numba.njit(**KERNEL_OPTIONS)(function)
    if folder := _cache_folder():
        numba.config.CACHE_DIR = str(folder)
        entry.enable_caching()
    try:
        entry.compile(argument_types)
    except Exception:  # a damaged file can fail in any way, and so can saving to a full disk
        if folder is None:
            raise
        logger.warning("Clearing %s from the kernel cache in %s.", function.__name__, folder)
        for file in folder.rglob(f"*.{function.__name__}-*"):
            file.unlink(missing_ok=True)
        entry = numba.njit(**KERNEL_OPTIONS)(function)
        entry.compile(argument_types)
    entry.disable_compile()
    return entry  # type: ignore[no-any-return]


def cached_bytes(name: str, make: Callable[[], bytes]) -> bytes:
    """Return `make()`, cached on disk with its hash so that damaged machine code never runs."""
    if (folder := _cache_folder()) is None:
        return make()
    with contextlib.suppress(OSError):
        stored = (folder / name).read_bytes()
        if hashlib.sha256(stored[_HASH_BYTES:]).digest() == stored[:_HASH_BYTES]:
            return stored[_HASH_BYTES:]
    content = make()
    with contextlib.suppress(OSError):  # the disk may be full
        (folder / name).write_bytes(hashlib.sha256(content).digest() + content)
    return content


@cache
def _cache_folder() -> Path | None:
    here = Path(__file__).resolve().parent.parent  # the CPU back end
    workers = here.parent.parent
    cpu = f"{numba.config.CPU_NAME} {FEATURES}"
    digest = hashlib.sha256(f"{here} {sys.version} {numba.__version__} {cpu}".encode())
    shared = [workers / name for name in ("sampling/noise.py", "slots.py", "backends/batch.py")]
    shared += [Path(signals.__file__), Path(cache_groups.__file__)]
    for source in [*sorted(here.rglob("*.py")), *shared]:
        digest.update(source.read_bytes())
    try:
        folder = cache_folder() / "kernels" / digest.hexdigest()[:16]
        if not folder.exists():
            logger.warning("Compiling kernels for this CPU. Later starts will skip this.")
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:
        logger.warning("Kernels compile at every start (%s). Set XDG_CACHE_HOME.", error)
        return None
    return folder
