"""Adds a model's vision tower to what its workers will load, if it has one that can be used."""

import logging
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError, ModelError
from camshaft.frontend.images.layouts import TEXT_ONLY, Layout
from camshaft.frontend.model.families import text_model
from camshaft.frontend.model.families.options import Fields, Unsupported, check_value
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.model.gguf.choosing import find_mmproj
from camshaft.frontend.model.gguf.files import GgufFiles
from camshaft.frontend.model.vision.mmproj import Mmproj
from camshaft.frontend.model.vision.towers import TOWERS, Vision
from camshaft.protocol.messages import ModelSource, Start
from camshaft.protocol.model_config import AttentionConfig, LayerConfig, ModelConfig
from camshaft.protocol.tower_config import PictureConfig

logger = logging.getLogger(__name__)

_VIDEO_OPTIONS = (
    "fps",
    "num_frames",
    "min_frames",
    "max_frames",
    "do_sample_frames",
    "videos_kwargs",
)


def add_tower(start: Start, files: ModelFiles) -> Layout | str:
    """Edits `start`. Returns how the model takes images, or else the reason why it takes none.

    A tower that can't be used doesn't keep the model from serving text.
    """
    config = start.config
    if config.mmproj and not isinstance(files, GgufFiles):
        raise ConfigError("mmproj is for a GGUF model. Other checkpoints hold their own tower.")
    if not config.max_images:
        return (
            "The engine was started for text only, by language_model_only or limit_mm_per_prompt."
        )
    try:
        found = _read_gguf(config, files) if isinstance(files, GgufFiles) else _read(start, files)
        if isinstance(found, str):
            return found
        vision, tower = found
        tower.shape.check_ranks(config.tensor_parallel_size)
        start.model.shape = _taking_pictures(start.model.shape, vision)
    except (Unsupported, ModelError, ConfigError) as error:
        problem = str(error)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        problem = f"its settings are not valid ({type(error).__name__}: {error})."
    else:
        start.tower = tower
        if vision.layout.is_indivisible and tower.shape.tower:
            start.config = _with_room_for(tower.shape.tower.max_tokens, config)
        return vision.layout
    problem = f"The vision tower of {files.name} can't be used: {problem}"
    logger.warning("%s The model reads only text.", problem)
    return problem


def _read(start: Start, files: ModelFiles) -> tuple[Vision, ModelSource] | str:
    given = files.read_json("config.json") | (start.config.hf_overrides or {})
    if not given.get("vision_config"):
        return TEXT_ONLY
    check_value("model_type", given.get("model_type"), TOWERS)
    files.has("chat_template.json")  # some have their template only here
    processor: dict[str, Any] = {}
    if files.has("processor_config.json"):
        processor = files.read_json("processor_config.json").get("image_processor", {})
    if not processor and files.has("preprocessor_config.json"):
        processor = files.read_json("preprocessor_config.json")
    if not processor:
        raise Unsupported("it has no preprocessor_config.json.")
    weight_files = start.model.weight_files
    if weight_files and not files.has_tower_tensors():
        raise Unsupported("its weights aren't in the checkpoint.")
    text = text_model(files.read_json("config.json")) | text_model(start.config.hf_overrides or {})
    text |= dict.fromkeys(Fields(given.get("text_config", {})).nulls - text.keys())
    vision, shape = _describe(
        start.config, text | {"vision_config": given["vision_config"]}, processor
    )
    shape = replace(shape, dtype=start.model.shape.dtype, quantized=start.model.shape.quantized)
    return vision, ModelSource(shape, weight_files)


def _read_gguf(config: EngineConfig, files: GgufFiles) -> tuple[Vision, ModelSource] | str:
    if config.mmproj:
        path: Path | None = Path(config.mmproj).expanduser().absolute()
    elif "image" in str(files.read_json("tokenizer_config.json").get("chat_template")):
        hub = config.revision, config.download_dir, config.hf_token
        path = find_mmproj(config.model, files.parts[0], *hub)
    else:
        return TEXT_ONLY
    if not path:
        return f"{TEXT_ONLY} If it is a vision model, give its mmproj file with --mmproj."
    mmproj = Mmproj(path)
    vision, shape = _describe(config, *mmproj.write_configs(files.read_json("config.json")))
    return vision, mmproj.describe_weights(shape)


def _describe(
    config: EngineConfig, given: dict[str, Any], processor: dict[str, Any]
) -> tuple[Vision, ModelConfig]:
    overrides = dict(config.mm_processor_kwargs or {})
    overrides |= overrides.pop("images_kwargs", {})
    if "size" in overrides:  # it replaces Qwen's older spelling too
        processor = processor | {"min_pixels": None, "max_pixels": None}
    describe = TOWERS[given["model_type"]]
    vision = describe(Fields(given), Fields(given["vision_config"]), Fields(processor | overrides))
    for name in overrides.keys() - _VIDEO_OPTIONS:
        check_value("mm_processor_kwargs", name, vision.options)
    for field in fields(vision.layout):
        value = getattr(vision.layout, field.name)
        if type(value) is not field.type or not 0 <= value < 2**31:
            raise Unsupported(f"its processor's {field.name} can't be {value!r}.")
    vision.shape["tower"]["outputs"] = given["hidden_size"]
    basics = {"model_type": given["model_type"], "vocab_size": 1, "is_encoder": True}
    return vision, msgspec.convert(vision.shape | basics, ModelConfig)


def _taking_pictures(shape: ModelConfig, vision: Vision) -> ModelConfig:
    pictures = msgspec.convert(vision.pictures, PictureConfig)
    if pictures.added_layers >= len(shape.layers):
        raise Unsupported("it has features for more layers than the language model has.")

    def with_axes(layer: LayerConfig) -> LayerConfig:
        """The frequencies go to time, y and x in turn, until y and x have had their share."""
        mixer = layer.mixer
        if not (vision.rotary_sections and isinstance(mixer, AttentionConfig) and mixer.rotary):
            return layer
        pairs = int(mixer.head_dim * mixer.rotary.partial_rotary_factor) // 2
        axes = tuple(n % 3 if n // 3 < vision.rotary_sections[n % 3] else 0 for n in range(pairs))
        return replace(layer, mixer=replace(mixer, rotary=replace(mixer.rotary, axes=axes)))

    return replace(shape, pictures=pictures, layers=tuple(map(with_axes, shape.layers)))


def _with_room_for(tokens: int, config: EngineConfig) -> EngineConfig:
    """Makes steps large enough for a whole picture, in the half that short prompts leave."""
    rows = 2 * (tokens + config.max_num_seqs)
    if config.token_budget >= rows and config.max_num_batched_tokens >= rows:
        return config
    rows = max(rows, config.max_num_batched_tokens)
    return replace(config, max_num_batched_tokens=rows, max_num_scheduled_tokens=None)
