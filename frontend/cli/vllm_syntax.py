"""Lets a command take a command line that was written for `vllm serve`.

Click can't parse three things that vLLM allows, so they are rewritten before it sees them:

    --config settings.yaml                  as a flag for each key of the file
    --speculative-config.method ngram       as one flag that holds a JSON object
    --served-model-name one two             as the flag, repeated
"""

import contextlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import click

from camshaft.errors import ConfigError
from camshaft.frontend.cli.help import Command
from camshaft.vllm_names import Missing, accept_or_refuse, by_name

_TAKE_SEVERAL_VALUES = (
    "--served-model-name",
    "--api-key",
    "--allowed-origins",
    "--lora-modules",
    "--allowed-media-domains",
)
_SHORT_FLAGS = {
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "enable_expert_parallel": "-ep",
    "compilation_config": "-cc",
    "optimization_level": "-O",
    "api_server_count": "-asc",
}

CONFIG_FILE = click.Option(
    ["--config"],
    metavar="FILE",
    expose_value=False,
    help="A YAML file of flags and their values. Flags on the command line win.",
)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def missing_options(table: list[Missing]) -> list[click.Parameter]:
    """Make hidden flags for vLLM's options that Camshaft lacks.

    Each logs that it has no effect, or is refused with what to use instead.
    """
    return [_missing_option(name, missing) for name, missing in by_name(table).items()]


def _missing_option(name: str, missing: Missing) -> click.Option:
    flag = flag_of(name)

    def check(context: click.Context, option: click.Parameter, value: Any) -> None:
        for each in value if isinstance(value, tuple) else [value]:
            accept_or_refuse(flag, json_or_text(each), missing, ConfigError)

    spellings = [f"{flag}/--no-{flag[2:]}" if missing.are_switches else flag]
    spellings += [_SHORT_FLAGS[name]] if name in _SHORT_FLAGS else []
    how: dict[str, Any] = {"default": None} if missing.are_switches else {"multiple": True}
    return click.Option(spellings, hidden=True, expose_value=False, callback=check, **how)


@dataclass
class _Flag:
    """One flag as it was typed."""

    name: str
    values: list[str]
    following: list[str] = field(default_factory=list)  # the words up to the next flag


class VllmCommand(Command):
    """A command that rewrites vLLM's syntax into click's before it parses its arguments."""

    @cached_property
    def _options(self) -> dict[str, click.Option]:
        return self.options_by_spelling()

    def merge(self, old: list[str], new: list[str], without: tuple[str, ...] = ()) -> list[str]:
        """Make one command line of two. The new one's arguments and flags replace the old one's."""

        def split(words: list[str]) -> tuple[list[str], list[_Flag]]:
            end = words.index("--") if "--" in words else len(words)
            leading, flags = self._split(words[:end])
            leading += words[end + 1 :]
            return leading + self._take_arguments(flags, has_model=bool(leading)), flags

        old_arguments, old_flags = split(old)
        new_arguments, new_flags = split(new)
        replaced = {self._options.get(flag.name) for flag in new_flags} - {None}
        kept = [f for f in old_flags if self._options.get(f.name.partition(".")[0]) not in replaced]
        flags = [flag for flag in kept + new_flags if flag.name not in without]
        arguments = new_arguments or old_arguments
        return [*(word for flag in flags for word in _to_words(flag)), "--", *arguments]

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        context.params["words"] = list(words)  # a daemon keeps them for `camshaft restart`
        end = words.index("--") if "--" in words else len(words)
        leading, flags = self._split(words[:end])
        flags = _join_dotted(self._with_config_files(flags))
        arguments = leading + self._take_arguments(
            flags, has_model=bool(leading + words[end + 1 :])
        )
        rewritten = [word for flag in flags for word in _to_words(flag)]
        return super().parse_args(context, [*arguments, *rewritten, *words[end:]])

    def _split(self, words: list[str]) -> tuple[list[str], list[_Flag]]:
        """Split a command line into the words before the first flag, and the flags."""
        leading: list[str] = []
        flags: list[_Flag] = []
        rest = iter(words)
        for word in rest:
            if not word.startswith("-") or word == "-":
                (flags[-1].following if flags else leading).append(word)
                continue
            typed, has_value, value = word.partition("=")
            name, dot, keys = typed.partition(".")
            option = self._options.get(name := name.replace("_", "-"))
            if not option or (option.is_flag and has_value):  # for click to read, or to refuse
                flags.append(_Flag(word, []))
                continue
            values = [value] if has_value else []
            count = 0 if option.is_flag else option.nargs - len(values)
            values += [word for _, word in zip(range(count), rest, strict=False)]
            flags.append(_Flag(name + dot + keys, values))
        return leading, flags

    def _with_config_files(self, flags: list[_Flag]) -> list[_Flag]:
        """Put the flags of each --config file first, except those on the command line too."""
        typed = [self._options.get(flag.name) for flag in flags]
        from_files = [
            each
            for flag in flags
            if flag.name == "--config" and flag.values and flag.name in self._options
            for each in self._read_config(flag.values[0])
            if self._options[each.name] not in typed
        ]
        return from_files + flags

    def _read_config(self, path: str) -> list[_Flag]:
        import yaml

        try:
            settings = yaml.safe_load(Path(path).expanduser().read_bytes()) or {}
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise click.UsageError(f"Can't read --config {path}: {error}") from None
        if not isinstance(settings, dict):
            raise click.UsageError(f"{path} must hold lines such as `max-model-len: 4096`.")
        flags = []
        for key, value in settings.items():
            name = flag_of(str(key))
            if not (option := self._options.get(name)):
                raise click.UsageError(f"{path} sets {key!r}, which is not a flag of this command.")
            if option.is_flag and value is not None:
                if not isinstance(value, bool):
                    raise click.UsageError(f"{key} in {path} must be true or false.")
                opposite = option.secondary_opts if name in option.opts else option.opts
                flags += [_Flag(spelling, []) for spelling in ([name] if value else opposite[:1])]
            elif value is not None:
                is_repeated = option.multiple and isinstance(value, list)
                for each in value if is_repeated else [value]:
                    values = each if option.nargs > 1 and isinstance(each, list) else [each]
                    flags.append(_Flag(name, list(map(_as_word, values))))
        return flags

    def _take_arguments(self, flags: list[_Flag], has_model: bool) -> list[str]:
        """Remove and return the words that belong to no flag.

        In `--served-model-name one MODEL`, the last word is the model, if no other word is.
        """
        arguments: list[str] = []
        lists: list[list[str]] = []
        for flag in flags:
            if flag.name not in _TAKE_SEVERAL_VALUES:
                arguments += flag.following
                flag.following = []
            elif flag.following:
                lists.append(flag.following)
        if lists and not (has_model or arguments or any(flag.name == "--model" for flag in flags)):
            arguments.append(lists[-1].pop())
        return arguments


def _join_dotted(flags: list[_Flag]) -> list[_Flag]:
    """Fold each `--name.key value` into the JSON object of its `--name`."""
    joined: list[_Flag] = []
    latest: dict[str, _Flag] = {}
    for flag in flags:
        name, *keys = flag.name.split(".")
        if not keys or not flag.values:
            joined.append(flag)
            latest[flag.name] = flag
            continue
        if name not in latest:
            joined.append(latest.setdefault(name, _Flag(name, ["{}"])))
        whole = place = json_or_text(latest[name].values[0])
        for key in keys[:-1]:
            place = place.setdefault(key, {}) if isinstance(place, dict) else None
        if not isinstance(place, dict):
            raise click.UsageError(f"{flag.name} sets a part of something that isn't an object.")
        place[keys[-1]] = json_or_text(flag.values[0])
        latest[name].values = [json.dumps(whole)]
        latest[name].following += flag.following
    return joined


def _to_words(flag: _Flag) -> list[str]:
    return [flag.name, *flag.values, *(w for value in flag.following for w in (flag.name, value))]


def _as_word(value: Any) -> str:
    is_plain = not isinstance(value, dict | list | bool)
    return str(value) if is_plain else json.dumps(value, default=str)


def json_or_text(word: Any) -> Any:
    if isinstance(word, str):
        with contextlib.suppress(ValueError):
            return json.loads(word)
    return word
