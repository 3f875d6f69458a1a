"""The language model of SmolVLM and Idefics3, which is a Llama."""

from camshaft.frontend.model.families import llama
from camshaft.frontend.model.families.options import Description, Fields, refuse_unless

ARCHITECTURES = "Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"


def describe(given: Fields) -> Description:
    refuse_unless(given, text_model_type=("llama",), qk_layer_norms=(False,))
    return llama.describe(given)
