"""A model's shape, as its family reads it from config.json and the workers build it.

A model is a list of layers. Each has a *mixer*, through which tokens see earlier ones, and a
*feed-forward*. Fields keep the names that they have in config.json, where it has them.

A mixer's config says what the mixer needs: how it is split among ranks, how many weights it has,
and what it caches. To add a mixer, add its config to `MixerConfig` and its module to
`workers/models/mixers.py`. Sharding, memory estimates and the cache's layout then follow.
"""

from typing import Annotated, Literal, NamedTuple

import msgspec

from camshaft.errors import ConfigError
from camshaft.protocol.quantization import QuantizedFormat
from camshaft.protocol.sharding import Shard
from camshaft.protocol.tensor_names import TensorNames, plain_name
from camshaft.protocol.tower_config import NormKind, PictureConfig, TowerConfig

Size = Annotated[int, msgspec.Meta(ge=1)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Shapes = dict[str, tuple[int, int]]  # matrices' outputs and inputs, by name


class KvSpec(NamedTuple):
    """The KV that one layer caches for each token, on one rank."""

    heads: int
    head_dim: int
    window: int  # 0 for full attention


class StateSpec(NamedTuple):
    """The recurrent state that one layer keeps for each request, on one rank."""

    heads: int
    key_dim: int
    value_dim: int
    taps: int  # the length of its convolution


class RotaryConfig(msgspec.Struct, frozen=True):
    rope_theta: Positive = 10000.0
    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional", "axial"] = "default"
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: Positive = 1.0
    original_max_position_embeddings: Size = 8192
    frequency_divisors: tuple[Positive, ...] = ()  # LongRoPE's, or a GGUF file's rope_freqs
    # For each frequency, the coordinate that turns it: 0 for time, 1 for y and 2 for x. In text
    # all three are equal. Under "axial", y and x each have the frequencies of half a head.
    axes: tuple[int, ...] = ()
    # llama3
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # yarn
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None


class AttentionConfig(msgspec.Struct, kw_only=True, frozen=True, tag="attention"):
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Annotated[Size, msgspec.Meta(multiple_of=2)]
    rotary: RotaryConfig | None = None
    query_scale: Positive | None = None  # None means head_dim ** -0.5
    # Queries grow by this times log(1 + n), where n counts the original contexts before them.
    query_growth: float = 0.0
    score_cap: Positive | None = None  # scores become score_cap * tanh(score / score_cap)
    # The most tokens that a query sees up to its own. In an encoder it sees as far ahead too.
    sliding_window: Size | None = None
    has_output_gate: bool = False  # the query matrix holds a query and then a gate for each head
    normalizes_values: bool = False
    values_from_keys: bool = False  # there is no value matrix: the key matrix serves for both
    kv_layer: int | None = None  # an earlier layer whose KV this one reads, having none of its own

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")

    def heads(self, shard: Shard) -> tuple[range, range]:
        """A rank's query heads and KV heads. Each of its KV heads serves equally many queries."""
        num_kv_heads = self.num_key_value_heads
        queries_per_kv_head = self.num_attention_heads // num_kv_heads
        if shard.ranks <= num_kv_heads:
            kv = shard.part(num_kv_heads)
            return range(kv.start * queries_per_kv_head, kv.stop * queries_per_kv_head), kv
        # Several ranks each keep a copy of one KV head, and divide its queries.
        ranks_of = [Shard(head, num_kv_heads).part(shard.ranks) for head in range(num_kv_heads)]
        head, peers = next(pair for pair in enumerate(ranks_of) if shard.rank in pair[1])
        queries = Shard(shard.rank - peers.start, len(peers)).part(queries_per_kv_head)
        first = head * queries_per_kv_head
        return range(first + queries.start, first + queries.stop), range(head, head + 1)

    def split_limit(self) -> tuple[int, str]:
        """The most ranks that it can be split among, and the dimension that sets this limit."""
        return self.num_attention_heads, "attention heads"

    def slices(self, shard: Shard) -> dict[str, range]:
        """A rank's slice of each split dimension, labelled for display."""
        heads, kv_heads = self.heads(shard)
        return {"heads": heads, "KV heads": kv_heads}

    def count_vectors(self, shard: Shard) -> int:
        """The number of weights on a rank, divided by `hidden_size`."""
        heads, kv_heads = map(len, self.heads(shard))
        own_kv = 2 * kv_heads if self.kv_layer is None else 0
        return ((3 if self.has_output_gate else 2) * heads + own_kv) * self.head_dim

    def matrix_shapes(self, names: TensorNames, hidden: int) -> Shapes:
        """The matrices that an adapter may change."""
        queries = self.num_attention_heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim
        outputs = [queries * (1 + self.has_output_gate), keys, keys]
        outputs = [sum(outputs)] if len(names.qkv) == 1 else outputs
        qkv = {name: (size, hidden) for name, size in zip(names.qkv, outputs, strict=True)}
        return qkv | {names.attention_output: (hidden, queries)}

    def cache_spec(self, shard: Shard) -> KvSpec | None:
        """What the layer keeps between steps, if anything."""
        if self.kv_layer is not None:
            return None
        _, kv_heads = self.heads(shard)
        return KvSpec(len(kv_heads), self.head_dim, self.sliding_window or 0)


class DeltaRuleConfig(msgspec.Struct, kw_only=True, frozen=True, tag="delta_rule"):
    """A recurrent mixer: the gated delta rule of Yang et al., "Gated Delta Networks" (2024)."""

    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Size
    # GGUF's converter reorders the value heads, so that they use key heads 0, 1, ..., 0, 1, ...
    # Otherwise adjacent value heads share a key head: 0, 0, 1, 1, ...
    value_heads_interleaved: bool = False

    def __post_init__(self) -> None:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")

    def key_head_of(self, value_head: int) -> int:
        if self.value_heads_interleaved:
            return value_head % self.linear_num_key_heads
        return value_head * self.linear_num_key_heads // self.linear_num_value_heads

    def original_head(self, value_head: int) -> int:
        """A value head's number before any conversion to GGUF."""
        if not self.value_heads_interleaved:
            return value_head
        nth, key_head = divmod(value_head, self.linear_num_key_heads)
        return key_head * self.linear_num_value_heads // self.linear_num_key_heads + nth

    def heads(self, shard: Shard) -> tuple[range, list[int]]:
        """A rank's value heads, and the key heads that they use."""
        value_heads = shard.part(self.linear_num_value_heads)
        return value_heads, sorted(set(map(self.key_head_of, value_heads)))

    def split_limit(self) -> tuple[int, str]:
        return self.linear_num_value_heads, "recurrent heads"

    def slices(self, shard: Shard) -> dict[str, range]:
        return {"recurrent heads": shard.part(self.linear_num_value_heads)}

    def count_vectors(self, shard: Shard) -> int:
        values, keys = map(len, self.heads(shard))
        return 2 * keys * self.linear_key_head_dim + 3 * values * self.linear_value_head_dim

    def matrix_shapes(self, names: TensorNames, hidden: int) -> Shapes:
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        heads = self.linear_num_value_heads
        values = heads * self.linear_value_head_dim
        return {
            names.delta_qkv: (2 * keys + values, hidden),
            names.delta_gate: (values, hidden),
            names.delta_strength: (heads, hidden),
            names.delta_decay: (heads, hidden),
            names.delta_output: (hidden, values),
        }

    def cache_spec(self, shard: Shard) -> StateSpec:
        return StateSpec(
            heads=len(shard.part(self.linear_num_value_heads)),
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )


class ConvolutionConfig(msgspec.Struct, frozen=True, tag="convolution"):
    """A recurrent mixer that sees only the last few tokens: LFM2's gated short convolution."""

    channels: Size
    taps: Size

    def split_limit(self) -> tuple[int, str]:
        return self.channels, "channels"

    def slices(self, shard: Shard) -> dict[str, range]:
        return {"channels": shard.part(self.channels)}

    def count_vectors(self, shard: Shard) -> int:
        return 4 * len(shard.part(self.channels))

    def matrix_shapes(self, names: TensorNames, hidden: int) -> Shapes:
        return {
            names.convolution_input: (3 * self.channels, hidden),
            names.convolution_output: (hidden, self.channels),
        }

    def cache_spec(self, shard: Shard) -> StateSpec:
        """Its state is only the latest inputs, so the matrix has no rows."""
        return StateSpec(1, key_dim=0, value_dim=len(shard.part(self.channels)), taps=self.taps)


class DenseConfig(msgspec.Struct, frozen=True, tag="dense"):
    intermediate_size: Size

    def split_limit(self) -> tuple[int, str]:
        return self.intermediate_size, "intermediate values"

    def slices(self, shard: Shard) -> dict[str, range]:
        return {"MLP": shard.part(self.intermediate_size)}

    def inner_size(self, shard: Shard) -> int:
        """The number of intermediate values on a rank."""
        return len(shard.part(self.intermediate_size))

    def matrix_shapes(self, names: TensorNames, hidden: int) -> Shapes:
        size = self.intermediate_size
        outputs = 2 * size if names.gate == names.up else size
        ups = {name: (outputs, hidden) for name in (names.gate, names.up) if name}
        return ups | {names.down: (hidden, size)}


class ExpertsConfig(msgspec.Struct, kw_only=True, frozen=True, tag="experts"):
    num_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    norm_topk_prob: bool = True  # the chosen experts' weights are scaled to add up to 1
    shared: DenseConfig | None = None  # a shared expert, which every token goes through too
    # With these, an expert gives (up + 1) * gate * sigmoid(swiglu_alpha * gate), after gate and up
    # have been clamped to swiglu_limit.
    swiglu_limit: Positive | None = None
    swiglu_alpha: float = 1.0

    def __post_init__(self) -> None:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is above num_experts")

    def split_limit(self) -> tuple[int, str]:
        return self.moe_intermediate_size, "intermediate values"

    def slices(self, shard: Shard) -> dict[str, range]:
        return {"each expert": shard.part(self.moe_intermediate_size)}

    def inner_size(self, shard: Shard) -> int:
        routed = self.num_experts * len(shard.part(self.moe_intermediate_size))
        return routed + (self.shared.inner_size(shard) if self.shared else 0)

    def matrix_shapes(self, names: TensorNames, hidden: int) -> Shapes:
        return self.shared.matrix_shapes(names, hidden) if self.shared else {}


# Every member has `split_limit`, `slices`, `count_vectors`, `matrix_shapes` and `cache_spec`.
MixerConfig = AttentionConfig | DeltaRuleConfig | ConvolutionConfig
# Every member has `split_limit`, `slices`, `inner_size` and `matrix_shapes`.
FeedForwardConfig = DenseConfig | ExpertsConfig


class LayerConfig(msgspec.Struct, frozen=True):
    mixer: MixerConfig
    feed_forward: FeedForwardConfig


class ProjectionConfig(msgspec.Struct, frozen=True):
    """A dense layer after pooling: a classifier's, or a sentence-transformers Dense module."""

    name: str  # the prefix of its tensors' names
    outputs: Size
    has_bias: bool = True
    activation: Literal["tanh", "gelu"] | None = None
    norm: str | None = None  # the name of a norm that follows


class PoolerConfig(msgspec.Struct, kw_only=True, frozen=True):
    """How an input's last hidden states become one vector. A reranker's has one value, a logit."""

    mode: Literal["cls", "last", "mean", "mean_sqrt_len", "max"]
    projections: tuple[ProjectionConfig, ...] = ()
    # A language model reranks by the logit of a token such as "yes", minus that of a second token.
    answer_tokens: tuple[int, ...] = ()

    @property
    def reads_all_tokens(self) -> bool:
        return self.mode not in ("cls", "last")


class ModelConfig(msgspec.Struct, kw_only=True, frozen=True):
    model_type: str
    vocab_size: Size
    hidden_size: Size
    layers: tuple[LayerConfig, ...]
    max_position_embeddings: Size = 2048
    dtype: str = "bfloat16"
    quantized: QuantizedFormat | None = None
    overflows_float16: bool = False  # its activations exceed float16's range
    tie_word_embeddings: bool = False
    tensor_names: TensorNames = TensorNames()
    original_names: TensorNames | None = None  # before a conversion to GGUF. Adapters use these

    norm: NormKind = "rms"
    rms_norm_eps: float = 1e-6
    activation: Literal["silu", "gelu_tanh", "gelu"] = "silu"
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False  # for experts and their router too
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0  # scales what each mixer and feed-forward adds
    logits_scaling: Positive = 1.0  # the logits are divided by this
    final_logit_softcapping: Positive | None = None
    # Above 0, each layer also has an embedding of the token, of this width.
    hidden_size_per_layer_input: Annotated[int, msgspec.Meta(ge=0)] = 0

    pooler: PoolerConfig | None = None  # with one, the model gives vectors instead of tokens
    head_size: Size | None = None  # a reranker's head may have been cut to its answers' rows
    is_encoder: bool = False  # tokens see later ones too, so an input can't be chunked or cached
    norms_follow_residuals: bool = False  # as in BERT. Otherwise they come before each half
    has_first_norm: bool = True  # the first layer's mixer may do with the embedding's norm
    type_vocab_size: Size = 1  # segments: a reranker's document may be in the second
    first_position: Annotated[int, msgspec.Meta(ge=0)] = 0  # the position table's first used row

    tower: TowerConfig | None = None  # with one, the model is a vision tower
    pictures: PictureConfig | None = None  # with one, it takes a tower's features

    @property
    def vector_size(self) -> int:
        if self.pooler and self.pooler.answer_tokens:
            return 1
        projections = self.pooler.projections if self.pooler else ()
        return projections[-1].outputs if projections else self.hidden_size

    @property
    def expert_share(self) -> float:
        """The fraction of a layer's experts that one token uses, or 0 if there are no experts."""
        for layer in self.layers:
            if isinstance(experts := layer.feed_forward, ExpertsConfig):
                return experts.num_experts_per_tok / experts.num_experts
        return 0.0

    @property
    def attention_layers(self) -> list[AttentionConfig]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionConfig)]

    def count_weights(self, shard: Shard) -> int:
        """The number of weights in a rank's matrices. Norms and biases are too small to count."""
        vocabulary = len(shard.part(self.vocab_size))
        inputs = len(self.layers) * self.hidden_size_per_layer_input
        has_head = not (self.tie_word_embeddings or self.pooler)
        vectors = (2 if has_head else 1) * vocabulary + 3 * inputs
        for layer in self.layers:
            vectors += layer.mixer.count_vectors(shard)
            vectors += (3 if self.tensor_names.gate else 2) * layer.feed_forward.inner_size(shard)
        around_layers = self.tower.count_weights(self.hidden_size) if self.tower else 0
        return self.hidden_size * vectors + vocabulary * inputs + around_layers

    def adaptable_matrices(self) -> Shapes:
        """Every matrix that an adapter may change, by its plain name."""
        names = self.original_names or self.tensor_names
        hidden = self.hidden_size
        inputs = self.hidden_size_per_layer_input
        shapes = {names.inputs_projection: (len(self.layers) * inputs, hidden)} if inputs else {}
        for index, layer in enumerate(self.layers):
            own = layer.mixer.matrix_shapes(names, hidden)
            own |= layer.feed_forward.matrix_shapes(names, hidden)
            if inputs:
                own |= {
                    names.input_gate: (inputs, hidden),
                    names.input_projection: (hidden, inputs),
                }
            shapes |= {f"{names.layer.format(index)}.{name}": size for name, size in own.items()}
        return {plain_name(name): size for name, size in shapes.items()}

    def check_ranks(self, ranks: int) -> None:
        """Refuse a `tensor_parallel_size` that would leave a rank with an empty slice."""
        limits = [] if self.tower else [(self.vocab_size, "tokens in its vocabulary")]
        for layer in self.layers:
            limits += [layer.mixer.split_limit(), layer.feed_forward.split_limit()]
        most, what = min(limits, default=(ranks, ""))
        if ranks > most:
            raise ConfigError(
                f"tensor_parallel_size is {ranks}, but the model has {most} {what} and can be "
                f"split at most {most} ways. Lower it."
            )
