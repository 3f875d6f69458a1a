"""Finds whether a model generates, embeds or scores, and how it pools for the last two."""

from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from camshaft.config import EngineConfig, PoolerSettings
from camshaft.errors import ConfigError, ModelError
from camshaft.frontend.model.families import CLASSIFIER_SUFFIX, describe_classifier
from camshaft.frontend.model.families.options import Fields, Unsupported, refuse_unless
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.model.gguf.files import GgufFiles
from camshaft.frontend.model.sentence_modules import (
    SENTENCE_FILES,
    SentenceModules,
    has_pooling_module,
    read_modules,
)
from camshaft.frontend.service.interface import Task
from camshaft.protocol.model_config import ModelConfig, PoolerConfig


@dataclass(frozen=True)
class PoolingSettings:
    """What the frontend needs to know of a model that pools. Requests may override some."""

    task: Task
    uses_activation: bool  # embeddings are normalized, or scores go through a sigmoid
    max_length: int  # the default for `max_model_len`
    dimensions: int | None
    lowercases: bool
    prompts: dict[str, str]
    default_prompt_name: str | None


def add_pooler(
    shape: ModelConfig, files: ModelFiles, config: EngineConfig
) -> tuple[ModelConfig, PoolingSettings | None]:
    """For a model that generates, it returns the shape unchanged."""
    given = Fields(files.read_json("config.json") | (config.hf_overrides or {}))
    if (task := _find_task(shape, given, files, config)) == "generate":
        if config.pooler_config:
            raise ConfigError('pooler_config needs a model that pools. Add runner="pooling".')
        return shape, None
    if config.speculative_config:
        raise ConfigError(f"{files.name} generates nothing. Leave speculative_config out.")
    try:
        if isinstance(files, GgufFiles):
            raise Unsupported("GGUF files only generate. For embeddings, use the original model.")
        files.require_certainty(SENTENCE_FILES)
        modules, chosen = read_modules(files), config.pooler_config or PoolerSettings()
        pooler = _describe_pooler(task, shape, given, modules, chosen)
    except Unsupported as error:
        raise ModelError(f"{files.name} is not supported: {error}") from None
    own_activation = modules.normalizes or not modules.mode  # with no modules, as in vLLM
    if task == "score":
        own_activation = _has_sigmoid(given, modules)
    choices = chosen.use_activation, chosen.normalize, own_activation
    limits = modules.max_length, files.read_json("tokenizer_config.json").get("model_max_length")
    limit = next((n for n in limits if isinstance(n, int) and n > 1), shape.max_position_embeddings)
    settings = PoolingSettings(
        task,
        uses_activation=next(choice for choice in choices if choice is not None),
        max_length=min(limit, shape.max_position_embeddings),
        dimensions=modules.settings.truncate_dim,
        lowercases=modules.lowercases,
        prompts={name: text or "" for name, text in modules.settings.prompts.items()},
        default_prompt_name=modules.settings.default_prompt_name,
    )
    return replace(shape, pooler=pooler), settings


def _find_task(shape: ModelConfig, given: Fields, files: ModelFiles, config: EngineConfig) -> Task:
    if config.runner == "generate":
        if config.convert in ("embed", "classify"):
            raise ConfigError(f'convert="{config.convert}" needs runner="pooling", or no runner.')
        if shape.is_encoder:
            raise ConfigError(
                f"{files.name} is an encoder, so it can't generate. Leave runner out."
            )
        return "generate"
    if config.convert in ("embed", "classify"):
        return "embed" if config.convert == "embed" else "score"
    [architecture] = given.get("architectures", [""])
    if architecture.endswith(CLASSIFIER_SUFFIX):
        return "score"
    has_no_head = architecture.endswith("Model") and "LMHead" not in architecture
    pools = config.runner == "pooling" or shape.is_encoder or has_no_head
    return "embed" if pools or has_pooling_module(files) else "generate"


def _describe_pooler(
    task: Task, shape: ModelConfig, given: Fields, modules: SentenceModules, chosen: PoolerSettings
) -> PoolerConfig:
    mode = (chosen.pooling_type or "").lower() or modules.mode
    mode, projections = mode or ("cls" if shape.is_encoder else "last"), modules.projections
    if not shape.is_encoder:  # the other modes need all of a prompt's rows in one step
        refuse_unless({"pooling mode": mode}, **{"pooling mode": ("last",)})
    if task == "score":
        labels = given.get("id2label")
        count = len(labels) if isinstance(labels, dict) else given.get("num_labels", 1)
        refuse_unless({"number of labels": count}, **{"number of labels": (1,)})
        projections = describe_classifier(shape)
    return replace(msgspec.convert({"mode": mode}, PoolerConfig), projections=projections)


def _has_sigmoid(given: Fields, modules: SentenceModules) -> bool:
    """A cross-encoder names its activation in one of three places, by the version that saved it."""
    section: Any = given.get("sentence_transformers")
    name = (
        modules.settings.activation_fn
        or (section.get("activation_fn") if isinstance(section, dict) else None)
        or given.get("sbert_ce_default_activation_function")
    )
    return not str(name).endswith("Identity")
