"""`camshaft top`."""

import asyncio
import time
from datetime import timedelta
from typing import TYPE_CHECKING

import click

from camshaft.frontend.cli.options import NAME
from camshaft.frontend.cli.terminal import printable
from camshaft.frontend.daemon.control import read_status
from camshaft.frontend.remote.runtime import RuntimeFiles
from camshaft.frontend.service.status import Latency, Status

if TYPE_CHECKING:
    from rich.console import Group

_COLUMNS = (
    *("priority", "running", "waiting", "prompt\ntok/s", "output\ntok/s"),
    *("first token, ms\np50 / p99", "per token, ms\np50 / p99", "pre-\nempted"),
)


@click.command(params=[NAME])
@click.option("--interval", type=click.FloatRange(0.1), default=1.0, help="Seconds between views.")
@click.option("--once", is_flag=True, help="Print one view. The default outside a terminal.")
def top(name: str, interval: float, once: bool) -> None:
    """Watch the daemon's load and latencies by priority. Ctrl-C ends."""
    from rich.console import Console
    from rich.live import Live

    files, console = RuntimeFiles(name), Console()
    now = asyncio.run(read_status(files))
    if now.state == "stopped":
        raise files.not_running()
    if once or not console.is_terminal:
        time.sleep(interval)
        console.print(_draw(now, asyncio.run(read_status(files))))
        return
    with Live(_draw(now, now), console=console, screen=True, auto_refresh=False) as live:
        while True:
            time.sleep(interval)
            before, now = now, asyncio.run(read_status(files))
            live.update(_draw(before, now), refresh=True)


def _draw(before: Status, now: Status) -> "Group":
    from rich import box
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    seconds = now.uptime_seconds - before.uptime_seconds
    earlier = {row.priority: row for row in before.priorities}
    columns = [Column(title, justify="right") for title in _COLUMNS]
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), show_edge=False)
    for row in now.priorities:
        rates = [
            getattr(row, total) - getattr(earlier.get(row.priority), total, 0)
            for total in ("prompt_tokens", "generated_tokens")
        ]
        table.add_row(
            row.priority,
            str(row.running),
            str(row.waiting),
            *(f"{tokens / seconds:.0f}" if seconds > 0 else "-" for tokens in rates),
            _milliseconds(row.first_token),
            _milliseconds(row.inter_token),
            str(row.preemptions),
        )
    uptime = timedelta(seconds=round(now.uptime_seconds))
    title = f"{now.name}: {now.state}   {now.model or ''}   up {uptime}"
    used = round(20 * now.kv_cache_usage)
    cache = f"KV cache [{'#' * used:.<20}] {now.kv_cache_usage:.0%}"
    if now.prefix_cache_hit_rate is not None:
        cache += f"   prefix hits {now.prefix_cache_hit_rate:.0%}"
    if now.draft_acceptance_rate is not None:
        cache += f"   drafts accepted {now.draft_acceptance_rate:.0%}"
    return Group(Text(printable(title), style="bold"), Text(cache), Text(), table)


def _milliseconds(latency: Latency | None) -> str:
    if latency is None:
        return "-"
    return f"{1000 * latency.p50_seconds:.0f} / {1000 * latency.p99_seconds:.0f}"
