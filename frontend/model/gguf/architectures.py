"""Translates GGUF metadata into a config.json, whether llama.cpp or Ollama wrote it."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from camshaft.frontend.model.families.options import (
    Fields,
    Unsupported,
    check_value,
    layer_numbers,
    refuse_unless,
)
from camshaft.frontend.model.gguf.tensors import Tensors, rename_as_llama_cpp, split_fused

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
    "mrope_section": "rope.dimension_sections",
}
_ROTARY_OPTIONS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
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
# Ollama's keys, and llama.cpp's for the same things
_OLLAMA_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
}
_NORMALIZES_EXPERTS = "expert_weights_norm", "norm_top_k_prob"
# Keys that change the numbers, and the values with which they don't. Any other value is refused,
# unless the architecture applies the key.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["attention.causal", "ssm.v_head_reordered", *_NORMALIZES_EXPERTS], (True,)),
    **dict.fromkeys(["expert_count", "attention.shared_kv_layers", "rope.scaling.alpha"], (0,)),
    **dict.fromkeys([f"{its}_logit_softcapping" for its in ("attn", "router", "final")], (0,)),
    **dict.fromkeys(["attention.max_alibi_bias", "attention.clamp_kqv"], (0,)),
    **dict.fromkeys(["attention.indexer.key_length", "attention.temperature_scale"], (0,)),
    **dict.fromkeys(["embedding_scale", "residual_scale", "logit_scale"], (0, 1)),  # 0 is unset
    **dict.fromkeys(["expert_weights_scale", "expert_group_count"], (0, 1)),
    **dict.fromkeys(["rope.scaling.yarn_ext_factor", "rope.scaling.extrapolation_factor"], (1, -1)),
    **{"rope.scaling.attn_factor": (1,), "rope.scaling.yarn_log_multiplier": (0,)},
    "expert_gating_func": (0, 1),  # 1 is softmax
}
_GEMMA3_LAYERS = {26: "1B", 34: "4B", 48: "12B", 62: "27B"}
_GEMMA3_SCALED_CONTEXT = 131072


def _rename(given: Fields, names: dict[str, str]) -> dict[str, Any]:
    return {ours: given[theirs] for ours, theirs in names.items() if theirs in given}


def _common(given: Fields) -> dict[str, Any]:
    config = _rename(given, _OPTIONS | _EXPERT_OPTIONS)
    rotary = _rename(given, _ROTARY_OPTIONS)
    config.setdefault("head_dim", given["embedding_length"] // given["attention.head_count"])
    refuse_unless(given, **{"attention.value_length": (config["head_dim"],)})
    if factor := rotary.get("factor", given.get("rope.scale_linear")):
        rotary = {"rope_type": "linear", "factor": factor, "mscale": 1} | rotary
    return config | ({"rope_scaling": rotary} if rotary.get("rope_type", "none") != "none" else {})


def _like_llama(given: Fields) -> dict[str, Any]:
    config = _common(given)
    refuse_unless(given, **{"rope.dimension_count": (config["head_dim"],)})
    return config


def _llama(given: Fields) -> dict[str, Any]:
    window = given.get("attention.sliding_window")
    as_mistral = {"model_type": "mistral", "sliding_window": window} if window else {}
    return _like_llama(given) | as_mistral


def _granite(given: Fields) -> dict[str, Any]:
    refuse_unless(given, expert_shared_feed_forward_length=(0,))
    refuse_unless(given, **{"rope.scaling.finetuned": (True,)})  # here, false means no rotary
    return _like_llama(given) | _rename(given, _GRANITE_OPTIONS)


def _qwen3_moe(given: Fields) -> dict[str, Any]:
    # Few files say, and llama.cpp assumes so.
    return _like_llama(given) | {"norm_topk_prob": all(given.pick(*_NORMALIZES_EXPERTS).values())}


def _qwen3_5(given: Fields) -> dict[str, Any]:
    config = _common(given) | _rename(given, _DELTA_RULE_OPTIONS)
    config["num_hidden_layers"] -= given.get("nextn_predict_layers", 0)  # multi-token prediction
    kinds = given.get("attention.recurrent_layers", [])
    if isinstance(kv_heads := config.get("num_key_value_heads"), list):  # Ollama's: 0 if recurrent
        if len(set(kv_heads) - {0}) != 1:
            raise Unsupported(f"its attention.head_count_kv is {kv_heads}, and not one number.")
        config["num_key_value_heads"] = max(kv_heads)
        if 0 in kv_heads:
            kinds = [count == 0 for count in kv_heads]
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
    config = _like_llama(given)
    size = _GEMMA3_LAYERS.get(given["block_count"])
    context = given.get("context_length", _GEMMA3_SCALED_CONTEXT)
    # Ollama's files of Google's models have two mistakes, which it corrects as it reads them. Other
    # models of this architecture, such as Rnj-1, have a window as long as their context.
    has_window = 0 < given.get("attention.sliding_window", 0) < context
    is_large = size in ("4B", "12B", "27B") or (
        context >= _GEMMA3_SCALED_CONTEXT and "mm.tokens_per_image" in given
    )
    scaling = given.pick("rope.scaling.type", "rope.scaling.factor", "rope.scale_linear")
    if has_window and is_large and not scaling:
        config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    if not (has_window and size == "1B"):
        refuse_unless(given, final_logit_softcapping=(0,))
    # The file doesn't hold the queries' scale. Only the 27B model's isn't the usual one.
    unusual = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": unusual if size == "27B" else config["head_dim"],
        "rope_local_base_freq": given.get("rope.freq_base_swa"),
        "sliding_window": given.get("attention.sliding_window", 0),
        "layer_types": _sliding_layers(given),
    }


def _gemma4(given: Fields) -> dict[str, Any]:
    config = _like_llama(given)
    kinds = _sliding_layers(given)
    widths = _for_each_layer(given, "feed_forward_length")
    kv_heads = _for_each_layer(given, "attention.head_count_kv")
    head_dims = {
        "full_attention": config["head_dim"],
        "sliding_attention": given["attention.key_length_swa"],
    }
    like_keys = "attention.value_length_swa", "rope.dimension_count_swa"
    refuse_unless(given, **dict.fromkeys(like_keys, (head_dims["sliding_attention"],)))
    return config | {
        "final_logit_softcapping": given.get("final_logit_softcapping") or None,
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


def _gemma2(given: Fields) -> dict[str, Any]:
    config = _like_llama(given) | given.pick("attn_logit_softcapping", "final_logit_softcapping")
    is_27b = given["block_count"] == 46  # as in Gemma 3, the file doesn't hold the queries' scale
    unusual = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": unusual if is_27b else config["head_dim"],
        "sliding_window": given.get(_WINDOW, 4096),
    }


def _embedding_gemma(given: Fields) -> dict[str, Any]:
    return _gemma3(given) | {"use_bidirectional_attention": True}


def _gpt_oss(given: Fields) -> dict[str, Any]:
    given.setdefault("rope.scaling.type", "yarn")
    given.setdefault("rope.scaling.yarn_truncate", False)
    inner = given["blk.0.ffn_gate_exps.weight"].shape[1]
    return _like_llama(given) | {"intermediate_size": inner, "sliding_window": given[_WINDOW]}


def _phi3(given: Fields) -> dict[str, Any]:
    config = _common(given)
    config["partial_rotary_factor"] = (
        given.get("rope.dimension_count", config["head_dim"]) / config["head_dim"]
    )
    if "long_factor" in given:
        config["rope_scaling"] = given.pick("long_factor", "short_factor") | {
            "rope_type": "longrope",
            "attention_factor": given.get("rope.scaling.attn_factor", 1),
            "original_max_position_embeddings": given["rope.scaling.original_context_length"],
        }
    else:
        refuse_unless(given, **{"rope.scaling.attn_factor": (1,)})
    return config | {"sliding_window": given.get(_WINDOW) or None}


def _lfm2(given: Fields) -> dict[str, Any]:
    kv_heads = _for_each_layer(given, "attention.head_count_kv")
    return _like_llama(given) | {
        "num_key_value_heads": max(kv_heads),
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "conv_L_cache": given["shortconv.l_cache"],
        "norm_eps": given.get("attention.layer_norm_rms_epsilon"),
        "block_auto_adjust_ff_dim": False,
    }


def _bert(given: Fields) -> dict[str, Any]:
    """It may have been a RoBERTa, whose first positions the converter has cut off."""
    return _like_llama(given) | {
        "layer_norm_eps": given["attention.layer_norm_epsilon"],
        "type_vocab_size": math.prod(given["token_types.weight"].shape[:-1]),
        "hidden_act": given.get("hidden_activation"),
    }


def _modern_bert(given: Fields) -> dict[str, Any]:
    return (
        _like_llama(given)
        | given.pick("hidden_activation")
        | {
            "norm_eps": given.get(
                "attention.layer_norm_epsilon", given.get(_OPTIONS["rms_norm_eps"])
            ),
            "norm_bias": "token_embd_norm.bias" in given,
            "local_attention": given[_WINDOW],
            "global_attn_every_n_layers": given.get("attention.sliding_window_pattern"),
            "global_rope_theta": given.get("rope.freq_base"),
            "local_rope_theta": given.get("rope.freq_base_swa"),
        }
    )


class _Architecture(NamedTuple):
    model_type: str
    describe: Callable[[Fields], dict[str, Any]] = _like_llama
    applies: tuple[str, ...] = ()  # the keys that it implements, so `_refuse_unapplied` skips them
    interleaves_heads: bool = False  # the converter reorders the rows of q and k


_WINDOW = "attention.sliding_window"
_EXPERTS = "expert_count"
_CAUSAL = "attention.causal"
_MISTRAL3_KEYS = "attention.temperature_scale", "rope.scaling.yarn_log_multiplier"
_GRANITE_KEYS = tuple(_GRANITE_OPTIONS.values())
_GEMMA_KEYS = (_WINDOW, "final_logit_softcapping")
_GEMMA4_KEYS = *_GEMMA_KEYS, _EXPERTS, "attention.shared_kv_layers"
_ARCHITECTURES = {
    "llama": _Architecture("llama", _llama, (_WINDOW,), interleaves_heads=True),  # Mistral too
    "smollm3": _Architecture("smollm3", interleaves_heads=True),
    "granite": _Architecture("granite", _granite, _GRANITE_KEYS, interleaves_heads=True),
    "granitemoe": _Architecture(
        "granitemoe", _granite, (*_GRANITE_KEYS, _EXPERTS), interleaves_heads=True
    ),
    "qwen2": _Architecture("qwen2"),
    "qwen3": _Architecture("qwen3"),
    "qwen3moe": _Architecture("qwen3_moe", _qwen3_moe, (_EXPERTS, *_NORMALIZES_EXPERTS)),
    "qwen3vl": _Architecture("qwen3"),
    "qwen3vlmoe": _Architecture("qwen3_moe", _qwen3_moe, (_EXPERTS, *_NORMALIZES_EXPERTS)),
    "qwen35": _Architecture("qwen3_5_text", _qwen3_5),
    "qwen35moe": _Architecture("qwen3_5_moe_text", _qwen3_5, (_EXPERTS,)),
    "gemma3": _Architecture("gemma3_text", _gemma3, _GEMMA_KEYS),
    "gemma4": _Architecture("gemma4_text", _gemma4, _GEMMA4_KEYS),
    "gemma2": _Architecture("gemma2", _gemma2, (*_GEMMA_KEYS, "attn_logit_softcapping")),
    "mistral3": _Architecture("mistral3", applies=_MISTRAL3_KEYS, interleaves_heads=True),
    **dict.fromkeys(["gpt-oss", "gptoss"], _Architecture("gpt_oss", _gpt_oss, (_WINDOW, _EXPERTS))),
    "phi3": _Architecture("phi3", _phi3, (_WINDOW, "rope.scaling.attn_factor")),
    "lfm2": _Architecture("lfm2", _lfm2),
    "bert": _Architecture("bert", _bert, (_CAUSAL,)),
    "nomic-bert": _Architecture("nomic_bert", _bert, (_CAUSAL,)),
    "modern-bert": _Architecture("modernbert", _modern_bert, (_CAUSAL, _WINDOW)),
    "gemma-embedding": _Architecture("gemma3_text", _embedding_gemma, (_CAUSAL, *_GEMMA_KEYS)),
    "gpt2": _Architecture("gpt2", lambda given: _rename(given, _GPT2_OPTIONS)),
}


def write_config(metadata: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    """Returns config.json's content, and edits `tensors` to match.

    It renames Ollama's tensors, marks those with interleaved rows, and splits fused ones.
    """
    name = metadata.get("general.architecture", "missing")
    check_value("architecture", name, _ARCHITECTURES)
    rename_as_llama_cpp(tensors)
    is_ollamas_embedder = name == "gemma3" and "dense_2.weight" in tensors
    architecture = _ARCHITECTURES["gemma-embedding" if is_ollamas_embedder else name]
    prefix = f"{name}."
    # Some options show only in which tensors there are, so their names are included.
    given = Fields({key.removeprefix(prefix): value for key, value in (metadata | tensors).items()})
    given |= {key: given[ollamas] for ollamas, key in _OLLAMA_KEYS.items() if ollamas in given}
    try:
        _check_layer_count(given, tensors)
        config: dict[str, Any] = {
            "model_type": architecture.model_type,
            **architecture.describe(given),
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in tensors,
        }
    except KeyError as missing:
        raise Unsupported(f"it has no {missing.args[0]}.") from None
    _refuse_unapplied(Fields(given | dict.fromkeys(architecture.applies)), config)
    split_fused(tensors, given.get("ssm.inner_size", 0), has_output_gate="ssm.inner_size" in given)
    for tensor_name, tensor in tensors.items():
        if architecture.interleaves_heads and re.search(r"\.attn_[qk]\.", tensor_name):
            tensor.interleaved_head_dim = config["head_dim"]
    return config


def _check_layer_count(given: Fields, tensors: Tensors) -> None:
    """Refuses a damaged `block_count`, which could drop layers or make lists of a billion."""
    count = len(layer_numbers(given, "block_count"))
    for name in tensors:
        if name.startswith("blk.") and int(name.split(".")[1]) >= count:
            raise ValueError(f"block_count is {count}, but it has {name}.")


def _refuse_unapplied(given: Fields, config: dict[str, Any]) -> None:
    """Refuses metadata that would change the numbers, and that the architecture doesn't apply."""
    refuse_unless(given, **_NEUTRAL_VALUES)
    if given.get(_WINDOW, 0) < given.get("context_length", math.inf):
        refuse_unless(given, **{_WINDOW: (0,)})
    head_dim = config.get("head_dim") or config["n_embd"] // config["n_head"]
    usual_scale = 1 if config["model_type"] == "gemma4_text" else head_dim**-0.5
    if not math.isclose(given.get("attention.scale", 0), usual_scale, rel_tol=1e-6):
        refuse_unless(given, **{"attention.scale": (0, usual_scale)})
