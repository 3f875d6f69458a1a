"""Granite with experts."""

from camshaft.frontend.model.families import granite
from camshaft.frontend.model.families.options import Description, Fields, layer_numbers

ARCHITECTURES = ("GraniteMoeForCausalLM",)
_NAMES = {  # as published, and as transformers names them in memory
    field: [f"block_sparse_moe.{name}" for name in names]
    for field, names in {
        "router": ["router.layer.weight", "router.weight"],
        "experts_gate_and_up": ["input_linear.weight", "experts.gate_up_proj"],
        "experts_gate": [],
        "experts_down": ["output_linear.weight", "experts.down_proj"],
    }.items()
}


def describe(given: Fields) -> Description:
    experts = {
        "type": "experts",
        "num_experts": given.get("num_local_experts", 8),
        "num_experts_per_tok": given.get("num_experts_per_tok", 2),
        "moe_intermediate_size": given.get("intermediate_size"),
    }
    feed_forwards = [experts for _ in layer_numbers(given)]
    return granite.describe(given, feed_forwards) | {"tensor_names": _NAMES}
