"""Converts `save_tiny_model`'s float32 checkpoints to GGUF, with the changes that llama.cpp's
converter makes.
"""

import json

import gguf
import numpy as np

from tests.support.gguf_models import tokenizer_metadata, write_gguf
from tests.support.models import load_reference

_ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
_RENAMED = {
    "mistral": "llama",
    "ministral3": "mistral3",
    "gpt_oss": "gpt-oss",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
}
_KEYS = {
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers n_layer",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "context_length": "max_position_embeddings n_positions",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "shortconv.l_cache": "conv_L_cache",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
}
_WITHIN_LAYER = {  # where the `gguf` package's table doesn't apply
    "sinks": "attn_sinks.weight",
    "router.bias": "ffn_gate_inp.bias",
    "gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "down_proj_bias": "ffn_down_exps.bias",
    "dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "router.weight": "ffn_gate_inp.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}


def convert(folder, path, metadata=None, extra_tensors=None, edit=None):
    config = json.loads((folder / "config.json").read_text())
    family = config["model_type"].removesuffix("_text")
    architecture = _RENAMED.get(family, family)
    names, weights = (
        gguf.get_tensor_name_map(_ARCHITECTURES[architecture], 64),
        load_reference(folder),
    )
    tensors = dict(extra_tensors or {})
    for name, tensor in weights.state_dict().items():
        if name == "lm_head.weight" and weights.config.tie_word_embeddings:
            continue
        new_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        for ending, within in _WITHIN_LAYER.items():
            new_name = f"blk.{name.split('.')[2]}.{within}" if name.endswith(ending) else new_name
        tensor = _change(architecture, config, name, tensor.numpy())
        if "gate_up_exps" in new_name and architecture != "gemma4":
            halves = zip(("gate", "up"), np.split(tensor, 2, axis=1), strict=True)
            tensors |= {new_name.replace("gate_up", half): its for half, its in halves}
        else:
            tensors[new_name] = tensor
    if edit:
        edit(tensors)
    fields = {
        f"*.{key}": config[option]
        for key, options in _KEYS.items()
        for option in options.split()
        if config.get(option) is not None and (architecture != "gpt2" or option.startswith("n_"))
    }
    fields |= tokenizer_metadata(config["vocab_size"]) | (metadata or {})
    return write_gguf(path, architecture, fields, tensors)


def _change(architecture, config, name, tensor):
    is_rotated = "q_proj" in name or "k_proj" in name
    if architecture in ("llama", "smollm3", "granite", "granitemoe", "mistral3") and is_rotated:
        halves = tensor.reshape(-1, 2, config["head_dim"] // 2, *tensor.shape[1:])
        return halves.swapaxes(1, 2).reshape(tensor.shape)
    if architecture == "gpt2" and ".c_" in name:
        return tensor.T
    if architecture == "gpt-oss" and ".experts." in name:
        tensor = tensor.swapaxes(1, -1)
        return np.hstack([tensor[:, ::2], tensor[:, 1::2]]) if "gate_up" in name else tensor
    if "linear_attn" in name:
        return _change_recurrent(config, name, tensor.squeeze())
    if architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe") and name.endswith("norm.weight"):
        return tensor + 1
    return tensor.squeeze() if "shared_expert_gate" in name else tensor


def _change_recurrent(config, name, tensor):
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def deal(rows):
        by_key_head = rows.reshape(keys, values // keys, -1, *rows.shape[1:])
        return by_key_head.swapaxes(0, 1).reshape(rows.shape)

    if "qkv" in name or "conv1d" in name:
        first = 2 * keys * config["linear_key_head_dim"]
        return np.concatenate([tensor[:first], deal(tensor[first:])])
    if "out_proj" in name:
        return deal(tensor.T).T
    if "A_log" in name:
        return deal(-np.exp(tensor))
    return tensor if "norm" in name else deal(tensor)
