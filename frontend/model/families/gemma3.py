"""Gemma 3: norms after each half of a layer too, and sliding layers with their own rotary.

EmbeddingGemma is the same without the causal mask.
"""

from camshaft.frontend.model.families import llama, qwen3
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    all_but_every,
    read_activation,
    read_layer_types,
    read_rotary,
    refuse_unless,
)

ARCHITECTURES = "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "Gemma3TextModel"
_DEFAULTS = {  # the published multimodal checkpoints leave these out
    **{"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    **{"max_position_embeddings": 131072, "tie_word_embeddings": True},
}
OUTPUT_NORMS = {
    "mixer_output_norm": "post_attention_layernorm",
    "feed_forward_norm": "pre_feedforward_layernorm",
    "feed_forward_output_norm": "post_feedforward_layernorm",
}
NAMES = OUTPUT_NORMS | qwen3.HEAD_NORMS


def describe(given: Fields) -> Description:
    refuse_unless(
        given,
        attn_logit_softcapping=(),
        final_logit_softcapping=(),
    )
    given = Fields(_DEFAULTS | given)
    by_type = given.get("rope_parameters", {})
    scale = given.get("query_pre_attn_scalar", 256)

    def attention(options: Description, theta: float) -> Description:
        rotary = read_rotary(given, options, theta)
        return llama.attention(given, rotary) | {"query_scale": scale**-0.5}

    options = by_type.get("full_attention", {}) | given.get("rope_scaling", {})
    full = attention(options, given.get("rope_theta", 1e6))
    local = attention(by_type.get("sliding_attention", {}), given.get("rope_local_base_freq", 1e4))
    window = given.get("sliding_window", 4096)
    if is_encoder := given.get("use_bidirectional_attention", False):
        window = window and window // 2 + 1  # the file counts both directions
    usual = all_but_every(given.get("sliding_window_pattern", 6), given)
    mixers = [
        local | {"sliding_window": window} if slides and window else full
        for slides in read_layer_types(given, "sliding_attention", usual)
    ]
    differences = {"tensor_names": NAMES, "norm": "rms_plus_one", "overflows_float16": True}
    differences["is_encoder"] = is_encoder
    return llama.describe(given, mixers) | shared_by_gemmas(given) | differences


def shared_by_gemmas(given: Fields) -> Description:
    return {
        "activation": read_activation(given, "hidden_activation", "gelu_pytorch_tanh"),
        "embedding_multiplier": given.get("hidden_size", 0) ** 0.5,
    }
