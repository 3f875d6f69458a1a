"""Reads config.json and generation_config.json, and refuses what Camshaft would get wrong."""

from dataclasses import dataclass
from typing import Any

import msgspec

from camshaft.errors import InvalidRequestError, ModelError
from camshaft.families import read_shape
from camshaft.families.options import Unsupported
from camshaft.frontend.model_files import ModelFiles
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.model_config import ModelConfig

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ModelSettings:
    shape: ModelConfig
    eos_token_ids: list[int]
    sampling_defaults: dict[str, Any]


def read_model_settings(files: ModelFiles) -> ModelSettings:
    config, generation = files.read_json("config.json"), files.read_json("generation_config.json")
    try:
        shape = read_shape(config)
    except Unsupported as error:
        raise ModelError(f"{files.name} is not supported: {error}") from None
    except (msgspec.ValidationError, TypeError, AttributeError, ZeroDivisionError) as error:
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
