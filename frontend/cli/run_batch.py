"""`camshaft run-batch`."""

import contextlib
import io
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from camshaft.config import BULK_PRIORITY, build_config
from camshaft.errors import EngineDeadError
from camshaft.frontend.apis.priorities import Allowance
from camshaft.frontend.batches.lines import read_lines
from camshaft.frontend.batches.results import ResultFile
from camshaft.frontend.batches.runner import Answer, run_lines
from camshaft.frontend.cli.options import (
    AUTO_TOOL_CHOICE,
    MODEL_FLAG,
    NAME,
    SERVED_MODEL_NAME,
    engine_options,
    refuse_engine_flags,
    take_given,
)
from camshaft.frontend.cli.terminal import printable
from camshaft.frontend.cli.vllm_syntax import CONFIG_FILE, VllmCommand
from camshaft.frontend.library.progress import progress_bar
from camshaft.frontend.library.session import Session
from camshaft.frontend.remote import protocol
from camshaft.frontend.remote.remote_engine import RemoteEngine
from camshaft.frontend.requests import checks

_ENGINE = engine_options()
_RESUME = "Run the same command again to resume."


@click.command(
    "run-batch",
    cls=VllmCommand,
    params=[NAME, MODEL_FLAG, CONFIG_FILE, SERVED_MODEL_NAME, AUTO_TOOL_CHOICE, *_ENGINE],
)
@click.argument("model", required=False)
@click.option("-i", "--input-file", required=True, help="Requests, one to a line. - for stdin.")
@click.option("-o", "--output-file", required=True, help="Results, one to a line. - for stdout.")
@click.option(
    "--priority",
    type=click.IntRange(*checks.INT32),
    default=BULK_PRIORITY,
    show_default=True,
    help="For lines that set none.",
)
def run_batch(model: str | None, input_file: str, output_file: str, **flags: Any) -> None:
    """Answer a file in OpenAI's batch format, with MODEL or else the running daemon.

    After an interruption, run it again with the same files to resume.
    """
    model = model or flags["model_flag"]
    if not model:
        refuse_engine_flags(take_given(flags, [SERVED_MODEL_NAME, *_ENGINE]))
    try:
        with (
            _open_input(input_file) as source,
            contextlib.closing(ResultFile(output_file)) as results,
        ):
            _run(model, source, results, flags)
    except OSError as error:
        raise click.ClickException(f"{error.filename or output_file}: {error.strerror}.") from None
    except EngineDeadError as error:
        raise EngineDeadError(f"{error} {_RESUME}") from None
    except KeyboardInterrupt:
        click.echo(f"\nInterrupted. {_RESUME}", err=True, nl=False)
        raise
    click.echo(f"Lines answered: {results.records - results.errors}.", err=True)
    if results.errors:
        failed = f"Lines with an error record: {results.errors}. The first: {results.first_error}"
        click.echo(printable(failed), err=True)


def _open_input(path: str) -> io.BufferedReader:
    return open(sys.stdin.fileno(), "rb", closefd=False) if path == "-" else Path(path).open("rb")


def _run(
    model: str | None, source: io.BufferedReader, results: ResultFile, flags: dict[str, Any]
) -> None:
    total = None
    if source.seekable():
        start, total = source.tell(), sum(1 for _ in read_lines(source))
        source.seek(start)
    lines = read_lines(source)
    results.skip_done(lines)
    if results.records:
        click.echo(f"Lines done earlier: {results.records}.", err=True)
    if first := next(lines, None):
        engine = _embedded(model, flags) if model else _through_daemon(flags)
        with engine as (session, answer), progress_bar(total, True, results.records) as advance:
            run_lines(itertools.chain([first], lines), results, session, answer, advance)


@contextlib.contextmanager
def _embedded(model: str, flags: dict[str, Any]) -> Iterator[tuple[Session, Answer]]:
    from camshaft.frontend.apis.api import Api
    from camshaft.frontend.engine.local_engine import LocalEngine

    config = build_config({"model": model, **take_given(flags, _ENGINE)})
    with contextlib.closing(Session(lambda: LocalEngine.open(config))) as session:
        assert isinstance(session.service, LocalEngine)
        api = Api(session.service, flags["served_model_names"])
        yield session, lambda route, body: api.answer(route, body, Allowance(flags["priority"]))


@contextlib.contextmanager
def _through_daemon(flags: dict[str, Any]) -> Iterator[tuple[Session, Answer]]:
    session = Session(lambda: RemoteEngine.connect(flags["name"]))
    assert isinstance(session.service, RemoteEngine)
    ask = session.service.connection.ask

    async def answer(route: str, body: bytes) -> tuple[int, bytes]:
        fields = route, body, flags["priority"]
        reply = await ask(protocol.AskApi, *fields, answer=protocol.ApiAnswer)
        return reply.status, reply.body

    with contextlib.closing(session):
        yield session, answer
