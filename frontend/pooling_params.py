"""How a request for embeddings or scores treats its inputs. Most names are vLLM's."""

from dataclasses import dataclass, replace
from typing import Self

from camshaft.frontend.requests import checks


@dataclass(kw_only=True)
class PoolingParams:
    """The options of an embedding or scoring request. docs/embeddings.md describes each field.

    A field that is None takes its value from the model's files.
    """

    dimensions: int | None = None
    use_activation: bool | None = None  # normalize an embedding, or take a score's sigmoid
    normalize: bool | None = None  # vLLM's older name for the same
    truncate_prompt_tokens: int | None = None  # -1 means the model's limit
    prompt_name: str | None = None
    truncate: bool | None = None  # cut to the model's limit. None follows `auto_truncate`
    truncation_side: str | None = None
    max_tokens_per_query: int | None = None  # these two are for scoring. 0 means no limit
    max_tokens_per_doc: int | None = None

    def __post_init__(self) -> None:
        self._check_integer("dimensions", 1)
        for name in ("use_activation", "normalize", "truncate"):
            if getattr(self, name) is not None:
                checks.boolean(name, getattr(self, name))
        self._check_integer("truncate_prompt_tokens", -1)
        if self.prompt_name is not None:
            checks.text("prompt_name", self.prompt_name)
        if self.truncation_side not in (None, "left", "right"):
            checks.refuse("truncation_side", self.truncation_side, "left or right")
        self._check_integer("max_tokens_per_query", 0)
        self._check_integer("max_tokens_per_doc", 0)

    def clone(self) -> Self:
        """Return a copy, validated again in case a field was assigned to."""
        return replace(self)

    def _check_integer(self, name: str, low: int) -> None:
        if (value := getattr(self, name)) is not None:
            setattr(self, name, checks.integer(name, value, low))
