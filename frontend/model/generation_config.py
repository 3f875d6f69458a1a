"""Reads generation_config.json, and applies or refuses each field that would change a token."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from camshaft.config import EngineConfig
from camshaft.errors import CamshaftError, ConfigError, InvalidRequestError, ModelError
from camshaft.frontend.model.families import text_model
from camshaft.frontend.model.families.options import Fields
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.protocol.model_config import ModelConfig

logger = logging.getLogger(__name__)

MAX_SUPPRESSED_TOKENS = 4096  # each costs every sampled row an addition
_FILE = "generation_config.json"
# Fields that are defaults for requests, and their names in `SamplingParams`
SAMPLING_DEFAULTS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
}
APPLIED = {*SAMPLING_DEFAULTS, "do_sample", "eos_token_id", "suppress_tokens", "bad_words_ids"}
# Fields that aren't implemented, and the values besides null at which each has no effect
UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        ["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"], (1,)
    ),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], (0,)),
    **dict.fromkeys(["min_new_tokens", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"], (0,)),
    **dict.fromkeys(["begin_suppress_tokens", "sequence_bias", "force_words_ids"], ([], {})),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "constraints"], ()),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"], ()),
    **dict.fromkeys(["top_h", "dola_layers"], ()),
    "min_length": (0, 1),  # it counts the prompt
    "token_healing": (False,),
    # llama.cpp's, from a GGUF file
    **{"mirostat": (0,), "xtc_probability": (0,), "penalty_last_n": (-1,), "sequence": ()},
}


class GenerationConfig(NamedTuple):
    eos_token_ids: list[int]
    suppressed_token_ids: list[int]
    sampling_defaults: dict[str, Any]
    max_tokens_cap: int | None


def read_generation_config(
    files: ModelFiles, config: EngineConfig, shape: ModelConfig
) -> GenerationConfig:
    from_model = {} if shape.pooler else files.read_json(_FILE)
    from_settings = config.override_generation_config or {}
    if unknown := from_settings.keys() - APPLIED - UNIMPLEMENTED.keys():
        logger.warning(
            "%s in override_generation_config has no effect.", ", ".join(sorted(unknown))
        )
    if config.generation_config not in ("auto", "vllm"):
        from_settings = _read_folder(config.generation_config) | from_settings
    defaults = _read_defaults(Fields(from_settings), ConfigError, "The generation config given")
    cap = defaults.get("max_tokens")  # as in vLLM, the model's own is only a default
    source = f"The generation config of {files.name}"
    if config.generation_config == "auto":
        greedy_is_overridden = {"do_sample": None} if "temperature" in from_settings else {}
        fields = Fields(from_model | greedy_is_overridden | from_settings)
        defaults = _read_defaults(fields, ModelError, source)
        _warn_of_limits(fields, shape, source)

    # Whatever the source of the defaults, these tokens mean what the model says that they mean.
    in_config = text_model(files.read_json("config.json")) | (config.hf_overrides or {})
    fields = Fields(in_config | from_model | from_settings)
    eos = fields.get("eos_token_id")
    eos_token_ids = [
        token
        for token in (eos if isinstance(eos, list) else [eos])
        if isinstance(token, int) and 0 <= token < shape.vocab_size
    ]
    suppressed = [] if shape.pooler else _read_suppressed(fields, eos_token_ids, shape, source)
    return GenerationConfig(eos_token_ids, suppressed, defaults, cap)


def _read_folder(folder: str) -> dict[str, Any]:
    if not (Path(folder).expanduser() / _FILE).is_file():
        raise ConfigError(
            f"generation_config can't be {folder!r}. Use auto, vllm, or a folder that holds "
            f"{_FILE}."
        )
    return ModelFiles(folder, needs=None).read_json(_FILE)


def _read_defaults(fields: Fields, error_class: type[CamshaftError], source: str) -> dict[str, Any]:
    has_no_effect = {
        "penalty_alpha": fields.get("do_sample"),  # contrastive search replaces only greedy search
        "penalty_last_n": fields.get("repetition_penalty", 1) == 1,
    }
    for name, neutral in UNIMPLEMENTED.items():
        if name in fields and fields[name] not in neutral and not has_no_effect.get(name):
            raise error_class(
                f"{source} sets {name} to {fields[name]!r:.80}, which Camshaft doesn't implement. "
                f'{_remedy(name)} Or take no defaults from it, with generation_config="vllm".'
            )
    defaults = {ours: fields[name] for name, ours in SAMPLING_DEFAULTS.items() if name in fields}
    if fields.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        remedy = "A value in override_generation_config replaces the file's."
        raise error_class(f"{source} is not valid: {error} {remedy}") from None
    return defaults


def _warn_of_limits(fields: Fields, shape: ModelConfig, source: str) -> None:
    """Warns about fields that only limit the output. As in vLLM, requests set those limits."""
    longest = shape.max_position_embeddings
    sets_limit = {
        "max_length": "max_new_tokens" not in fields
        and fields.get("max_length", longest) != longest,
        "max_time": "max_time" in fields,
        "num_return_sequences": fields.get("num_return_sequences", 1) != 1,
    }
    if names := [name for name, is_set in sets_limit.items() if is_set]:
        remedy = "Requests set max_tokens and n."
        logger.warning("%s sets %s, which has no effect. %s", source, " and ".join(names), remedy)


def _read_suppressed(fields: Fields, eos: list[int], shape: ModelConfig, source: str) -> list[int]:
    """Finds the tokens that are never sampled. As in transformers, EOS can't be a bad word."""

    def refuse(name: str, problem: str) -> ModelError:
        return ModelError(f"{source} has {name} that {problem}. {_remedy(name)}")

    def read(name: str, kind: Any) -> Any:
        try:
            return msgspec.convert(fields.get(name, []), kind)
        except msgspec.ValidationError as error:
            raise refuse(name, f"are not valid: {error}") from None

    words = read("bad_words_ids", list[list[int]])
    if any(len(word) > 1 for word in words):
        raise refuse("bad_words_ids", "have several tokens, which only a request's bad_words may")
    listed = {token for word in words for token in word if token not in eos}
    listed.update(read("suppress_tokens", list[int]))
    tokens = sorted(token for token in listed if 0 <= token < shape.vocab_size)
    if len(tokens) > (most := min(MAX_SUPPRESSED_TOKENS, shape.vocab_size - len(eos) - 1)):
        raise refuse("suppress_tokens", f"number {len(tokens)}, and {most} is the most")
    return tokens


def _remedy(name: str) -> str:
    return f'To run without that, set override_generation_config to {{"{name}": null}}.'
