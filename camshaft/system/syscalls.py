"""Linux calls that not every build of Python has.

Python leaves them out of `os` and `signal` when it is built against old system headers, as
conda-forge's is. So we call the C library ourselves, in the same way on every Python.
"""

import ctypes
import os

_MFD_CLOEXEC = 1
# glibc has wrappers for these only since 2.36. The numbers are the same on x86 and Arm.
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434
_SYS_SET_MEMPOLICY = 238 if os.uname().machine == "x86_64" else 237
_MPOL_INTERLEAVE = 3

_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    """Returns a descriptor for an empty file in memory. The name shows only in /proc."""
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    """Returns a descriptor that is safe from pid reuse, and is readable once the process exits."""
    return _syscall(_SYS_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, signal_number: int) -> None:
    _syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, signal_number, 0, 0)


def interleave_memory(nodes: list[int]) -> None:
    """Spreads new pages over NUMA nodes, for this thread and for those that it starts."""
    words = max(nodes) // 64 + 1
    mask = ctypes.create_string_buffer(sum(1 << n for n in nodes).to_bytes(8 * words, "little"))
    _syscall(_SYS_SET_MEMPOLICY, _MPOL_INTERLEAVE, ctypes.addressof(mask), 64 * words + 1)


def _syscall(*arguments: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, arguments)))


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
