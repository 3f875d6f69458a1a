"""Qwen2 and 2.5: biases on queries, keys and values, and a window for the later layers if asked."""

from typing import Any

from camshaft.frontend.model.families import llama
from camshaft.frontend.model.families.options import Fields, read_sliding

ARCHITECTURES = ("Qwen2ForCausalLM",)


def describe(given: Fields) -> dict[str, Any]:
    biases = {"qkv_bias": True, "attention_output_bias": False}
    return llama.describe(given) | read_window(given) | biases


def read_window(given: Fields) -> dict[str, Any]:
    is_on = given.get("use_sliding_window") and "sliding_window" not in given.nulls
    layers = list(range(given.get("max_window_layers", 28), given.get("num_hidden_layers", 0)))
    return read_sliding(given, given.get("sliding_window", 4096) if is_on else None, layers)
