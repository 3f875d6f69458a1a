"""Keeps machine code in a folder that is named by a hash of its source, compiler and CPU."""

import contextlib
import fcntl
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import llvmlite

from camshaft.protocol import cache_groups, quantization, signals
from camshaft.system.machine import cache_folder
from camshaft.workers.backends.cpu.codegen.host import CPU_NAME, FEATURES

logger = logging.getLogger(__name__)

_HASH_BYTES = 32


def read(name: str) -> bytes | None:
    """Code is stored with its hash, so that a damaged file never runs."""
    with contextlib.suppress(OSError):
        stored = (folder / name).read_bytes() if (folder := _folder()) else b""
        if hashlib.sha256(stored[_HASH_BYTES:]).digest() == stored[:_HASH_BYTES]:
            return stored[_HASH_BYTES:]
    return None


def write(name: str, code: bytes) -> None:
    if folder := _folder():
        with contextlib.suppress(OSError):  # the disk may be full
            (folder / name).write_bytes(hashlib.sha256(code).digest() + code)


@contextlib.contextmanager
def locked() -> Iterator[None]:
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # not every file system has locks
            if folder := _folder():
                held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@cache
def describe_compiler() -> str:
    """Name all that decides the machine code, besides Camshaft's source."""
    numba = find_spec("numba")  # importing it is slow
    assert numba and numba.origin
    version = hashlib.sha256(Path(numba.origin).with_name("_version.py").read_bytes()).hexdigest()
    return f"{version} {llvmlite.__version__} {CPU_NAME} {FEATURES}"


@cache
def _folder() -> Path | None:
    here = Path(__file__).resolve().parent.parent  # the CPU back end
    workers = here.parent.parent
    digest = hashlib.sha256(describe_compiler().encode())
    shared = [workers / name for name in ("sampling/noise.py", "slots.py", "backends/batch.py")]
    shared += sorted(workers.glob("weights/*.py"))  # their decoders decide how weights are repacked
    shared += [Path(str(module.__file__)) for module in (signals, cache_groups, quantization)]
    for source in [*sorted(here.rglob("*.py")), *shared]:
        digest.update(source.read_bytes())
    try:
        folder = cache_folder() / "kernels" / digest.hexdigest()[:16]
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:
        logger.warning("Kernels compile at every start (%s). Set XDG_CACHE_HOME.", error)
        return None
    return folder
