"""`camshaft run-batch`, which answers a batch file with its own engine or with a daemon."""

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
from camshaft.frontend.apis.keys import Allowance
from camshaft.frontend.batches.command.output_file import OutputFile
from camshaft.frontend.batches.command.runner import Destination, run_lines
from camshaft.frontend.batches.lines import read_lines
from camshaft.frontend.cli.options import (
    AUTO_TOOL_CHOICE,
    ENGINE_OPTIONS,
    KEY_FOR_URL,
    MODEL_FLAG,
    NAME,
    SERVED_MODEL_NAME,
    URL,
    refuse_engine_flags,
    take_given,
)
from camshaft.frontend.cli.terminal import printable
from camshaft.frontend.cli.vllm_syntax import CONFIG_FILE, VllmCommand
from camshaft.frontend.library.loop_thread import LoopThread
from camshaft.frontend.library.progress import progress_bar
from camshaft.frontend.library.session import Session
from camshaft.frontend.remote import protocol
from camshaft.frontend.remote.remote_engine import RemoteEngine
from camshaft.frontend.requests import checks
from camshaft.frontend.service.feeder import window_size

_RESUME = "Run the same command again to resume."
_MAX_CONNECTIONS = 512


@click.command(
    "run-batch",
    cls=VllmCommand,
    params=[
        NAME,
        URL,
        KEY_FOR_URL,
        MODEL_FLAG,
        CONFIG_FILE,
        SERVED_MODEL_NAME,
        AUTO_TOOL_CHOICE,
        *ENGINE_OPTIONS,
    ],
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
@click.option("--retry-errors", is_flag=True, help="Run the lines that have an error record again.")
@click.option("--fail-on-error", is_flag=True, help="Exit with 1 if a line has an error record.")
def run_batch(model: str | None, input_file: str, output_file: str, **flags: Any) -> None:
    """Answer a file in OpenAI's batch format, with MODEL or else the running daemon.

    After an interruption, run it again with the same files to resume.
    """
    model = model or flags["model_flag"]
    if not model:
        refuse_engine_flags(take_given(flags, [SERVED_MODEL_NAME, *ENGINE_OPTIONS]))
    elif flags["url"]:
        raise click.UsageError("Give either MODEL or --url.")
    try:
        with _open_input(input_file) as source, OutputFile(output_file) as results:
            _run(model, source, results, flags)
    except OSError as error:
        raise click.ClickException(f"{error.filename or output_file}: {error.strerror}.") from None
    except EngineDeadError as error:
        raise EngineDeadError(f"{error} {_RESUME}") from None
    except KeyboardInterrupt:
        click.echo(f"\nInterrupted. {_RESUME}", err=True, nl=False)
        raise
    click.echo(f"Lines answered: {results.records - results.errors}.", err=True)
    if results.cut_short:
        click.echo(
            f"Answers cut short by max_tokens or the context: {results.cut_short}.", err=True
        )
    if results.errors:
        failed = f"Lines with an error record: {results.errors}. The first: {results.first_error}"
        click.echo(printable(failed), err=True)
        if flags["fail_on_error"]:
            sys.exit(1)


def _open_input(path: str) -> io.BufferedReader:
    return open(sys.stdin.fileno(), "rb", closefd=False) if path == "-" else Path(path).open("rb")


def _run(
    model: str | None, source: io.BufferedReader, output: OutputFile, flags: dict[str, Any]
) -> None:
    total = None
    if source.seekable():
        start = source.tell()
        total = sum(1 for _ in read_lines(source))
        if flags["retry_errors"]:
            source.seek(start)
            with contextlib.closing(read_lines(source)) as lines:
                output.take_back_errors(lines)
        source.seek(start)
    elif flags["retry_errors"]:
        raise click.UsageError("--retry-errors reads the input twice, so it can't be a pipe.")
    lines = read_lines(source)
    output.skip_done(lines)
    if output.records:
        click.echo(f"Lines done earlier: {output.records}.", err=True)
    if first := next(lines, None):
        to_daemon = _over_http if flags["url"] else _through_daemon
        with (
            _embedded(model, flags) if model else to_daemon(flags) as destination,
            progress_bar(total, True, output.records, reports_to_files=True) as advance,
        ):
            rest = itertools.chain([first], lines)
            run_lines(rest, output, destination, advance, flags["retry_errors"])


@contextlib.contextmanager
def _embedded(model: str, flags: dict[str, Any]) -> Iterator[Destination]:
    from camshaft.frontend.apis.api import Api, Caller
    from camshaft.frontend.engine.engines import Engines

    config = build_config({"model": model, **take_given(flags, ENGINE_OPTIONS)})
    engines = Engines(config, flags["served_model_names"])
    api = Api(engines)
    allowance = Allowance(flags["priority"])

    async def answer(route: str, body: bytes, name: str) -> tuple[int, bytes]:
        return await api.answer(route, body, Caller(allowance=allowance, batch_line=name))

    with contextlib.closing(Session(lambda: engines.load(keeps_metrics=False))) as session:
        yield Destination(session.loop, answer, window_size(session.service.info))


@contextlib.contextmanager
def _through_daemon(flags: dict[str, Any]) -> Iterator[Destination]:
    session = Session(lambda: RemoteEngine.connect(flags["name"]))
    assert isinstance(session.service, RemoteEngine)
    ask = session.service.connection.ask

    async def answer(route: str, body: bytes, name: str) -> tuple[int, bytes]:
        fields = route, body, flags["priority"], name
        reply = await ask(protocol.AskApi, *fields, answer=protocol.ApiAnswer)
        return reply.status, reply.body

    with contextlib.closing(session):
        yield Destination(session.loop, answer, window_size(session.service.info))


@contextlib.contextmanager
def _over_http(flags: dict[str, Any]) -> Iterator[Destination]:
    from camshaft.frontend.batches.command.over_http import HttpDaemon

    daemon = HttpDaemon(flags["url"], flags["api_key"], flags["priority"])
    connections = min(2 * daemon.count_slots(), _MAX_CONNECTIONS)
    with contextlib.closing(LoopThread()) as loop:
        yield Destination(loop, daemon.answer, connections)
