"""Starts, stops and queries a daemon, from another process."""

import asyncio
import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable

import msgspec

from camshaft.errors import CamshaftError, DaemonError, rebuild_error
from camshaft.frontend.daemon.settings import DaemonSettings
from camshaft.frontend.engine.recovery import early_start
from camshaft.frontend.remote import protocol
from camshaft.frontend.remote.connection import Connection
from camshaft.frontend.remote.runtime import RuntimeFiles
from camshaft.frontend.service.status import BatchStatus, ModelStatus, Status
from camshaft.protocol.messages import PROTOCOL_VERSION
from camshaft.system.children import child_environment
from camshaft.system.syscalls import pidfd_open, pidfd_send_signal

_STATUS_SECONDS = 5.0
_EXIT_SECONDS = 10.0  # what a daemon may take beyond its drain


def start_engine_early(settings: DaemonSettings) -> None:
    """Call this in the daemon's process, before it imports the server."""
    # Of several models it isn't known yet which fit, and replicas are Ray's to start.
    if not settings.hosting and settings.data_parallel_size == 1:
        early_start.start_early(settings.engine.tensor_parallel_size)
    else:
        early_start.stop_unused()


def start_detached(settings: DaemonSettings, files: RuntimeFiles) -> None:
    """Start a daemon in a session of its own, and wait until its model is ready."""
    daemon = subprocess.Popen(
        [sys.executable, "-P", "-m", "camshaft.frontend.daemon"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=child_environment(),
        start_new_session=True,
    )
    assert daemon.stdin and daemon.stdout
    try:
        with daemon.stdin:
            daemon.stdin.write(msgspec.json.encode(settings))
        report = daemon.stdout.read()
    except KeyboardInterrupt:
        daemon.terminate()
        daemon.wait()
        raise
    if report == b"null":
        return
    status = daemon.wait()
    if report:
        raise rebuild_error(*msgspec.json.decode(report, type=tuple[str, str]))
    raise DaemonError(f"The daemon ended (status {status}) before it was ready. See {files.log}.")


def stop(files: RuntimeFiles, drain: bool) -> bool:
    """Stop the daemon, and wait until it is gone. Return False if there was none."""
    pid = files.holder()
    record = files.record()
    if pid == 0:
        raise DaemonError("The daemon runs in another container. Stop it from there.")
    if pid is None:
        return False
    with contextlib.suppress(ProcessLookupError):
        pidfd = pidfd_open(pid)
        if files.holder() == pid:  # so the descriptor is the daemon's, whatever becomes of the pid
            pidfd_send_signal(pidfd, signal.SIGTERM)
            if not drain:
                pidfd_send_signal(pidfd, signal.SIGINT)  # two of one kind could merge
            patience = _EXIT_SECONDS + (record.shutdown_timeout if record and drain else 0)
            if not select.select([pidfd], [], [], patience)[0]:
                pidfd_send_signal(pidfd, signal.SIGKILL)
                select.select([pidfd], [], [])
        os.close(pidfd)
    return True


async def read_status(files: RuntimeFiles) -> Status:
    status = Status(files.name, "unresponsive")
    try:
        async with asyncio.timeout(_STATUS_SECONDS):
            with contextlib.closing(await Connection.open(files)) as connection:
                report = await connection.ask(protocol.AskStatus, answer=protocol.StatusReport)
                status = report.status
    except TimeoutError:
        status.state = "unresponsive" if files.record() else "loading"  # as after `restart`
    except DaemonError:
        if (record := files.record()) and record.protocol_version != PROTOCOL_VERSION:
            status = Status(files.name, "incompatible", None, record.version, record.model)
    status.pid = files.holder()
    return Status(files.name, "stopped") if status.pid is None else status


async def read_all_statuses() -> list[Status]:
    found = await asyncio.gather(*map(read_status, RuntimeFiles.find_all()))
    return [status for status in found if status.state != "stopped"]


async def set_loaded(
    files: RuntimeFiles, model: str, is_loaded: bool, keep_alive: float | None
) -> ModelStatus:
    with contextlib.closing(await Connection.open(files)) as connection:
        fields = model, is_loaded, keep_alive
        report = await connection.ask(protocol.SetLoaded, *fields, answer=protocol.StatusReport)
    return next(iter(report.status.models), ModelStatus(model, "unloaded"))


async def add_adapter(files: RuntimeFiles, name: str, source: str, base: str) -> ModelStatus:
    """Returns the status of its model."""
    with contextlib.closing(await Connection.open(files)) as connection:
        asking = connection.ask(
            protocol.AddAdapter, name, source, base, answer=protocol.StatusReport
        )
        models = (await asking).status.models
    return next((each for each in models if name in each.adapters), ModelStatus(base, "unloaded"))


async def replace_replica(files: RuntimeFiles, number: int) -> Status:
    with contextlib.closing(await Connection.open(files)) as connection:
        asking = connection.ask(protocol.ReplaceReplica, number, answer=protocol.StatusReport)
        return (await asking).status


async def ask_batches(files: RuntimeFiles, cancel: list[str], most_ended: int) -> list[BatchStatus]:
    with contextlib.closing(await Connection.open(files)) as connection:
        asking = connection.ask(protocol.AskBatches, cancel, most_ended, answer=protocol.BatchList)
        return (await asking).batches


async def export_batch(files: RuntimeFiles, id: str, write: Callable[[bytes], object]) -> None:
    done = asyncio.get_running_loop().create_future()

    def take(reply: protocol.Numbered | CamshaftError) -> None:
        """Write at once, so that a slow reader holds the daemon's replies back."""
        try:
            if isinstance(reply, CamshaftError):
                raise reply
            assert isinstance(reply, protocol.BatchRecords)
            if reply.lines:
                write(reply.lines)
                return
            done.set_result(None)
        except (CamshaftError, OSError) as error:
            done.set_exception(error)
        connection.end(call)

    with contextlib.closing(await Connection.open(files)) as connection:
        call = connection.begin(protocol.ExportBatch, id, listener=take)
        try:
            await done
        finally:
            connection.end(call)
