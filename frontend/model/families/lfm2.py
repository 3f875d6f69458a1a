"""LFM2: most mixers are short convolutions."""

from camshaft.frontend.model.families import llama
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    layer_numbers,
    read_layer_types,
    refuse_unless,
)

ARCHITECTURES = ("Lfm2ForCausalLM",)
_NAMES = {
    **{"final_norm": "model.embedding_norm", "attention_output": "self_attn.out_proj"},
    **{"query_norm": "self_attn.q_layernorm", "key_norm": "self_attn.k_layernorm"},
    **{"mixer_norm": "operator_norm", "feed_forward_norm": "ffn_norm"},
    **{"gate": "feed_forward.w1", "up": "feed_forward.w3", "down": "feed_forward.w2"},
}


def describe(given: Fields) -> Description:
    refuse_unless(given, conv_bias=(False,))
    given.setdefault("rope_theta", 1e6)
    layers = layer_numbers(given)
    usual = [layer not in given.get("full_attn_idxs", layers) for layer in layers]
    sizes = {"channels": given.get("hidden_size"), "taps": given.get("conv_L_cache", 3)}
    mixers = [
        {"type": "convolution", **sizes} if is_convolution else llama.attention(given)
        for is_convolution in read_layer_types(given, "conv", usual)
    ]
    return {
        **llama.describe(given, mixers, [llama.dense(_inner_size(given)) for _ in layers]),
        "tensor_names": _NAMES,
        "rms_norm_eps": given.get("norm_eps", 1e-5),
        "tie_word_embeddings": given.get("tie_embedding", given.get("tie_word_embeddings", True)),
    }


def _inner_size(given: Fields) -> int:
    size: int = given.get("block_ff_dim", given.get("intermediate_size", 0))
    if not given.get("block_auto_adjust_ff_dim", True):
        return size
    if "block_ffn_dim_multiplier" in given.nulls:
        return 2 * size // 3
    size = int(given.get("block_ffn_dim_multiplier", 1) * (2 * size // 3))
    return size + -size % int(given.get("block_multiple_of", 256))
