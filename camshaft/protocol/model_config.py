"""A model's shape, as its family reads it from config.json and the workers build it.

A model is a list of layers. Each has a *mixer*, through which tokens see earlier ones, and a
*feed-forward*. Fields keep the names that they have in config.json, where it has them.
"""

from typing import Annotated, Literal

import msgspec

from camshaft.protocol.tensor_names import TensorNames

Size = Annotated[int, msgspec.Meta(ge=1)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


class RotaryConfig(msgspec.Struct, frozen=True):
    rope_theta: Positive = 10000.0
    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional"] = "default"
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: Positive = 1.0
    original_max_position_embeddings: Size = 8192
    frequency_divisors: tuple[Positive, ...] = ()  # from a GGUF file, one for each frequency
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
    query_scale: Positive | None = None  # default: head_dim ** -0.5
    sliding_window: Size | None = None  # the most tokens that a query sees, its own included
    has_output_gate: bool = False  # the query matrix holds a query and then a gate for each head
    normalizes_values: bool = False
    values_from_keys: bool = False  # there is no value matrix: the key matrix serves for both
    kv_layer: int | None = None  # it has no KV of its own, and reads that earlier layer's

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")


class DeltaRuleConfig(msgspec.Struct, kw_only=True, frozen=True, tag="delta_rule"):
    """A recurrent mixer: the gated delta rule of Yang et al., "Gated Delta Networks" (2024)."""

    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Size
    # GGUF's converter reorders the value heads, so that they take the key heads in rotation.
    # Otherwise neighbours share a key head.
    heads_are_dealt: bool = False

    def __post_init__(self) -> None:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")

    def key_head_of(self, value_head: int) -> int:
        if self.heads_are_dealt:
            return value_head % self.linear_num_key_heads
        return value_head * self.linear_num_key_heads // self.linear_num_value_heads


class DenseConfig(msgspec.Struct, frozen=True, tag="dense"):
    intermediate_size: Size


class ExpertsConfig(msgspec.Struct, kw_only=True, frozen=True, tag="experts"):
    num_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    norm_topk_prob: bool = True  # the chosen experts' weights are scaled to add up to 1
    shared: DenseConfig | None = None  # every token goes through this one too

    def __post_init__(self) -> None:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is above num_experts")


class LayerConfig(msgspec.Struct, frozen=True):
    mixer: AttentionConfig | DeltaRuleConfig
    feed_forward: DenseConfig | ExpertsConfig


class ProjectionConfig(msgspec.Struct, frozen=True):
    """A dense layer after pooling: a classifier's, or a sentence-transformers Dense module."""

    name: str  # of its tensors
    outputs: Size
    has_bias: bool = True
    has_tanh: bool = False


class PoolerConfig(msgspec.Struct, kw_only=True, frozen=True):
    """How an input's last hidden states become one vector. A reranker's has one value, a logit."""

    mode: Literal["cls", "last", "mean", "mean_sqrt_len", "max"]
    projections: tuple[ProjectionConfig, ...] = ()
    # A language model reranks by the logit of a token such as "yes", less that of any second one.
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
    overflows_float16: bool = False  # its activations do
    tie_word_embeddings: bool = False
    tensor_names: TensorNames = TensorNames()

    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    rms_norm_eps: float = 1e-6
    activation: Literal["silu", "gelu_tanh", "gelu"] = "silu"
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0  # for what each mixer and feed-forward adds
    logits_scaling: Positive = 1.0  # a divisor
    final_logit_softcapping: Positive | None = None
    # Above 0, each layer also has an embedding of the token, of this width.
    hidden_size_per_layer_input: Annotated[int, msgspec.Meta(ge=0)] = 0

    pooler: PoolerConfig | None = None  # with one, the model gives vectors instead of tokens
    # In an encoder, every token sees its whole input, and each norm follows its residual.
    is_encoder: bool = False
    type_vocab_size: Size = 1  # segments: a reranker's document may be in the second
    first_position: Annotated[int, msgspec.Meta(ge=0)] = 0  # rows before it in the table are unused

    @property
    def vector_size(self) -> int:
        if self.pooler and self.pooler.answer_tokens:
            return 1
        projections = self.pooler.projections if self.pooler else ()
        return projections[-1].outputs if projections else self.hidden_size

    @property
    def expert_share(self) -> float:
        """The part of a layer's experts that one token uses. 0 if there are none."""
        for layer in self.layers:
            if isinstance(experts := layer.feed_forward, ExpertsConfig):
                return experts.num_experts_per_tok / experts.num_experts
        return 0.0
