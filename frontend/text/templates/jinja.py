"""Compiles a chat template in the environment that transformers gives it."""

import json
import re
import threading
from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

from camshaft.errors import InvalidRequestError, ModelError

if TYPE_CHECKING:
    from jinja2 import Template

MAX_PROMPT_CHARACTERS = 8 << 20
# A step is a look-up. Gemma 4's template makes one for each pair of messages, which this allows,
# and two calls for each pair of a call and a result, which could take an hour.
MAX_STEPS = 1 << 24
_STEPS_PER_CALL = 8
_rendering = threading.local()


def render_template(source: str, variables: dict[str, Any]) -> str:
    _rendering.steps = 0
    return _join_within_limit(compile_template(source).generate(variables))


@lru_cache(8)
def compile_template(source: str) -> "Template":
    from jinja2 import TemplateSyntaxError
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from jinja2.utils import Namespace

    class Sandbox(ImmutableSandboxedEnvironment):
        """Jinja's sandbox, which also bounds a template's work."""

        def getattr(self, obj: Any, attribute: str) -> Any:
            _take_steps(1)
            return super().getattr(obj, attribute)

        def getitem(self, obj: Any, argument: Any) -> Any:
            _take_steps(1)
            return super().getitem(obj, argument)

        def call(self, /, *arguments: Any, **keywords: Any) -> Any:
            _take_steps(_STEPS_PER_CALL)
            return super().call(*arguments, **keywords)

        def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
            if type(obj) is Namespace:  # the same answer, without many slow checks of its type
                return not attr.startswith("_")
            return super().is_safe_attribute(obj, attr, value)

    environment = Sandbox(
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


def _take_steps(count: int) -> None:
    _rendering.steps = steps = vars(_rendering).get("steps", 0) + count
    if steps > MAX_STEPS:
        raise InvalidRequestError(
            f"The chat template takes more than the limit of {MAX_STEPS} steps for this "
            "conversation. Send fewer messages or tool calls.",
            "messages",
        )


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
