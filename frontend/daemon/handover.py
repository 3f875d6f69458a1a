"""How `camshaft restart` replaces a daemon within its own process.

1. The command connects to the daemon's restart socket, and gets a `Greeting`. It checks the new
   command line, and sends an `Order`.
2. The daemon waits for a `Lull`, closes its engines, and executes the new program. That inherits
   the lock, the listener, every open connection and the command's socket, as a `Handover` lists.
3. The successor loads its models, reports to the command, and answers what has been waiting. If it
   can't load, it executes the earlier command line in the same way.

The pid stays the same, as systemd and containers need, and two copies of a model are never in
memory. Different versions exchange these structs, so a new field needs a default.
"""

import contextlib
import os
import signal
import sys
from typing import NoReturn

import msgspec

from camshaft.frontend.daemon.log import flush_log
from camshaft.system.children import child_environment
from camshaft.system.syscalls import memfd_create


class Program(msgspec.Struct):
    """An installation of Camshaft, and the words that follow `camshaft serve`."""

    python: str
    python_path: str
    words: list[str]

    @classmethod
    def this_one(cls, words: list[str]) -> "Program":
        return cls(sys.executable, child_environment().get("PYTHONPATH", ""), words)


class Greeting(msgspec.Struct):
    words: list[str]
    address: tuple[str, int] | None  # as it was given. None without HTTP


class Order(msgspec.Struct):
    program: Program
    timeout: float


class Handover(msgspec.Struct):
    program: Program
    fallback: Program | None
    is_detached: bool
    lock: int
    command: int  # the socket of `camshaft restart`, which waits for a report
    listener: int | None
    connections: list[tuple[int, bytes]]  # each with what has been read from it, and not answered
    adapters: dict[str, tuple[str, str]]  # as in `Engines.added_adapters`
    failure: str | None = None  # why this is the fallback

    @classmethod
    def receive(cls, descriptor: int) -> "Handover":
        with os.fdopen(descriptor, "rb") as file:
            file.seek(0)
            handover = msgspec.msgpack.decode(file.read(), type=cls)
        handover._set_inheritable(False)
        return handover

    def execute(self, environment: dict[str, str]) -> NoReturn:
        """The words travel in a file, which keeps API keys out of `ps`."""
        flush_log()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the successor has a handler
        self._set_inheritable(True)
        with os.fdopen(memfd_create("handover"), "wb") as file:
            file.write(msgspec.msgpack.encode(self))
            file.flush()
            os.set_inheritable(file.fileno(), True)
            python = self.program.python
            command = [python, "-P", "-m", "camshaft", "restart", f"--take-over={file.fileno()}"]
            try:
                os.execve(python, command, environment | {"PYTHONPATH": self.program.python_path})
            except OSError as error:
                self.fall_back(error, environment)

    def fall_back(self, error: Exception, environment: dict[str, str]) -> NoReturn:
        if not self.fallback:
            self._report(
                f"{self.failure} Its earlier settings failed too, so it has ended. {error}"
            )
            raise error
        earlier = msgspec.structs.replace(self, program=self.fallback, fallback=None)
        earlier.failure = str(error)
        earlier.execute(environment)

    def report_success(self) -> None:
        """Tell the command that the daemon is up. After a fallback, that is still a failure."""
        self.connections = []
        self._report(self.failure and f"{self.failure} The daemon goes on as it was.")

    def _report(self, problem: str | None) -> None:
        with contextlib.suppress(OSError):  # the command has gone
            os.write(self.command, msgspec.json.encode(problem) + b"\n")
        os.close(self.command)

    def _set_inheritable(self, is_inheritable: bool) -> None:
        connections = (descriptor for descriptor, _ in self.connections)
        for descriptor in (self.lock, self.command, self.listener, *connections):
            if descriptor is not None:
                os.set_inheritable(descriptor, is_inheritable)
