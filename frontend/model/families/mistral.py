"""Mistral: every layer has a sliding window, unless that is null."""

from typing import Any

from camshaft.frontend.model.families import llama
from camshaft.frontend.model.families.options import Fields, read_sliding

ARCHITECTURES = ("MistralForCausalLM",)


def describe(given: Fields) -> dict[str, Any]:
    window = None if "sliding_window" in given.nulls else given.get("sliding_window", 4096)
    layers = list(range(given.get("num_hidden_layers", 0)))
    return llama.describe(given) | read_sliding(given, window, layers)
