"""`camshaft serve`, `start`, `stop`, `status`, `logs`, `top` and `replace`."""

import asyncio
import contextlib
import gc
import os
import sys
import time
from collections import deque
from datetime import timedelta
from pathlib import Path
from typing import Any

import click
import msgspec

from camshaft.config import DAEMON_KV_DISK_BYTES, build_config
from camshaft.errors import CamshaftError, ConfigError
from camshaft.frontend.apis.bodies import DEFAULT_MAX_BODY_BYTES
from camshaft.frontend.apis.keys import SERVICE_TIERS, read_keys
from camshaft.frontend.cli.options import (
    AUTO_TOOL_CHOICE,
    ENGINE_OPTIONS,
    KEY_VARIABLES,
    MODEL_FLAG,
    NAME,
    SERVED_MODEL_NAME,
    read_limit,
    take_given,
)
from camshaft.frontend.cli.several_models import HOSTING_OPTIONS, read_hosting
from camshaft.frontend.cli.terminal import printable
from camshaft.frontend.cli.vllm_syntax import CONFIG_FILE, VllmCommand, missing_options
from camshaft.frontend.daemon import control
from camshaft.frontend.daemon.settings import (
    DEFAULT_MAX_FILE_GIB,
    DEFAULT_MAX_STATE_GIB,
    DaemonSettings,
)
from camshaft.frontend.http.addresses import is_loopback, read_origins
from camshaft.frontend.remote.runtime import RuntimeFiles
from camshaft.frontend.requests import checks
from camshaft.frontend.service.status import ReplicaStatus
from camshaft.vllm_names import SERVER_FLAGS

_NOT_READY = 3  # the exit status with which init scripts say "not running"
# The other commands refuse this flag.
_ENGINE_OPTIONS = [each for each in ENGINE_OPTIONS if each.name != "data_parallel_size"]


def _option(*names: str, **more: Any) -> click.Option:
    return click.Option(names, show_default="default" in more, **more)


SERVING: list[click.Parameter] = [
    click.Argument(["model"], nargs=-1, metavar="[MODEL]..."),
    MODEL_FLAG,
    CONFIG_FILE,
    NAME,
    _option("--host", default="127.0.0.1", help="The address to listen on."),
    _option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free port."),
    _option("--http/--no-http", default=True, help="Without HTTP, only you can use the daemon."),
    SERVED_MODEL_NAME,
    _option(
        "--api-key",
        "api_keys",
        multiple=True,
        envvar=KEY_VARIABLES,
        show_envvar=True,
        help="One or more keys, of which HTTP clients must send one.",
    ),
    _option(
        "--api-key-file",
        type=click.Path(path_type=Path),
        help="A TOML file of keys, each with its default and its most urgent priority.",
    ),
    _option(
        "--allowed-origins",
        multiple=True,
        help="Web origins, besides loopback ones, whose pages may use the server. * allows all.",
    ),
    _option(
        "--service-tier",
        "service_tiers",
        type=(str, click.IntRange(*checks.INT32)),
        multiple=True,
        metavar="NAME PRIORITY",
        help="The priority that a service_tier stands for. May be repeated.",
    ),
    _option(
        "--max-body-bytes",
        type=click.IntRange(1),
        default=DEFAULT_MAX_BODY_BYTES,
        help="The largest HTTP request body, besides its images.",
    ),
    _option(
        "--allow-runtime-lora-updating",
        is_flag=True,
        envvar="VLLM_ALLOW_RUNTIME_LORA_UPDATING",
        show_envvar=True,
        help="Let HTTP clients add adapters, from any path or from the hub, and remove them.",
    ),
    _option(
        "--state-dir",
        type=click.Path(file_okay=False, resolve_path=True),
        help="Where files, batches and responses are kept. Default: $XDG_STATE_HOME/camshaft/NAME.",
    ),
    _option(
        "--max-file-bytes",
        type=read_limit,
        default=f"{DEFAULT_MAX_FILE_GIB}G",
        metavar="SIZE",
        help="The largest uploaded file.",
    ),
    _option(
        "--max-state-bytes",
        type=read_limit,
        default=f"{DEFAULT_MAX_STATE_GIB}G",
        metavar="SIZE",
        help="The most that files, batches and responses may take in all.",
    ),
    _option(
        "--shutdown-timeout",
        type=click.FloatRange(0, 86400),
        default=30.0,
        help="The seconds that live requests get to finish when the daemon stops.",
    ),
    _option(
        "--enable-log-requests/--no-enable-log-requests",
        "log_requests",
        default=True,
        help="Log a line for each finished or refused request. It holds no prompt or answer.",
    ),
    _option("--disable-log-requests", is_flag=True, help="The same as --no-enable-log-requests."),
    _option(
        "--uvicorn-log-level",
        type=click.Choice(["critical", "error", "warning", "info", "debug", "trace"]),
        default="warning",
        help="The level of the HTTP server's own messages.",
    ),
    _option(
        "--data-parallel-size",
        "-dp",
        type=click.IntRange(1, 1024),
        default=1,
        help="Replicas of MODEL, on the Ray cluster at RAY_ADDRESS or else on this machine.",
    ),
    *HOSTING_OPTIONS,
    AUTO_TOOL_CHOICE,
    *_ENGINE_OPTIONS,
    *missing_options(SERVER_FLAGS),
]


def read_settings(flags: dict[str, Any]) -> DaemonSettings:
    """Build a daemon's settings from the values of the `SERVING` flags."""
    if not all(key.strip() for key in flags["api_keys"]):
        raise click.UsageError("--api-key is empty.")
    models = list(flags["model"]) or [flags["model_flag"]] * (flags["model_flag"] is not None)
    tiers = SERVICE_TIERS | dict(flags["service_tiers"])
    defaults = {"bulk_priority": tiers["flex"], "kv_disk_bytes": DAEMON_KV_DISK_BYTES}
    for_engines = take_given(flags, _ENGINE_OPTIONS)
    hosting = read_hosting(models, flags, defaults, for_engines)
    if hosting and flags["data_parallel_size"] > 1:
        raise click.UsageError(
            "--data-parallel-size takes one MODEL, and none of the flags for several models."
        )
    for_engines = {"model": models[0] if models else "", **defaults, **for_engines}
    engine = build_config(for_engines, runs_here=not joins_cluster(flags))
    given = {name: flags[name] for name in DaemonSettings.__struct_fields__ if name in flags}
    given["service_tiers"] = tiers
    given["api_keys"] = read_keys(flags["api_keys"], flags["api_key_file"])
    given["plain_api_keys"] = list(flags["api_keys"])
    given["api_key_file"] = flags["api_key_file"] and str(flags["api_key_file"].absolute())
    given["allowed_origins"] = read_origins(flags["allowed_origins"])
    given["log_requests"] = flags["log_requests"] and not flags["disable_log_requests"]
    settings = DaemonSettings(engine=engine, hosting=hosting, **given)
    if settings.http and not settings.api_keys:
        settings.empty_key_variable = _find_empty_key_variable(settings.host)
    return settings


def joins_cluster(flags: dict[str, Any]) -> bool:
    """Whether the engines may run on other machines."""
    return flags["data_parallel_size"] > 1 and bool(os.environ.get("RAY_ADDRESS"))


def fetch_models(settings: DaemonSettings, checks_memory: bool) -> None:
    """Download in the command's process, where the user can see the progress."""
    from camshaft.frontend.model.loading import find_model

    if not settings.hosting:
        find_model(settings.engine, checks_memory=checks_memory)
    for each in settings.hosting.models if settings.hosting else ():
        with contextlib.suppress(CamshaftError):  # the daemon says so, and serves the others
            find_model(each.config, checks_memory=False, shared=each.shared)


def _find_empty_key_variable(host: str) -> str | None:
    """Name the key variable that is set although the daemon has no key, if there is one.

    It was probably meant to hold a key, so serving beyond loopback is refused.
    """
    variable = next((name for name in KEY_VARIABLES if name in os.environ), None)
    if variable and not is_loopback(host):
        raise ConfigError(
            f"{variable} is set but empty, which would leave {host or 'every address'} open to "
            "anybody. Put a key in it, or unset it to serve without one."
        )
    return variable


@click.command(cls=VllmCommand, params=list(SERVING))
def serve(**flags: Any) -> None:
    """Serve each MODEL in the foreground, to Python clients and over HTTP.

    With no MODEL, serve whatever has been pulled, and load it when it is asked for.
    """
    from camshaft.frontend.daemon.log import flush_log, log_to_standard_error

    settings = read_settings(flags)
    files = RuntimeFiles(settings.name)
    files.claim()
    control.start_engine_early(settings)
    from camshaft.frontend.daemon.server import Daemon  # a slow import

    gc.freeze()
    gc.enable()
    files.log.unlink(missing_ok=True)  # or `logs` would show an earlier daemon's
    log_to_standard_error()
    try:
        Daemon(settings, files).run()
    finally:
        flush_log()  # before an error is printed


@click.command(cls=VllmCommand, params=list(SERVING))
def start(**flags: Any) -> None:
    """Serve each MODEL in the background. Returns once the daemon is ready."""
    settings = read_settings(flags)
    files = RuntimeFiles(settings.name)
    if files.holder() is not None:
        raise files.already_running()
    fetch_models(settings, checks_memory=not joins_cluster(flags))
    control.start_detached(settings, files)
    click.echo(printable(files.log.read_text(errors="replace")), nl=False)


@click.command(params=[NAME])
@click.option("--now", is_flag=True, help="Fail live requests instead of waiting for them.")
def stop(name: str, now: bool) -> None:
    """Stop the daemon, once its live requests have finished."""
    was_running = control.stop(RuntimeFiles(name), drain=not now)
    click.echo("Stopped." if was_running else f"No daemon named {name!r} is running.")


@click.command(params=[NAME])
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(name: str, as_json: bool) -> None:
    """Say how the daemon is. The exit status is 0 if it is ready, and 3 if not."""
    found = asyncio.run(control.read_status(RuntimeFiles(name)))
    if as_json:
        click.echo(msgspec.json.encode(found))
    else:
        facts = {"model": found.model, "url": found.url, "pid": found.pid}
        if found.max_model_len:
            facts["uptime"] = str(timedelta(seconds=round(found.uptime_seconds)))
            facts["restarts"] = found.restarts
            facts["context"] = f"{found.max_model_len} tokens"
            facts["requests"] = f"{found.running} running, {found.waiting} waiting"
            facts["KV cache"] = f"{found.kv_cache_usage:.0%} in use"
        if found.memory_budget_bytes:  # each model has its own
            facts["context"] = facts["KV cache"] = None
            facts["model"] = (
                ", ".join(f"{each.name} ({each.state})" for each in found.models) or None
            )
        facts |= {f"replica {each.number}": _describe_replica(each) for each in found.replicas}
        click.echo(f"{name}: {found.state}")
        for label, value in facts.items():
            if value is not None:
                click.echo(printable(f"  {label:9} {value}"))
    sys.exit(0 if found.state == "ready" else _NOT_READY)


def _describe_replica(replica: ReplicaStatus) -> str:
    where = f" on {replica.node} (pid {replica.pid})" if replica.node else ""
    return f"{replica.state}{where}, {replica.running} running, {replica.waiting} waiting"


@click.command(params=[NAME])
@click.argument("replicas", nargs=-1, type=click.IntRange(0, 1023), required=True)
def replace(name: str, replicas: tuple[int, ...]) -> None:
    """Move the requests off each of these REPLICAS in turn, and start it anew. None fails."""
    for number in replicas:
        found = asyncio.run(control.replace_replica(RuntimeFiles(name), number))
        click.echo(printable(f"replica {number}: {_describe_replica(found.replicas[number])}"))


@click.command(params=[NAME])
@click.option("-n", "--lines", type=click.IntRange(0), help="Show only this many last lines.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the daemon stops.")
def logs(name: str, lines: int | None, follow: bool) -> None:
    """Show the log of a daemon that runs in the background."""
    files = RuntimeFiles(name)
    if not files.log.exists():
        raise click.ClickException(
            f"The daemon {name!r} has no log. `camshaft serve` logs to its standard error."
        )
    with files.log.open(errors="replace") as log:
        click.echo(printable("".join(deque(log, lines))), nl=False)
        while follow:
            follow = files.holder() is not None
            time.sleep(0.2)
            if log.tell() > os.fstat(log.fileno()).st_size:  # it was rotated
                log.seek(0)
            click.echo(printable(log.read()), nl=False)


@click.command(params=[NAME])
@click.option("--interval", type=click.FloatRange(0.1), default=1.0, help="Seconds between views.")
@click.option("--once", is_flag=True, help="Print one view. The default outside a terminal.")
def top(name: str, interval: float, once: bool) -> None:
    """Watch the daemon's load and latencies by priority, tokens by tenant, and batches."""
    from camshaft.frontend.cli.dashboard import watch

    watch(RuntimeFiles(name), interval, once)
