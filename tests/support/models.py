"""Tiny random checkpoints, saved by transformers itself, and transformers as the reference."""

import json
from itertools import pairwise

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
EOS, SECOND_EOS = 2, 0
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# No dimension is a multiple of a vector's width.
TINY_SHAPE = {
    "vocab_size": 261,
    "hidden_size": 54,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 4096,
}
SLIDES = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
GEMMA_ROTARY = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 1.5}
GRANITE |= {"attention_multiplier": 0.2}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
QWEN3_5 = {
    **{"num_hidden_layers": 3, "head_dim": 24, "linear_conv_kernel_dim": 4},
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **{"linear_num_key_heads": 3, "linear_num_value_heads": 9},
    **{"linear_key_head_dim": 11, "linear_value_head_dim": 35},
}
GEMMA4 = {
    **{"num_hidden_layers": 5, "sliding_window": 21, "global_head_dim": 24},
    "layer_types": [
        f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")
    ],
    **{"vocab_size_per_layer_input": 261, "hidden_size_per_layer_input": 13},
    "final_logit_softcapping": 7.0,
}
GEMMA4_EXPERTS = {
    **{"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 37},
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
}
MINISTRAL_ROTARY = YARN | {"rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL_ROTARY |= {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}
GPT_OSS = {"num_local_experts": 7, "num_experts_per_tok": 3, "swiglu_limit": 1.5}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
LFM2 |= {"block_multiple_of": 13}
# By `model_type`, and then perhaps some words for a variant
FAMILIES = {
    "llama": {"rope_parameters": YARN | {"rope_theta": 100.0}},
    "mistral": {"sliding_window": 5},
    "qwen2": SLIDES | {"use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": {},
    "gemma3_text": SLIDES | {"query_pre_attn_scalar": 24, "rope_parameters": GEMMA_ROTARY},
    "gpt2": {"hidden_size": 60},
    "smollm3": {"no_rope_layers": [1, 0], "pad_token_id": 0},
    "granite": GRANITE,
    "granitemoe": GRANITE | {"num_local_experts": 7, "num_experts_per_tok": 3},
    "qwen3_moe": EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 41},
    "gemma4_text": GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text with experts": GEMMA4 | GEMMA4_EXPERTS,
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma2": SLIDES | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 24},
    "ministral3": {"rope_parameters": MINISTRAL_ROTARY, "pad_token_id": 0},
    "gpt_oss": SLIDES | GPT_OSS,
    "phi3": {"head_dim": 12, "hidden_size": 72, "sliding_window": 21, "pad_token_id": 0},
    "lfm2": LFM2,
}
LLAMA3_ROTARY = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CHECKPOINTS = {
    "bfloat16, sharded": {"max_shard_size": "30KB"},
    "float16, tied, biases, one KV head": {
        "dtype": "float16",
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": 1,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0},
    },
    "float32, wide heads, no grouping": {
        "dtype": "float32",
        "head_dim": 80,
        "num_key_value_heads": 6,
        "rope_parameters": LLAMA3_ROTARY,
    },
    "more heads in a group than rows in a tile": {
        "hidden_size": 56,
        "num_attention_heads": 14,
        "num_key_value_heads": 1,
    },
}


def byte_level_tokenizer():
    """Three special tokens, 256 bytes, and "EN"."""
    names = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "EN"]
    vocab = {name: index for index, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocab, [("E", "N")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def byte_fallback_tokenizer():
    """SentencePiece's style: a mark for spaces, the first of which is dropped, and raw bytes."""
    names = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocab = {name: index for index, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def save_tokenizer(folder, tokenizer=None, chat_template=CHAT_TEMPLATE):
    (tokenizer or byte_level_tokenizer()).save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": chat_template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def mean_for(name):
    return 1.0 if any(word in name for word in ("norm", "Norm.weight", "ln_", "scal")) else 0.0


def randomize(model):
    """Weights are large enough that attention is sharp and every one matters."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.requires_grad or "layer_scalar" in name:
            # A low rate of decay makes recurrent layers remember the whole prompt.
            tensor.normal_(-3.0 if "A_log" in name else mean_for(name), 0.2)


def save_tiny_model(
    folder, family="llama", dtype="bfloat16", max_shard_size="1GB", edit=None, **changes
):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    fields = TINY_SHAPE | {"eos_token_id": EOS, "bos_token_id": 1} | changes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family.split()[0], **fields))
    with torch.no_grad():
        randomize(model)
        if edit:
            edit(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    save_tokenizer(folder)
    return folder


def save_scripted_model(folder, chains=None, **changes):
    """Each token decides the next. ">" leads to "x", "EN", "D"; "<" to an emoji; "!" to an EOS."""
    encode = byte_level_tokenizer().encode
    chains = chains or [
        encode(">xEND!").ids,
        encode("<😀!").ids,
        [*encode("!").ids, EOS, SECOND_EOS, EOS],
    ]
    following = {a: b for chain in chains for a, b in pairwise(chain)}

    def write_script(model):
        for name, parameter in model.named_parameters():
            parameter.fill_(1.0 if "norm" in name else 0.0)
        for dimension, (token, successor) in enumerate(following.items()):
            model.model.embed_tokens.weight[token, dimension] = 1.0
            model.lm_head.weight[successor, dimension] = 4.0
            model.lm_head.weight[[EOS, SECOND_EOS], dimension] += 1.0  # the runners-up

    return save_tiny_model(folder, edit=write_script, eos_token_id=[EOS, SECOND_EOS], **changes)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reference_logprobs(model, token_ids):
    """[position, token], by transformers in float32. Row p predicts the token at p + 1."""
    import torch

    with torch.inference_mode():
        return model(torch.tensor([token_ids])).logits[0].log_softmax(-1).numpy()


def load_reference(name):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, experts_implementation="eager", attn_implementation="eager"
    )


def assert_matches_reference(result, reference, tolerance):
    """A greedy result with logprobs and prompt logprobs."""
    [choice], prompt = result.outputs, result.prompt_token_ids
    expected = reference_logprobs(reference, prompt + choice.token_ids)
    assert choice.token_ids == expected[len(prompt) - 1 : -1].argmax(-1).tolist()
    positions = result.prompt_logprobs[1:] + choice.logprobs
    for row, entries in zip(expected[:-1], positions, strict=True):
        for token, entry in entries.items():
            assert abs(entry.logprob - row[token]) < tolerance


def quick_or_long(names, quick):
    """Parameters, of which `make test` runs only the quick ones."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.long) for name in names]
