"""Qwen3.5: most mixers are recurrent. Attention has a gate, and rotates only part of each head."""

from camshaft.frontend.model.families import llama, qwen3
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    all_but_every,
    read_layer_types,
    read_rotary,
    refuse_unless,
)

ARCHITECTURES = "Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"
_DELTA_RULE = {
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}


def describe(given: Fields, feed_forwards: list[Description] | None = None) -> Description:
    refuse_unless(given, hidden_act=("silu", "swish"), attn_output_gate=(True,))
    given.setdefault("head_dim", 256)
    # The three axes of its multimodal rotary all hold the position when there is only text.
    options = {"partial_rotary_factor": given.get("partial_rotary_factor", 0.25)}
    options |= llama.rotary_options(given)
    rotary = read_rotary(given, options, given.get("rope_theta", 1e4), may_be_partial=True)
    attention = llama.attention(given, rotary) | {"has_output_gate": True}
    recurrent = {"type": "delta_rule", **_DELTA_RULE, **given.pick(*_DELTA_RULE)}
    usual = all_but_every(given.get("full_attention_interval", 4), given)
    mixers = [
        recurrent if is_recurrent else attention
        for is_recurrent in read_layer_types(given, "linear_attention", usual)
    ]
    differences = {"tensor_names": qwen3.HEAD_NORMS, "norm": "rms_plus_one"}
    return llama.describe(given, mixers, feed_forwards) | differences
