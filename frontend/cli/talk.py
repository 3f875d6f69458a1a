"""`camshaft generate` and `camshaft chat`, which stream answers to the terminal."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click

from camshaft.errors import InvalidRequestError
from camshaft.frontend.cli.help import Command
from camshaft.frontend.cli.options import (
    ENGINE_OPTIONS,
    KEY_FOR_URL,
    NAME,
    URL,
    refuse_engine_flags,
    take_given,
)
from camshaft.frontend.cli.terminal import printable
from camshaft.frontend.images.sources import MAX_IMAGE_BYTES
from camshaft.frontend.llm import LLM
from camshaft.frontend.sampling_params import SamplingParams

_SAMPLING: list[click.Parameter] = [
    click.Option(
        ["--max-tokens"],
        type=int,
        help="The most tokens in an answer. Default: the model's, or all that fit.",
    ),
    click.Option(["--temperature"], type=float, help="0 is greedy. Default: the model's, or 1."),
    click.Option(
        ["--top-p"], type=float, help="Sample from the likeliest tokens that add up to this."
    ),
    click.Option(["--top-k"], type=int, help="Sample from this many likeliest tokens."),
    click.Option(
        ["--min-p"], type=float, help="Leave out tokens this much less likely than the likeliest."
    ),
    click.Option(
        ["--repetition-penalty"], type=float, help="Above 1, makes tokens already seen less likely."
    ),
    click.Option(["--stop"], multiple=True, help="End the answer at this text. May be repeated."),
]
_SHARED: list[click.Parameter] = [
    click.Option(["--system"], help="A system message."),
    click.Option(
        ["--image", "images"],
        type=click.Path(exists=True, dir_okay=False),
        multiple=True,
        help="An image's file, for a vision model. May be repeated.",
    ),
    click.Option(["--priority"], type=int, help="Lower is served sooner. Default: 0."),
    NAME,
    click.Option(
        ["--use"], metavar="MODEL", help="One of the daemon's models. Default: the first."
    ),
    URL,
    KEY_FOR_URL,
    *_SAMPLING,
    *ENGINE_OPTIONS,
]
# A GGUF file, or a name on the hub. Those have a digit or a dash, as "and/or" has not.
_LIKE_A_MODEL = re.compile(r"\S+\.gguf|(hf\.co/)?[a-z][\w.-]*/[a-z][\w.]*[\d-][\w.:-]*", re.I)
_OTHER_TASKS = {
    "embed": ("an embedding model", "/v1/embeddings"),
    "score": ("a reranker", "/v1/rerank"),
}


class _Model(NamedTuple):
    has_chat_template: bool
    # Yields the answer to a chat or to a plain prompt: pieces of text, each with a finish reason.
    stream: Callable[[Any], Iterator[tuple[str, str | None]]]
    limit: str | None  # what cuts an answer short, unless the user has set that


@click.command(cls=Command, params=list(_SHARED))
@click.argument("words", nargs=-1, metavar="[MODEL] PROMPT")
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
def generate(words: tuple[str, ...], raw: bool, system: str | None, **flags: Any) -> None:
    """Stream an answer to PROMPT, from MODEL or else the running daemon.

    A PROMPT of - is read from standard input.
    """
    if not 1 <= len(words) <= 2:
        raise click.UsageError("Give one PROMPT, in quotes, with or without a MODEL before it.")
    model, prompt = words if len(words) == 2 else (None, words[0])
    if not (model and _is_like_a_model(model)) and _is_like_a_model(prompt):
        raise click.UsageError(
            f"{printable(prompt)} looks like a model. Give MODEL and then PROMPT, or use `camshaft "
            "chat MODEL`. If it is your prompt, send it on standard input, with a PROMPT of -."
        )
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, so it can't go with --raw.")
    if prompt == "-":
        prompt = _read_standard_input()
    if not prompt:
        raise click.UsageError("PROMPT is empty.")
    images = list(map(_read_image, flags["images"]))
    with _open_model(model, flags) as opened:
        as_chat = system is not None or (opened.has_chat_template and not raw)
        messages = [*_system_messages(system), _question(prompt, images)]
        plain = {"prompt": prompt, "multi_modal_data": {"image": images}}
        _print_answer(opened, messages if as_chat else plain, [])


@click.command(cls=Command, params=list(_SHARED))
@click.argument("model", required=False)
def chat(model: str | None, system: str | None, **flags: Any) -> None:
    """Talk with MODEL, or else the running daemon.

    Ctrl-C cuts an answer short, /image FILE adds one to your next message, /clear starts afresh,
    and /exit or Ctrl-D ends.
    """
    images = list(map(_read_image, flags["images"]))
    with _open_model(model, flags) as opened:
        if not opened.has_chat_template:
            raise click.ClickException(
                "This model has no chat template. Give --chat-template, or use `camshaft generate`."
            )
        messages = _system_messages(system)
        for line in _read_turns():
            if line == "/clear":
                messages = _system_messages(system)
                images = []
                continue
            if line.startswith("/image "):
                try:
                    images.append(_read_image(line.removeprefix("/image ").strip(" '\"")))
                except click.FileError as error:
                    click.echo(printable(error.format_message()), err=True)
                continue
            question = _question(line, images)
            images = []
            pieces: list[str] = []
            try:
                _print_answer(opened, [*messages, question], pieces)
            except KeyboardInterrupt:
                click.echo()
            except InvalidRequestError as error:
                click.echo(f"{printable(str(error))} /clear starts afresh.", err=True)
                continue
            messages += [question, {"role": "assistant", "content": "".join(pieces)}]


@contextlib.contextmanager
def _open_model(model: str | None, flags: dict[str, Any]) -> Iterator[_Model]:
    sampling = {"seed": flags["seed"], **take_given(flags, _SAMPLING)}
    SamplingParams(**sampling)  # a bad value shouldn't wait for the model to load
    if model is None:
        refuse_engine_flags(take_given(flags | {"seed": None}, ENGINE_OPTIONS))
    elif flags["use"] or flags["url"]:
        raise click.UsageError("Give either MODEL, or --use and --url for a daemon's.")
    elif " " in model and not Path(model).expanduser().exists():
        raise click.UsageError(
            "MODEL looks like a prompt. Use `camshaft generate [MODEL] PROMPT`, in that order."
        )
    if flags["url"]:
        from camshaft.frontend.cli.talk_over_http import stream_answer

        fields = sampling | {"model": flags["use"], "priority": flags["priority"]}
        limit = None if flags["max_tokens"] else "The server's limit on tokens"
        yield _Model(True, partial(stream_answer, flags["url"], flags["api_key"], fields), limit)
        return
    settings = take_given(flags, ENGINE_OPTIONS)
    connect = partial(LLM.connect, flags["name"], model=flags["use"])
    with connect() if model is None else LLM(model, **settings) as llm:
        info = llm._session.service.info
        if info.task != "generate":
            kind, route = _OTHER_TASKS[info.task]
            raise click.ClickException(
                f"{printable(info.model)} is {kind}, so it writes no text. Choose another model, "
                f"or serve this one with `camshaft start`, and use {route}."
            )
        defaults: dict[str, Any] = {"max_tokens": None, **info.sampling_defaults}
        params = SamplingParams(**defaults | sampling)

        def stream(prompt: Any) -> Iterator[tuple[str, str | None]]:
            for delta in llm.stream(prompt, params, priority=flags["priority"] or 0):
                yield delta.outputs[0].text, delta.outputs[0].finish_reason

        limit = f"The context limit of {llm.max_model_len} tokens"
        yield _Model(llm.has_chat_template, stream, limit if params.max_tokens is None else None)


def _is_like_a_model(word: str) -> bool:
    if not re.fullmatch(r"[!-~]{1,255}", word):
        return False
    return bool(_LIKE_A_MODEL.fullmatch(word)) or os.access(f"{word}/config.json", os.F_OK)


def _read_image(name: str) -> bytes:
    try:
        with Path(name).expanduser().open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)  # enough to be refused
    except OSError as error:
        raise click.FileError(name, error.strerror) from None


def _question(text: str, images: list[bytes]) -> dict[str, Any]:
    parts = [*({"type": "image", "image": each} for each in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def _system_messages(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _read_standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise click.UsageError(f"Standard input is not UTF-8 (at byte {error.start}).") from None


def _read_turns() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` editing and history)
        click.echo("/clear starts afresh; /exit or Ctrl-D ends.", err=True)
    with contextlib.suppress(EOFError):
        while (line := input("> " if interactive else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line


def _print_answer(model: _Model, prompt: Any, pieces: list[str]) -> None:
    """Stream an answer to stdout, and into `pieces`, which keeps the text after a Ctrl-C."""
    ending = None
    for text, finish_reason in model.stream(prompt):
        ending = finish_reason
        pieces.append(text)
        sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
        sys.stdout.flush()
    click.echo()
    if ending == "length" and model.limit:
        click.echo(f"{model.limit} cut this short.", err=True)
