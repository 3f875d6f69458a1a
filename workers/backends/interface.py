"""What a back end provides: operations for models, and whole steps for the runner."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from camshaft.config import EngineConfig
from camshaft.protocol.model_config import ModelConfig
from camshaft.protocol.sharding import shard_model
from camshaft.protocol.signals import INTERRUPTED
from camshaft.protocol.steps import BlockCopy
from camshaft.workers.capacity import Memory, host_memory
from camshaft.workers.ranks.group import Group
from camshaft.workers.sampling.constraint import Mask
from camshaft.workers.slots import SlotTables
from camshaft.workers.weights.matrices import Stored, Weight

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
    signals: NDArray[np.int64]  # see `camshaft.protocol.signals`
    masks: dict[int, Mask] = field(default_factory=dict)  # by index in `output_rows`

    def split_queries(self, group: int, tile: int) -> Ints:
        """Cuts each request's queries for one KV head, `group` to a row, into tiles. Returns the
        first query of each tile, and then the number of queries.
        """
        spans = pairwise(self.request_starts)
        firsts = [query for a, b in spans for query in range(a * group, b * group, tile)]
        return np.array([*firsts, self.request_starts[-1] * group], np.int32)

    def is_interrupted(self) -> bool:
        return bool(self.signals[INTERRUPTED] >= self.step_id)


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


class Launched(Protocol):
    def is_done(self) -> bool: ...

    def wait(self) -> Samples | None:
        """None if the back end stopped in mid-step, because the batch was interrupted."""


class Finished(NamedTuple):
    """From a back end that computes before it returns."""

    samples: Samples | None

    def is_done(self) -> bool:
        return True

    def wait(self) -> Samples | None:
        return self.samples


class Norm(NamedTuple):
    weight: Parameter
    bias: Parameter | None  # with a bias it is a layer norm, and without, an RMS norm
    epsilon: float


class Activation(NamedTuple):
    """x * sigmoid(slope * x + cubic * x**3), which is SiLU or GELU as the numbers have it."""

    slope: float
    cubic: float


class Attention(NamedTuple):
    layer: int
    scale: float
    window: int  # the most tokens that a query sees, its own included. 0: all
    query_norm: Norm | None  # RMS norms for each head, before the rotation. Both or neither
    key_norm: Norm | None


class Ops(ABC):
    """What the model is written against.

    A back end may call the model's `forward` just once and replay what it did, so `forward` must
    not depend on the batch.
    """

    def __init__(self, config: EngineConfig, shape: ModelConfig, group: Group) -> None:
        self.config, self.shape, self.group = config, shape, group
        shards = shard_model(shape, group.size)
        self.shard = shards[group.rank]
        self.heads, self.kv_heads = len(self.shard.heads), len(self.shard.kv_heads)
        self.vocabulary_widths = [len(shard.vocabulary) for shard in shards]

    @abstractmethod
    def load_matrix(self, parts: list[Stored], bias: Weight | None = None) -> Matrix:
        """One matrix with the outputs of all parts, which may be stored in different types."""

    def load_gated_matrix(self, gate_and_up: list[Stored], bias: Weight | None = None) -> Matrix:
        return self.load_matrix(gate_and_up, bias)

    @abstractmethod
    def load_parameter(self, vector: Weight) -> Parameter: ...

    @abstractmethod
    def embed(self, table: Matrix, scale: float) -> Rows:
        """Zeros for a token that is in another rank's part of the vocabulary."""

    @abstractmethod
    def embed_positions(self, table: Matrix) -> Rows: ...

    @abstractmethod
    def rotary_angles(self, frequencies: Parameter) -> Rows:
        """The cosines, then the sines, of each row's position times the frequencies."""

    @abstractmethod
    def normalize(self, x: Rows, norm: Norm) -> Rows: ...

    @abstractmethod
    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    @abstractmethod
    def add(self, residual: Rows, x: Rows) -> Rows:
        """It may overwrite `residual`, and so may `add_linear`."""

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix) -> Rows:
        return self.add(residual, self.linear(x, matrix))

    @abstractmethod
    def activated_linear(self, x: Rows, matrix: Matrix, activation: Activation) -> Rows: ...

    @abstractmethod
    def gated_linear(self, x: Rows, matrix: Matrix, activation: Activation) -> Rows:
        """activation(gate(x)) * up(x)"""

    @abstractmethod
    def attend(self, qkv: Rows, angles: Rows | None, attention: Attention) -> Rows:
        """Rotate queries and keys, store keys and values, and attend causally over the cache."""

    @abstractmethod
    def keep_output_rows(self, x: Rows) -> Rows: ...

    def sum_over_ranks(self, x: Rows) -> Rows:
        self.group.add_up(x)
        return x


class Model(Protocol):
    head: Matrix

    def forward(self) -> Rows:
        """The output rows' last hidden states, ready for `head`."""


class Backend(Ops):
    model: Model
    kv_bytes_per_token: int
    is_asynchronous = False  # `launch` returns while the device works
    is_interruptible = False  # `launch` gives up in mid-step if the batch is interrupted
    steps_in_flight = 1  # the default

    def describe_numbers(self) -> str:
        """For the log, once it is prepared."""
        return "float32 arithmetic"

    def measure_memory(self) -> Memory:
        return host_memory(self.config)

    @abstractmethod
    def prepare(self, tables: SlotTables, num_blocks: int, num_host_blocks: int) -> None:
        """Allocate the KV cache, and do all that would otherwise slow the first step."""

    def copy_blocks(self, copies: list[BlockCopy]) -> None:
        """Only a back end that has been given host blocks is asked for any."""
        assert not copies

    @abstractmethod
    def launch(self, batch: Batch) -> Launched:
        """For an output row inside its prompt, the "sample" is the prompt's next token."""
