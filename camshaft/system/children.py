"""Child processes that die with their parent, and say why when they die first.

Parent and child each hold one end of a *lifeline*, a socket pair. Either sees the other's death as
end of file. A child that fails writes its error there first, so the cause can't race the death.
"""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import msgspec

from camshaft.errors import CamshaftError, EngineDeadError, rebuild_error, sendable_text

_PR_SET_PDEATHSIG = 1
_STDERR = 2


class Child:
    """A child process.

    The kernel kills it when the thread that started it ends, so that thread must outlive it.
    """

    def __init__(self, name: str, module: str, argument: str, keep_fds: Sequence[int] = ()) -> None:
        self.name = name
        self.lifeline, far_end = socket.socketpair()
        with far_end:
            self._process = subprocess.Popen(
                # -P: a zmq.py in the user's folder must not shadow the real one.
                [sys.executable, "-P", "-m", module, str(far_end.fileno()), argument],
                pass_fds=[far_end.fileno(), *keep_fds],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                env=child_environment(),
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self.pid = self._process.pid

    def cause_of_death(self) -> CamshaftError:
        """Reaps the child and returns its error. Call it once the lifeline is readable."""
        with self.lifeline.makefile("rb") as stream:
            report = stream.read()
        status = self._process.wait()
        with contextlib.suppress(msgspec.DecodeError):
            return rebuild_error(*msgspec.json.decode(report, type=tuple[str, str]))
        how = f"exited with status {status}"
        if status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        if status == -signal.SIGKILL:
            how += ". If nobody killed it, the machine ran out of memory"
        return EngineDeadError(f"The {self.name} (pid {self.pid}) {how}.")

    def stop(self, grace_seconds: float = 0.0) -> None:
        """Gives the child `grace_seconds` to exit by itself, then kills and reaps it."""
        try:
            self._process.wait(grace_seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self.lifeline.close()


def child_environment() -> dict[str, str]:
    environment = dict(os.environ)
    environment.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's pool is never used
    # The child must import the same copy of Camshaft, even if the parent found it through sys.path.
    root = str(Path(__file__).parents[2])
    if root != sysconfig.get_path("purelib"):
        paths = [root, environment.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment


def run_as_child(name: str, main: Callable[[str], None]) -> NoReturn:
    """Runs `main` as the child's side of `Child`. Call it before any slow import."""
    lifeline = socket.socket(fileno=int(sys.argv[1]))
    lifeline.set_inheritable(False)
    # Two ways to die with the parent. The kernel's signal works even while C code holds the GIL.
    # The thread covers a parent that died before the signal was set up.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_exit_with_parent, args=[lifeline], daemon=True).start()
    try:
        main(sys.argv[2])
    except Exception as error:
        if not isinstance(error, CamshaftError):
            error = EngineDeadError(f"The {name} crashed:\n{traceback.format_exc()}")
        with contextlib.suppress(OSError):
            lifeline.sendall(msgspec.json.encode([type(error).__name__, sendable_text(error)]))
        os._exit(1)
    os._exit(0)


def _exit_with_parent(lifeline: socket.socket) -> None:
    with contextlib.suppress(OSError):
        lifeline.recv(1)
    os._exit(1)
