"""Groups a command's help, and answers other programs' flags and commands with ours."""

import re
from typing import Any

import click

# A flag that isn't listed here is the command's own, and comes first.
_EVERYDAY = {
    "Sampling": "max_tokens temperature top_p top_k min_p repetition_penalty stop seed",
    "Access": "api_keys api_key_file allowed_origins",
    "Several models": "max_memory_bytes max_loaded_models keep_alive",
    "The model": "max_model_len quantization device num_threads tensor_parallel_size lora_modules",
}
_RARER = {  # only --help-all shows these
    "The server": "http service_tiers max_body_bytes allow_runtime_lora_updating allow_pull models "
    "data_parallel_size state_dir max_file_bytes max_state_bytes shutdown_timeout log_requests "
    "disable_log_requests uvicorn_log_level",
    "The model's files": "tokenizer revision tokenizer_revision download_dir hf_token hf_overrides "
    "load_format",
    "Chats": "generation_config override_generation_config chat_template default_system_prompt "
    "default_chat_template_kwargs reasoning_parser tool_call_parser max_logprobs",
    "Embeddings": "runner convert pooler_config auto_truncate",
    "Images": "language_model_only mmproj limit_mm_per_prompt mm_processor_kwargs "
    "mm_processor_cache_gb allowed_media_domains allowed_local_media_path",
    "Scheduling": "max_num_seqs max_num_batched_tokens max_num_scheduled_tokens scheduling_policy "
    "long_prefill_token_threshold max_waiting_requests max_slowdown target_tokens_per_second "
    "bulk_priority priority_aging_seconds",
    "The KV cache": "block_size kv_cache_dtype enable_prefix_caching prefix_protection_seconds "
    "gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override kv_offloading_size "
    "kv_disk_bytes",
    "Speed and recovery": "dtype backend speculative_config enforce_eager enable_lora "
    "batch_invariant steps_in_flight spin_seconds step_timeout_seconds max_restarts",
}
_OWN = "Options"

_FOR_LLAMA_CPP_FLAGS = {
    "-m -hf --hf-repo": "give the file, or owner/repo:Q4_K_M, as MODEL, with no flag",
    "-p --prompt": "give `camshaft generate` its PROMPT, with no flag",
    "-c --ctx-size": "use --max-model-len",
    "-n --n-predict --predict": "use --max-tokens, or in a request max_tokens",
    "-np --parallel": "use --max-num-seqs",
    "-t --threads": "use --num-threads",
    "-b --batch-size -ub --ubatch-size": "use --max-num-batched-tokens",
    "-ngl --gpu-layers --n-gpu-layers": "a model is wholly on GPUs or not at all: see --device",
    "-sm --split-mode -ts --tensor-split": "use --tensor-parallel-size",
    "-ctk -ctv --cache-type-k --cache-type-v": "use --kv-cache-dtype",
    "-a --alias": "use --served-model-name",
    "-md --model-draft": "use --speculative-config.model",
    "-sys --system-prompt": "use --system, or for a server --default-system-prompt",
    "--temp": "use --temperature, or for a server --override-generation-config",
    "--repeat-penalty": "use --repetition-penalty, or for a server --override-generation-config",
    "--lora": "use --lora-modules NAME=PATH",
    "--chat-template-file": "use --chat-template",
    "--models-max": "use --max-loaded-models",
    "--models-dir": "list each file with `camshaft pull FILE`, and serve with no MODEL",
    "--embedding --embeddings --rerank --reranking": "the model's files say that: see --runner",
    "--jinja -fa --flash-attn -cb --cont-batching --metrics": "that is always on, so leave it out",
}
FOR_OTHER_COMMANDS = {"run": "chat", "cli": "chat", "server": "serve", "ls": "list"}


class Command(click.Command):
    """A command with many flags."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.params.append(
            click.Option(
                ["--help-all"],
                is_flag=True,
                is_eager=True,
                expose_value=False,
                callback=_show_all,
                help="Show the rarer flags too, and exit.",
            )
        )

    def options_by_spelling(self) -> dict[str, click.Option]:
        return {
            spelling: option
            for option in self.params
            if isinstance(option, click.Option)
            for spelling in (*option.opts, *option.secondary_opts)
        }

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        """Look before click does, which would take -hf for -h and -f."""
        ours = self.options_by_spelling()
        rest = iter(words)
        for word in rest:
            flag, has_value, _ = word.partition("=")
            if flag == "--":
                break
            if option := ours.get(flag.replace("_", "-")):
                if not (option.is_flag or has_value):
                    next(rest, None)
                continue
            for flags, advice in _FOR_LLAMA_CPP_FLAGS.items():
                if flag in flags.split():
                    raise click.UsageError(f"{flag} is llama.cpp's flag. Here, {advice}.", context)
        return super().parse_args(context, words)

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        groups = {_OWN: "", **_EVERYDAY, **_RARER}
        title_of = {name: title for title, names in groups.items() for name in names.split()}
        options = [each for each in self.get_params(context) if isinstance(each, click.Option)]
        for title in groups:
            in_group = (each for each in options if title_of.get(each.name or "", _OWN) == title)
            rows = [row for each in in_group if (row := each.get_help_record(context))]
            if rows and (title not in _RARER or context.meta.get("shows_all")):
                with formatter.section(title):
                    formatter.write_dl(rows)


def _show_all(context: click.Context, option: click.Parameter, is_given: bool) -> None:
    if is_given:
        context.meta["shows_all"] = True
        click.echo(context.get_help())
        context.exit()


def without_markdown(text: str) -> str:
    """Reword a setting's description, which is written for the manual."""
    text = re.sub(r"see \[[^]]+\]\((\w+\.md)[^)]*\)", r"see docs/\1", text)
    return re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", text).replace("`", "")
