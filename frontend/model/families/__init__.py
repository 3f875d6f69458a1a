"""Model families. Each reads its config.json, and says only how it differs from Llama."""

from typing import Any

import msgspec

from camshaft.frontend.model.families import gemma3, gpt2, llama, mistral, qwen2, qwen3
from camshaft.frontend.model.families.options import Fields, refuse_unless
from camshaft.protocol.model_config import ModelConfig

_FAMILIES = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "gemma3_text": gemma3,
    "gpt2": gpt2,
}


def read_shape(config: dict[str, Any]) -> ModelConfig:
    """Raises `Unsupported` for an option that would change the result and isn't implemented."""
    given = Fields(config)
    refuse_unless({"model_type": given.get("model_type", "missing")}, model_type=tuple(_FAMILIES))
    family = _FAMILIES[given["model_type"]]
    architectures = tuple([name] for name in family.ARCHITECTURES)
    refuse_unless(given, architectures=architectures, quantization_config=(), is_causal=(True,))
    dtype = given.get("dtype", given.get("torch_dtype", "bfloat16"))
    shape = msgspec.convert(family.describe(given) | {"dtype": dtype}, ModelConfig)
    if shape.num_attention_heads % shape.num_key_value_heads:
        raise msgspec.ValidationError("num_key_value_heads must divide num_attention_heads")
    return shape
