"""Reads which models a daemon serves, from its MODEL arguments and a config file's `models`."""

from collections import Counter
from typing import Any

import click

from camshaft.config import build_config
from camshaft.frontend.cli.options import SIZES, read_limit, read_size
from camshaft.frontend.cli.vllm_syntax import flag_of, json_or_text
from camshaft.frontend.service.hosting import DEFAULT_KEEP_ALIVE, Hosting, NamedModel

# These describe one model's files, so they can't be meant for all.
_FOR_ONE_MODEL = (
    *("tokenizer", "revision", "tokenizer_revision", "hf_overrides", "runner", "convert"),
    *("chat_template", "served_model_names", "lora_modules", "mmproj"),
)

HOSTING_OPTIONS = [
    click.Option(
        ["--models"],
        type=json_or_text,
        multiple=True,
        metavar="JSON",
        help="A model with settings of its own. It is meant for --config: see docs/several.md.",
    ),
    click.Option(
        ["--max-memory-bytes"],
        type=read_limit,
        metavar="SIZE",
        help="The memory for all models together. Default: 80% of what is free at the start.",
    ),
    click.Option(
        ["--max-loaded-models"], type=click.IntRange(1), help="The most models loaded at once."
    ),
    click.Option(
        ["--keep-alive"],
        type=click.FloatRange(max=1e9),
        help="The idle seconds before a model is unloaded. -1: never, which is the default for a "
        f"MODEL. Pulled models: {DEFAULT_KEEP_ALIVE:g}.",
    ),
    click.Option(
        ["--allow-pull"],
        is_flag=True,
        help="Let HTTP clients pull models from the hub and remove them. Only without a MODEL.",
    ),
]


def read_hosting(
    models: list[str], flags: dict[str, Any], defaults: dict[str, Any], given: dict[str, Any]
) -> Hosting | None:
    """Returns None for one plain MODEL. `given` has the engine's settings that flags have set."""
    limits = {name: flags[name] for name in ("max_memory_bytes", "max_loaded_models", "keep_alive")}
    if limits["max_memory_bytes"] == 0:
        raise click.UsageError("--max-memory-bytes must be above 0. For the default, leave it out.")
    entries = [{"model": model} for model in models] + list(flags["models"])
    if flags["allow_pull"] and entries:
        raise click.UsageError("--allow-pull is for a daemon without a MODEL.")
    if len(models) == len(entries) == 1 and set(limits.values()) == {None}:
        return None
    if len(entries) != 1:
        for name in _FOR_ONE_MODEL:
            if name in given or flags.get(name):
                flag = flag_of(name).replace("model-names", "model-name")
                raise click.UsageError(
                    f"{flag} describes one model. Put it in that model's entry under `models` in a "
                    "--config file."
                )
    named = [_read_entry(entry, flags, defaults | given, list(given)) for entry in entries]
    for name, count in Counter(name for each in named for name in {*each.names}).items():
        if count > 1:
            raise click.UsageError(f"Two models have the name {name}. Set served-model-name.")
    return Hosting(named, list(given), **limits, allow_pull=flags["allow_pull"])


def _read_entry(
    entry: Any, flags: dict[str, Any], common: dict[str, Any], shared: list[str]
) -> NamedModel:
    if isinstance(entry, str):
        entry = {"model": entry}
    if not isinstance(entry, dict) or not isinstance(entry.get("model"), str):
        raise click.UsageError("Each entry of `models` needs a line such as `model: owner/name`.")
    own = {key.replace("-", "_"): value for key, value in entry.items() if value is not None}
    names = own.pop("served_model_name", None) or list(flags["served_model_names"]) or own["model"]
    names = names if isinstance(names, list) else [names]
    keep_alive = own.pop("keep_alive", flags["keep_alive"])
    if not all(isinstance(name, str) and name for name in names):
        raise click.UsageError(f"served-model-name of {own['model']} must be one or more names.")
    if not isinstance(keep_alive, int | float | None):
        raise click.UsageError(f"keep-alive of {own['model']} must be a number of seconds.")
    for name in own.keys() & SIZES:
        try:
            own[name] = read_size(str(own[name]))
        except ValueError as error:
            raise click.UsageError(f"{flag_of(name)} of {own['model']}: {error}") from None
    only_shared = [name for name in shared if name not in own]
    return NamedModel(build_config(common | own), names, only_shared, keep_alive)
