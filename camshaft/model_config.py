"""A model's shape, as the frontend reads it from config.json and the workers build it."""

from typing import Annotated, Literal

import msgspec

Size = Annotated[int, msgspec.Meta(ge=1)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


class RotaryConfig(msgspec.Struct, frozen=True):
    rope_theta: Positive = 10000.0
    rope_type: Literal["default", "linear", "llama3"] = "default"
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Size = 8192


class ModelConfig(msgspec.Struct, kw_only=True, frozen=True):
    """Fields keep the names that they have in config.json."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Annotated[Size, msgspec.Meta(multiple_of=2)]
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rotary: RotaryConfig = RotaryConfig()
