"""A back end's input for one step, and its outputs."""

from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from camshaft.workers.interruptions import Interruptions
from camshaft.workers.sampling.constraint import Mask

Ints: TypeAlias = NDArray[np.int32]
Vectors: TypeAlias = NDArray[np.float32]  # one for each output row
Result = TypeVar("Result", covariant=True)

# The columns of `Batch.states`. The first three are the same for all of a request's rows.
SOURCE_STATE = 0
TARGET_STATE = 1
FIRST_DRAFT = 2  # the target state stops before this position, and keeps the inputs from there on
SNAPSHOT = 3  # where to copy the state after this row, or NO_BLOCK

NOT_GIVEN = -1  # in `Batch.given_rows`


@dataclass(slots=True)
class Batch:
    """The rows of one forward pass, one for each token. A request's are adjacent and in order."""

    slots: Ints
    positions: Ints
    horizons: Ints  # the last position that each row sees: its own, or one further on
    segments: Ints  # only for an encoder
    request_starts: list[int]  # each request's first row, and then the number of rows
    output_rows: Ints  # the rows whose next token is sampled or scored, or that are pooled
    states: Ints  # [rows, 4], or empty without recurrent layers
    step_id: int
    interruptions: Interruptions
    masks: dict[int, Mask] = field(default_factory=dict)  # by index in `output_rows`
    is_eager: bool = False  # see `Step.is_eager`
    coordinates: Ints | None = None  # [rows, 3], for `RotaryConfig.axes`. None: the positions
    # Float32 values that come from outside the model: pictures' features, or a tower's inputs
    given: Any = None  # [any number, width], on the host or from `Backend.new_rows`
    given_rows: Ints | None = None  # for each row, its index in `given`, or NOT_GIVEN
    adapters: list[Any] | None = None  # each request's or None, if any of them has one

    def is_interrupted(self) -> bool:
        return self.interruptions.drops(self.step_id)


class Samples(NamedTuple):
    """Each output row's token, and its logprobs, which are valid only where they were requested."""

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
        """Wait for the result. Returns None if the batch was interrupted in mid-step."""


class Finished(NamedTuple, Generic[Result]):
    """A `Launched` whose result is already there, as from a synchronous back end."""

    result: Result | None

    def is_done(self) -> bool:
        return True

    def wait(self) -> Result | None:
        return self.result
