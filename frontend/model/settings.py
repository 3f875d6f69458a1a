"""Reads a model's settings, and refuses what Camshaft would get wrong."""

from dataclasses import dataclass
from typing import Any

import msgspec

from camshaft.config import EngineConfig
from camshaft.errors import ModelError
from camshaft.frontend.model.families import read_shape, text_model
from camshaft.frontend.model.families.options import Unsupported
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.model.generation_config import read_generation_config
from camshaft.frontend.model.tasks import PoolingSettings, add_pooler
from camshaft.protocol.model_config import ModelConfig


@dataclass(frozen=True)
class ModelSettings:
    shape: ModelConfig
    eos_token_ids: list[int]
    suppressed_token_ids: list[int]
    sampling_defaults: dict[str, Any]
    max_tokens_cap: int | None  # for requests over HTTP
    pooling: PoolingSettings | None


def read_model_settings(files: ModelFiles, config: EngineConfig) -> ModelSettings:
    shape, pooling = add_pooler(read_model_shape(files, config.hf_overrides), files, config)
    return ModelSettings(shape, *read_generation_config(files, config, shape), pooling)


def read_model_shape(files: ModelFiles, overrides: dict[str, Any] | None = None) -> ModelConfig:
    try:
        config = _override(text_model(files.read_json("config.json")), text_model(overrides or {}))
        return files.adapt_shape(read_shape(config))
    except Unsupported as error:
        raise ModelError(f"{files.name} is not supported: {error}") from None
    except (msgspec.ValidationError, TypeError, AttributeError, ZeroDivisionError) as error:
        source = f"config.json of {files.name}" + (", with hf_overrides," if overrides else "")
        raise ModelError(f"{source} is not valid: {error}") from None


def _override(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Rotary scaling has two spellings. Either replaces both, and the model keeps its theta."""
    spellings = {"rope_scaling", "rope_parameters"}
    if spellings & overrides.keys():
        theta = (config.get("rope_parameters") or {}).get("rope_theta", config.get("rope_theta"))
        config = config | dict.fromkeys(spellings) | {"rope_theta": theta}
    return config | overrides
