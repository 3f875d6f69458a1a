"""Granite: Llama with four multipliers."""

from camshaft.frontend.model.families import llama
from camshaft.frontend.model.families.options import Description, Fields, layer_numbers

ARCHITECTURES = ("GraniteForCausalLM",)


def describe(given: Fields, feed_forwards: list[Description] | None = None) -> Description:
    mixer = llama.attention(given) | {"query_scale": given.get("attention_multiplier", 1.0)}
    multipliers = given.pick("embedding_multiplier", "residual_multiplier", "logits_scaling")
    return llama.describe(given, [mixer for _ in layer_numbers(given)], feed_forwards) | multipliers
