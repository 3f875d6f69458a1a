"""Phi-3, 3.5 and 4: fused projections, and LongRoPE."""

import math

from camshaft.frontend.model.families import llama
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    layer_numbers,
    read_rotary,
)

ARCHITECTURES = ("Phi3ForCausalLM",)
_NAMES = {"qkv": ["self_attn.qkv_proj"], "gate": "mlp.gate_up_proj", "up": "mlp.gate_up_proj"}


def describe(given: Fields) -> Description:
    given.setdefault("rms_norm_eps", 1e-5)
    options = given.pick("partial_rotary_factor") | llama.rotary_options(given)
    long_rope = {}
    if options.get("rope_type", options.get("type")) in ("longrope", "su", "yarn"):
        long_rope = _long_rope(given, Fields(options))
        options["rope_type"] = "default"
    rotary = read_rotary(given, options, given.get("rope_theta", 1e4), may_be_partial=True)
    mixer = llama.attention(given, rotary | long_rope)
    if given.get("sliding_window", math.inf) < given.get("max_position_embeddings", 4096):
        mixer["sliding_window"] = given["sliding_window"]
    return llama.describe(given, [mixer for _ in layer_numbers(given)]) | {"tensor_names": _NAMES}


def _long_rope(given: Fields, options: Fields) -> Description:
    """Choose the short or the long factors by `max_model_len`, as vLLM and llama.cpp do.

    transformers switches as a sequence grows, which would change KV that is already cached.
    """
    longest = given.get("max_position_embeddings", 4096)
    original = (options | given).get("original_max_position_embeddings", 4096)
    is_long = given.get("max_model_len", longest) > original
    stretch = max(options.get("factor", longest / original), 1)
    usual_factor = math.sqrt(1 + math.log(stretch, original))
    return {
        "frequency_divisors": options.get("long_factor" if is_long else "short_factor"),
        "attention_factor": options.get("attention_factor", usual_factor),
    }
