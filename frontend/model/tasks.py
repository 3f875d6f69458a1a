"""Finds whether a model generates, embeds or scores, and how it pools for the last two."""

from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from camshaft.config import EngineConfig, PoolerSettings
from camshaft.errors import ConfigError, ModelError
from camshaft.frontend.model.families import CLASSIFIER_SUFFIX, describe_classifier
from camshaft.frontend.model.families.options import Fields, Unsupported, check_value, refuse_unless
from camshaft.frontend.model.files import SENTENCE_FILES, ModelFiles
from camshaft.frontend.model.sentence_modules import (
    SentenceModules,
    SentenceSettings,
    TemplateSettings,
    has_modules,
    read_modules,
    stated_type,
    torch_class,
)
from camshaft.frontend.service.interface import ModelTask
from camshaft.protocol.model_config import ModelConfig, PoolerConfig

_MODEL_TYPES: dict[ModelTask, str] = {"embed": "SentenceTransformer", "score": "CrossEncoder"}


@dataclass(frozen=True)
class PoolingSettings:
    """What the frontend needs to know about a pooling model. Requests may override some of it."""

    task: ModelTask
    has_activation: bool  # its files normalize embeddings, or put scores through a sigmoid
    chosen_activation: bool | None  # what `pooler_config` says instead
    max_length: int  # the default for `max_model_len`
    truncates: bool
    dimensions: int | None
    similarity: str
    prompts: dict[str, str]
    default_prompt_name: str | None
    template: TemplateSettings | None
    padding_token: int | None  # a decoder's classifier reads the last token that isn't this one


def add_pooler(
    shape: ModelConfig, files: ModelFiles, config: EngineConfig
) -> tuple[ModelConfig, PoolingSettings | None]:
    """Adds a pooling model's pooler to its config. A model that generates is returned unchanged."""
    given = _read_config(files, config)
    if (task := find_task(shape, files, config)) == "generate":
        for name in ("pooler_config", "auto_truncate"):
            if getattr(config, name):
                raise ConfigError(f'{name} needs a model that pools. Add runner="pooling".')
        return shape, None
    if config.max_drafts:
        raise ConfigError(f"{files.name} generates nothing. Leave speculative_config out.")
    try:
        files.require_certainty(SENTENCE_FILES)
        modules = read_modules(files, _MODEL_TYPES[task]) or _default_modules(task, shape)
        if task == "score" and "classifier_from_token" in given:
            tokens = _find_answer_tokens(files, given["classifier_from_token"])
            modules = modules._replace(answer_tokens=tokens)
        pooler = _describe_pooler(task, shape, given, modules, config)
        settings = _describe_settings(task, shape, given, modules, files, config)
    except Unsupported as error:
        raise ModelError(f"{files.name} is not supported: {error}") from None
    return replace(shape, pooler=pooler), settings


def _read_config(files: ModelFiles, config: EngineConfig) -> Fields:
    return Fields(files.read_json("config.json") | (config.hf_overrides or {}))


def find_task(shape: ModelConfig, files: ModelFiles, config: EngineConfig) -> ModelTask:
    if config.convert in ("embed", "classify"):
        if config.runner == "generate":
            raise ConfigError(f'convert="{config.convert}" needs runner="pooling", or no runner.')
        return "embed" if config.convert == "embed" else "score"
    if config.runner == "generate":
        if shape.is_encoder:
            raise ConfigError(
                f"{files.name} is an encoder, so it can't generate. Leave runner out."
            )
        return "generate"
    for task, model_type in _MODEL_TYPES.items():
        if stated_type(files) == model_type:
            return task
    [architecture] = _read_config(files, config).get("architectures", [""])
    if architecture.endswith(CLASSIFIER_SUFFIX):
        return "score"
    has_no_head = architecture.endswith("Model") and "LMHead" not in architecture
    pools = config.runner == "pooling" or shape.is_encoder or has_no_head
    return "embed" if pools or has_modules(files) else "generate"


def _default_modules(task: ModelTask, shape: ModelConfig) -> SentenceModules:
    """Returns sentence-transformers' defaults, except that a decoder embeds as it does in vLLM."""
    if task == "embed" and not shape.is_encoder:
        return SentenceModules(SentenceSettings(), "last", normalizes=True)
    mode = "mean" if task == "embed" else None
    return SentenceModules(SentenceSettings(), mode, template=TemplateSettings(is_required=False))


def _describe_pooler(
    task: ModelTask,
    shape: ModelConfig,
    given: Fields,
    modules: SentenceModules,
    config: EngineConfig,
) -> PoolerConfig:
    chosen = config.pooler_config
    mode = chosen.pooling_type.lower() if chosen and chosen.pooling_type else modules.mode
    usual = PoolerConfig(mode="cls" if shape.is_encoder else "last")
    projections = modules.projections
    if tokens := modules.answer_tokens:
        if shape.is_encoder or shape.final_logit_softcapping:
            raise Unsupported("LogitScore needs a decoder that has no final_logit_softcapping.")
        if max(tokens) >= shape.vocab_size:
            raise Unsupported(f"its LogitScore names token {max(tokens)}, which the model lacks.")
    elif task == "score":
        labels = given.get("id2label")
        count = len(labels) if isinstance(labels, dict) else given.get("num_labels", 1)
        count = projections[-1].outputs if projections else count
        check_value("number of labels", count, (1,))
        if not projections:
            usual = describe_classifier(shape, given)
            projections = usual.projections
    pooler = msgspec.convert({"mode": mode or usual.mode}, PoolerConfig)
    if not shape.is_encoder:  # the other modes need all of a prompt's rows in one step
        check_value("pooling mode", pooler.mode, ("last",))
    return replace(pooler, projections=projections, answer_tokens=tokens)


def _find_answer_tokens(files: ModelFiles, words: Any) -> tuple[int, ...]:
    """Reads vLLM's `classifier_from_token`, such as ["no", "yes"] for Qwen3-Reranker."""
    vocabulary = files.read_json("tokenizer.json").get("model", {}).get("vocab", {})
    if (
        not isinstance(words, list)
        or not 0 < len(words) < 3
        or not all(isinstance(word, str) and word in vocabulary for word in words)
    ):
        raise Unsupported(f"its classifier_from_token is {words!r}, and not one or two tokens.")
    return tuple(vocabulary[word] for word in reversed(words))


def _describe_settings(
    task: ModelTask,
    shape: ModelConfig,
    given: Fields,
    modules: SentenceModules,
    files: ModelFiles,
    config: EngineConfig,
) -> PoolingSettings:
    saved = modules.settings
    chosen = config.pooler_config or PoolerSettings()
    tokenizer = files.read_json("tokenizer_config.json")
    refuse_unless(Fields(tokenizer), split_special_tokens=(False,))
    if modules.lowercases and config.tokenizer not in (None, config.model):
        raise Unsupported("its do_lower_case needs its own tokenizer. Leave tokenizer out.")
    limits = modules.max_length, tokenizer.get("model_max_length")
    limit = next((n for n in limits if isinstance(n, int) and n > 1), shape.max_position_embeddings)
    # sentence-transformers gives every embedding model these two.
    prompts = {"query": "", "document": ""}
    prompts |= {name: text or "" for name, text in saved.prompts.items()}
    if saved.default_prompt_name is not None:
        check_value("default_prompt_name", saved.default_prompt_name, prompts)
    template = modules.template
    if task == "score" and config.chat_template:  # as in vLLM, it then writes each pair
        template = (template or TemplateSettings())._replace(is_required=True)
    has_classifier = task == "score" and not (modules.mode or modules.answer_tokens)
    activation = chosen.normalize if chosen.use_activation is None else chosen.use_activation
    return PoolingSettings(
        task,
        has_activation=_has_sigmoid(given, saved) if task == "score" else modules.normalizes,
        chosen_activation=activation,
        max_length=min(limit, shape.max_position_embeddings),
        truncates=config.auto_truncate,
        dimensions=saved.truncate_dim,
        similarity=saved.similarity_fn_name,
        prompts=prompts,
        default_prompt_name=saved.default_prompt_name,
        template=template,
        padding_token=(
            given.get("pad_token_id") if has_classifier and not shape.is_encoder else None
        ),
    )


def _has_sigmoid(given: Fields, saved: SentenceSettings) -> bool:
    """Reads a cross-encoder's activation, which different versions save in three places."""
    section: Any = given.get("sentence_transformers")
    path = (
        saved.activation_fn
        or (section.get("activation_fn") if isinstance(section, dict) else None)
        or given.get("sbert_ce_default_activation_function", "torch.nn.Sigmoid")
    )
    name = torch_class(str(path))
    check_value("activation_fn", name, ("Sigmoid", "Identity"))
    return name == "Sigmoid"
