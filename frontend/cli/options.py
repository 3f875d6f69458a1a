"""The flags that several commands share. The engine's are generated from `EngineConfig`."""

import json
import re
from decimal import Decimal
from typing import Any

import click
import msgspec

from camshaft.config import EngineConfig
from camshaft.frontend.cli.help import without_markdown
from camshaft.frontend.cli.vllm_syntax import flag_of, missing_options
from camshaft.vllm_names import ENGINE_SETTINGS, SPECULATION_SHORTHANDS

_TYPES = {"string": click.STRING, "integer": click.INT, "number": click.FLOAT}
SIZES = (
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_scheduled_tokens",
    "kv_cache_memory_bytes",
    "kv_disk_bytes",
)
_OTHER_SPELLINGS = {
    "tensor_parallel_size": ["-tp"],
    "quantization": ["-q"],
    "speculative_config": ["-sc"],
    "gpu_memory_utilization": ["--device-memory-utilization"],
}

KEY_VARIABLES = ["CAMSHAFT_API_KEY", "VLLM_API_KEY"]
NAME = click.Option(
    ["--name"], default="default", show_default=True, help="Tells several daemons apart."
)
URL = click.Option(["--url"], help="A daemon on another machine, such as http://host:8000.")
KEY_FOR_URL = click.Option(["--api-key"], envvar=KEY_VARIABLES, show_envvar=True, help="For --url.")
MODEL_FLAG = click.Option(["--model", "model_flag"], hidden=True)  # as vLLM also spells MODEL
SERVED_MODEL_NAME = click.Option(
    ["--served-model-name", "served_model_names"],
    multiple=True,
    help="One or more names that requests may use for the model. Default: MODEL.",
)
AUTO_TOOL_CHOICE = click.Option(
    ["--enable-auto-tool-choice"],
    is_flag=True,
    default=None,
    hidden=True,  # accepted for vLLM's sake: it is always on
)


def _option(name: str, field: dict[str, Any]) -> click.Option:
    """Make a setting's flag from its JSON schema.

    The flag has no default of its own, so that the engine sees only the settings that were given.
    """
    flag = flag_of(name)
    kinds = field.get("anyOf", [field])
    spellings = [flag, *_OTHER_SPELLINGS.get(name, ()), name]
    text = without_markdown(field["description"])
    if field["default"] is not None:
        text += f"  [default: {field['default']}]"
    if kinds[0].get("type") == "boolean":
        return click.Option([f"{flag}/--no-{flag[2:]}"], default=None, help=text)
    if any("$ref" in kind or kind.get("type") == "object" for kind in kinds):
        return click.Option(spellings, type=json.loads, metavar="JSON", help=text)
    if kinds[0].get("type") == "array":
        return click.Option(spellings, multiple=True, help=text)
    if name in SIZES:
        return click.Option(spellings, type=read_size, metavar="SIZE", help=text)
    value_type = click.Choice(kinds[0]["enum"]) if "enum" in kinds[0] else _TYPES[kinds[0]["type"]]
    return click.Option(spellings, type=value_type, help=text)


def read_size(text: str) -> int:
    """Parse a size as vLLM does: 2k is 2,000, 2K is 2,048, likewise m, g and t. `auto` is -1."""
    if text.lower() == "auto":
        return -1
    if match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kmgt])", text):
        return int(Decimal(match[1]) * 1000 ** ("kmgt".index(match[2]) + 1))
    if match := re.fullmatch(r"([0-9]+)([KMGT])", text):
        return int(match[1]) << 10 * ("KMGT".index(match[2]) + 1)
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a size such as 4096, 25.6k or 200M.") from None


def read_limit(text: str) -> int:
    if not 0 <= (size := read_size(text)) < 2**63:
        raise ValueError(f"{text!r} is not a size such as 500M or 2G.")
    return size


_SCHEMA = msgspec.json.schema(EngineConfig)["$defs"]["EngineConfig"]["properties"]
ENGINE_OPTIONS = [
    *(_option(name, field) for name, field in _SCHEMA.items() if name != "model"),
    *(
        click.Option([flag_of(name)], type=int if name == "spec_tokens" else str, hidden=True)
        for name in SPECULATION_SHORTHANDS
    ),
    *missing_options(ENGINE_SETTINGS),
]


def take_given(values: dict[str, Any], options: list[click.Parameter]) -> dict[str, Any]:
    """Return the values of those `options` that the user set."""
    given = {option.name: values.get(option.name) for option in options if option.name}
    return {name: value for name, value in given.items() if value not in (None, ())}


def refuse_engine_flags(given: dict[str, Any]) -> None:
    """Refuse engine flags in a command that will use the daemon, where they would do nothing."""
    for name in given:
        flag = flag_of(name).replace("model-names", "model-name")
        raise click.UsageError(f"{flag} needs a MODEL: the running daemon has its own settings.")
