"""A progress bar for many requests, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(
    total: int | None, enabled: bool, done: int = 0, label: str = "Generating"
) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each finished request's number of tokens."""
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
    started = time.monotonic()
    generated = 0

    def advance(tokens: int) -> None:
        nonlocal generated
        generated += tokens
        bar.update(task, advance=1, rate=generated / (time.monotonic() - started))

    with bar:
        yield advance
