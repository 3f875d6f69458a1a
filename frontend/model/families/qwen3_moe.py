"""Qwen3 with experts, in all layers or only in some."""

from camshaft.frontend.model.families import llama, mistral, qwen3
from camshaft.frontend.model.families.options import Description, Fields, layer_numbers

ARCHITECTURES = ("Qwen3MoeForCausalLM",)


def describe(given: Fields) -> Description:
    sparse = experts(given) | {"norm_topk_prob": given.get("norm_topk_prob", False)}
    period = given.get("decoder_sparse_step", 1)
    dense_layers = given.get("mlp_only_layers", [])
    feed_forwards = [
        sparse
        if (layer + 1) % period == 0 and layer not in dense_layers
        else llama.dense(given.get("intermediate_size"))
        for layer in layer_numbers(given)
    ]
    mixers = mistral.mixers(given) if given.get("use_sliding_window") else None
    return llama.describe(given, mixers, feed_forwards) | {"tensor_names": qwen3.HEAD_NORMS}


def experts(given: Fields) -> Description:
    return {
        "type": "experts",
        "num_experts": given.get("num_experts", given.get("num_local_experts")),
        **given.pick("num_experts_per_tok", "moe_intermediate_size"),
    }
