"""The `camshaft` command."""

import logging
from typing import Any

import click

from camshaft import __version__
from camshaft.errors import CamshaftError
from camshaft.frontend.cli.batches import batches
from camshaft.frontend.cli.check import check
from camshaft.frontend.cli.daemon import logs, serve, start, status, stop, top
from camshaft.frontend.cli.launch import launch
from camshaft.frontend.cli.models import list_models, load, ps, pull, rm, unload
from camshaft.frontend.cli.run_batch import run_batch
from camshaft.frontend.cli.talk import chat, generate
from camshaft.frontend.cli.terminal import printable


class _Commands(click.Group):
    """Reports Camshaft's errors and Ctrl-C without a traceback."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except CamshaftError as error:
            raise click.ClickException(printable(str(error))) from None
        except KeyboardInterrupt:
            click.echo(err=True)
            context.exit(130)


@click.group(
    cls=_Commands,
    commands=[
        *(generate, chat, serve, start, stop, status, logs, top, run_batch, batches, launch),
        *(pull, list_models, rm, ps, load, unload, check),
    ],
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        # vLLM takes --max_model_len too
        "token_normalize_func": lambda word: word.replace("_", "-"),
    },
)
@click.version_option(__version__, prog_name="camshaft")
def main() -> None:
    """An LLM inference engine for interactive and bulk work on the same hardware."""
    logging.basicConfig(format="%(message)s")
