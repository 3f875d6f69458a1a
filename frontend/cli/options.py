"""Command-line flags. Those for the engine derive from `EngineConfig`."""

import json
from collections.abc import Callable
from typing import Any

import click
import msgspec

from camshaft.config import EngineConfig

_TYPES = {"string": click.STRING, "integer": click.INT, "number": click.FLOAT}

NAME = click.Option(
    ["--name"], default="default", show_default=True, help="Tells several daemons apart."
)
SERVED_MODEL_NAME = click.Option(
    ["--served-model-name", "served_model_names"],
    multiple=True,
    help="The name that requests use for the model. May be repeated. Default: MODEL.",
)


def engine_options() -> list[click.Parameter]:
    schema = msgspec.json.schema(EngineConfig)["$defs"]["EngineConfig"]["properties"]
    return [_option(name, field) for name, field in schema.items() if name != "model"]


def _option(name: str, field: dict[str, Any]) -> click.Option:
    """No flag has a default of its own, so the engine sees only those that were given."""
    flag, kind = "--" + name.replace("_", "-"), field.get("anyOf", [field])[0]
    text = field["description"].replace("`", "")
    if field["default"] is not None:
        text += f"  [default: {field['default']}]"
    if kind.get("type") == "boolean":
        return click.Option([f"{flag}/--no-{flag[2:]}"], default=None, help=text)
    if "$ref" in kind or "$ref" in field.get("anyOf", [kind])[-1]:
        return click.Option([flag], type=json.loads, metavar="JSON", help=text)
    value_type = click.Choice(kind["enum"]) if "enum" in kind else _TYPES[kind["type"]]
    flags = [flag, "-tp"] if name == "tensor_parallel_size" else [flag]
    return click.Option(flags, type=value_type, help=text)


def sampling_options() -> list[click.Parameter]:
    def option(flag: str, kind: Callable[[str], Any], text: str, **more: Any) -> click.Option:
        return click.Option([flag], type=kind, help=text, **more)

    return [
        option("--max-tokens", int, "The most tokens in an answer. Default: as many as fit."),
        option("--temperature", float, "0 is greedy. Default: the model's, or 1."),
        option("--top-p", float, "Sample from the likeliest tokens that add up to this."),
        option("--top-k", int, "Sample from this many likeliest tokens."),
        option("--min-p", float, "Leave out tokens this much less likely than the likeliest."),
        option("--repetition-penalty", float, "Above 1, makes tokens already seen less likely."),
        option("--stop", str, "End the answer at this text. May be repeated.", multiple=True),
    ]


def take_given(values: dict[str, Any], options: list[click.Parameter]) -> dict[str, Any]:
    given = {option.name: values[option.name] for option in options if option.name}
    return {name: value for name, value in given.items() if value not in (None, ())}


def refuse_engine_flags(given: dict[str, Any]) -> None:
    """For a command that will use the daemon."""
    for name in given:
        flag = "--" + name.replace("_", "-").replace("model-names", "model-name")
        raise click.UsageError(f"{flag} needs a MODEL: the running daemon has its own settings.")


TOOL_OPTIONS: list[click.Parameter] = [
    click.Option(
        ["--enable-auto-tool-choice"],
        is_flag=True,
        default=None,
        help="Let the model decide whether to call a tool. Needs --tool-call-parser.",
    ),
    click.Option(
        ["--tool-call-parser"],
        type=click.Choice(["hermes", "llama3_json"]),  # importing them would slow every command
        help="The form in which the model writes its calls.",
    ),
]


def read_tool_call_parser(flags: dict[str, Any]) -> str | None:
    if bool(flags["enable_auto_tool_choice"]) != bool(flags["tool_call_parser"]):
        raise click.UsageError("--enable-auto-tool-choice and --tool-call-parser go together.")
    parser: str | None = flags["tool_call_parser"]
    return parser
