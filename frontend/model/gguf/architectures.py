"""Translates GGUF metadata into a config.json, and says where GGUF's tensors differ from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from camshaft.frontend.model.families.options import Fields, Unsupported, refuse_unless
from camshaft.protocol.gguf_tensors import GgufTensor
from camshaft.protocol.model_config import ModelConfig

Tensors = dict[str, GgufTensor]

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
# For each field of `TensorNames`
_TENSOR_NAMES = {
    **{"embedding": "token_embd", "position_embedding": "position_embd", "head": "output"},
    **{"final_norm": "output_norm", "layer": "blk.{}", "attention_norm": "attn_norm"},
    **{"query_norm": "attn_q_norm", "key_norm": "attn_k_norm", "attention_output": "attn_output"},
    **{"attention_output_norm": "post_attention_norm", "mlp_norm": "ffn_norm", "gate": "ffn_gate"},
    **{"up": "ffn_up", "down": "ffn_down", "mlp_output_norm": "post_ffw_norm"},
}
_GEMMA_27B_LAYERS = 62


def _rename(given: Fields, names: dict[str, str]) -> dict[str, Any]:
    return {ours: given[theirs] for ours, theirs in names.items() if theirs in given}


def _like_llama(given: Fields) -> dict[str, Any]:
    config, rotary = _rename(given, _OPTIONS), _rename(given, _ROTARY_OPTIONS)
    head_dim = config.setdefault(
        "head_dim", given["embedding_length"] // given["attention.head_count"]
    )
    whole_heads = dict.fromkeys(["rope.dimension_count", "attention.value_length"], (head_dim,))
    refuse_unless(given, expert_count=(0,), **whole_heads)
    if factor := rotary.get("factor", given.get("rope.scale_linear")):
        rotary = {"rope_type": "linear", "factor": factor} | rotary
    return config | ({"rope_scaling": rotary} if rotary.get("rope_type", "none") != "none" else {})


def _gemma3(given: Fields) -> dict[str, Any]:
    config, layers = _like_llama(given), given["block_count"]
    slides = given.get("attention.sliding_window_pattern", 6)
    if isinstance(slides, int):
        slides = [(layer + 1) % slides for layer in range(layers)]
    # The file doesn't hold the queries' scale. Only the 27B model's isn't the usual one.
    unusual = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "query_pre_attn_scalar": unusual if layers == _GEMMA_27B_LAYERS else config["head_dim"],
        "rope_local_base_freq": given.get("rope.freq_base_swa"),
        "sliding_window": given.get("attention.sliding_window", 0),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
    }


class _Architecture(NamedTuple):
    model_type: str
    describe: Callable[[Fields], dict[str, Any]] = _like_llama
    interleaves_heads: bool = False  # the converter reorders the rows of q and k


_ARCHITECTURES = {
    "llama": _Architecture("llama", interleaves_heads=True),  # Mistral's files say so too
    "qwen2": _Architecture("qwen2"),
    "qwen3": _Architecture("qwen3"),
    "gemma3": _Architecture("gemma3_text", _gemma3),
    "gpt2": _Architecture("gpt2", lambda given: _rename(given, _GPT2_OPTIONS)),
}


def write_config(metadata: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    """Also marks the tensors whose rows are interleaved."""
    name = metadata.get("general.architecture", "missing")
    refuse_unless({"architecture": name}, architecture=tuple(_ARCHITECTURES))
    architecture, prefix = _ARCHITECTURES[name], f"{name}."
    given = Fields({key.removeprefix(prefix): value for key, value in metadata.items()})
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
    return config


def adapt_shape(shape: ModelConfig, tensors: Tensors, divisors: list[float]) -> ModelConfig:
    """`divisors` are those of `rope_freqs.weight`, which carries Llama 3.1's scaling."""
    names = shape.tensor_names
    renamed: dict[str, Any] = {
        field: name for field, name in _TENSOR_NAMES.items() if getattr(names, field)
    }
    qkv = ("attn_qkv",) if len(names.qkv) == 1 else ("attn_q", "attn_k", "attn_v")
    return replace(
        shape,
        tensor_names=replace(names, qkv=qkv, layers_are_transposed=False, **renamed),
        norm="rms" if shape.norm == "rms_plus_one" else shape.norm,  # the file holds the sum
        qkv_bias=f"blk.0.{qkv[0]}.bias" in tensors,
        attention_output_bias="blk.0.attn_output.bias" in tensors,
        mlp_bias="blk.0.ffn_up.bias" in tensors,
        rotary=shape.rotary and replace(shape.rotary, frequency_divisors=tuple(divisors)),
    )
