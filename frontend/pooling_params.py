"""How a request for embeddings or scores treats its inputs. Most names are vLLM's."""

from dataclasses import dataclass, replace
from typing import Self

from camshaft.frontend.requests import checks


@dataclass(kw_only=True)
class PoolingParams:
    """docs/embeddings.md describes each field. None leaves it to the model's files."""

    dimensions: int | None = None
    use_activation: bool | None = None  # normalize an embedding, or take a score's sigmoid
    normalize: bool | None = None  # vLLM's older name for the same
    truncate_prompt_tokens: int | None = None  # -1: to the model's limit
    prompt_name: str | None = None
    truncate: bool | None = None  # cut to the model's limit. None: as `auto_truncate` says
    truncation_side: str | None = None
    max_tokens_per_query: int | None = None  # these two are for scores. 0: no limit
    max_tokens_per_doc: int | None = None

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            self.dimensions = checks.integer("dimensions", self.dimensions, 1, checks.INT32[1])
        for name in ("use_activation", "normalize", "truncate"):
            if getattr(self, name) is not None:
                checks.boolean(name, getattr(self, name))
        if (most := self.truncate_prompt_tokens) is not None:
            name = "truncate_prompt_tokens"
            self.truncate_prompt_tokens = checks.integer(name, most, -1, checks.INT32[1])
        if self.prompt_name is not None:
            checks.text("prompt_name", self.prompt_name)
        if self.truncation_side not in (None, "left", "right"):
            checks.refuse("truncation_side", self.truncation_side, "left or right")
        for name in ("max_tokens_per_query", "max_tokens_per_doc"):
            if getattr(self, name) is not None:
                setattr(self, name, checks.integer(name, getattr(self, name), 0, checks.INT32[1]))

    def clone(self) -> Self:
        """A copy, checked again in case a field was assigned to."""
        return replace(self)
