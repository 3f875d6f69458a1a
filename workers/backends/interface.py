"""The back end interface: operations for models, and whole steps for the runner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from camshaft.config import EngineConfig
from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.messages import GraphCosts
from camshaft.protocol.model_config import ModelConfig
from camshaft.protocol.sharding import Shard
from camshaft.protocol.steps import BlockCopy
from camshaft.workers.backends.batch import Batch, Launched, Samples, Vectors
from camshaft.workers.backends.low_rank import Factors
from camshaft.workers.cache_layout import CacheLayout
from camshaft.workers.capacity import CacheSize, Memory, host_memory
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.slots import SlotTables
from camshaft.workers.weights.matrices import Stored, Weight

Bytes = NDArray[np.uint8]
UNLIMITED = 2**30  # as a number of tokens

# Opaque to models: each back end has its own types for these.
Rows: TypeAlias = Any  # activations, [rows in the step, width]
Matrix: TypeAlias = Any
Parameter: TypeAlias = Any


Indexes: TypeAlias = range | NDArray[np.int64]
Part: TypeAlias = tuple[
    str, int, Indexes
]  # a matrix's name, its number of outputs, and which to take


class Adaptable(NamedTuple):
    """A loaded matrix that adapters may change, with what it holds of the original checkpoint."""

    matrix: Matrix
    parts: list[Part]
    all_inputs: int
    inputs: Indexes


class Norm(NamedTuple):
    weight: Parameter
    bias: Parameter | None  # with a bias it is a layer norm, and without, an RMS norm
    epsilon: float


class Activation(NamedTuple):
    """x * sigmoid(slope * x + cubic * x**3): SiLU or tanh GELU, depending on the coefficients."""

    slope: float
    cubic: float
    is_exact_gelu: bool = False  # instead, x times the normal distribution's CDF
    limit: float = 0.0  # if gated, the gate is at most this, and the up is clamped to it, plus 1


class Attention(NamedTuple):
    """One attention layer on this rank. Its input is queries, then any keys and values to cache."""

    layer: int  # the layer whose KV it reads
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int = UNLIMITED  # the most tokens that a query sees up to its own
    lookahead: int = UNLIMITED  # the most that it sees after its own, if its horizon allows
    stores_kv: bool = True
    query_norm: Norm | None = None  # RMS norms for each head, before the rotation
    key_norm: Norm | None = None  # given if there is a query norm, and keys
    normalizes_values: bool = False  # an RMS norm on each head's values, with no weights
    # A query's scale is multiplied by 1 + query_growth * log(1 + position // growth_period).
    query_growth: float = 0.0
    growth_period: int = 1
    score_cap: float = 0.0  # see `AttentionConfig`
    sinks: Parameter | None = None  # for each head, the score of one more token, whose value is 0
    # [heads, 2 * bias_origin], added to the scores. The column is bias_origin + token - position.
    bias: Parameter | None = None
    bias_origin: int = 0


class Convolution(NamedTuple):
    """One layer's gated short convolution. Its input is B, C and x, and it gives C * conv(B * x).

    Its state is a ring of the latest values of B * x, by position modulo the ring's length. That is
    long enough for rejected drafts to overwrite nothing that is still needed.
    """

    layer: int
    channels: int
    taps: int
    weights: Parameter  # [taps, channels], the oldest token first


class DeltaRule(NamedTuple):
    """One recurrent layer, with queries, keys, values, output gates, strengths and decays as input.

    Queries, keys and values go through a causal convolution and SiLU, and the first two are scaled
    to a length of 1. Each value head has a state S, of [key_dim, value_dim]. For each token:

        S *= exp(decay_rate * softplus(decay + decay_bias))
        S += outer(key, sigmoid(strength) * (value - key @ S))
        output = norm(query @ S / sqrt(key_dim)) * silu(gate)

    Back ends go token by token, in prompts too. The faster chunked form sums in another order, so
    with it an answer would depend on how the prompt was cut.
    """

    layer: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the convolution's length in tokens
    key_head_of: Parameter  # for each value head
    convolution: Parameter  # [taps, channels], the oldest token first
    decay_rates: Parameter
    decay_biases: Parameter
    norm: Norm

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values, which go through the convolution."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class Experts(NamedTuple):
    count: int  # type: ignore[assignment]
    chosen: int  # experts for each row. Ties go to the lower index
    normalizes: bool  # the softmax is over the chosen ones, rather than all
    scales: Parameter  # multiplies each expert's routing weight
    gate_and_up: Matrix
    down: Matrix
    activation: Activation


@dataclass(eq=False)
class Ops(ABC):
    """The operations that models are written against.

    A back end may call the model's `forward` just once and replay what it did, so `forward` must
    not depend on the batch.
    """

    config: EngineConfig
    shape: ModelConfig
    communicator: Communicator
    cache_groups: CacheGroups

    def __post_init__(self) -> None:
        ranks = self.communicator.size
        self.shard = Shard(self.communicator.rank, ranks)
        parts = [Shard(rank, ranks).part(self.shape.vocab_size) for rank in range(ranks)]
        self.vocabulary = parts[self.shard.rank]
        self.vocabulary_widths = list(map(len, parts))
        self.max_drafts = self.config.max_drafts
        self.adaptables: list[Adaptable] = []
        self.adaptable_indexes: dict[int, int] = {}  # by the `id` of a matrix

    @cached_property
    def layout(self) -> CacheLayout:
        sizes = self.kv_size, self.head_state_size
        return CacheLayout(self.shape, self.shard, self.cache_groups, *sizes)

    def kv_size(self, kv_heads: int, head_dim: int) -> int:
        """The size of one layer's KV for one token, in units of `Backend.kv_unit_bytes`."""
        return 2 * kv_heads * head_dim

    def head_state_size(self, key_dim: int, value_dim: int, taps: int) -> int:
        """The number of floats in one head's recurrent state: its position, S, and latest inputs.

        The inputs serve the convolution, and hold the drafts until it is known which were accepted.
        """
        return 1 + key_dim * value_dim + (taps + self.max_drafts) * (2 * key_dim + value_dim + 2)

    @abstractmethod
    def load_matrix(self, parts: list[Stored], bias: Weight | None = None) -> Matrix:
        """Load one matrix with the outputs of all parts, which may be stored in different types."""

    def load_gated_matrix(self, gate_and_up: list[Stored], bias: Weight | None = None) -> Matrix:
        return self.load_matrix(gate_and_up, bias)

    def load_exact_matrix(self, weight: Weight, bias: Weight | None = None) -> Matrix:
        """Load a pooler's or a router's matrix unrounded: rounding could change the experts."""
        return self.load_matrix([weight], bias)

    def load_table(self, weight: Stored) -> Matrix:
        """Load embeddings that are only looked up, and never multiplied."""
        return self.load_matrix([weight])

    @abstractmethod
    def load_experts(self, parts: list[Stored], count: int, bias: Weight | None = None) -> Matrix:
        """Load experts' gate and up matrices, or their down matrices. Each part has all experts.

        `bias` is [parts, experts, outputs].
        """

    def add_adaptable(self, adaptable: Adaptable) -> None:
        """From now on, every product with its matrix has the term of each row's adapter."""
        self.adaptable_indexes[id(adaptable.matrix)] = len(self.adaptables)
        self.adaptables.append(adaptable)

    @abstractmethod
    def load_parameter(self, vector: Weight) -> Parameter: ...

    @abstractmethod
    def embed(self, table: Matrix, scale: float) -> Rows:
        """Look up each row's token. One in another rank's part of the vocabulary gives zeros."""

    @abstractmethod
    def embed_positions(self, table: Matrix) -> Rows: ...

    @abstractmethod
    def embed_segments(self, table: Matrix) -> Rows: ...

    @abstractmethod
    def rotary_angles(self, frequencies: Parameter, scale: float, axes: Parameter | None) -> Rows:
        """The scaled cosines, then sines, of each row's position times the frequencies.

        `axes` names, for each frequency, a column of `Batch.coordinates` to use for the position.
        """

    @abstractmethod
    def given(self, first: int, width: int) -> Rows:
        """Columns of `Batch.given`, in a step that has them for every row."""

    @abstractmethod
    def overlay(self, x: Rows, first: int, adds: bool) -> Rows:
        """Write or add columns of `Batch.given`, from `first` on, to the rows that have them."""

    @abstractmethod
    def clamp(self, x: Rows, lows: Parameter, highs: Parameter) -> Rows:
        """Limit each column to its own bounds, in place."""

    @abstractmethod
    def gate(self, gate_and_up: Rows, activation: Activation) -> Rows:
        """The activation of the first half of the columns, times the second half."""

    @abstractmethod
    def normalize(self, x: Rows, norm: Norm) -> Rows: ...

    @abstractmethod
    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    @abstractmethod
    def add(self, residual: Rows, x: Rows, scale: float = 1.0) -> Rows:
        """residual + scale * x. This and the next four may overwrite their first argument."""

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix, scale: float) -> Rows:
        return self.add(residual, self.linear(x, matrix), scale)

    @abstractmethod
    def scale(self, x: Rows, factor: float) -> Rows: ...

    @abstractmethod
    def multiply(self, x: Rows, factors: Rows) -> Rows: ...

    @abstractmethod
    def multiply_by_sigmoid(self, x: Rows, gates: Rows) -> Rows:
        """x * sigmoid(gates). `gates` has either as many columns as `x`, or one."""

    @abstractmethod
    def columns(self, x: Rows, first: int, count: int) -> Rows: ...

    @abstractmethod
    def activated_linear(self, x: Rows, matrix: Matrix, activation: Activation) -> Rows: ...

    @abstractmethod
    def tanh_linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    @abstractmethod
    def gated_linear(self, x: Rows, matrix: Matrix, activation: Activation) -> Rows:
        """activation(gate(x)) * up(x)"""

    @abstractmethod
    def attend(self, qkv: Rows, angles: Rows | None, attention: Attention) -> Rows:
        """Rotate queries and keys, store keys and values, and attend causally over the cache.

        Where there are too few angles for a whole head, only its first dimensions rotate. A query
        sees later tokens too, up to `Batch.horizons`. With no query heads, this only stores.
        """

    @abstractmethod
    def delta_rule(self, projected: Rows, rule: DeltaRule) -> Rows: ...

    @abstractmethod
    def convolve(self, projected: Rows, convolution: Convolution) -> Rows: ...

    @abstractmethod
    def mix_experts(self, x: Rows, router_logits: Rows, experts: Experts) -> Rows:
        """The weighted sum of each row's chosen experts, added up from the likeliest."""

    def add_experts(
        self, residual: Rows, x: Rows, router_logits: Rows, experts: Experts, scale: float
    ) -> Rows:
        return self.add(residual, self.mix_experts(x, router_logits, experts), scale)

    @abstractmethod
    def keep_output_rows(self, x: Rows) -> Rows: ...

    @abstractmethod
    def pool(self, x: Rows, mode: str) -> Rows:
        """Reduce each input's rows to one vector. `mode` is mean, mean_sqrt_len or max."""

    def end_layer(self) -> None:  # noqa: B027
        """Mark a point at which a back end may abandon an interrupted step, by raising."""

    def sum_over_ranks(self, x: Rows) -> Rows:
        self.communicator.all_reduce(x)
        return x


class Model(Protocol):
    head: Matrix

    def forward(self) -> Rows:
        """Return the output rows' last hidden states, ready for `head`, or a pooler's vectors."""


Stage = Callable[[], Rows]  # a part of a tower's forward pass, which can be run by itself


class Backend(Ops):
    """Runs whole steps of one model on one device."""

    model: Model
    kv_unit_bytes = 4  # the unit of `kv_size`
    is_asynchronous = False  # `launch` returns while the device works
    is_interruptible = False  # `launch` gives up in mid-step if the batch is interrupted
    steps_in_flight = 1  # unless the setting of that name is given
    graphs = GraphCosts()  # valid after `prepare`
    # An asynchronous `launch` calls this whenever it has waited for the device, so that the
    # results of earlier steps aren't held up.
    while_waiting: Callable[[], None] | None = None

    def describe_numbers(self) -> str:
        """Describe the arithmetic for the log. Valid after `prepare`."""
        return "float32 arithmetic"

    def warm_up(self, identity: Callable[[], str]) -> None:
        """Check and compile kernels, before memory is measured.

        `identity` names all that decides their results, so that a check can be remembered.
        """

    def adopt_checks(self, checked: "Backend") -> None:
        """In place of `warm_up`, avoid the kernels that have failed another model's check."""

    def measure_memory(self) -> Memory:
        return host_memory(self.config)

    @abstractmethod
    def prepare(self, tables: SlotTables, size: CacheSize) -> None:
        """Allocate the caches, and do all that would otherwise slow the first step."""

    def prepare_stages(self, tables: SlotTables, size: CacheSize, stages: list[Stage]) -> None:
        """Prepare to run a tower, in place of `prepare`."""
        self.prepare(tables, size)

    @abstractmethod
    def new_rows(self, count: int, width: int) -> Any:
        """Allocate a float32 array or tensor on the device, to keep values between stages."""

    @abstractmethod
    def run_stage(self, stage: Stage, batch: Batch) -> Any:
        """Run a stage and wait for it. The result is like `new_rows`', valid until the next call.

        It means nothing if the batch is interrupted.
        """

    def to_host(self, rows: Any) -> Vectors:
        return np.asarray(rows)

    @abstractmethod
    def load_adapter(self, factors: Iterable[list[Factors]]) -> Any:
        """Pack an adapter for `Batch.adapters`, on another thread than the steps'.

        It has a list for each of `adaptables`, which is empty if it leaves that matrix alone.
        """

    def copy_blocks(self, copies: list[BlockCopy]) -> None:
        """Copy blocks to or from the host tier. A back end without one is asked for no copies."""
        assert not copies

    def retire_blocks(self, blocks: list[int]) -> None:
        """Free blocks' memory until they are written again. Only the CPU's cache is resized."""
        raise NotImplementedError

    @abstractmethod
    def describe_device(self) -> str:
        """Name the hardware and the libraries, as far as they can change a bit of the KV."""

    def block_bytes(self, is_state: bool) -> int:
        """The size of a KV block, or of a recurrent state."""
        if is_state:
            return 4 * self.layout.state_size
        return self.config.block_size * self.layout.token_size * self.kv_unit_bytes

    @abstractmethod
    def export_block(self, block: int, is_state: bool, target: Bytes) -> None:
        """Copy out a full block or a snapshot.

        The disk's thread calls this and `import_block`, while steps run that use other blocks.
        """

    @abstractmethod
    def import_block(self, block: int, is_state: bool, source: Bytes) -> None: ...

    @abstractmethod
    def launch(self, batch: Batch) -> Launched[Samples]:
        """Run the model and sample.

        An output row inside a prompt "samples" the prompt's next token.
        """

    @abstractmethod
    def launch_pooling(self, batch: Batch) -> Launched[Vectors]:
        """Run a model with a pooler, in place of `launch`."""
