"""`camshaft pull`, `list`, `rm`, `ps`, `load` and `unload`."""

import asyncio
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from camshaft.config import build_config
from camshaft.frontend.cli.options import ENGINE_OPTIONS, NAME, take_given
from camshaft.frontend.cli.terminal import printable
from camshaft.frontend.daemon import control
from camshaft.frontend.lora_request import absolute_if_local
from camshaft.frontend.remote.runtime import RuntimeFiles
from camshaft.frontend.service.status import ModelStatus

_JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print JSON.")
_HUB_OPTIONS = [
    option for option in ENGINE_OPTIONS if option.name in ("revision", "download_dir", "hf_token")
]


@click.command(params=[_JSON, *_HUB_OPTIONS])
@click.argument("model")
@click.option("--as", "name", metavar="NAME", help="The name that requests use. Default: MODEL.")
def pull(model: str, name: str | None, as_json: bool, **flags: Any) -> None:
    """Download MODEL, so that a daemon without a MODEL serves it. A local path is only listed."""
    from camshaft.frontend.model import pulling

    entry = pulling.pull(build_config({"model": model, **take_given(flags, _HUB_OPTIONS)}), name)
    said = f"Pulled {entry.name}: {entry.card.parameters} weights, {decimal(entry.card.size)}."
    click.echo(msgspec.json.encode(entry) if as_json else printable(said))


@click.command("list", params=[_JSON])
def list_models(as_json: bool) -> None:
    """List the models that have been pulled, and those in Ollama's store."""
    from camshaft.frontend.model.catalog import list_entries

    entries = list_entries()
    if as_json:
        click.echo(msgspec.json.encode(entries))
    elif not entries:
        click.echo("There are no models yet. Fetch one with `camshaft pull MODEL`.")
    else:
        rows = [
            (
                *(each.name, each.card.task, each.card.parameters, each.card.quantization),
                decimal(each.card.size),
                time.strftime("%Y-%m-%d", time.localtime(each.pulled_at)),
                each.source,
            )
            for each in entries
        ]
        _print_table(("model", "task", "weights", "type", "size", "pulled", "from"), rows)


@click.command(params=[_JSON])
@click.argument("model")
def rm(model: str, as_json: bool) -> None:
    """Remove a pulled MODEL, and the files that were downloaded for it."""
    from camshaft.frontend.model.pulling import remove

    entry, freed = remove(model)
    asyncio.run(control.read_all_statuses())  # this makes each daemon notice, and unload it
    said = f"Removed {entry.name}, and freed {decimal(freed)}."
    if not entry.fetched:
        said = f"Removed {entry.name}. Its files stay, since `pull` didn't download them."
    result = {"name": entry.name, "freed_bytes": freed}
    click.echo(msgspec.json.encode(result) if as_json else printable(said))


@click.command(params=[_JSON])
def ps(as_json: bool) -> None:
    """List every running daemon, with the models that it has loaded or used."""
    daemons = asyncio.run(control.read_all_statuses())
    if as_json:
        click.echo(msgspec.json.encode(daemons))
    elif not daemons:
        click.echo("No daemon is running.")
    else:
        rows = [
            (daemon.name, daemon.url or "", *describe_model(model))
            for daemon in daemons
            for model in daemon.models or [ModelStatus(daemon.model or "", daemon.state)]
        ]
        _print_table(("daemon", "url", *MODEL_COLUMNS), rows)
        for model in (model for daemon in daemons for model in daemon.models if model.adapters):
            click.echo(printable(f"Adapters of {model.name}: {', '.join(model.adapters)}"))
        for model in (model for daemon in daemons for model in daemon.models if model.problem):
            click.echo(printable(f"{model.problem}"), err=True)


@click.command(params=[NAME, _JSON])
@click.argument("model")
@click.option("--keep-alive", type=float, help="The idle seconds before it is unloaded. -1: never.")
@click.option("--base", metavar="MODEL", help="An adapter's model, if the daemon has several.")
def load(model: str, name: str, keep_alive: float | None, base: str | None, as_json: bool) -> None:
    """Have the daemon load MODEL now, and wait until it is ready.

    NAME=PATH in place of MODEL adds a LoRA adapter, or replaces the one with that name.
    """
    adapter, _, source = model.partition("=")
    if not source:
        if base:
            raise click.UsageError("--base is for an adapter, which is given as NAME=PATH.")
        _load_or_unload(name, model, True, keep_alive, as_json)
        return
    if keep_alive is not None:
        raise click.UsageError(
            "--keep-alive is for a model. An adapter stays until it is unloaded."
        )
    adding = control.add_adapter(RuntimeFiles(name), adapter, absolute_if_local(source), base or "")
    found = asyncio.run(adding)
    said = f"{adapter}: an adapter of {found.name}"
    click.echo(msgspec.json.encode(found) if as_json else printable(said))


@click.command(params=[NAME, _JSON])
@click.argument("model")
def unload(model: str, name: str, as_json: bool) -> None:
    """Have the daemon unload MODEL once its requests have finished. The next one loads it again.

    An adapter's name is removed at once. Live requests and batches keep the adapter.
    """
    _load_or_unload(name, model, False, None, as_json)


MODEL_COLUMNS = "model", "state", "running", "waiting", "KV in use", "memory", "unloads in"


def describe_model(model: ModelStatus) -> tuple[str, ...]:
    left = model.unloads_in_seconds
    return (
        *(model.name, model.state, str(model.running), str(model.waiting)),
        f"{model.kv_cache_usage:.0%}",
        decimal(model.memory_bytes) if model.memory_bytes else "",
        "" if left is None else str(timedelta(seconds=round(left))),
    )


def _load_or_unload(
    daemon: str, model: str, loads: bool, keep_alive: float | None, as_json: bool
) -> None:
    doing = Text(printable(f"{'Loading' if loads else 'Unloading'} {model}"))
    with Console(stderr=True).status(doing):
        found = asyncio.run(control.set_loaded(RuntimeFiles(daemon), model, loads, keep_alive))
    click.echo(msgspec.json.encode(found) if as_json else printable(f"{found.name}: {found.state}"))


def _print_table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    table = Table(*(Column(title, no_wrap=True) for title in titles), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=1000).print(table)  # a name that is cut short can't be copied
