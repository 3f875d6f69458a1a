"""The `camshaft` command."""

import gc
import logging
from collections import UserDict
from importlib import import_module
from typing import Any

import click

from camshaft import __version__
from camshaft.errors import CamshaftError
from camshaft.frontend.cli.help import FOR_OTHER_COMMANDS
from camshaft.frontend.cli.terminal import printable

# Each module's commands. A command's function has its name, unless that follows a colon.
_MODULES = {
    "talk": "generate chat",
    "daemon": "serve start stop status logs top replace",
    "restart": "restart",
    "run_batch": "run-batch:run_batch",
    "batches": "batches",
    "launch": "launch",
    "models": "pull list:list_models rm ps load unload",
    "check": "check",
}
_GROUPS = {
    "Using a model": "chat generate run-batch",
    "The daemon": "start serve stop restart status top logs batches",
    "Models": "pull list rm ps load unload",
    "GPUs and clusters": "launch replace check",
}


class _LazyCommands(UserDict[str, Any]):
    """Imports only the command that is run. All of them would take a third of a second."""

    def __init__(self) -> None:
        super().__init__()
        for module, commands in _MODULES.items():
            for name, _, function in (each.partition(":") for each in commands.split()):
                self[name] = module, function or name

    def __getitem__(self, name: str) -> Any:
        module, function = self.data[name]
        return getattr(import_module(f"{__name__}.{module}"), function)


class _Commands(click.Group):
    """Reports Camshaft's errors and Ctrl-C without a traceback."""

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _GROUPS.items():
            with formatter.section(title):
                commands = [(name, self.commands[name]) for name in names.split()]
                formatter.write_dl([(name, it.get_short_help_str(100)) for name, it in commands])

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if ours := FOR_OTHER_COMMANDS.get(name):
            raise click.UsageError(f"No such command {name!r}. Try `camshaft {ours}`.", context)
        return super().get_command(context, name)

    def resolve_command(self, context: click.Context, words: list[str]) -> Any:
        if words[0] == "serve":
            _get_a_head_start(context)
        return super().resolve_command(context, words)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except CamshaftError as error:
            raise click.ClickException(printable(str(error))) from None
        except KeyboardInterrupt:
            click.echo(err=True)
            context.exit(130)


def _get_a_head_start(context: click.Context) -> None:
    """Start the engine before `serve` is imported. Its flags seldom ask for another kind."""
    gc.disable()  # until `serve` has done its imports, which make many objects and little garbage
    context.call_on_close(gc.enable)
    from camshaft.frontend.engine.recovery import early_start

    early_start.start_early(workers=1)
    context.call_on_close(early_start.stop_unused)


@click.group(
    cls=_Commands,
    commands=_LazyCommands(),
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
