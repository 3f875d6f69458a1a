"""Llama 2 and 3, and SmolLM. Other families call these functions, and change what differs."""

from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    layer_numbers,
    read_activation,
    read_layer_types,
    read_rotary,
)

ARCHITECTURES = "LlamaForCausalLM", "LLaMAForCausalLM"


def describe(
    given: Fields,
    mixers: list[Description] | None = None,
    feed_forwards: list[Description] | None = None,
) -> Description:
    count = len(layer_numbers(given))
    has_bias = given.get("attention_bias", False)
    mixers = mixers or [attention(given)] * count
    feed_forwards = feed_forwards or [dense(given.get("intermediate_size"))] * count
    longest = given.get("max_position_embeddings", 2048)
    for rotary in filter(None, (mixer.get("rotary") for mixer in mixers)):
        if rotary["rope_type"] == "yarn":  # people add it to a file to get a longer context
            stretched = rotary["factor"] * rotary["original_max_position_embeddings"]
            longest = max(longest, int(stretched))
    return {
        **given.pick("model_type", "vocab_size", "hidden_size"),
        **given.pick("rms_norm_eps", "tie_word_embeddings", "mlp_bias"),
        "layers": [
            {"mixer": mixer, "feed_forward": feed_forward}
            for mixer, feed_forward in zip(mixers, feed_forwards, strict=True)
        ],
        "max_position_embeddings": longest,
        "activation": read_activation(given, "hidden_act", "silu"),
        "qkv_bias": has_bias,
        "attention_output_bias": has_bias,
    }


def attention(given: Fields, rotary: Description | None = None) -> Description:
    heads = given.get("num_attention_heads", 1)
    return {
        "type": "attention",
        "num_key_value_heads": heads,
        "head_dim": given.get("hidden_size", 0) // heads,
        **given.pick("num_attention_heads", "num_key_value_heads", "head_dim"),
        "rotary": rotary or read_rotary(given, rotary_options(given), given.get("rope_theta", 1e4)),
    }


def rotary_options(given: Fields) -> Description:
    return dict(given.get("rope_scaling") or given.get("rope_parameters", {}))


def sliding(given: Fields, window: int | None, layers: list[bool]) -> list[Description]:
    """Describe each layer's mixer.

    `layers` says which have the window, unless `layer_types` does.
    """
    return [
        attention(given) | {"sliding_window": window if window and slides else None}
        for slides in read_layer_types(given, "sliding_attention", layers)
    ]


def plain_layer(width: int, heads: int, inner: int | None) -> Description:
    """A layer of the original transformer: multi-head attention without rotary, and an MLP."""
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": width // heads}
    return {"mixer": {"type": "attention", **sizes}, "feed_forward": dense(inner)}


def dense(width: int | None) -> Description:
    return {"type": "dense", "intermediate_size": width}
