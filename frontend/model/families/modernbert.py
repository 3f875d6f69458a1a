"""ModernBERT: an encoder built like a decoder, with a window in most layers."""

from camshaft.frontend.model.families import llama
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    layer_numbers,
    read_activation,
    read_layer_types,
    read_rotary,
    refuse_unless,
)

ARCHITECTURES = "ModernBertModel", "ModernBertForMaskedLM"
_NAMES = {
    **{"embedding": "embeddings.tok_embeddings", "embedding_norm": "embeddings.norm"},
    **{"final_norm": "final_norm", "mixer_norm": "attn_norm", "feed_forward_norm": "mlp_norm"},
    **{"qkv": ["attn.Wqkv"], "attention_output": "attn.Wo"},
    **{"gate": "mlp.Wi", "up": "mlp.Wi", "down": "mlp.Wo"},
}


def describe(given: Fields) -> Description:
    given.setdefault("max_position_embeddings", 8192)
    given.pop("num_key_value_heads", None)  # as transformers does

    def attention(layer_type: str, theta: float) -> Description:
        options = given.get("rope_parameters", {}).get(layer_type, {})
        return llama.attention(
            given, read_rotary(given, options | given.get("rope_scaling", {}), theta)
        )

    full = attention("full_attention", given.get("global_rope_theta", 1.6e5))
    local = attention("sliding_attention", given.get("local_rope_theta", 1e4))
    local["sliding_window"] = given.get("local_attention", 128) // 2 + 1
    period = given.get("global_attn_every_n_layers", 3)
    usual = [layer % period != 0 for layer in layer_numbers(given)]
    slides = read_layer_types(given, "sliding_attention", usual)
    return {
        **llama.describe(given, [local if each else full for each in slides]),
        "is_encoder": True,
        "has_first_norm": False,
        "tensor_names": _NAMES,
        "norm": "layer" if given.get("norm_bias") else "layer_without_bias",
        "rms_norm_eps": given.get("norm_eps", 1e-5),
        "activation": read_activation(given, "hidden_activation", "gelu"),
    }


def classifier(given: Fields) -> Description:
    refuse_unless(given, classifier_activation=("gelu",))
    inner = {"name": "head.dense", "outputs": given["hidden_size"], "norm": "head.norm"}
    inner |= {"has_bias": given.get("classifier_bias", False), "activation": "gelu"}
    projections = [inner, {"name": "classifier", "outputs": 1}]
    return {"mode": given.get("classifier_pooling", "cls"), "projections": projections}
