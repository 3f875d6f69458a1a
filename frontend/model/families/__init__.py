"""Model families. Each reads its config.json, and says only how it differs from Llama."""

import re
from typing import Any

import msgspec

from camshaft.frontend.model.families import (
    bert,
    gemma3,
    gemma4,
    gpt2,
    granite,
    granitemoe,
    llama,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    roberta,
    smollm3,
)
from camshaft.frontend.model.families.options import Fields, check_value, refuse_unless
from camshaft.protocol.model_config import ModelConfig, ProjectionConfig

_FAMILIES = {
    "llama": llama,
    "mistral": mistral,
    "smollm3": smollm3,
    "granite": granite,
    "granitemoe": granitemoe,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    **dict.fromkeys(["qwen3_5", "qwen3_5_text"], qwen3_5),
    **dict.fromkeys(["qwen3_5_moe", "qwen3_5_moe_text"], qwen3_5_moe),
    **dict.fromkeys(["gemma3", "gemma3_text"], gemma3),
    **dict.fromkeys(["gemma4", "gemma4_text"], gemma4),
    "gpt2": gpt2,
    "bert": bert,
    **dict.fromkeys(["xlm-roberta", "roberta"], roberta),
}
CLASSIFIER_SUFFIX = "ForSequenceClassification"


def text_model(config: dict[str, Any]) -> dict[str, Any]:
    """Extract the text model's config from a multimodal checkpoint's. Only that part is loaded."""
    if not isinstance(config.get("text_config"), dict):
        return config
    outer = Fields(config)
    text = Fields(outer.pop("text_config"))
    # Tying is safe to assume: a head that is stored and differs is used anyway.
    tied = {"tie_word_embeddings": True} if text.get("tie_word_embeddings") else {}
    return text | outer | text.pick("vocab_size", "hidden_size") | tied


def read_shape(config: dict[str, Any]) -> ModelConfig:
    """Read a model's shape from its config.json.

    Raises `Unsupported` for an option that would change the result and isn't implemented.
    """
    given = Fields(config)
    check_value("model_type", given.get("model_type", "missing"), _FAMILIES)
    family = _FAMILIES[given["model_type"]]
    # Any family's model may be saved without a head, or with a classifier as its head.
    stems = dict.fromkeys(re.split("For|LMHead|Model", name)[0] for name in family.ARCHITECTURES)
    pooled = [stem + suffix for stem in stems for suffix in ("Model", CLASSIFIER_SUFFIX)]
    architectures = [[name] for name in dict.fromkeys([*family.ARCHITECTURES, *pooled])]
    refuse_unless(given, architectures=architectures, quantization_config=(), is_causal=(True,))
    dtype = given.get("dtype", given.get("torch_dtype", "bfloat16"))
    return msgspec.convert(family.describe(given) | {"dtype": dtype}, ModelConfig)


def describe_classifier(shape: ModelConfig) -> tuple[ProjectionConfig, ...]:
    """The layers that turn the pooled token into one logit."""
    if not shape.is_encoder:
        return (ProjectionConfig("score", 1, has_bias=False),)
    inner, last = _FAMILIES[shape.model_type].CLASSIFIER
    return ProjectionConfig(inner, shape.hidden_size, has_tanh=True), ProjectionConfig(last, 1)
