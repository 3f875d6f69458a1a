"""MPNet: RoBERTa without segments, and with a bias on attention scores by distance."""

from camshaft.frontend.model.families import roberta
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    refuse_unless,
)

ARCHITECTURES = "MPNetModel", "MPNetForMaskedLM"
classifier = roberta.classifier
_NAMES = {
    "segment_embedding": None,
    "relative_bias": "encoder.relative_attention_bias",
    "qkv": [f"attention.attn.{part}" for part in "qkv"],
    **{"attention_output": "attention.attn.o", "mixer_norm": "attention.LayerNorm"},
}


def describe(given: Fields) -> Description:
    refuse_unless(given, relative_attention_num_buckets=(32,))
    model = roberta.describe(Fields(given | {"pad_token_id": 1}))  # whatever the file says
    return model | {"tensor_names": model["tensor_names"] | _NAMES, "type_vocab_size": 1}
