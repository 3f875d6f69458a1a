"""Qwen3.5 with experts, and a shared expert that has a gate of its own."""

from camshaft.frontend.model.families import llama, qwen3, qwen3_5, qwen3_moe
from camshaft.frontend.model.families.options import Description, Fields, layer_numbers

ARCHITECTURES = "Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"
_NAMES = {
    **qwen3.HEAD_NORMS,
    **{part: f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "shared_gate": "mlp.shared_expert_gate",
}


def describe(given: Fields) -> Description:
    shared = llama.dense(given.get("shared_expert_intermediate_size"))
    feed_forwards = [qwen3_moe.experts(given) | {"shared": shared} for _ in layer_numbers(given)]
    return qwen3_5.describe(given, feed_forwards) | {"tensor_names": _NAMES}
