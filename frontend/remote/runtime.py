"""A daemon's files: a lock that also describes it, a socket and a log, in a private folder."""

import contextlib
import fcntl
import os
import re
import stat
import struct
import weakref
from pathlib import Path

import msgspec

from camshaft.errors import ConfigError, DaemonError

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)


class Record(msgspec.Struct):
    """The lock file's content. Every version reads it, to stop an older daemon or to refuse it."""

    protocol_version: int
    version: str
    model: str
    shutdown_timeout: float
    run: str = ""  # it changes at each `camshaft restart`, which keeps the pid
    answers: str = ""  # a digest of the models and settings that decide an answer


class RuntimeFiles:
    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ConfigError(
                f"{name!r} can't name a daemon. Use up to 64 letters, digits, dots and dashes."
            )
        self.name = name
        self.folder = _runtime_folder()
        self.log = self.folder / f"{name}.log"
        self._lock = self.folder / f"{name}.lock"
        self._socket = self.folder / f"{name}.sock"
        self._folder_fd = _open_private(self.folder)
        weakref.finalize(self, os.close, self._folder_fd)
        # The path goes through the folder's descriptor, because it may be only 107 bytes long.
        self.endpoint = f"ipc:///proc/self/fd/{self._folder_fd}/{self._socket.name}"
        self.restart_socket = Path(f"/proc/self/fd/{self._folder_fd}/{name}.restart")

    @classmethod
    def find_all(cls) -> list["RuntimeFiles"]:
        """Find this user's daemons, and any that were killed before they could clean up."""
        names = sorted(path.stem for path in _runtime_folder().glob("*.lock"))
        return [cls(name) for name in names if _NAME.fullmatch(name)]

    def claim(self, inherited_lock: int | None = None) -> None:
        """Become the daemon of this name, or after a restart go on being it.

        From here on this process must not call `holder` or `record`, because closing any
        descriptor of the file would drop the lock.
        """
        self.lock_fd = self._take_lock() if inherited_lock is None else inherited_lock
        self.retract()
        fcntl.flock(self._folder_fd, fcntl.LOCK_SH)  # tells systemd-tmpfiles to leave it alone

    def _take_lock(self) -> int:
        while True:
            descriptor = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                raise self.already_running() from None
            if os.fstat(descriptor).st_nlink:
                return descriptor
            os.close(descriptor)  # its last holder has just removed it

    def publish(self, record: Record) -> None:
        """Tell clients that they may connect. The socket must be bound already."""
        os.pwrite(self.lock_fd, msgspec.json.encode(record), 0)

    def retract(self) -> None:
        """Tell clients to wait for the next record."""
        os.ftruncate(self.lock_fd, 0)

    def release(self) -> None:
        for path in (self._socket, self.restart_socket, self._lock):
            path.unlink(missing_ok=True)

    def holder(self) -> int | None:
        """Ask the kernel for the daemon's pid, which is 0 if it is in another pid namespace."""
        with contextlib.suppress(FileNotFoundError), self._lock.open("rb") as file:
            question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
            kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, question))
            return None if kind == fcntl.F_UNLCK else int(pid)
        return None

    def record(self) -> Record | None:
        try:
            return msgspec.json.decode(self._lock.read_bytes(), type=Record)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def already_running(self) -> DaemonError:
        return DaemonError(
            f"A daemon named {self.name!r} is already running. Stop it with "
            f"`camshaft stop{self._name_flag}`, or give this one another --name."
        )

    def not_running(self) -> DaemonError:
        return DaemonError(
            f"No daemon named {self.name!r} is running (in {self.folder}). Start one with "
            f"`camshaft start MODEL{self._name_flag}`."
        )

    @property
    def _name_flag(self) -> str:
        return "" if self.name == "default" else f" --name {self.name}"


def _runtime_folder() -> Path:
    if chosen := os.environ.get("CAMSHAFT_RUNTIME_DIR"):
        return Path(chosen).absolute()
    session = Path(os.environ.get("XDG_RUNTIME_DIR", ""))
    if session.is_absolute() and os.access(session, os.W_OK):
        return session / "camshaft"
    return Path(f"/tmp/camshaft-{os.getuid()}")


def _open_private(folder: Path) -> int:
    """Open the folder. It must be private, since whoever can enter it can pose as the daemon."""
    remedy = "Fix that, or name another folder in CAMSHAFT_RUNTIME_DIR."
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError as error:
        raise DaemonError(f"Can't use the folder {folder}: {error.strerror}. {remedy}") from None
    found = os.fstat(descriptor)
    if found.st_uid != os.getuid() or stat.S_IMODE(found.st_mode) != 0o700:
        os.close(descriptor)
        raise DaemonError(f"The folder {folder} must be yours, with mode 0700. {remedy}")
    return descriptor
