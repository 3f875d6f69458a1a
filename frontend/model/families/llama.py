"""Llama 2 and 3, and SmolLM."""

from typing import Any

from camshaft.frontend.model.families.options import Fields, read_activation, read_rotary

ARCHITECTURES = "LlamaForCausalLM", "LLaMAForCausalLM"


def describe(given: Fields) -> dict[str, Any]:
    heads, has_bias = given.get("num_attention_heads", 1), given.get("attention_bias", False)
    parameters = given.get("rope_scaling") or given.get("rope_parameters", {})
    rotary = read_rotary(given, parameters, given.get("rope_theta", 10000.0))
    longest = given.get("max_position_embeddings", 2048)
    if rotary["rope_type"] == "yarn":  # people add it to a file to get a longer context
        longest = max(longest, int(rotary["factor"] * rotary["original_max_position_embeddings"]))
    return {
        "num_key_value_heads": heads,
        "head_dim": given.get("hidden_size", 0) // heads,
        **given.pick("model_type", "vocab_size", "hidden_size", "intermediate_size"),
        **given.pick("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
        **given.pick("rms_norm_eps", "tie_word_embeddings", "mlp_bias"),
        "max_position_embeddings": longest,
        "activation": read_activation(given, "hidden_act", "silu"),
        "qkv_bias": has_bias,
        "attention_output_bias": has_bias,
        "rotary": rotary,
    }
