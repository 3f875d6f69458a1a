"""GPT-2: learned positions, layer norms, biases everywhere, and no gate."""

from camshaft.frontend.model.families import llama
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    layer_numbers,
    read_activation,
    refuse_unless,
)

ARCHITECTURES = ("GPT2LMHeadModel",)
_NAMES = {
    **{"embedding": "wte", "position_embedding": "wpe", "final_norm": "ln_f", "layer": "h.{}"},
    **{"mixer_norm": "ln_1", "qkv": ["attn.c_attn"], "attention_output": "attn.c_proj"},
    **{"feed_forward_norm": "ln_2", "gate": None, "up": "mlp.c_fc", "down": "mlp.c_proj"},
    "layers_are_transposed": True,
}


def describe(given: Fields) -> Description:
    refuse_unless(
        given,
        scale_attn_weights=(True,),
        scale_attn_by_inverse_layer_idx=(False,),
        add_cross_attention=(False,),
    )
    width = given.get("n_embd", 768)
    heads = given.get("n_head", 12)
    given.setdefault("n_layer", 12)
    layer = llama.plain_layer(width, heads, given.get("n_inner", 4 * width))
    return {
        **given.pick("model_type", "vocab_size"),
        "hidden_size": width,
        "layers": [layer for _ in layer_numbers(given, "n_layer")],
        "max_position_embeddings": given.get("n_positions", 1024),
        "tie_word_embeddings": given.get("tie_word_embeddings", True),
        "tensor_names": _NAMES,
        "norm": "layer",
        "rms_norm_eps": given.get("layer_norm_epsilon", 1e-5),
        "activation": read_activation(given, "activation_function", "gelu_new"),
        **dict.fromkeys(["qkv_bias", "attention_output_bias", "mlp_bias"], True),
    }
