"""Writes settings.md and vllm.md from the declarations in the code. Run it with `make docs`."""

from pathlib import Path

import msgspec

from camshaft import SamplingParams, vllm_names
from camshaft.config import EngineConfig, effect_of

SETTINGS_PAGE = """\
# Engine settings

Each is a keyword of `LLM` and `AsyncLLM`, and a flag with dashes: `max_num_seqs=32` is
`--max-num-seqs 32`. `None` means the default. An unknown name or a bad value raises `ConfigError`.
vLLM's other names are [listed apart](vllm.md). `make docs` writes this page from
`camshaft/config.py`.

| setting | default | meaning |
|---|---|---|
"""

BATCHES_NOTE = """
A half-done [batch](batch.md#when-a-batch-waits) waits if one of these is changed, since they can
change its answers:

{}
"""

VLLM_PAGE = """\
# Coming from vLLM

Change `vllm serve` to `camshaft serve`, or `from vllm import` to `from camshaft import`. Each
common flag and keyword of vLLM 0.35, and some of earlier versions, does one of three things:

- It **works**, with vLLM's meaning.
- It has **no effect**, because it can't change an answer here. It is accepted, with one log line.
- It is **refused** by name, with what to use instead.

Any other is refused as unknown. No code that comes with a model is ever run.

`serve`, `start`, `launch` and `run-batch` also take vLLM's syntax: `--max_model_len`, sizes such as
`2k` (2,000) and `200M` (200 x 2^20), several values after `--served-model-name` and `--api-key`,
`--speculative-config.method ngram`, and `--config FILE.yaml`.

Some defaults differ. The server listens on loopback only, priorities count, and each finished
request is [logged](operations.md#the-log).

In the table, an *engine* name is both a keyword of `LLM` and a flag. `make docs` writes this page.

| of | name | here | note |
|---|---|---|---|
"""

# Where they apply, the names, and a note
WORKING = [
    (
        "engine",
        "model tokenizer revision tokenizer_revision download_dir hf_token hf_overrides dtype seed "
        "chat_template generation_config override_generation_config max_logprobs enforce_eager "
        "tensor_parallel_size max_num_seqs max_num_batched_tokens max_num_scheduled_tokens "
        "long_prefill_token_threshold scheduling_policy enable_prefix_caching "
        "gpu_memory_utilization device_memory_utilization kv_cache_memory_bytes "
        "num_gpu_blocks_override kv_offloading_size default_chat_template_kwargs runner",
        "See [Settings](settings.md).",
    ),
    ("engine", "max_model_len", "-1 and `auto` are the default: as long as fits."),
    (
        "engine",
        "quantization kv_cache_dtype load_format block_size reasoning_parser tool_call_parser "
        "speculative_config spec_method spec_model spec_tokens convert pooler_config",
        "With [fewer values](settings.md). Another is refused, with those that work.",
    ),
    ("server", "data_parallel_size", "See [Several machines](cluster.md)."),
    (
        "server",
        "host port served_model_name api_key config shutdown_timeout uvicorn_log_level "
        "enable_log_requests disable_log_requests enable_auto_tool_choice "
        "allowed_origins",
        "See [Daemon](daemon.md).",
    ),
    (
        "`SamplingParams`",
        " ".join(SamplingParams.__dataclass_fields__),
        "See [Python](python.md#samplingparams).",
    ),
]
MISSING = {
    "engine": vllm_names.ENGINE_SETTINGS,
    "`LLM`": vllm_names.LIBRARY_SETTINGS,
    "server": vllm_names.SERVER_FLAGS,
    "`SamplingParams`": vllm_names.SAMPLING_PARAMETERS,
}


def render_settings() -> str:
    rows = []
    fields = msgspec.json.schema(EngineConfig)["$defs"]["EngineConfig"]["properties"]
    for name, field in fields.items():
        default = "" if field.get("default") is None else f"`{field['default']}`"
        values = field.get("anyOf", [field])[0].get("enum", ())
        choices = ", ".join(f"`{choice}`" for choice in values)
        meaning = field["description"] + (f" Values: {choices}." if choices else "")
        rows.append(f"| `{name}` | {default} | {meaning} |\n")
    fields = msgspec.structs.fields(EngineConfig)
    counted = ", ".join(f"`{field.name}`" for field in fields if effect_of(field) == "answers")
    return SETTINGS_PAGE + "".join(rows) + BATCHES_NOTE.format(counted)


def render_vllm() -> str:
    rows = []
    for place, table in MISSING.items():
        rows += [_row(place, names, "works", note) for at, names, note in WORKING if at == place]
        rows += [_row(place, entry.names, _treatment(entry), entry.note) for entry in table]
    return VLLM_PAGE + "".join(rows)


def _treatment(entry: vllm_names.Missing) -> str:
    if entry.harmless is None:
        return "no effect"
    values = [] if entry.are_switches else [f"`{value}`" for value in entry.harmless]
    return f"refused, unless {' or '.join(values)}" if values else "refused"


def _row(place: str, names: str, treatment: str, note: str) -> str:
    spelt = ["--" + name.replace("_", "-") if place == "server" else name for name in names.split()]
    return f"| {place} | {', '.join(f'`{name}`' for name in spelt)} | {treatment} | {note} |\n"


PAGES = {
    Path(__file__).with_name("settings.md"): render_settings,
    Path(__file__).with_name("vllm.md"): render_vllm,
}

if __name__ == "__main__":
    for page, render in PAGES.items():
        page.write_text(render())
