"""A progress bar for many requests, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 10.0


@contextmanager
def progress_bar(
    total: int | None,
    enabled: bool,
    done: int = 0,
    label: str = "Generating",
    reports_to_files: bool = False,
) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each finished request's number of tokens.

    Without a terminal there is no bar, and with `reports_to_files` a line now and then.
    """
    if not enabled:
        yield lambda tokens: None
        return
    from rich import console, progress

    terminal = console.Console(stderr=True)
    bar = progress.Progress(
        label,
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "{task.fields[rate]:.0f} tok/s",
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=terminal,
        refresh_per_second=2,  # drawing takes the model's cycles
        redirect_stdout=False,
        disable=not (terminal.is_terminal or terminal.is_jupyter),
    )
    task = bar.add_task("", total=total, completed=done, rate=0)
    started = reported = time.monotonic()
    generated = 0

    def advance(tokens: int) -> None:
        nonlocal generated, done, reported
        generated += tokens
        done += 1
        now = time.monotonic()
        rate = generated / (now - started)
        bar.update(task, completed=done, rate=rate)
        if reports_to_files and bar.disable and now - reported >= _SECONDS_BETWEEN_LINES:
            reported = now
            terminal.out(f"Done: {done} of {total or '?'}, at {rate:.0f} tok/s.")

    with bar:
        yield advance
