"""Translates GGUF metadata into a config.json."""

from collections.abc import Callable
from typing import Any, NamedTuple

from camshaft.frontend.model.families.options import Fields, Unsupported, refuse_unless
from camshaft.frontend.model.gguf.tensors import Tensors, split_fused

# config.json's names, and GGUF's after the architecture's prefix
_OPTIONS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "final_logit_softcapping": "final_logit_softcapping",
}
_ROTARY_OPTIONS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
_GPT2_OPTIONS = {
    "n_embd": "embedding_length",
    "n_inner": "feed_forward_length",
    "n_layer": "block_count",
    "n_head": "attention.head_count",
    "n_positions": "context_length",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
}
_EXPERT_OPTIONS = {
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_GRANITE_OPTIONS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_DELTA_RULE_OPTIONS = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "full_attention_interval": "full_attention_interval",
}
_GEMMA_27B_LAYERS = 62


def _rename(given: Fields, names: dict[str, str]) -> dict[str, Any]:
    return {ours: given[theirs] for ours, theirs in names.items() if theirs in given}


def _common(given: Fields) -> dict[str, Any]:
    config, rotary = _rename(given, _OPTIONS | _EXPERT_OPTIONS), _rename(given, _ROTARY_OPTIONS)
    config.setdefault("head_dim", given["embedding_length"] // given["attention.head_count"])
    refuse_unless(given, **{"attention.value_length": (config["head_dim"],)})
    if factor := rotary.get("factor", given.get("rope.scale_linear")):
        rotary = {"rope_type": "linear", "factor": factor} | rotary
    return config | ({"rope_scaling": rotary} if rotary.get("rope_type", "none") != "none" else {})


def _like_llama(given: Fields) -> dict[str, Any]:
    config = _common(given)
    refuse_unless(given, **{"rope.dimension_count": (config["head_dim"],)})
    return config


def _granite(given: Fields) -> dict[str, Any]:
    refuse_unless(given, expert_shared_feed_forward_length=(0,))
    return _like_llama(given) | _rename(given, _GRANITE_OPTIONS)


def _qwen3_moe(given: Fields) -> dict[str, Any]:
    return _like_llama(given) | {
        "norm_topk_prob": True
    }  # not in the file. llama.cpp assumes it too


def _qwen3_5(given: Fields) -> dict[str, Any]:
    config = _common(given) | _rename(given, _DELTA_RULE_OPTIONS)
    config["num_hidden_layers"] -= given.get("nextn_predict_layers", 0)  # these only draft
    kinds = given.get("attention.recurrent_layers", [])
    return config | {
        "linear_value_head_dim": given["ssm.inner_size"] // given["ssm.time_step_rank"],
        "partial_rotary_factor": given["rope.dimension_count"] / config["head_dim"],
        "layer_types": ["linear_attention" if each else "full_attention" for each in kinds],
    }


def _sliding_layers(given: Fields) -> list[str]:
    slides = given.get("attention.sliding_window_pattern", 6)
    if isinstance(slides, int):
        slides = [(layer + 1) % slides for layer in range(given["block_count"])]
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _for_each_layer(given: Fields, key: str) -> list[int]:
    return given[key] if isinstance(given[key], list) else [given[key]] * given["block_count"]


def _gemma3(given: Fields) -> dict[str, Any]:
    config, layers = _like_llama(given), given["block_count"]
    # The file doesn't hold the queries' scale. Only the 27B model's isn't the usual one.
    unusual = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": unusual if layers == _GEMMA_27B_LAYERS else config["head_dim"],
        "rope_local_base_freq": given.get("rope.freq_base_swa"),
        "sliding_window": given.get("attention.sliding_window", 0),
        "layer_types": _sliding_layers(given),
    }


def _gemma4(given: Fields) -> dict[str, Any]:
    config, kinds = _like_llama(given), _sliding_layers(given)
    widths = _for_each_layer(given, "feed_forward_length")
    kv_heads = _for_each_layer(given, "attention.head_count_kv")
    head_dims = {
        "full_attention": config["head_dim"],
        "sliding_attention": given["attention.key_length_swa"],
    }
    return config | {
        "layer_types": kinds,
        "per_layer_config": {
            str(layer): {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(kinds)
        },
        "rope_parameters": {  # `rope_freqs` stops the frequencies that full attention doesn't use
            "full_attention": {"rope_theta": given["rope.freq_base"]},
            "sliding_attention": {"rope_theta": given.get("rope.freq_base_swa")},
        },
        "sliding_window": given["attention.sliding_window"],
        "attention_k_eq_v": f"blk.{kinds.index('full_attention')}.attn_v.weight" not in given,
        "num_kv_shared_layers": given.get("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": given.get("embedding_length_per_layer_input", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "enable_moe_block": bool(given.get("expert_count")),
        "num_experts": given.get("expert_count"),
        "top_k_experts": given.get("expert_used_count"),
    }


class _Architecture(NamedTuple):
    model_type: str
    describe: Callable[[Fields], dict[str, Any]] = _like_llama
    interleaves_heads: bool = False  # the converter reorders the rows of q and k
    may_have_experts: bool = False


_ARCHITECTURES = {
    "llama": _Architecture("llama", interleaves_heads=True),  # Mistral's files say so too
    "smollm3": _Architecture("smollm3", interleaves_heads=True),
    "granite": _Architecture("granite", _granite, interleaves_heads=True),
    "granitemoe": _Architecture("granitemoe", _granite, True, may_have_experts=True),
    "qwen2": _Architecture("qwen2"),
    "qwen3": _Architecture("qwen3"),
    "qwen3moe": _Architecture("qwen3_moe", _qwen3_moe, may_have_experts=True),
    "qwen35": _Architecture("qwen3_5_text", _qwen3_5),
    "qwen35moe": _Architecture("qwen3_5_moe_text", _qwen3_5, may_have_experts=True),
    "gemma3": _Architecture("gemma3_text", _gemma3),
    "gemma4": _Architecture("gemma4_text", _gemma4, may_have_experts=True),
    "gpt2": _Architecture("gpt2", lambda given: _rename(given, _GPT2_OPTIONS)),
}


def write_config(metadata: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    """Also marks the tensors whose rows are interleaved, and splits those that are fused."""
    name = metadata.get("general.architecture", "missing")
    refuse_unless({"architecture": name}, architecture=tuple(_ARCHITECTURES))
    architecture, prefix = _ARCHITECTURES[name], f"{name}."
    # Some options show only in which tensors there are, so their names are included.
    given = Fields({key.removeprefix(prefix): value for key, value in (metadata | tensors).items()})
    if not architecture.may_have_experts:
        refuse_unless(given, expert_count=(0,))
    try:
        config: dict[str, Any] = architecture.describe(given) | {
            "model_type": architecture.model_type,
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in tensors,
        }
    except KeyError as missing:
        raise Unsupported(f"it has no {missing.args[0]}.") from None
    for tensor_name, tensor in tensors.items():
        if architecture.interleaves_heads and tensor_name.split(".")[-2] in ("attn_q", "attn_k"):
            tensor.interleaved_head_dim = config["head_dim"]
    split_fused(tensors, gate_rows=given.get("ssm.inner_size", 0))
    return config
