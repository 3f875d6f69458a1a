"""Gemma 3, text only: norms after each block too, and sliding layers with a rotary of their own."""

from typing import Any

from camshaft.frontend.model.families import llama, qwen3
from camshaft.frontend.model.families.options import (
    Fields,
    read_activation,
    read_rotary,
    read_sliding,
    refuse_unless,
)

ARCHITECTURES = ("Gemma3ForCausalLM",)
_DEFAULTS = {
    **{"head_dim": 256, "num_key_value_heads": 4, "max_position_embeddings": 131072},
    **{"tie_word_embeddings": True, "rope_theta": 1e6},
}
_NAMES = {
    **qwen3.HEAD_NORMS,
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}


def describe(given: Fields) -> dict[str, Any]:
    refuse_unless(
        given,
        attn_logit_softcapping=(),
        final_logit_softcapping=(),
        use_bidirectional_attention=(False,),
    )
    by_layer_type = given.get("rope_parameters", {})
    full = by_layer_type.get("full_attention", {}) | given.get("rope_scaling", {})
    given = Fields(_DEFAULTS | given | {"rope_scaling": full, "rope_parameters": None})
    sliding = by_layer_type.get("sliding_attention", {})
    theta = given.get("rope_local_base_freq", 1e4)
    period = given.get("sliding_window_pattern", 6)
    layers = [n for n in range(given.get("num_hidden_layers", 0)) if (n + 1) % period]
    return {
        **llama.describe(given),
        **read_sliding(given, given.get("sliding_window", 4096), layers),
        "sliding_rotary": read_rotary(given, sliding, theta),
        "tensor_names": _NAMES,
        "norm": "rms_plus_one",
        "activation": read_activation(given, "hidden_activation", "gelu_pytorch_tanh"),
        "embedding_scale": given.get("hidden_size", 0) ** 0.5,
        "query_scale": given.get("query_pre_attn_scalar", 256) ** -0.5,
    }
