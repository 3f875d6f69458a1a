"""Gemma 4: full attention has wider heads than sliding attention, and later layers may share KV.

Small models give each layer an embedding of its own, and some have experts beside the dense MLP.
"""

from camshaft.frontend.model.families import gemma3, llama
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    Unsupported,
    all_but_every,
    check_value,
    read_layer_types,
    read_rotary,
    refuse_unless,
)

ARCHITECTURES = "Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"
_DEFAULTS = {
    **{"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    **{"max_position_embeddings": 131072, "tie_word_embeddings": True},
    **{"hidden_size_per_layer_input": 256, "sliding_window": 512},
}
_ROTARY = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
}
_NAMES = gemma3.NAMES | {
    "layer_scale": "layer_scalar",
    "router": ["router.proj.weight"],
    "router_norm": "router.scale",
    "expert_scales": "router.per_expert_scale",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_gate_and_up": ["experts.gate_up_proj"],
    "experts_gate": ["experts.{}.gate_proj.weight"],
    "experts_up": ["experts.{}.up_proj.weight"],
    "experts_down": ["experts.down_proj", "experts.{}.down_proj.weight"],
    "experts_output_norm": "post_feedforward_layernorm_2",
    "shared_output_norm": "post_feedforward_layernorm_1",
}


def describe(given: Fields) -> Description:
    given = Fields(_DEFAULTS | given)
    refuse_unless(given, use_bidirectional_attention=("vision",), rope_scaling=())
    if given["hidden_size_per_layer_input"]:
        refuse_unless(given, vocab_size_per_layer_input=(given["vocab_size"],))
    slides = read_layer_types(given, "sliding_attention", all_but_every(6, given))
    slides[-1] = False  # as transformers has it, whatever the file says
    mixers = [_attention(given, layer, each) for layer, each in enumerate(slides)]
    first_sharing = len(slides) - given.get("num_kv_shared_layers", 0)
    last_of_type = {each: layer for layer, each in enumerate(slides[: max(first_sharing, 0)])}
    if last_of_type.keys() != set(slides):
        raise Unsupported("its num_kv_shared_layers leaves a type of layer with no KV to share.")
    for layer in range(first_sharing, len(slides)):
        mixers[layer]["kv_layer"] = last_of_type[slides[layer]]
    feed_forwards = [_feed_forward(given, "kv_layer" in mixer) for mixer in mixers]
    return {
        **llama.describe(given, mixers, feed_forwards),
        **gemma3.shared_by_gemmas(given),
        **given.pick("final_logit_softcapping", "hidden_size_per_layer_input"),
        "tensor_names": _NAMES,
    }


def _attention(given: Fields, layer: int, slides: bool) -> Description:
    by_type = given.get("rope_parameters", _ROTARY)
    options = by_type.get("sliding_attention" if slides else "full_attention", {})
    values_from_keys = not slides and given.get("attention_k_eq_v", False)
    sizes = {}
    if "per_layer_config" in given:  # the newer spelling
        sizes = {int(n): value for n, value in given["per_layer_config"].items()}.get(layer, {})
    elif not slides:
        sizes["head_dim"] = given.get("global_head_dim", 512)
        if values_from_keys and "num_global_key_value_heads" in given:
            sizes["num_key_value_heads"] = given["num_global_key_value_heads"]
    for option in sizes:
        check_value("per_layer_config", option, ("head_dim", "num_key_value_heads"))
    return {
        **llama.attention(given, read_rotary(given, options, 1e4 if slides else 1e6)),
        **sizes,
        "query_scale": 1.0,
        "sliding_window": given["sliding_window"] if slides else None,
        "normalizes_values": True,
        "values_from_keys": values_from_keys,
    }


def _feed_forward(given: Fields, shares_kv: bool) -> Description:
    factor = 2 if shares_kv and given.get("use_double_wide_mlp") else 1
    dense = llama.dense(factor * given.get("intermediate_size", 0))
    if not given.get("enable_moe_block"):
        return dense
    return {
        "type": "experts",
        **given.pick("num_experts", "moe_intermediate_size"),
        "num_experts_per_tok": given.get("top_k_experts"),
        "shared": dense,
    }
