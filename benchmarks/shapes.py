"""The config.json of real models, as far as it decides their shape. Weights are made up."""

from typing import Any

_SIZES = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads head_dim"""


def shape(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    common = {"model_type": model_type, "max_position_embeddings": 32768, "dtype": "bfloat16"}
    return common | dict(zip(_SIZES.split(), sizes, strict=True)) | others


def _experts(count: int, chosen: int, size: int) -> dict[str, int]:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": size}


_TIED = {"tie_word_embeddings": True}
SHAPES = {
    "llama-8b": shape("llama", 128256, 4096, 14336, 32, 32, 8, 128),
    "llama-1b": shape("llama", 128256, 2048, 8192, 16, 32, 8, 64, **_TIED),
    "qwen3-0.6b": shape("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, **_TIED),
    "qwen3-30b-a3b": shape(
        "qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128, **_experts(128, 8, 768)
    ),
    "qwen3.5-9b": shape("qwen3_5_text", 248320, 4096, 12288, 32, 16, 4, 256),
    "qwen3.5-35b-a3b": shape(
        *("qwen3_5_moe_text", 248320, 2048, 512, 40, 16, 2, 256),
        **_experts(256, 8, 512),
        shared_expert_intermediate_size=512,
    ),
    "gemma3-1b": shape("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 256, sliding_window=512),
    "gemma4-31b": shape(
        *("gemma4_text", 262144, 5376, 21504, 60, 32, 16, 256),
        **{"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True},
        **{"sliding_window": 1024, "hidden_size_per_layer_input": 0},
    ),
    "gpt-oss-20b": shape("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 64, **_experts(32, 4, 2880)),
    "gemma2-9b": shape("gemma2", 256000, 3584, 14336, 42, 16, 8, 256),
    "lfm2-1.2b": shape(
        "lfm2", 65536, 2048, 12288, 16, 32, 8, 64, full_attn_idxs=[1, 5, 8, 10, 12, 14]
    ),
    "mpnet-base": shape("mpnet", 30527, 768, 3072, 12, 12, 12, 64, max_position_embeddings=514),
    "bert-base": shape("bert", 30522, 768, 3072, 12, 12, 12, 64, max_position_embeddings=512),
}
