"""How a GGUF file's tensors differ from those of the checkpoint that it was converted from."""

import re
from typing import Any

from msgspec.structs import replace

from camshaft.frontend.model.families.options import Unsupported
from camshaft.protocol.gguf_tensors import GgufTensor
from camshaft.protocol.model_config import (
    AttentionConfig,
    DeltaRuleConfig,
    MixerConfig,
    ModelConfig,
)

Tensors = dict[str, GgufTensor]

# GGUF's value for each field of `TensorNames`. A field that is None stays so.
_NAMES: dict[str, Any] = {
    **{"embedding": "token_embd", "position_embedding": "position_embd", "head": "output"},
    **{"inputs_embedding": "per_layer_token_embd", "inputs_projection": "per_layer_model_proj"},
    **{"inputs_norm": "per_layer_proj_norm", "final_norm": "output_norm", "layer": "blk.{}"},
    **{"mixer_norm": "attn_norm", "mixer_output_norm": "post_attention_norm"},
    **{"feed_forward_norm": "ffn_norm", "feed_forward_output_norm": "post_ffw_norm"},
    **{"input_gate": "inp_gate", "input_projection": "proj", "input_norm": "post_norm"},
    **{"layer_scale": "layer_output_scale.weight", "layers_are_transposed": False},
    **{"query_norm": "attn_q_norm", "key_norm": "attn_k_norm", "attention_output": "attn_output"},
    **{"delta_qkv": "attn_qkv", "delta_gate": "attn_gate", "delta_output": "ssm_out"},
    **{"delta_strength": "ssm_beta", "delta_decay": "ssm_alpha", "delta_norm": "ssm_norm"},
    **{"delta_convolution": "ssm_conv1d", "decay_bias": "ssm_dt.bias", "decay_rate": "ssm_a"},
    **{"decay_rate_is_log": False, "gate": "ffn_gate", "up": "ffn_up", "down": "ffn_down"},
    **{"router": ("ffn_gate_inp.weight",), "experts_gate_and_up": ("ffn_gate_up_exps.weight",)},
    **{f"experts_{part}": (f"ffn_{part}_exps.weight",) for part in ("gate", "up", "down")},
    **{"shared_gate": "ffn_gate_inp_shexp", "router_norm": "ffn_gate_inp.scale"},
    **{"expert_scales": "ffn_down_exps.scale", "experts_norm": "pre_ffw_norm_2"},
    **{"experts_output_norm": "post_ffw_norm_2", "shared_output_norm": "post_ffw_norm_1"},
    **{"segment_embedding": "token_types", "embedding_norm": "token_embd_norm"},
    **{"qkv": ("attn_q", "attn_k", "attn_v"), "sinks": "attn_sinks.weight"},
    **{"convolution_input": "shortconv.in_proj", "convolution_output": "shortconv.out_proj"},
    **{"convolution": "shortconv.conv", "experts_are_transposed": False, "gates_alternate": False},
}
# Ollama's names, without any layer's prefix, and llama.cpp's
_OLLAMA_NAMES = {
    **{"ssm_dt": "ssm_dt.bias", "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"},
    **{f"attn_out.{kind}": f"attn_output.{kind}" for kind in ("weight", "bias")},
    **{"attn_sinks": "attn_sinks.weight", "norm.weight": "output_norm.weight"},
    **{"dense.0.weight": "dense_2.weight", "dense.1.weight": "dense_3.weight"},
}
_LAYER_PREFIX = re.compile(r"(blk\.\d+\.)?(.*)", re.DOTALL)
# llama.cpp applies these wherever a file has them: the head's bias, LongRoPE, a matrix's factor.
_OPTIONAL_TENSORS = re.compile(r"output\.bias|rope_factors_.*|.*\.scale")


def adapt_shape(shape: ModelConfig, tensors: Tensors, divisors: list[float]) -> ModelConfig:
    """Adjusts a model's config to GGUF's tensor names and conventions.

    `divisors` are the values of `rope_freqs.weight`: Llama 3.1's scaling, or Gemma 4's.
    """
    names = shape.tensor_names
    renamed = {field: name for field, name in _NAMES.items() if getattr(names, field) is not None}
    if shape.norms_follow_residuals:
        renamed |= {"mixer_norm": "attn_output_norm", "feed_forward_norm": "layer_output_norm"}
    elif "blk.0.ffn_norm.weight" not in tensors and not names.mixer_output_norm:  # Qwen3.5, gpt-oss
        renamed["feed_forward_norm"] = "post_attention_norm"
    if names.gate == names.up:
        renamed["gate"] = renamed["up"]
    if not names.embedding_norm and "token_embd_norm.weight" in tensors:  # LFM2
        renamed["final_norm"] = "token_embd_norm"
    if answers := tensors.get("cls.output.weight"):  # a decoder that reranks
        renamed["head"] = "cls.output"
        shape = replace(shape, head_size=answers.shape[0])
    if names.shared_gate:
        renamed |= {part: f"ffn_{part}_shexp" for part in ("gate", "up", "down")}

    for name in filter(_OPTIONAL_TENSORS.fullmatch, tensors):
        if name.split(".", 2)[-1] not in renamed.values():
            raise Unsupported(f"it has a tensor {name}, which Camshaft doesn't apply.")

    def has_bias(name: str) -> bool:
        return any(f"blk.{layer}.{name}.bias" in tensors for layer in range(len(shape.layers)))

    return replace(
        shape,
        layers=tuple(replace(each, mixer=_adapt(each.mixer, divisors)) for each in shape.layers),
        tensor_names=replace(names, **renamed),
        original_names=names,
        norm="rms" if shape.norm == "rms_plus_one" else shape.norm,  # the file holds the sum
        qkv_bias=has_bias("attn_q"),
        attention_output_bias=has_bias("attn_output"),
        mlp_bias=has_bias("ffn_up") or has_bias("ffn_up_exps"),
    )


def _adapt(mixer: MixerConfig, divisors: list[float]) -> MixerConfig:
    if isinstance(mixer, DeltaRuleConfig):
        # The order can't be undone, since the output matrix's quantized blocks span several heads.
        return replace(mixer, value_heads_interleaved=True)
    if (
        not (divisors and isinstance(mixer, AttentionConfig) and mixer.rotary)
        or mixer.sliding_window
    ):
        return mixer
    return replace(mixer, rotary=replace(mixer.rotary, frequency_divisors=tuple(divisors)))


def rename_as_llama_cpp(tensors: Tensors) -> None:
    for name in list(tensors):
        layer, kind = _LAYER_PREFIX.findall(name)[0]
        if kind in _OLLAMA_NAMES:
            tensors[layer + _OLLAMA_NAMES[kind]] = tensors.pop(name)


def split_fused(tensors: Tensors, gate_rows: int, has_output_gate: bool) -> None:
    """Splits the matrices that some converters fuse. `gate_rows` is for a recurrent layer."""
    for name, tensor in list(tensors.items()):
        layer, kind = _LAYER_PREFIX.findall(name)[0]
        kind, _, suffix = kind.rpartition(".")
        rows = tensor.shape[0]
        if kind == "attn_qkv_gate":
            sizes = {"attn_qkv": rows - gate_rows, "attn_gate": gate_rows}
        elif kind == "ssm_beta_alpha":
            sizes = dict.fromkeys(["ssm_beta", "ssm_alpha"], rows // 2)
        elif kind == "attn_qkv" and (output := tensors.get(f"{layer}attn_output.weight")):
            queries = output.shape[1] * (1 + has_output_gate)
            sizes = {"attn_q": queries} | dict.fromkeys(["attn_k", "attn_v"], (rows - queries) // 2)
        else:
            continue
        row_bytes = tensors.pop(name).size // rows
        offset = tensor.offset
        for part, count in sizes.items():
            shape = count, *tensor.shape[1:]
            size = count * row_bytes
            tensors[f"{layer}{part}.{suffix}"] = replace(
                tensor, offset=offset, size=size, shape=shape
            )
            offset += size
