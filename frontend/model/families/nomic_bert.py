"""nomic-embed-text: BERT with rotary positions and a gated MLP, and without biases."""

from camshaft.frontend.model.families import bert, llama
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    read_rotary,
    refuse_unless,
)

ARCHITECTURES = "NomicBertModel", "NomicBertForMaskedLM", "NomicBertForPreTraining"
classifier = bert.classifier
_NAMES = {
    **{"position_embedding": None, "embedding_norm": "emb_ln", "layer": "encoder.layers.{}"},
    **{"qkv": ["attn.Wqkv"], "attention_output": "attn.out_proj", "mixer_norm": "norm1"},
    **{"gate": "mlp.fc12", "up": "mlp.fc11", "down": "mlp.fc2", "feed_forward_norm": "norm2"},
}
# The published files spell their options as GPT-2's do.
_SPELLINGS = {
    **{"n_embd": "hidden_size", "n_head": "num_attention_heads", "n_layer": "num_hidden_layers"},
    **{"n_inner": "intermediate_size", "layer_norm_epsilon": "layer_norm_eps"},
    **{"rotary_emb_base": "rope_theta"},
}
_OFF = "prenorm", "parallel_block", "use_rms_norm", "causal", "rotary_emb_interleaved"
_BIASES = "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"


def describe(given: Fields) -> Description:
    refuse_unless(given, **dict.fromkeys([*_OFF, *_BIASES, "moe_every_n_layers"], (False,)))
    refuse_unless(
        given, activation_function=("swiglu",), rotary_emb_fraction=(1,), rotary_emb_scale_base=()
    )
    renamed = {new: given[old] for old, new in _SPELLINGS.items() if old in given}
    given = Fields({"hidden_act": "silu", "rope_theta": 1e3} | renamed | given)
    given["max_position_embeddings"] = given.get(
        "max_trained_positions", given.get("max_position_embeddings", 2048)
    )
    options = llama.rotary_options(given)
    if options.get("rope_type") == "dynamic":  # it changes nothing within the trained length
        options["rope_type"] = "default"
    mixer = llama.attention(given, read_rotary(given, options, given["rope_theta"]))
    model = bert.describe(given)
    return model | {
        "layers": [layer | {"mixer": mixer} for layer in model["layers"]],
        "tensor_names": model["tensor_names"] | _NAMES,
        **dict.fromkeys(["qkv_bias", "attention_output_bias", "mlp_bias"], False),
    }
