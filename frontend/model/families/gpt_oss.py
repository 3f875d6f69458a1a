"""gpt-oss: attention sinks, short windows in every other layer, and clamped experts with biases."""

from camshaft.frontend.model.families import llama
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    all_but_every,
)

ARCHITECTURES = ("GptOssForCausalLM",)
_DEFAULTS = {
    **{"head_dim": 64, "attention_bias": True, "rms_norm_eps": 1e-5, "rope_theta": 150000.0},
    **{"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "sliding_window": 128},
}
_NAMES = {
    "sinks": "self_attn.sinks",
    "router": ["mlp.router.weight"],
    "experts_gate": [],
    "experts_are_transposed": True,
    "gates_alternate": True,
}


def describe(given: Fields) -> Description:
    given = Fields(_DEFAULTS | given)
    experts = {
        "type": "experts",
        "num_experts": given.get("num_local_experts", given.get("num_experts")),
        "moe_intermediate_size": given.get("intermediate_size"),
        **given.pick("num_experts_per_tok", "swiglu_limit", "swiglu_alpha"),
    }
    mixers = llama.sliding(given, given["sliding_window"], all_but_every(2, given))
    model = llama.describe(given, mixers, [experts] * len(mixers))
    return model | {"tensor_names": _NAMES, "mlp_bias": True, "overflows_float16": True}
