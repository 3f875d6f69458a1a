"""Reads and checks everything about a model that the frontend needs before workers load it."""

import hashlib
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from camshaft.config import CPU_STEP_ROWS, EngineConfig, SpeculativeConfig
from camshaft.errors import ConfigError, ModelError
from camshaft.frontend.images.layouts import TEXT_ONLY, Layout
from camshaft.frontend.model.adapter_files import ADAPTER_CONFIG, open_adapter
from camshaft.frontend.model.catalog import Card, Entry, canonical_name, find_entry
from camshaft.frontend.model.families import read_shape, text_model
from camshaft.frontend.model.families.options import Unsupported
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.model.generation_config import read_generation_config
from camshaft.frontend.model.gguf.choosing import find_parts, names_gguf
from camshaft.frontend.model.gguf.container import read_container
from camshaft.frontend.model.gguf.files import GgufFiles, preview
from camshaft.frontend.model.hub import HubRepository, is_in_cache
from camshaft.frontend.model.tasks import PoolingSettings, add_pooler, find_task
from camshaft.frontend.model.vision.finding import add_tower
from camshaft.protocol.messages import ModelSource, Start
from camshaft.protocol.model_config import DeltaRuleConfig, ModelConfig
from camshaft.protocol.sharding import WHOLE_MODEL
from camshaft.protocol.weight_memory import check_weights_fit, weight_bytes_by_rank

# An encoder's step size. Inputs aren't chunked, so a quarter of `CPU_STEP_ROWS` would go unused.
_ENCODER_ROWS = 1024
# With the request's own token, its drafts fill the 12 rows of the CPU's tile.
_DEFAULT_LOOKUP = SpeculativeConfig(method="ngram", num_speculative_tokens=11)


class ModelSettings(NamedTuple):
    shape: ModelConfig
    eos_token_ids: list[int]
    suppressed_token_ids: list[int]
    sampling_defaults: dict[str, Any]
    max_tokens_cap: int | None  # for requests over HTTP
    pooling: PoolingSettings | None


class FoundModel(NamedTuple):
    start: Start
    settings: ModelSettings
    tokenizer_files: ModelFiles
    model_files: ModelFiles
    config: EngineConfig  # the user's settings, with those of the model's entry in the catalog
    images: Layout | str  # how the model takes them, or else the reason why it doesn't
    adapter: ModelFiles | None  # if the user named an adapter, whose base all the rest describes


def find_model(
    config: EngineConfig,
    with_weights: bool = True,
    *,
    checks_memory: bool = True,
    uses_catalog: bool = True,
    entry: Entry | None = None,
    shared: Collection[str] = (),
) -> FoundModel:
    """Checks the model, and downloads what is missing. Weights come last, so a refusal is quick.

    `shared` names settings that were given for several models. Those that don't fit are dropped.
    """
    if entry := entry or (_find_in_catalog(config) if uses_catalog else None):
        config = _apply_entry(config, entry)
    elif not Path(config.model).expanduser().exists():
        config = replace(config, model=canonical_name(config.model))
    config, files, adapter = _open_model_or_base(config)
    files.name = entry.name if entry and not adapter else files.name
    shape = read_model_shape(files, config.hf_overrides, config.max_model_len)
    given = config = _drop_unfitting(config, shared, shape, files)
    shape, pooling = add_pooler(shape, files, config)
    settings = ModelSettings(shape, *read_generation_config(files, config, shape), pooling)
    longest = shape.max_position_embeddings
    if (config.max_model_len or 0) > longest:
        raise ConfigError(
            f"max_model_len is {config.max_model_len}, but the model was trained for {longest} "
            "tokens. Lower it or leave it out."
        )
    if pooling:
        config = _fit_to_pooling(config, shape, pooling)
    elif not config.speculative_config and _is_lookup_free(config, shape):
        config = replace(config, speculative_config=_DEFAULT_LOOKUP)
    is_dummy = config.load_format == "dummy"
    tokenizer_files = files
    if config.tokenizer or config.tokenizer_revision:
        name = config.tokenizer or config.model
        tokenizer_files = _open_files(config, name, config.tokenizer_revision, needs=None)
    if not is_dummy:
        tokenizer_files.require("tokenizer.json")

    models = [(shape, files)]
    if (speculation := config.speculative_config) and speculation.model and config.max_drafts:
        draft_files = _open_files(config, speculation.model, speculation.revision)
        draft = read_model_shape(draft_files)
        if draft.is_encoder:
            raise ConfigError(f"The draft model {draft_files.name} is an encoder. Use a decoder.")
        _refuse_other_vocabulary(draft_files, tokenizer_files, draft.vocab_size, shape.vocab_size)
        models.append((draft, draft_files))
    # Only CUDA computes in float16. The other back ends compute in float32.
    uses_float16 = config.backend == "cuda" and config.dtype in ("float16", "half")
    for shape, its_files in models:
        shape.check_ranks(config.tensor_parallel_size)
        if uses_float16 and shape.overflows_float16:
            raise ConfigError(
                f"{its_files.name} can't run in float16, because its activations overflow. Leave "
                "dtype out, or use bfloat16."
            )

    def describe(sources: list[ModelSource]) -> Start:
        draft = sources[1] if len(sources) > 1 else None
        return Start(config, sources[0], draft, suppressed_token_ids=settings.suppressed_token_ids)

    start = describe([its_files.describe_weights(shape) for shape, its_files in models])
    if with_weights and checks_memory:
        check_weights_fit(config, weight_bytes_by_rank(start))
    if with_weights and not is_dummy:
        is_text_only = not config.max_images
        start = describe([its.fetch_weights(shape, is_text_only) for shape, its in models])
    images = add_tower(start, files) if with_weights and not pooling else TEXT_ONLY
    if start.tower and checks_memory:
        check_weights_fit(config, weight_bytes_by_rank(start))
    return FoundModel(start, settings, tokenizer_files, files, given, images, adapter)


def describe_model(found: FoundModel) -> Card:
    source = found.start.model
    pooling = found.settings.pooling
    statuses = [Path(name).stat() for name in source.weight_files]
    stamps = [(each.st_ino, each.st_size, each.st_mtime_ns) for each in statuses]
    weights = source.shape.count_weights(WHOLE_MODEL)
    bytes_by_type = Counter[str]()
    for tensor in (source.gguf_tensors or {}).values():
        bytes_by_type[tensor.type_name] += tensor.size
    size = sum(each.st_size for each in statuses)
    as_saved = "F16" if source.shape.dtype == "float16" else "BF16"
    as_saved = "F32" if size > 3 * weights else as_saved  # many a config.json names no dtype
    if quantized := source.shape.quantized:
        as_saved = f"{quantized.method}-{quantized.bits}bit"
    return Card(
        task=pooling.task if pooling else "generate",
        family=source.shape.model_type,
        format="gguf" if source.gguf_tensors else "safetensors",
        parameters=f"{weights / 1e9:.1f}B" if weights >= 1e9 else f"{weights / 1e6:.3g}M",
        quantization=max(bytes_by_type, key=bytes_by_type.__getitem__, default=as_saved),
        size=size,
        digest=hashlib.sha256(ascii(stamps).encode()).hexdigest(),
        modified_at=max((each.st_mtime for each in statuses), default=0.0),
    )


def _open_model_or_base(config: EngineConfig) -> tuple[EngineConfig, ModelFiles, ModelFiles | None]:
    """If `config.model` is an adapter, also returns its files, and a config that names its base."""
    is_gguf = config.load_format == "gguf"
    try:
        return config, _open_files(config, config.model, config.revision, is_gguf=is_gguf), None
    except ModelError as error:
        if "has no config.json" not in str(error):
            raise
        try:
            adapter = open_adapter(config.model, config, config.revision)
        except ModelError:
            raise error from None
    options = adapter.read_json(ADAPTER_CONFIG)
    base, revision = options.get("base_model_name_or_path"), options.get("revision")
    if not (base and isinstance(base, str) and isinstance(revision, str | None)):
        raise ModelError(
            f"The adapter {config.model} names no base. Give both, with --lora-modules."
        )
    if not config.tokenizer and adapter.has("tokenizer.json"):  # it may have a template of its own
        config = replace(config, tokenizer=config.model, tokenizer_revision=config.revision)
    config = replace(config, model=base, revision=revision, enable_lora=True)
    try:
        return config, _open_files(config, base, revision, is_gguf=is_gguf), adapter
    except ModelError as error:
        problem = f"The base of the adapter {adapter.name} can't be used. {error}"
        raise ModelError(f"{problem} To choose another, use --lora-modules.") from None


def _find_in_catalog(config: EngineConfig) -> Entry | None:
    """Finds a model by a name that only the catalog knows. Paths and the hub's names go first."""
    name = config.model
    if not name or config.revision or Path(name).expanduser().exists():
        return None
    entry = find_entry(name)
    return entry if entry and not is_in_cache(name, config.download_dir) else None


def _apply_entry(config: EngineConfig, entry: Entry) -> EngineConfig:
    """Points `config` at an entry's files. The user's settings win over the entry's."""
    if entry.problem:
        raise ModelError(f"{entry.name} is not supported. {entry.problem}")
    if not Path(entry.path).exists():
        raise ModelError(f"The files of {entry.name} are gone. Pull it again.")
    defaults = entry.settings.get("override_generation_config", {})
    system_prompt = config.default_system_prompt
    return replace(
        config,
        model=entry.path,
        mmproj=config.mmproj or entry.settings.get("mmproj"),
        override_generation_config=defaults | (config.override_generation_config or {}) or None,
        default_system_prompt=system_prompt or entry.settings.get("default_system_prompt"),
    )


def _drop_unfitting(
    config: EngineConfig, shared: Collection[str], shape: ModelConfig, files: ModelFiles
) -> EngineConfig:
    if not shared:
        return config
    generates = find_task(shape, files, config) == "generate"
    fits = {
        "max_model_len": (config.max_model_len or 0) < shape.max_position_embeddings,
        "speculative_config": generates,
        "auto_truncate": not generates,
        "pooler_config": not generates,
    }
    defaults = EngineConfig(model="")
    unfitting = [name for name in shared if not fits.get(name, True)]
    return replace(config, **{name: getattr(defaults, name) for name in unfitting})


def read_model_shape(
    files: ModelFiles, overrides: dict[str, Any] | None = None, max_model_len: int | None = None
) -> ModelConfig:
    try:
        config = _override(text_model(files.read_json("config.json")), text_model(overrides or {}))
        return files.adapt_shape(read_shape(config | {"max_model_len": max_model_len}))
    except Unsupported as error:
        raise ModelError(f"{files.name} is not supported: {error}") from None
    except (msgspec.ValidationError, TypeError, AttributeError, ZeroDivisionError) as error:
        source = f"config.json of {files.name}" + (", with hf_overrides," if overrides else "")
        raise ModelError(f"{source} is not valid: {error}") from None


def _override(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Applies `hf_overrides`. Either spelling of RoPE scaling replaces both, and theta is kept."""
    spellings = {"rope_scaling", "rope_parameters"}
    if spellings & overrides.keys():
        theta = (config.get("rope_parameters") or {}).get("rope_theta", config.get("rope_theta"))
        config = config | dict.fromkeys(spellings) | {"rope_theta": theta}
    return config | overrides


def _is_lookup_free(config: EngineConfig, shape: ModelConfig) -> bool:
    """Whether prompt lookup changes no bit of an answer, and costs nothing while it finds nothing.

    A recurrent state has room for every possible draft, and each step copies all of that.
    """
    is_recurrent = any(isinstance(layer.mixer, DeltaRuleConfig) for layer in shape.layers)
    return config.backend == "cpu" and not is_recurrent


def _fit_to_pooling(
    config: EngineConfig, shape: ModelConfig, pooling: PoolingSettings
) -> EngineConfig:
    """Sets the length limit of a pooling model, and the step size of an encoder."""
    length = config.max_model_len or pooling.max_length
    if not shape.is_encoder:  # a length that is left open may still shrink to fit the KV cache
        is_limited = length < shape.max_position_embeddings
        return replace(config, max_model_len=length) if is_limited else config
    rows = _ENCODER_ROWS if config.token_budget == CPU_STEP_ROWS else config.token_budget
    rows = max(rows, length)  # an input can't be chunked
    return replace(
        config, max_model_len=length, max_num_batched_tokens=rows, max_num_scheduled_tokens=None
    )


def _open_files(
    config: EngineConfig,
    name: str,
    revision: str | None,
    needs: str | None = "config.json",
    is_gguf: bool = False,
) -> ModelFiles:
    def check_download(repository: HubRepository, parts: list[str]) -> None:
        ranks = config.tensor_parallel_size
        size = sum(repository.sizes.get(part, 0) for part in parts)
        check_weights_fit(config, [size // ranks] * ranks)
        if needs and all(map(repository.sizes.get, parts)):  # some mirrors give no sizes
            with preview(name, read_container(list(map(Path, parts)), repository.stream)) as files:
                read_model_shape(files, config.hf_overrides if name == config.model else None)
                if name == config.model and not config.tokenizer:
                    files.require("tokenizer.json")

    if is_gguf or names_gguf(name):
        parts = find_parts(name, revision, config.download_dir, config.hf_token, check_download)
        return GgufFiles(name, parts)
    return ModelFiles(name, revision, needs, config.download_dir, config.hf_token)


def _same_vocabulary(first: Any, second: Any) -> bool:
    """Compares vocabularies. One may be a subset, since a GGUF file's includes the added tokens."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.items() <= second.items() or second.items() <= first.items()
    return bool(first == second)


def _refuse_other_vocabulary(draft: ModelFiles, target: ModelFiles, size: int, wanted: int) -> None:
    ours, theirs = (files.read_json("tokenizer.json").get("model", {}) for files in (draft, target))
    if size != wanted:
        problem = f"has {size} tokens in its vocabulary, but the model has {wanted}"
    elif ours and not _same_vocabulary(ours.get("vocab"), theirs.get("vocab")):
        problem = "has another tokenizer than the model"
    else:
        return
    raise ConfigError(f"The draft model {draft.name} {problem}. Use one of the same family.")
