"""Mistral: every layer has a sliding window, unless that is null."""

from camshaft.frontend.model.families import llama
from camshaft.frontend.model.families.options import Description, Fields, layer_numbers

ARCHITECTURES = ("MistralForCausalLM",)


def describe(given: Fields) -> Description:
    return llama.describe(given, mixers(given))


def mixers(given: Fields) -> list[Description]:
    window = None if "sliding_window" in given.nulls else given.get("sliding_window", 4096)
    return llama.sliding(given, window, [True for _ in layer_numbers(given)])
