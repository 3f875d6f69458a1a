"""The live view of a daemon's load that `camshaft top` shows."""

import asyncio
import time
from datetime import timedelta

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from camshaft.frontend.cli.batches import describe_batches
from camshaft.frontend.cli.models import MODEL_COLUMNS, describe_model
from camshaft.frontend.cli.terminal import printable
from camshaft.frontend.daemon.control import read_status
from camshaft.frontend.remote.runtime import RuntimeFiles
from camshaft.frontend.service.status import Latency, Status, TenantStatus

_COLUMNS = (
    *("priority", "running", "waiting", "prompt\ntok/s", "output\ntok/s"),
    *("first token, ms\np50 / p99", "per token, ms\np50 / p99", "pre-\nempted"),
)
_TENANT_COLUMNS = "tenant", "prompt tok/s", "output tok/s", "prompt tokens", "output tokens"
_MAX_TENANTS = _MAX_BATCHES = 12


def watch(files: RuntimeFiles, interval: float, once: bool) -> None:
    console = Console()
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


def _draw(before: Status, now: Status) -> Group:
    has_several = bool(now.memory_budget_bytes)
    earlier = {(row.model, row.priority): row for row in before.priorities}
    table = _table(("model", *_COLUMNS) if has_several else _COLUMNS)
    seconds = now.uptime_seconds - before.uptime_seconds
    for row in now.priorities:
        table.add_row(
            *[Text(printable(row.model.rpartition("/")[2]))] * has_several,
            row.priority,
            str(row.running),
            str(row.waiting),
            *_rates(earlier.get((row.model, row.priority)), row, seconds),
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
    tenants = _draw_tenants(before.tenants, now.tenants, seconds)
    batches = ["", *describe_batches(now.batches[:_MAX_BATCHES])] if now.batches else []
    head = Text(printable(title), style="bold"), Text(cache), Text()
    models = _table(MODEL_COLUMNS)
    for model in now.models:
        models.add_row(*(Text(printable(cell)) for cell in describe_model(model)))
    return Group(
        *head,
        *((models, Text()) if has_several else ()),
        table,
        Text(),
        tenants,
        *map(Text, batches),
    )


def _draw_tenants(before: list[TenantStatus], now: list[TenantStatus], seconds: float) -> Table:
    """Draw the table of tenants, busiest first."""
    earlier = {row.tenant: row for row in before}

    def recent_tokens(row: TenantStatus) -> int:
        then = earlier.get(row.tenant, TenantStatus(row.tenant))
        return row.prompt_tokens + row.generated_tokens - then.prompt_tokens - then.generated_tokens

    table = _table(_TENANT_COLUMNS)
    for row in sorted(now, key=recent_tokens, reverse=True)[:_MAX_TENANTS]:
        totals = f"{row.prompt_tokens:,}", f"{row.generated_tokens:,}"
        rates = _rates(earlier.get(row.tenant), row, seconds)
        table.add_row(Text(printable(row.tenant)), *rates, *totals)
    return table


def _table(titles: tuple[str, ...]) -> Table:
    columns = [Column(title, justify="right", overflow="fold") for title in titles]
    return Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), show_edge=False)


def _rates(before: object, now: object, seconds: float) -> list[str]:
    """Format the prompt and output tokens per second of one priority or one tenant."""
    totals = "prompt_tokens", "generated_tokens"
    counts = [getattr(now, total) - getattr(before, total, 0) for total in totals]
    return [f"{count / seconds:.0f}" if seconds > 0 else "-" for count in counts]


def _milliseconds(latency: Latency | None) -> str:
    if latency is None:
        return "-"
    return f"{1000 * latency.p50_seconds:.0f} / {1000 * latency.p99_seconds:.0f}"
