"""Model families. Each reads its config.json, and says only how it differs from Llama."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from camshaft.frontend.model.families import (
    bert,
    gemma2,
    gemma3,
    gemma4,
    gemma4_unified,
    gpt2,
    gpt_oss,
    granite,
    granitemoe,
    idefics3,
    lfm2,
    llama,
    mistral,
    mistral3,
    modernbert,
    mpnet,
    nomic_bert,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_vl,
    roberta,
    smollm3,
)
from camshaft.frontend.model.families.options import Fields, check_value, refuse_unless
from camshaft.frontend.model.families.quantized import read_format
from camshaft.protocol.model_config import ModelConfig, PoolerConfig

_FAMILIES = {
    "llama": llama,
    "mistral": mistral,
    **dict.fromkeys(["mistral3", "ministral3"], mistral3),
    "smollm3": smollm3,
    "granite": granite,
    "granitemoe": granitemoe,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    **dict.fromkeys(["qwen3_5", "qwen3_5_text"], qwen3_5),
    **dict.fromkeys(["qwen3_5_moe", "qwen3_5_moe_text"], qwen3_5_moe),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe"], qwen3_vl),
    **dict.fromkeys(["idefics3", "smolvlm"], idefics3),
    "gemma2": gemma2,
    **dict.fromkeys(["gemma3", "gemma3_text"], gemma3),
    **dict.fromkeys(["gemma4", "gemma4_text"], gemma4),
    **dict.fromkeys(["gemma4_unified", "gemma4_unified_text"], gemma4_unified),
    "gpt_oss": gpt_oss,
    "phi3": phi3,
    "lfm2": lfm2,
    "gpt2": gpt2,
    "bert": bert,
    **dict.fromkeys(["xlm-roberta", "roberta"], roberta),
    "mpnet": mpnet,
    "nomic_bert": nomic_bert,
    "modernbert": modernbert,
}
CLASSIFIER_SUFFIX = "ForSequenceClassification"


def text_model(config: dict[str, Any]) -> dict[str, Any]:
    """Extract the text model's config from a multimodal checkpoint's."""
    if not isinstance(config.get("text_config"), dict):
        return config
    outer = Fields(config)
    text = Fields(outer.pop("text_config"))
    # Tying is safe to assume: a head that is stored and differs is used anyway.
    tied = {"tie_word_embeddings": True} if text.get("tie_word_embeddings") else {}
    kind = {"text_model_type": text.get("model_type")}
    return text | outer | text.pick("vocab_size", "hidden_size") | tied | kind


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
    refuse_unless(given, architectures=architectures, is_causal=(True,))
    dtype = given.get("dtype", given.get("torch_dtype", "bfloat16"))
    shape = msgspec.convert(family.describe(given) | {"dtype": dtype}, ModelConfig)
    return replace(shape, quantized=read_format(given, has_experts=shape.expert_share > 0))


def describe_classifier(shape: ModelConfig, given: Fields) -> PoolerConfig:
    """The pooling and the layers with which transformers' classifier makes one logit."""
    pooler = {"mode": "last", "projections": [{"name": "score", "outputs": 1, "has_bias": False}]}
    if classifier := getattr(_FAMILIES[shape.model_type], "classifier", None):
        pooler = classifier(Fields(given | {"hidden_size": shape.hidden_size}))
    return msgspec.convert(pooler, PoolerConfig)
