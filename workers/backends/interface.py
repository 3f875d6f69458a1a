"""What a back end provides: operations for models, and whole steps for the runner."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from camshaft.workers.checkpoint import Weight
from camshaft.workers.slots import SlotTables

# Opaque to models: each back end has its own types for these.
Rows: TypeAlias = Any  # activations, [rows in the step, width]
Matrix: TypeAlias = Any
Parameter: TypeAlias = Any

Ints: TypeAlias = NDArray[np.int32]


@dataclass(slots=True)
class Batch:
    """A step, with a row for each token. A request's rows are adjacent and in order."""

    slots: Ints
    positions: Ints
    request_starts: list[int]  # each request's first row, and then the number of rows
    output_rows: Ints  # the rows whose next token is sampled or scored
    step_id: int
    interrupts: NDArray[np.int64]  # one number, which the engine core may raise at any time

    def is_interrupted(self) -> bool:
        return bool(self.interrupts[0] >= self.step_id)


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


class Ops(Protocol):
    """What models are written against.

    A back end may call a model's `forward` just once and replay what it did, so `forward` must
    not depend on the batch.
    """

    def load_matrix(self, weight: Weight, bias: Weight | None = None) -> Matrix:
        """From [outputs, inputs]."""

    def load_gated_matrix(self, gate_then_up: Weight, bias: Weight | None = None) -> Matrix: ...

    def load_parameter(self, vector: Weight) -> Parameter: ...

    def embed(self, table: Matrix) -> Rows: ...

    def rotary_angles(self, frequencies: Parameter) -> Rows:
        """The cosines, then the sines, of each row's position times the frequencies."""

    def rms_norm(self, x: Rows, weight: Parameter, epsilon: float) -> Rows: ...

    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix) -> Rows:
        """residual + linear(x). It may overwrite `residual`."""

    def silu_gated_linear(self, x: Rows, matrix: Matrix) -> Rows:
        """silu(gate(x)) * up(x)"""

    def attend(self, qkv: Rows, angles: Rows, layer: int) -> Rows:
        """Rotate queries and keys, store keys and values, and attend causally over the cache."""

    def keep_output_rows(self, x: Rows) -> Rows: ...


class Model(Protocol):
    head: Matrix

    def forward(self) -> Rows:
        """The output rows' last hidden states, ready for `head`."""


class Backend(Ops, Protocol):
    kv_bytes_per_token: int
    steps_in_flight: int  # the default

    def prepare(self, model: Model, tables: SlotTables, num_blocks: int) -> None:
        """Allocate the KV cache, and do all that would otherwise slow the first step."""

    def run(self, batch: Batch) -> Samples | None:
        """For an output row inside its prompt, the "sample" is the prompt's next token.

        A back end that can stop in mid-step returns None if the batch is interrupted.
        """
