"""What a back end is given for a step, and what it gives back."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from camshaft.workers.interruptions import Interruptions
from camshaft.workers.sampling.constraint import Mask

Ints: TypeAlias = NDArray[np.int32]
Vectors: TypeAlias = NDArray[np.float32]  # one for each output row
Result = TypeVar("Result", covariant=True)

# The columns of `Batch.states`. The first three are the same for all of a request's rows.
SOURCE_STATE, TARGET_STATE = 0, 1
FIRST_DRAFT = 2  # the target gets the state before this position, and the inputs from there on
SNAPSHOT = 3  # where to copy the state after this row, or NO_BLOCK


@dataclass(slots=True)
class Batch:
    """A step, with a row for each token. A request's rows are adjacent and in order."""

    slots: Ints
    positions: Ints
    horizons: Ints  # the last position that each row sees: its own, except in an encoder
    segments: Ints  # only for an encoder
    request_starts: list[int]  # each request's first row, and then the number of rows
    output_rows: Ints  # the rows whose next token is sampled or scored, or that are pooled
    states: Ints  # [rows, 4], or empty without recurrent layers
    step_id: int
    interruptions: Interruptions
    masks: dict[int, Mask] = field(default_factory=dict)  # by index in `output_rows`

    def split_queries(self, group: int, tile: int) -> Ints:
        """Cuts each request's queries for one KV head, `group` to a row, into tiles. Returns the
        first query of each tile, and then the number of queries.
        """
        spans = pairwise(self.request_starts)
        firsts = [query for a, b in spans for query in range(a * group, b * group, tile)]
        return np.array([*firsts, self.request_starts[-1] * group], np.int32)

    def is_interrupted(self) -> bool:
        return self.interruptions.drops(self.step_id)


class Samples(NamedTuple):
    """An entry for each output row. All but `tokens` are valid only where logprobs were asked."""

    tokens: Ints
    logprobs: NDArray[np.float32]
    ranks: Ints
    top_tokens: Ints  # [rows, max_logprobs], likeliest first
    top_logprobs: NDArray[np.float32]

    @classmethod
    def allocate(cls, rows: int, max_logprobs: int) -> "Samples":
        return cls(
            np.zeros(rows, np.int32),
            np.zeros(rows, np.float32),
            np.zeros(rows, np.int32),
            np.zeros((rows, max_logprobs), np.int32),
            np.zeros((rows, max_logprobs), np.float32),
        )


class Launched(Protocol[Result]):
    def is_done(self) -> bool: ...

    def wait(self) -> Result | None:
        """None if the back end stopped in mid-step, because the batch was interrupted."""


class Finished(NamedTuple, Generic[Result]):
    """From a back end that computes before it returns."""

    result: Result | None

    def is_done(self) -> bool:
        return True

    def wait(self) -> Result | None:
        return self.result
