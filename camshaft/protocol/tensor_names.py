"""What a checkpoint calls each part of a model."""

import re

import msgspec

# A model is saved with one of these prefixes if it has a head, and without if it has none.
# `language_model` and `text_model` mark a multimodal checkpoint's, and `base_model` an adapter's.
_PREFIXES = re.compile(
    r"^((base_model|transformer|model|language_model|text_model|bert|roberta|mpnet|nomic_bert)\.)+"
)
_OTHER_SPELLINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "vision_tower.vision_model.": "vision_tower.",
    "projection_weight": "projection.weight",
    ".default.weight": ".weight",
}
# The fields of `TensorNames` that each name one matrix which an adapter may change, besides `qkv`
_ADAPTABLE = (
    *("attention_output", "gate", "up", "down", "input_gate", "input_projection"),
    *("delta_qkv", "delta_gate", "delta_strength", "delta_decay", "delta_output"),
    *("convolution_input", "convolution_output", "inputs_projection"),
)


def plain_name(name: str) -> str:
    """One spelling for all the names that a safetensors file may have for a tensor."""
    for old, new in _OTHER_SPELLINGS.items():
        name = name.replace(old, new)
    return _PREFIXES.sub("", name)


class TensorNames(msgspec.Struct, frozen=True):
    """Tensor names, with Llama's and Qwen's as defaults. None means that there is no such tensor.

    Names leave out `.weight` and `.bias`, except those marked as full names.
    """

    embedding: str = "model.embed_tokens"
    position_embedding: str | None = None
    segment_embedding: str | None = None
    embedding_norm: str | None = None
    final_norm: str | None = "model.norm"
    relative_bias: str | None = None  # added to attention scores, by the distance's bucket
    head: str = "lm_head"
    inputs_embedding: str = "model.embed_tokens_per_layer"  # these three make per-layer inputs
    inputs_projection: str = "model.per_layer_model_projection"
    inputs_norm: str = "model.per_layer_projection_norm"
    layers_are_transposed: bool = False  # matrices are stored [inputs, outputs]

    layer: str = "model.layers.{}"  # the prefix of all names below
    mixer_norm: str = "input_layernorm"
    mixer_output_norm: str | None = None
    feed_forward_norm: str = "post_attention_layernorm"
    feed_forward_output_norm: str | None = None
    input_gate: str = "per_layer_input_gate"  # these three add the layer's own input
    input_projection: str = "per_layer_projection"
    input_norm: str = "post_per_layer_input_norm"
    layer_scale: str | None = None  # full name

    # Attention
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or fused
    query_norm: str | None = None
    key_norm: str | None = None
    attention_output: str = "self_attn.o_proj"
    sinks: str | None = None  # full name

    # The short convolution
    convolution_input: str = "conv.in_proj"
    convolution: str = "conv.conv"
    convolution_output: str = "conv.out_proj"

    # The gated delta rule
    delta_qkv: str = "linear_attn.in_proj_qkv"
    delta_gate: str = "linear_attn.in_proj_z"
    delta_strength: str = "linear_attn.in_proj_b"
    delta_decay: str = "linear_attn.in_proj_a"
    delta_convolution: str = "linear_attn.conv1d"
    delta_norm: str = "linear_attn.norm"
    delta_output: str = "linear_attn.out_proj"
    decay_bias: str = "linear_attn.dt_bias"  # full name
    decay_rate: str = "linear_attn.A_log"  # full name
    decay_rate_is_log: bool = True  # else the file holds -exp of it

    # A dense feed-forward, or the shared expert. If `gate` equals `up`, it holds both in turn.
    gate: str | None = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"

    # Experts. Each tuple lists the full names that different checkpoints use for one tensor. The
    # tensor holds all experts, unless its name has a `{}` for an expert's index.
    router: tuple[str, ...] = ("mlp.gate.weight",)
    experts_gate_and_up: tuple[str, ...] = ("mlp.experts.gate_up_proj",)  # or else the next two
    experts_gate: tuple[str, ...] = ("mlp.experts.{}.gate_proj.weight",)
    experts_up: tuple[str, ...] = ("mlp.experts.{}.up_proj.weight",)
    experts_down: tuple[str, ...] = ("mlp.experts.down_proj", "mlp.experts.{}.down_proj.weight")
    experts_are_transposed: bool = False  # their stacks are [experts, inputs, outputs]
    gates_alternate: bool = False  # with the ups, where one tensor has both
    shared_gate: str | None = None
    router_norm: str | None = None  # full name
    expert_scales: str | None = None  # full name
    experts_norm: str | None = None  # in place of `feed_forward_norm`
    experts_output_norm: str | None = None  # both of these or neither
    shared_output_norm: str | None = None

    def translate_to(self, other: "TensorNames") -> dict[str, str]:
        """Map the names of adaptable matrices to another format's."""
        return {getattr(self, field): getattr(other, field) for field in _ADAPTABLE}
