"""BERT, and models of its architecture such as MiniLM, E5 and the English BGE."""

from camshaft.frontend.model.families import llama
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    layer_numbers,
    read_activation,
    refuse_unless,
)

ARCHITECTURES = "BertModel", "BertForMaskedLM", "BertForPreTraining"
_NAMES = {
    "embedding": "embeddings.word_embeddings",
    "position_embedding": "embeddings.position_embeddings",
    "segment_embedding": "embeddings.token_type_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
    "final_norm": None,
    "layer": "encoder.layer.{}",
    "qkv": [f"attention.self.{part}" for part in ("query", "key", "value")],
    **{"attention_output": "attention.output.dense", "mixer_norm": "attention.output.LayerNorm"},
    **{"gate": None, "up": "intermediate.dense", "down": "output.dense"},
    "feed_forward_norm": "output.LayerNorm",
}


def describe(given: Fields) -> Description:
    refuse_unless(
        given,
        position_embedding_type=("absolute",),
        is_decoder=(False,),
        add_cross_attention=(False,),
    )
    width = given.get("hidden_size", 768)
    heads = given.get("num_attention_heads", 12)
    layer = llama.plain_layer(width, heads, given.get("intermediate_size"))
    return {
        **given.pick("model_type", "vocab_size"),
        "hidden_size": width,
        "layers": [layer for _ in layer_numbers(given)],
        "max_position_embeddings": given.get("max_position_embeddings", 512),
        "type_vocab_size": given.get("type_vocab_size", 2),
        "is_encoder": True,
        "norms_follow_residuals": True,
        "tensor_names": _NAMES,
        "norm": "layer",
        "rms_norm_eps": given.get("layer_norm_eps", 1e-12),
        "activation": read_activation(given, "hidden_act", "gelu"),
        **dict.fromkeys(["qkv_bias", "attention_output_bias", "mlp_bias"], True),
    }


def classifier(given: Fields, inner: str = "pooler.dense", last: str = "classifier") -> Description:
    """Describe the pooler of a model that was saved with a classifier as its head."""
    dense = {"name": inner, "outputs": given["hidden_size"], "activation": "tanh"}
    return {"mode": "cls", "projections": [dense, {"name": last, "outputs": 1}]}
