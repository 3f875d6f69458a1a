"""`camshaft batches`, which lists, cancels and exports a daemon's stored batches."""

import asyncio
import sys
from collections.abc import Iterator
from datetime import timedelta

import click
import msgspec

from camshaft.frontend.cli.options import NAME
from camshaft.frontend.cli.terminal import printable
from camshaft.frontend.daemon.control import ask_batches, export_batch
from camshaft.frontend.remote.runtime import RuntimeFiles
from camshaft.frontend.service.status import BatchStatus

_ROW = "{:38} {:11} {:>11} {:>6} {:>9} {:>9}"


@click.command(params=[NAME])
@click.option("--cancel", multiple=True, metavar="ID", help="Cancel this batch. May be repeated.")
@click.option(
    "--export",
    metavar="ID",
    help="Print this batch's results so far, errors included, in place of the list.",
)
@click.option(
    "--ended",
    type=click.IntRange(0, 10_000),
    default=10,
    show_default=True,
    help="How many of the batches that have ended to show.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON list.")
def batches(
    name: str, cancel: tuple[str, ...], export: str | None, ended: int, as_json: bool
) -> None:
    """List the batches of all API keys with their progress, cancel some, or export one."""
    if export is not None:
        if cancel:
            raise click.UsageError("Give either --cancel or --export.")
        id = export.encode(errors="replace").decode()
        asyncio.run(export_batch(RuntimeFiles(name), id, sys.stdout.buffer.write))
        return
    ids = [id.encode(errors="replace").decode() for id in cancel]
    found = asyncio.run(ask_batches(RuntimeFiles(name), ids, ended))
    if as_json:
        click.echo(msgspec.json.encode(found))
    else:
        click.echo("\n".join(describe_batches(found)) if found else "There are no batches.")


def describe_batches(found: list[BatchStatus]) -> Iterator[str]:
    yield _ROW.format("batch", "status", "lines done", "failed", "cut short", "time left")
    for batch in found:
        done = f"{batch.completed + batch.failed}/{batch.total}"
        left = batch.seconds_left
        time_left = "" if left is None else str(timedelta(seconds=round(left)))
        counts = done, batch.failed, batch.cut_short
        yield _ROW.format(batch.id, batch.status, *counts, time_left).rstrip()
        if batch.first_error:
            yield printable(f"  {batch.first_error}")
        if batch.note:
            yield printable(f"  {batch.note}")
