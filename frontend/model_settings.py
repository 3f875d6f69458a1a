"""Reads config.json and generation_config.json, and refuses what Camshaft would get wrong."""

from dataclasses import dataclass
from typing import Any

import msgspec

from camshaft.errors import InvalidRequestError, ModelError
from camshaft.frontend.model_files import ModelFiles
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.model_config import ModelConfig

# Options that change the result, and the values that are implemented
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("llama",),
    "architectures": (["LlamaForCausalLM"], ["LLaMAForCausalLM"]),
    "hidden_act": ("silu", "swish"),
    "rope_type": ("default", "linear", "llama3"),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
}
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ModelSettings:
    shape: ModelConfig
    eos_token_ids: list[int]
    sampling_defaults: dict[str, Any]


def read_model_settings(files: ModelFiles) -> ModelSettings:
    config, generation = files.read_json("config.json"), files.read_json("generation_config.json")
    try:
        shape = _read_shape(files.name, config)
    except (msgspec.ValidationError, TypeError, ZeroDivisionError) as error:
        raise ModelError(f"config.json of {files.name} is not valid: {error}") from None

    eos = generation.get("eos_token_id", config.get("eos_token_id"))
    eos_token_ids = [
        token
        for token in (eos if isinstance(eos, list) else [eos])
        if isinstance(token, int) and 0 <= token < shape.vocab_size
    ]
    defaults = {
        key: generation[key] for key in _SAMPLING_DEFAULTS if generation.get(key) is not None
    }
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        raise ModelError(f"generation_config.json of {files.name} is not valid: {error}") from None
    return ModelSettings(shape, eos_token_ids, defaults)


def _read_shape(name: str, config: dict[str, Any]) -> ModelConfig:
    fields = {key: value for key, value in config.items() if value is not None}
    # Older files have `rope_theta` and `rope_scaling.type`; newer ones, `rope_parameters`.
    rotary = {key: fields[key] for key in ["rope_theta"] if key in fields}
    for given in (fields.get("rope_parameters", {}), fields.get("rope_scaling", {})):
        rotary |= ({"rope_type": given["type"]} if "type" in given else {}) | given
    for option, implemented in _IMPLEMENTED.items():
        value = rotary.get(option, fields.get(option))
        if value is not None and value not in implemented:
            remedy = " or ".join(map(repr, implemented[:3])) or "none"
            raise ModelError(
                f"{name} is not supported: its {option} is {value!r}. Use a model with {remedy}."
            )

    heads = fields.get("num_attention_heads", 1)
    fields.setdefault("num_key_value_heads", heads)
    fields.setdefault("head_dim", fields.get("hidden_size", 0) // heads)
    shape = msgspec.convert(fields | {"rotary": rotary}, ModelConfig)
    if shape.num_attention_heads % shape.num_key_value_heads:
        raise msgspec.ValidationError("num_key_value_heads must divide num_attention_heads")
    return shape
