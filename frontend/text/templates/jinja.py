"""Compiles a chat template in the environment that transformers gives it."""

import json
import re
from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

from camshaft.errors import InvalidRequestError, ModelError

if TYPE_CHECKING:
    from jinja2 import Template

MAX_PROMPT_CHARACTERS = 8 << 20


def render_template(source: str, variables: dict[str, Any]) -> str:
    return _join_within_limit(compile_template(source).generate(variables))


@lru_cache(8)
def compile_template(source: str) -> "Template":
    from jinja2 import TemplateSyntaxError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    # {% generation %} only marks text for training. `if true` treats white space alike.
    source = re.sub(r"({%[-+]?\s*)generation(\s*[-+]?%})", r"\1if true\2", source)
    source = re.sub(r"({%[-+]?\s*)endgeneration(\s*[-+]?%})", r"\1endif\2", source)
    try:
        return environment.from_string(source)
    except TemplateSyntaxError as error:
        problem = f"The chat template has an error on line {error.lineno}: {error.message}"
        raise ModelError(problem) from None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models weren't trained on."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
    if encoder.indent is None:
        return encoder.encode(value)
    return _join_within_limit(encoder.iterencode(value))


def _join_within_limit(pieces: Iterable[str]) -> str:
    """Stops early, since a template can make far more text than it was given.

    Some repeat the tools for many messages, or a call's name for each result, and indenting
    multiplies a value by its depth.
    """
    kept, length = [], 0
    for piece in pieces:
        kept.append(piece)
        if (length := length + len(piece)) > MAX_PROMPT_CHARACTERS:
            raise InvalidRequestError(
                "The chat template makes a prompt that is over the limit of "
                f"{MAX_PROMPT_CHARACTERS} characters. Shorten the messages or the tools.",
                "messages",
            )
    return "".join(kept)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)
