"""`camshaft restart`, and the successor that it has a daemon become: see `daemon/handover.py`."""

import contextlib
import os
import socket
from pathlib import Path
from typing import Any

import click
import msgspec

from camshaft.errors import CamshaftError, DaemonError
from camshaft.frontend.cli.daemon import SERVING, fetch_models, read_settings, serve
from camshaft.frontend.cli.vllm_syntax import VllmCommand
from camshaft.frontend.daemon.control import start_engine_early
from camshaft.frontend.daemon.handover import Greeting, Handover, Order, Program
from camshaft.frontend.daemon.log import flush_log, log_to_file, log_to_standard_error
from camshaft.frontend.daemon.settings import DaemonSettings
from camshaft.frontend.lora_request import absolute_if_local
from camshaft.frontend.remote.runtime import RuntimeFiles


@click.command(cls=VllmCommand, params=list(SERVING))
@click.option("--reset", is_flag=True, help="Forget the daemon's earlier MODEL and flags.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86400),
    default=600.0,
    show_default=True,
    help="The seconds to wait for live requests. After that, the daemon goes on as it was.",
)
@click.option("--take-over", type=int, hidden=True)
@click.pass_context
def restart(
    context: click.Context, /, reset: bool, timeout: float, take_over: int | None, **flags: Any
) -> None:
    """Restart the daemon with new settings or a new version, and lose no request.

    It keeps its MODEL and flags, but for those given here, and reads its --config file again. It
    becomes the version of Camshaft that runs this command.
    """
    if take_over is not None:
        _take_over(Handover.receive(take_over))
        return
    files = RuntimeFiles(flags["name"])
    if not (pid := files.holder()):
        elsewhere = DaemonError("The daemon runs in another container. Restart it from there.")
        raise files.not_running() if pid is None else elsewhere
    with _connect(files) as daemon, daemon.makefile("rb") as replies:
        greeting = _decode(replies.readline(), Greeting)
        folder = Path(f"/proc/{pid}/cwd")
        given = flags["words"]
        if not folder.samefile("."):
            given = list(map(_with_absolute_path, given))
        assert isinstance(context.command, VllmCommand)
        earlier = [] if reset else greeting.words
        words = context.command.merge(earlier, given, without=("--reset", "--timeout"))
        with contextlib.chdir(folder):
            settings = _read_words(words)
            if (settings.name, settings.address) != (files.name, greeting.address):
                raise click.UsageError(
                    "A restart keeps the daemon's --name, --host, --port and --http. To change "
                    "one, stop the daemon and start it."
                )
            fetch_models(settings, checks_memory=False)  # the daemon's own will be free by then
        daemon.sendall(msgspec.json.encode(Order(Program.this_one(words), timeout)) + b"\n")
        if problem := _decode(replies.readline(), str | None):
            raise DaemonError(problem)
    click.echo("Restarted.")


def _connect(files: RuntimeFiles) -> socket.socket:
    daemon = socket.socket(socket.AF_UNIX)
    try:
        daemon.connect(str(files.restart_socket))
    except OSError:
        daemon.close()
        raise DaemonError(
            "The daemon can't restart now. It is loading, restarting or stopping, or its version "
            "has no such command. See `camshaft status`."
        ) from None
    return daemon


def _decode(line: bytes, kind: Any) -> Any:
    if not line:
        raise DaemonError("The daemon has ended. See its log.")
    return msgspec.json.decode(line, type=kind)


def _with_absolute_path(word: str) -> str:
    """The daemon has another working directory. A word with no dot or slash is taken for a name."""
    flag, equals, value = word.rpartition("=")
    return flag + equals + (absolute_if_local(value) if {".", "/"} & {*value} else value)


def _read_words(words: list[str]) -> DaemonSettings:
    parent = click.get_current_context().parent
    with serve.make_context("restart", list(words), parent) as context:
        return read_settings(context.params)


def _take_over(handover: Handover) -> None:
    try:
        settings = _read_words(handover.program.words)
        settings.is_detached = handover.is_detached
        files = RuntimeFiles(settings.name)
        files.claim(handover.lock)
        start_engine_early(settings)
        from camshaft.frontend.daemon.server import Daemon  # a slow import
    except (CamshaftError, click.ClickException, ImportError) as error:
        handover.fall_back(error, dict(os.environ))
    if settings.is_detached:
        log_to_file(files.log, begins_afresh=False)
    else:
        log_to_standard_error()
    try:
        Daemon(settings, files, handover).run()
    finally:
        flush_log()
