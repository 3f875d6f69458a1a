"""Handles vLLM's settings, flags and sampling parameters that Camshaft doesn't have.

One that can't change an answer here is accepted, with one line in the log. Any other is refused,
with what to use instead. docs/vllm.md is written from these tables.
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from camshaft.errors import CamshaftError, ConfigError, InvalidRequestError, warn_once

logger = logging.getLogger(__name__)


class Missing(NamedTuple):
    """Some of vLLM's names that Camshaft lacks for the same reason."""

    names: str  # separated by spaces
    note: str  # why they have no effect, or what to use instead
    harmless: tuple[Any, ...] | None = None  # the values that are accepted. None: all
    are_switches: bool = False  # as flags, they take no value


def _no_effect(names: str, note: str) -> Missing:
    return Missing(names, note)


def _no_effect_switches(names: str, note: str) -> Missing:
    return Missing(names, note, are_switches=True)


def _refused(names: str, note: str, unless: tuple[Any, ...] = ()) -> Missing:
    return Missing(names, note, unless)


def _refused_switches(names: str, note: str) -> Missing:
    return Missing(names, note, (False,), are_switches=True)


_NO_CODE = "Camshaft never runs code that comes with a model."
_OWN_KERNELS = "Camshaft chooses its own kernels. enforce_eager turns CUDA graphs off."
_NO_PROCESSORS = "Use logit_bias or structured_outputs."

ENGINE_SETTINGS = [
    _no_effect_switches("trust_remote_code", _NO_CODE),
    _no_effect("code_revision", _NO_CODE),
    _no_effect_switches("disable_log_stats", "Camshaft logs no periodic statistics."),
    _no_effect_switches("use_tqdm_on_load", "Loading shows no progress bar."),
    _no_effect_switches("enable_chunked_prefill", "Long prompts are always computed in chunks."),
    _no_effect_switches("async_scheduling", "steps_in_flight decides whether steps overlap."),
    _no_effect("stream_interval", "Each token is sent as soon as it is made."),
    _no_effect("swap_space", "On a GPU, kv_offloading_size sets the host memory for evicted KV."),
    _no_effect("prefix_caching_hash_algo", "The prefix cache always uses SHA-256."),
    _no_effect("guided_decoding_backend", "Structured output always uses llguidance."),
    _no_effect(
        "compilation_config optimization_level performance_mode attention_backend "
        "max_seq_len_to_capture max_cudagraph_capture_size num_scheduler_steps",
        _OWN_KERNELS,
    ),
    _no_effect_switches("disable_custom_all_reduce disable_cascade_attn", _OWN_KERNELS),
    _no_effect_switches("enable_expert_parallel", "Models are split by tensor_parallel_size only."),
    _no_effect(
        "safetensors_load_strategy max_parallel_loading_workers",
        "Each worker reads its own part of the weights.",
    ),
    _refused("tokenizer_mode", "Camshaft reads tokenizer.json.", ("auto", "hf")),
    _refused("config_format", "Camshaft reads Hugging Face's config.json.", ("auto", "hf")),
    _refused("model_impl", "Camshaft has its own model code.", ("auto", "vllm")),
    _refused("task", "Use runner and convert.", ("auto", "generate")),
    _refused("override_pooler_config", "Use pooler_config."),
    _refused("pipeline_parallel_size", "Use tensor_parallel_size.", (1,)),
    _refused("data_parallel_size", "Only `launch`, `serve` and `start` run replicas.", (1,)),
    _refused("nnodes", "A replica can't span machines. Use --data-parallel-size.", (1,)),
    _refused(
        "distributed_executor_backend",
        "An engine's workers are local processes. For several machines, use --data-parallel-size.",
        ("mp", "uni"),
    ),
    _refused("device_ids", "Set CUDA_VISIBLE_DEVICES, or use `camshaft launch --devices`."),
    _refused("cpu_offload_gb", 'Use tensor_parallel_size, or device="cpu".', (0,)),
    _refused("max_num_queued_reqs", "Use max_waiting_requests, which leaves out running ones."),
    _refused("rope_scaling rope_theta", "Put it in hf_overrides."),
    _refused("logprobs_mode", "Logprobs are always the model's own.", ("raw_logprobs",)),
    _refused("logits_processors", _NO_PROCESSORS, ([],)),
    _refused("structured_outputs_config", "It always uses llguidance. Use reasoning_parser."),
    _refused("kv_transfer_config", "KV isn't shared between engines. Use kv_offloading_size."),
    _refused("otlp_traces_endpoint", "There are no traces. Use /metrics and the request log."),
    _no_effect("max_loras max_lora_rank max_cpu_loras", "Adapters share the free memory."),
    _refused("lora_dtype", "An adapter's type follows dtype.", ("auto",)),
    _no_effect_switches("fully_sharded_loras", "An adapter is split as its matrices are."),
    _refused_switches("disable_sliding_window", "Change sliding_window in hf_overrides."),
    _refused_switches(
        "skip_tokenizer_init", "Leave it out: prompts may be token ids all the same."
    ),
    _refused_switches("enable_prompt_embeds", "Give prompts as text or as token ids."),
    _refused_switches("enable_sleep_mode", "Stop the engine to free its memory."),
]

# `vllm.LLM` takes these too. On the command line they work.
LIBRARY_SETTINGS = [
    _no_effect("served_model_name", "Only the daemon serves a model under a name."),
    _no_effect(
        "enable_log_requests disable_log_requests",
        "In Python, set the logger camshaft.requests to INFO to get a line for each request.",
    ),
]

SERVER_FLAGS = [
    _no_effect("data_parallel_backend", "Replicas always run on Ray."),
    _no_effect_switches(
        "disable_uvicorn_access_log", "There is none. --disable-log-requests stops the request log."
    ),
    _no_effect("max_log_len", "The log never holds prompts or answers."),
    _no_effect_switches(
        "enable_prompt_tokens_details enable_request_id_headers enable_per_request_metrics",
        "Responses always have this.",
    ),
    _no_effect_switches("disable_fastapi_docs", "There are no pages of API documentation."),
    _no_effect_switches(
        "disable_frontend_multiprocessing", "The engine is always a process apart."
    ),
    _no_effect("api_server_count", "One process serves HTTP."),
    _no_effect("root_path", "No response holds a URL. Have the proxy strip the prefix."),
    _refused(
        "chat_template_content_format", "It is detected from the template.", ("auto", "string")
    ),
    _refused("response_role", "Answers are always the assistant's.", ("assistant",)),
    _refused("ssl_keyfile ssl_certfile ssl_ca_certs", "Put a proxy in front for TLS."),
    _no_effect("allowed_methods allowed_headers", "An allowed origin may use any."),
    _refused_switches("allow_credentials", "Pages send their API key in a header, not a cookie."),
    _refused("uds", "Use --port, or --no-http and camshaft.connect()."),
    _refused("middleware tool_parser_plugin", "There are no plugins. Put a proxy in front."),
    _refused_switches("enable_reasoning", "Give --reasoning-parser alone."),
    _refused_switches("enable_force_include_usage", "Send stream_options.include_usage."),
    _refused_switches("return_tokens_as_token_ids", "Send return_token_ids."),
    _refused_switches("enable_log_outputs", "The log never holds prompts or answers."),
    _refused_switches("trust_request_chat_template", "Use --chat-template."),
]

SAMPLING_PARAMETERS = [
    _no_effect("detokenize", "Results always have their text."),
    _no_effect("spaces_between_special_tokens", "No spaces are added between special tokens."),
    _no_effect("stream_interval", "Each token is sent as soon as it is made."),
    _no_effect("skip_clone", "Parameters are always copied."),
    _no_effect("skip_reading_prefix_cache", "The prefix cache never changes an answer."),
    _refused("flat_logprobs", "Logprobs are always a list of dictionaries.", (False,)),
    _refused("best_of", "Use n with logprobs=0, and compare cumulative_logprob.", (1,)),
    _refused("use_beam_search", "There is no beam search. Use n.", (False,)),
    _refused("guided_decoding", "Use structured_outputs."),
    _refused("allowed_token_ids logits_processors", _NO_PROCESSORS, ([],)),
    _refused("truncate_prompt_tokens", "Shorten the prompt, or pass the token ids to keep."),
    _refused("logprob_token_ids", "Use logprobs, which gives the likeliest tokens.", ([],)),
    _refused("repetition_detection", "Use max_tokens."),
    _refused("extra_args", "There are no plugins to read it.", ({},)),
]

# Other spellings of our own settings
_SYNONYMS = {"device_memory_utilization": "gpu_memory_utilization"}
SPECULATION_SHORTHANDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}


def by_name(table: list[Missing]) -> dict[str, Missing]:
    return {name: row for row in table for name in row.names.split()}


_ENGINE = by_name(ENGINE_SETTINGS + LIBRARY_SETTINGS)
_SAMPLING = by_name(SAMPLING_PARAMETERS)


def translate_engine_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Translates keywords for `vllm.LLM` into Camshaft's own settings."""
    kept = _without_missing(given, _ENGINE, ConfigError)
    settings = {_SYNONYMS.get(name, name): value for name, value in kept.items()}
    for shorthand, key in SPECULATION_SHORTHANDS.items():
        if (value := settings.pop(shorthand, None)) is not None:
            speculation = settings.get("speculative_config") or {}
            if not isinstance(speculation, Mapping) or key in speculation:
                raise ConfigError(f"Give {shorthand} or speculative_config's {key!r}, not both.")
            settings["speculative_config"] = {**speculation, key: value}
    if str(settings.get("max_model_len")).lower() in ("-1", "auto"):
        del settings["max_model_len"]  # as long as fits, which is our default
    if (dtype := str(settings.get("dtype"))).startswith("torch."):
        settings["dtype"] = dtype.removeprefix("torch.")
    return settings


def translate_sampling_parameters(given: Mapping[str, Any]) -> dict[str, Any]:
    return _without_missing(given, _SAMPLING, InvalidRequestError)


def accept_or_refuse(
    shown_name: str, value: Any, missing: Missing, error_class: type[CamshaftError]
) -> None:
    if value is None:
        return
    if missing.harmless is not None and value not in missing.harmless:
        accepted = [] if missing.are_switches else [v for v in missing.harmless if v]
        exception = f", except as {' or '.join(map(str, accepted))}" if accepted else ""
        raise error_class(f"{shown_name} is not supported{exception}. {missing.note}")
    reason = f" {missing.note}" if missing.harmless is None else ""
    warn_once(logger, f"{shown_name} has no effect.{reason}")


def _without_missing(
    given: Mapping[str, Any], missing: dict[str, Missing], error_class: type[CamshaftError]
) -> dict[str, Any]:
    for name in given:
        if name in missing:
            accept_or_refuse(name, given[name], missing[name], error_class)
    return {name: value for name, value in given.items() if name not in missing}
