"""A model's shape, as its family reads it from config.json and the workers build it."""

from typing import Annotated, Literal

import msgspec

Size = Annotated[int, msgspec.Meta(ge=1)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


class RotaryConfig(msgspec.Struct, frozen=True):
    rope_theta: Positive = 10000.0
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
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


class TensorNames(msgspec.Struct, frozen=True):
    """Without `.weight` and `.bias`. The defaults are Llama's. None: the model has no such part."""

    embedding: str = "model.embed_tokens"
    position_embedding: str | None = None
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers.{}"  # the rest are within it
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or fused
    query_norm: str | None = None
    key_norm: str | None = None
    attention_output: str = "self_attn.o_proj"
    attention_output_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    gate: str | None = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    mlp_output_norm: str | None = None
    layers_are_transposed: bool = False  # matrices are stored [inputs, outputs]


class ModelConfig(msgspec.Struct, kw_only=True, frozen=True):
    """Fields keep the names that they have in Llama's config.json, where it has them."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Annotated[Size, msgspec.Meta(multiple_of=2)]
    max_position_embeddings: Size = 2048
    dtype: str = "bfloat16"
    tie_word_embeddings: bool = False
    tensor_names: TensorNames = TensorNames()

    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    rms_norm_eps: float = 1e-6
    activation: Literal["silu", "gelu_tanh"] = "silu"
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    query_scale: Positive | None = None  # default: head_dim ** -0.5

    rotary: RotaryConfig | None = RotaryConfig()
    sliding_layers: tuple[int, ...] = ()  # these see only the last `sliding_window` tokens
    sliding_window: Size = 4096
    sliding_rotary: RotaryConfig | None = None  # default: `rotary`
