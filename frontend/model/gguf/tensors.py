"""How a GGUF file's tensors differ from those of the checkpoint that it was converted from."""

import re
from typing import Any

from msgspec.structs import replace

from camshaft.frontend.model.families.options import Unsupported
from camshaft.protocol.gguf_tensors import GgufTensor
from camshaft.protocol.model_config import DeltaRuleConfig, MixerConfig, ModelConfig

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
}
# Ollama's names within a layer, and llama.cpp's
_OLLAMA_NAMES = {"ssm_dt": "ssm_dt.bias", "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}
# llama.cpp applies these wherever a file has them: the head's bias, LongRoPE, a matrix's factor.
_OPTIONAL_TENSORS = re.compile(r"output\.bias|rope_factors_.*|.*\.scale")


def adapt_shape(shape: ModelConfig, tensors: Tensors, divisors: list[float]) -> ModelConfig:
    """Adjusts a model's config to GGUF's tensor names and conventions.

    `divisors` are the values of `rope_freqs.weight`: Llama 3.1's scaling, or Gemma 4's.
    """
    names = shape.tensor_names
    renamed = {field: name for field, name in _NAMES.items() if getattr(names, field) is not None}
    renamed["qkv"] = ("attn_qkv",) if len(names.qkv) == 1 else ("attn_q", "attn_k", "attn_v")
    if "blk.0.ffn_norm.weight" not in tensors and not names.mixer_output_norm:  # Qwen3.5
        renamed["feed_forward_norm"] = "post_attention_norm"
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
        norm="rms" if shape.norm == "rms_plus_one" else shape.norm,  # the file holds the sum
        qkv_bias=has_bias(renamed["qkv"][0]),
        attention_output_bias=has_bias("attn_output"),
        mlp_bias=has_bias("ffn_up"),
    )


def _adapt(mixer: MixerConfig, divisors: list[float]) -> MixerConfig:
    if isinstance(mixer, DeltaRuleConfig):
        # The order can't be undone, since the output matrix's quantized blocks span several heads.
        return replace(mixer, value_heads_interleaved=True)
    if mixer.sliding_window or not mixer.rotary:
        return mixer
    return replace(mixer, rotary=replace(mixer.rotary, frequency_divisors=tuple(divisors)))


def rename_as_llama_cpp(tensors: Tensors) -> None:
    for name in list(tensors):
        *layer, kind = name.split(".", 2)
        if kind in _OLLAMA_NAMES:
            tensors[".".join([*layer, _OLLAMA_NAMES[kind]])] = tensors.pop(name)


def split_fused(tensors: Tensors, gate_rows: int) -> None:
    """Splits the two pairs of a recurrent layer's matrices that newer converters fuse."""
    for name, tensor in list(tensors.items()):
        layer, _, kind = name.removesuffix(".weight").rpartition(".")
        rows = tensor.shape[0]
        if kind == "attn_qkv_gate":
            halves = {"attn_qkv": range(rows - gate_rows), "attn_gate": range(rows)[-gate_rows:]}
        elif kind == "ssm_beta_alpha":
            halves = {"ssm_beta": range(rows // 2), "ssm_alpha": range(rows // 2, rows)}
        else:
            continue
        row_bytes = tensors.pop(name).size // rows
        for half, its_rows in halves.items():
            tensors[f"{layer}.{half}.weight"] = replace(
                tensor,
                offset=tensor.offset + its_rows.start * row_bytes,
                size=len(its_rows) * row_bytes,
                shape=(len(its_rows), *tensor.shape[1:]),
            )
