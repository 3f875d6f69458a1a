"""Qwen2 and 2.5: biases on queries, keys and values, and a window for the later layers if asked."""

from camshaft.frontend.model.families import llama
from camshaft.frontend.model.families.options import Description, Fields, layer_numbers

ARCHITECTURES = ("Qwen2ForCausalLM",)


def describe(given: Fields) -> Description:
    return llama.describe(given, mixers(given)) | {"qkv_bias": True, "attention_output_bias": False}


def mixers(given: Fields) -> list[Description]:
    is_on = given.get("use_sliding_window") and "sliding_window" not in given.nulls
    layers = [layer >= given.get("max_window_layers", 28) for layer in layer_numbers(given)]
    return llama.sliding(given, given.get("sliding_window", 4096) if is_on else None, layers)
