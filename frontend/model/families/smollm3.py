"""SmolLM3: some layers have no rotary embedding."""

from camshaft.frontend.model.families import llama
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    all_but_every,
    read_per_layer,
)

ARCHITECTURES = ("SmolLM3ForCausalLM",)
_DEFAULTS = {"rope_theta": 2e6, "tie_word_embeddings": True}


def describe(given: Fields) -> Description:
    given = Fields(_DEFAULTS | given)
    usual = all_but_every(given.get("no_rope_layer_interval", 4), given)
    rotates = read_per_layer(given, "no_rope_layers", usual)  # despite the name, 1 means rotary
    window = given.get("sliding_window") if given.get("use_sliding_window") else None
    mixers = llama.sliding(given, window, [not each for each in rotates])
    for mixer, has_rotary in zip(mixers, rotates, strict=True):
        if not has_rotary:
            mixer["rotary"] = None
    return llama.describe(given, mixers)
