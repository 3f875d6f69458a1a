"""Validators for the values in a request.

Each returns the value as a plain Python type, or raises an `InvalidRequestError` that names it.
"""

import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NoReturn

from camshaft.errors import InvalidRequestError, PromptTooLongError

INT32 = -(2**31), 2**31 - 1


def refuse(name: str, value: Any, wanted: str) -> NoReturn:
    """Raise the error "`name` must be `wanted`, not `value`"."""
    # reprlib keeps a huge value short, but would itself fail on a huge integer.
    is_huge = isinstance(value, int) and value.bit_length() > 128
    shown = "a number that large" if is_huge else reprlib.repr(value)
    raise InvalidRequestError(f"{name} must be {wanted}, not {shown}.", name)


def refuse_empty_prompt() -> NoReturn:
    raise InvalidRequestError("The prompt is empty. Give at least one token.", "prompt")


def refuse_long_prompt(tokens: int, limit: int, is_exact: bool = True) -> NoReturn:
    error = PromptTooLongError(
        f"The prompt has {'' if is_exact else 'more than '}{tokens} tokens, but the context limit "
        f"is {limit}, and that includes the answer. Shorten the prompt, or raise max_model_len if "
        "the model and the KV cache allow. "
        f"(context_length_exceeded: this model's maximum context length is {limit} tokens.)",
        "prompt",
    )
    error.tokens = tokens
    error.limit = limit
    raise error


def integer(name: str, value: Any, low: int, high: int = INT32[1]) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        refuse(name, value, f"an integer from {low} to {high}")
    return int(value)


def number(name: str, value: Any, low: float, high: float, *, excludes_low: bool = False) -> float:
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_real and low <= value <= high) or (excludes_low and value == low):
        lower_bound = f"above {low:g} and up" if excludes_low else f"from {low:g}"
        refuse(name, value, f"a number {lower_bound} to {high:g}")
    return float(value)


def priority(value: Any, name: str = "priority") -> int:
    return integer(name, value, *INT32)


def queue_timeout(value: Any) -> float | None:
    return None if value is None else number("queue_timeout", value, 0, 1e9)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        refuse(name, value, "true or false")
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        refuse(name, value, "a string")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            message = f"{name} has a lone surrogate at character {error.start}: it is not Unicode."
            raise InvalidRequestError(message, name) from None
    return str(value)


def one_of(name: str, value: Any, allowed: tuple[str, ...]) -> str:
    if value not in allowed:
        is_pair = len(allowed) == 2
        refuse(name, value, " or ".join(allowed) if is_pair else f"one of {', '.join(allowed)}")
    return str(value)


def json_object(name: str, value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else refuse(name, value, "an object")


def items(name: str, value: Any, limit: int | None = None) -> list[Any]:
    """Copy any iterable but a string or a mapping into a list of at most `limit` items."""
    if hasattr(value, "tolist"):  # a numpy array or a tensor
        value = value.tolist()
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        refuse(name, value, "a list")
    listed = list(value)
    if limit is not None and len(listed) > limit:
        raise InvalidRequestError(f"{name} has {len(listed)} entries; the limit is {limit}.", name)
    return listed


def token_ids(name: str, values: Iterable[Any], vocab_size: int = INT32[1]) -> list[int]:
    tokens = list(values)
    for index, token in enumerate(tokens):
        if type(token) is not int or not 0 <= token < vocab_size:
            is_integer = isinstance(token, Integral) and not isinstance(token, bool)
            if not (is_integer and 0 <= int(token) < vocab_size):
                refuse(name, token, f"made of token ids from 0 to {vocab_size - 1}")
            tokens[index] = int(token)
    return tokens
