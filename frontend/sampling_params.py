"""How a request samples and when it stops. Names, meanings and defaults are vLLM's."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import wraps
from typing import Any, Self, TypeVar

from camshaft.errors import InvalidRequestError, refuse_unknown_names
from camshaft.frontend.requests import checks
from camshaft.frontend.structured_outputs import StructuredOutputsParams, read_structured_outputs
from camshaft.protocol.messages import MAX_TOKEN_LIST
from camshaft.vllm_names import translate_sampling_parameters

Class = TypeVar("Class")

MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256
_MAX_FACTOR = 1e6  # for temperature and repetition_penalty


class RequestOutputKind(Enum):
    """What `AsyncLLM.generate` yields."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # what is new
    FINAL_ONLY = 2  # one result, at the end


def _checking_keywords(cls: type[Class]) -> type[Class]:
    """Make the constructor take vLLM's other keywords, and suggest a name for a mistyped one."""
    initialize = cls.__init__
    known = inspect.signature(cls).parameters

    @wraps(initialize)
    def checked(self: Class, **given: Any) -> None:
        given = translate_sampling_parameters(given)
        refuse_unknown_names(given, known, "sampling parameter", InvalidRequestError)
        initialize(self, **given)

    cls.__init__ = checked  # type: ignore[assignment, method-assign]
    return cls


@_checking_keywords
@dataclass(kw_only=True)
class SamplingParams:
    """A request's sampling and stopping parameters. docs/python.md describes each field.

    A bad value raises `InvalidRequestError`.
    """

    n: int = 1
    max_tokens: int | None = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_lists()
        for name in ("include_stop_str_in_output", "ignore_eos", "skip_special_tokens"):
            checks.boolean(name, getattr(self, name))
        if not isinstance(self.output_kind, RequestOutputKind):
            checks.refuse("output_kind", self.output_kind, "a RequestOutputKind")
        if self.structured_outputs is not None:
            self.structured_outputs = read_structured_outputs(self.structured_outputs)
            for name in ("min_tokens", "ignore_eos"):
                if value := getattr(self, name):
                    checks.refuse(name, value, "left out when the format ends the answer")

    def clone(self) -> Self:
        """Return a copy that shares nothing, validated again in case a field was assigned to."""
        return replace(self)

    def _check_numbers(self) -> None:
        self.n = checks.integer("n", self.n, 1, MAX_CHOICES)
        if self.thinking_token_budget == -1:  # vLLM's spelling of no limit
            self.thinking_token_budget = None
        for name in ("max_tokens", "logprobs", "prompt_logprobs", "thinking_token_budget"):
            if getattr(self, name) is not None:
                setattr(self, name, checks.integer(name, getattr(self, name), 0))
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            checks.refuse("min_tokens", self.min_tokens, f"at most max_tokens ({self.max_tokens})")
        if self.seed is not None:
            self.seed = checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
        self.temperature = checks.number("temperature", self.temperature, 0, _MAX_FACTOR)
        self.top_p = checks.number("top_p", self.top_p, 0, 1, excludes_low=True)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        for name in ("presence_penalty", "frequency_penalty"):
            setattr(self, name, checks.number(name, getattr(self, name), -2, 2))
        self.repetition_penalty = checks.number(
            "repetition_penalty", self.repetition_penalty, 0, _MAX_FACTOR, excludes_low=True
        )

    def _check_lists(self) -> None:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = checks.items("stop", [] if stop is None else stop, MAX_STOP_STRINGS)
        for string in self.stop:
            if not 0 < len(checks.text("stop", string)) <= MAX_STOP_LENGTH:
                checks.refuse(
                    "stop", string, f"made of strings of 1 to {MAX_STOP_LENGTH} characters"
                )

        if self.bad_words is not None:
            self.bad_words = checks.items("bad_words", self.bad_words, MAX_BAD_WORDS)
            for word in self.bad_words:
                if not checks.text("bad_words", word).strip() or len(word) > MAX_BAD_WORD_LENGTH:
                    wanted = f"made of words of 1 to {MAX_BAD_WORD_LENGTH} characters"
                    checks.refuse("bad_words", word, wanted)

        stop_ids = [] if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = checks.token_ids(
            "stop_token_ids", checks.items("stop_token_ids", stop_ids, MAX_TOKEN_LIST // 2)
        )

        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                checks.refuse("logit_bias", self.logit_bias, "a mapping from token id to bias")
            keys = checks.items("logit_bias", self.logit_bias.keys(), MAX_TOKEN_LIST)
            # JSON has only string keys.
            tokens = checks.token_ids("logit_bias", map(_integer_if_digits, keys))
            biases = [checks.number("logit_bias", b, -100, 100) for b in self.logit_bias.values()]
            self.logit_bias = dict(zip(tokens, biases, strict=True))


def _integer_if_digits(key: Any) -> Any:
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 12 else key
