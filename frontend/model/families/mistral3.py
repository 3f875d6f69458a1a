"""Mistral Small 3 and Ministral 3. The latter scales its queries up with their position."""

from camshaft.frontend.model.families import llama
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    layer_numbers,
)

ARCHITECTURES = "Mistral3ForConditionalGeneration", "Ministral3ForCausalLM"


def describe(given: Fields) -> Description:
    growth = {"query_growth": llama.rotary_options(given).get("llama_4_scaling_beta", 0)}
    mixers = llama.sliding(given, given.get("sliding_window"), [True for _ in layer_numbers(given)])
    return llama.describe(given, [mixer | growth for mixer in mixers])
