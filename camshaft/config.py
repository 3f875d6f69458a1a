"""The engine's settings. Keywords, command-line flags and docs/settings.md all derive from here."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from camshaft.device_choice import choose_device
from camshaft.errors import ConfigError, refuse_unknown_names
from camshaft.vllm_names import translate_engine_settings

CallSyntaxName = Literal[
    "hermes",
    "llama3_json",
    "mistral",
    "qwen3_xml",
    "qwen3_coder",
    "gemma4",
    "granite",
    "pythonic",
    "openai",
]
BULK_PRIORITY = 10
CPU_STEP_ROWS = 256
DEFAULT_MAX_IMAGES = 999
DAEMON_KV_DISK_BYTES = 16 << 30

Count = Annotated[int, Meta(ge=1, le=2**24)]


def _answers(text: str) -> Meta:
    """Describes a setting that can change an answer. Changing it pauses a half-done batch."""
    return Meta(description=text)


def _timing(text: str) -> Meta:
    """Describes a setting that changes only when an answer comes."""
    return Meta(description=text, extra={"effect": "timing"})


def _files(text: str) -> Meta:
    """Describes a setting that only locates files. Their contents are what can change an answer."""
    return Meta(description=text, extra={"effect": "files"})


class SpeculativeConfig(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    method: Literal["ngram", "draft_model"] | None = None
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=0, le=64)] = 5
    prompt_lookup_min: Annotated[int, Meta(ge=1, le=16)] | None = None
    prompt_lookup_max: Annotated[int, Meta(ge=1, le=16)] | None = None

    def __post_init__(self) -> None:
        if self.method == ("ngram" if self.model else "draft_model"):
            raise ValueError('Give either "method": "ngram", or a draft "model"')
        if not self.ngram_sizes:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")

    @property
    def ngram_sizes(self) -> range:
        longest = self.prompt_lookup_max or max(self.prompt_lookup_min or 0, 4)
        return range(self.prompt_lookup_min or min(longest, 2), longest + 1)


class PoolerSettings(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    pooling_type: Literal["CLS", "LAST", "MEAN"] | None = None
    normalize: bool | None = None
    use_activation: bool | None = None  # vLLM's newer name for `normalize`, and a score's sigmoid


class EngineConfig(msgspec.Struct, kw_only=True, frozen=True):
    model: Annotated[
        str,
        _files(
            "A Hugging Face name, a folder, a GGUF file, `owner/repo:Q4_K_M` for one on the hub, "
            "or a name in `camshaft list`."
        ),
    ]
    tokenizer: Annotated[
        str | None, _files("A name or folder to take the tokenizer from. Default: the model's.")
    ] = None
    revision: Annotated[str | None, _files("The model's branch, tag or commit on the hub.")] = None
    tokenizer_revision: Annotated[
        str | None, _files("The tokenizer's revision. Default: `revision`, if it is the model's.")
    ] = None
    download_dir: Annotated[
        str | None, _files("The folder to keep downloads in. Default: the Hugging Face cache.")
    ] = None
    hf_token: Annotated[
        str | bool | None, _files("A token for the hub. Default: `HF_TOKEN`, or `hf auth login`'s.")
    ] = None
    hf_overrides: Annotated[
        dict[str, Any] | None, _answers("Fields to use in place of those in config.json.")
    ] = None
    runner: Annotated[
        Literal["auto", "generate", "pooling"],
        _answers(
            "`pooling` gives [embeddings or scores](embeddings.md). `auto` goes by the files."
        ),
    ] = "auto"
    convert: Annotated[
        Literal["auto", "none", "embed", "classify"],
        _answers("Runs the model for embeddings or reranking scores, whatever its files say."),
    ] = "auto"
    pooler_config: Annotated[
        PoolerSettings | None,
        _answers(
            'Overrides the model\'s own pooling: `{"pooling_type": "MEAN", "normalize": false}`.'
        ),
    ] = None
    auto_truncate: Annotated[
        bool,
        _answers("Truncates an overlong input to embed or rerank, instead of refusing it."),
    ] = False
    generation_config: Annotated[
        str,
        _files(
            "Where sampling defaults come from. `auto`: the model's generation_config.json. "
            "`vllm`: nowhere. Or a folder that holds such a file."
        ),
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any] | None,
        _answers('Overrides single sampling defaults, such as `{"temperature": 0.5}`.'),
    ] = None
    chat_template: Annotated[
        str | None, _files("A Jinja chat template, or a file that holds one. Default: the model's.")
    ] = None
    default_system_prompt: Annotated[
        str | None, _answers("A system message for chats that don't begin with one.")
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None,
        _answers('Template variables for chats that set none: `{"enable_thinking": false}`.'),
    ] = None
    reasoning_parser: Annotated[
        Literal["qwen3", "deepseek_r1", "gemma4", "mistral", "openai_gptoss"] | None,
        _answers(
            "Separates reasoning from content in chat completions, and allows it before "
            "structured output. The other chat APIs always do, and so does any API for gpt-oss."
        ),
    ] = None
    tool_call_parser: Annotated[
        CallSyntaxName | None,
        _answers("How the model writes tool calls. Default: detected from the chat template."),
    ] = None
    language_model_only: Annotated[
        bool, _answers("Takes no [images](images.md), and doesn't load a vision model's tower.")
    ] = False
    mmproj: Annotated[
        str | None, _files("The file of a GGUF model's vision tower. Default: the one beside it.")
    ] = None
    limit_mm_per_prompt: Annotated[
        dict[str, Any] | None,
        _answers('The most images in a prompt: `{"image": 999}`. 0 is `language_model_only`.'),
    ] = None
    mm_processor_kwargs: Annotated[
        dict[str, Any] | None,
        _answers('Overrides how images are resized, such as `{"max_pixels": 1000000}`.'),
    ] = None
    mm_processor_cache_gb: Annotated[
        float,
        Meta(ge=0, le=2**20),
        _timing("GiB for resized images, and as much in each worker for the tower's results."),
    ] = 0.25
    allowed_media_domains: Annotated[
        list[str] | None, _timing("The hosts from which an image's URL is fetched. Default: none.")
    ] = None
    allowed_local_media_path: Annotated[
        str | None, _timing("The folder under which a `file://` image is read. Default: none.")
    ] = None
    lora_modules: Annotated[
        list[str] | None,
        _files("[LoRA adapters](adapters.md) to serve by name, each as `NAME=PATH`."),
    ] = None
    enable_lora: Annotated[
        bool, _timing("Adapters work without it. On a GPU it gives their steps CUDA graphs too.")
    ] = False
    load_format: Annotated[
        Literal["auto", "safetensors", "gguf", "dummy"],
        _files("`dummy` uses random weights, for benchmarks. It needs only config.json."),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half", "float32", "float"],
        _answers(
            "`auto` is the fastest arithmetic that changes perplexity by under 0.1%. `float32` is "
            "exact. A 16-bit type rounds the weights to it: see [Numbers](models.md#numbers)."
        ),
    ] = "auto"
    quantization: Annotated[
        Literal["int8", "gguf"] | None,
        _answers(
            "`int8` rounds the weights to 8 bits as they load. CPU only. "
            "Quantized checkpoints and GGUF files need nothing."
        ),
    ] = None
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        _answers("Where the model runs. `auto` takes a GPU if it can."),
    ] = "auto"
    backend: Annotated[
        Literal["auto", "cpu", "cuda", "reference"],
        _answers("The kernels to use. `reference` is plain torch: slow, for checking the others."),
    ] = "auto"
    num_threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        _timing("Threads in each CPU worker. Default: the usable cores, divided among workers."),
    ] = None
    tensor_parallel_size: Annotated[
        int, Meta(ge=1, le=64), _answers("Workers that share the model, one for each GPU.")
    ] = 1
    enforce_eager: Annotated[bool, _timing("Use no CUDA graphs. No effect on the CPU.")] = False
    batch_invariant: Annotated[
        bool,
        _answers(
            "On a GPU, make answers bit-identical under any schedule, at some cost in speed. "
            "On the CPU they always are. `VLLM_BATCH_INVARIANT=1` makes it the default."
        ),
    ] = False
    seed: Annotated[
        int | None, _answers("Makes requests without a seed of their own repeat from run to run.")
    ] = None
    max_logprobs: Annotated[
        int, Meta(ge=0, le=1024), _answers("The most alternatives that `logprobs` may ask for.")
    ] = 20

    max_model_len: Annotated[
        Annotated[int, Meta(ge=2, le=2**24)] | None,
        _answers(
            "The limit on prompt plus output. Default: the model's, or what the KV cache holds."
        ),
    ] = None
    max_num_seqs: Annotated[
        int, Meta(ge=1, le=2**16), _timing("The most requests that run at once. On a GPU: 256.")
    ] = 64
    max_num_batched_tokens: Annotated[
        Count,
        _timing(
            "The most tokens in one forward pass. On a GPU: 8192. An encoder gets 1024 in place "
            "of 256, and at least `max_model_len`."
        ),
    ] = CPU_STEP_ROWS
    max_num_scheduled_tokens: Annotated[
        Count | None,
        _timing("The scheduler's token budget for a step. Default: the setting above."),
    ] = None
    long_prefill_token_threshold: Annotated[
        int,
        Meta(ge=0, le=2**24),
        _timing("The most tokens of one prompt in one step. 0: no limit."),
    ] = 0
    scheduling_policy: Annotated[
        Literal["priority", "fcfs"],
        _timing("`fcfs` serves in arrival order, whatever the priority."),
    ] = "priority"
    max_waiting_requests: Annotated[Count, _timing("The most requests that may wait.")] = 4096
    max_slowdown: Annotated[
        Annotated[float, Meta(ge=1, le=1000)] | None,
        _timing(
            "The factor by which less urgent work may slow a step. `None` in Python: no limit, "
            "nor any on prompts beside a stream."
        ),
    ] = 1.1
    target_tokens_per_second: Annotated[
        Annotated[float, Meta(ge=0.01, le=1e6)] | None,
        _timing("Less urgent work may exceed `max_slowdown` while urgent streams keep this rate."),
    ] = None
    bulk_priority: Annotated[
        int,
        Meta(ge=-(2**31), le=2**31 - 1),
        _timing(
            "Priorities from this number up are bulk work: among themselves they only set the "
            "order. A daemon's default is its `flex` tier."
        ),
    ] = BULK_PRIORITY
    priority_aging_seconds: Annotated[
        Annotated[float, Meta(ge=0.001, le=1e9)] | None,
        _timing("A request's priority improves by one for each such period without service."),
    ] = None
    speculative_config: Annotated[
        SpeculativeConfig | None,
        _timing(
            "Speculative decoding: see docs/speculation.md. Default: prompt lookup on the CPU. "
            '`{"num_speculative_tokens": 0}` turns it off.'
        ),
    ] = None
    steps_in_flight: Annotated[
        Annotated[int, Meta(ge=1, le=8)] | None,
        _timing("Above 1, steps are planned while earlier ones run. Default: set by the back end."),
    ] = None
    step_timeout_seconds: Annotated[
        float,
        Meta(ge=0.1, le=1e6),
        _timing("An engine that has work and shows no progress for this long is restarted."),
    ] = 60.0
    max_restarts: Annotated[
        int, Meta(ge=0, le=2**24), _timing("Restarts in a row, with no output, before giving up.")
    ] = 5
    spin_seconds: Annotated[
        float,
        Meta(ge=0, le=1),
        _timing(
            "How long the engine core polls before it sleeps. Polling takes a core from the model."
        ),
    ] = 0.0

    block_size: Annotated[
        int, Meta(ge=16, le=1024, multiple_of=16), _timing("Tokens in one block of the KV cache.")
    ] = 16
    kv_cache_dtype: Annotated[
        Literal["auto", "float16", "int8"],
        _answers("`auto` goes by `dtype`. The others are for the CPU only. `int8` halves the KV."),
    ] = "auto"
    enable_prefix_caching: Annotated[
        bool, _timing("Reuse the KV blocks of earlier requests that began the same way.")
    ] = True
    prefix_protection_seconds: Annotated[
        float,
        Meta(ge=0, le=1e9),
        _timing("How long a finished request's cached blocks are safe from less urgent work."),
    ] = 300.0
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        _timing(
            "On a GPU, this engine's share of its memory: 0.9. On the CPU, the share of what is "
            "free after loading that the KV cache may use: 0.5."
        ),
    ] = None
    kv_cache_memory_bytes: Annotated[
        Annotated[int, Meta(ge=1, le=2**50)] | None,
        _timing("The size of the KV cache. Overrides `gpu_memory_utilization`."),
    ] = None
    num_gpu_blocks_override: Annotated[
        Count | None, _timing("The size of the KV cache in blocks. Overrides both settings above.")
    ] = None
    kv_offloading_size: Annotated[
        Annotated[float, Meta(ge=0, le=2**20)] | None,
        _timing("GiB of host memory for the KV of requests evicted from a GPU. Default: up to 4."),
    ] = None
    kv_disk_bytes: Annotated[
        int,
        Meta(ge=0, le=2**50),
        _timing("The size of the [KV cache on the disk](disk.md). 0: none. A daemon: 16 GiB."),
    ] = 0

    @property
    def token_budget(self) -> int:
        return self.max_num_scheduled_tokens or self.max_num_batched_tokens

    @property
    def max_images(self) -> int:
        limit = (self.limit_mm_per_prompt or {}).get("image", DEFAULT_MAX_IMAGES)
        if isinstance(limit, dict):  # vLLM's longer form, whose other fields only guide profiling
            limit = limit.get("count", DEFAULT_MAX_IMAGES)
        if type(limit) is not int or limit < 0:
            raise ConfigError(f"limit_mm_per_prompt's image can't be {limit!r}. Give a number.")
        return 0 if self.language_model_only else limit

    @property
    def image_cache_bytes(self) -> int:
        return int(self.mm_processor_cache_gb * 2**30)

    @property
    def max_drafts(self) -> int:
        return self.speculative_config.num_speculative_tokens if self.speculative_config else 0


def effect_of(setting: msgspec.structs.FieldInfo) -> str:
    """Returns what a setting changes: "answers", unless it is declared as "timing" or "files"."""
    extras = (each.extra or {} for each in get_args(setting.type) if isinstance(each, Meta))
    return next((extra["effect"] for extra in extras if "effect" in extra), "answers")


def build_config(settings: Mapping[str, Any], runs_here: bool = True) -> EngineConfig:
    """Checks a user's settings. msgspec checks nothing when a struct is built directly.

    Unless the engine `runs_here`, this machine needn't have its GPUs.
    """
    fields = {field.name: field for field in msgspec.structs.fields(EngineConfig)}
    if (method := settings.get("quantization")) not in (None, "int8", "gguf"):
        raise ConfigError(
            f"quantization can't be {method!r}. Use int8 to quantize while loading. For a model "
            "that is quantized already, leave it out: its config.json says how."
        )
    settings = translate_engine_settings(settings)
    refuse_unknown_names(settings, fields, "setting", ConfigError)
    given = {
        name: _convert(fields[name], value)
        for name, value in settings.items()
        # vLLM takes None for "the default". Only max_slowdown gives it another meaning.
        if value is not None or name in ("model", "max_slowdown")
    }
    if given.get("lora_modules"):
        given.setdefault("enable_lora", True)
    if given.get("quantization") == "gguf":  # vLLM takes either for the other
        given |= {"quantization": None, "load_format": "gguf"}
    config = EngineConfig(**choose_device(given, runs_here))
    if config.token_budget > config.max_num_batched_tokens:
        raise ConfigError(
            f"max_num_scheduled_tokens ({config.token_budget}) is above max_num_batched_tokens "
            f"({config.max_num_batched_tokens}). Lower the first or raise the second."
        )
    if config.max_drafts and config.token_budget < 2:
        raise ConfigError(
            "speculative_config needs max_num_batched_tokens and max_num_scheduled_tokens of at "
            "least 2. Raise them."
        )
    return config


def _convert(field: msgspec.structs.FieldInfo, value: Any) -> Any:
    value = _plain(value)
    try:
        converted = msgspec.convert(value, field.type)
        msgspec.msgpack.encode(converted)  # it has to cross to the other processes
    except (msgspec.ValidationError, OverflowError, TypeError, UnicodeEncodeError) as error:
        schema = msgspec.json.schema(field.type)
        choices = schema.get("anyOf", [schema])[0].get("enum")
        remedy = f"Use one of: {', '.join(map(str, choices))}" if choices else error
        raise ConfigError(f"{field.name} can't be {value!r}. {remedy}.") from None
    return converted


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    return value.item() if hasattr(value, "item") else value  # a numpy or torch scalar
