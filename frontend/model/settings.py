"""Reads config.json and generation_config.json, and refuses what Camshaft would get wrong."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from camshaft.config import EngineConfig
from camshaft.errors import CamshaftError, ConfigError, InvalidRequestError, ModelError
from camshaft.frontend.model.families import read_shape, text_model
from camshaft.frontend.model.families.options import Unsupported
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.model.tasks import PoolingSettings, add_pooler
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.protocol.model_config import ModelConfig

# The fields of generation_config.json that vLLM reads, and their names in `SamplingParams`
_SAMPLING_DEFAULTS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
}
_GENERATION_FILE = "generation_config.json"


@dataclass(frozen=True)
class ModelSettings:
    shape: ModelConfig
    eos_token_ids: list[int]
    sampling_defaults: dict[str, Any]
    max_tokens_cap: int | None  # for requests over HTTP
    pooling: PoolingSettings | None


def read_model_settings(files: ModelFiles, config: EngineConfig) -> ModelSettings:
    shape, pooling = add_pooler(read_model_shape(files, config.hf_overrides), files, config)
    models_own = files.read_json(_GENERATION_FILE)
    operators = config.override_generation_config or {}
    if config.generation_config not in ("auto", "vllm"):
        operators = _read_generation_folder(config.generation_config) | operators
    defaults = _read_sampling_defaults(operators, ConfigError, "The generation config given")
    cap = defaults.get("max_tokens")  # as in vLLM, the model's own is only a default
    if config.generation_config == "auto":
        source = f"{_GENERATION_FILE} of {files.name}"
        defaults = _read_sampling_defaults(models_own, ModelError, source) | defaults

    # Whatever the source of the sampling defaults, an answer must end where the model ends it.
    in_config = text_model(files.read_json("config.json")) | (config.hf_overrides or {})
    eos = (in_config | models_own | operators).get("eos_token_id")
    eos_token_ids = [
        token
        for token in (eos if isinstance(eos, list) else [eos])
        if isinstance(token, int) and 0 <= token < shape.vocab_size
    ]
    return ModelSettings(shape, eos_token_ids, defaults, cap, pooling)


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


def _read_generation_folder(folder: str) -> dict[str, Any]:
    if not (Path(folder).expanduser() / _GENERATION_FILE).is_file():
        raise ConfigError(
            f"generation_config can't be {folder!r}. Use auto, vllm, or a folder that holds "
            f"{_GENERATION_FILE}."
        )
    return ModelFiles(folder, needs=None).read_json(_GENERATION_FILE)


def _read_sampling_defaults(
    fields: dict[str, Any], error_class: type[CamshaftError], source: str
) -> dict[str, Any]:
    defaults = {
        ours: fields[theirs]
        for theirs, ours in _SAMPLING_DEFAULTS.items()
        if fields.get(theirs) is not None
    }
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        raise error_class(f"{source} is not valid: {error}") from None
    return defaults
