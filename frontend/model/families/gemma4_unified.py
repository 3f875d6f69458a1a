"""Gemma 4 12B: Gemma 4 without per-layer embeddings or experts."""

from camshaft.frontend.model.families import gemma4
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
)

ARCHITECTURES = "Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"
_DEFAULTS = {"max_position_embeddings": 262144, "sliding_window": 1024}


def describe(given: Fields) -> Description:
    absent = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return gemma4.describe(Fields(_DEFAULTS | given | absent))
