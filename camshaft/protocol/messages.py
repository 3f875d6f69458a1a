"""Messages between the frontend and the engine core, sent as msgpack over ZeroMQ."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from camshaft.config import EngineConfig
from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.gguf_tensors import GgufTensor
from camshaft.protocol.model_config import ModelConfig

PROTOCOL_VERSION = 2
# An engine core on another machine finds its frontend's public key in this environment variable.
FRONTEND_KEY_VARIABLE = "CAMSHAFT_FRONTEND_KEY"
MAX_TOKEN_LIST = 1024  # the most tokens in one request's logit bias, and in its stop tokens
MAX_LORA_RANK = 512
NO_LOGPROBS = -1
NO_TOKEN_LIMIT = 2**31  # as `max_tokens`: only `max_model_len` limits the output
MAX_COMPILE_SECONDS = 5.0  # for one grammar
# Fixed JSON formatting for llguidance. With free white space, a small model may write only that.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar(Struct, frozen=True):
    # "calls" is the Lark grammar of a request's strict tools.
    kind: Literal["json", "regex", "choice", "grammar", "calls"]
    source: str


class GrammarCost(Struct, frozen=True):
    """The CPU time that a grammar costs a worker, measured when it was compiled and tried out."""

    compile_seconds: float = 0.0
    mask_seconds: float = 0.0  # for one token


class Thinking(Struct, frozen=True):
    """The tokens that enclose a reasoning model's thought. A grammar applies only after the end."""

    start_token: int
    end_token: int
    has_begun: bool  # the prompt has opened the thought
    budget: int | None = None  # after so many tokens of thought, the end token is forced
    # Harmony has headers before the thought and before the answer, whose tokens are forced too.
    thought_header: tuple[int, ...] = ()
    answer_header: tuple[int, ...] = ()  # a request's `call_openings` may come in its place


class Pooling(Struct, frozen=True, tag=True):
    """The task of turning a prompt into one vector. The request generates no tokens."""

    dimensions: int | None = None  # truncate the vector to this size before normalizing it
    normalizes: bool = False
    second_segment: int | None = None  # the position at which a pair's document begins


class Sampling(Struct, frozen=True, tag=True):
    """The task of generating tokens. Every value is final: the frontend has checked it."""

    seed: int = 0
    max_tokens: int = NO_TOKEN_LIMIT  # 0 only scores the prompt
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: list[int] = []  # the model's EOS ids too, unless they are ignored
    min_tokens: int = 0
    logprobs: int = NO_LOGPROBS
    prompt_logprobs: int = NO_LOGPROBS
    grammar: Grammar | None = None
    thinking: Thinking | None = None
    call_openings: list[list[int]] = []  # prefixes of tool calls, to which `grammar` doesn't apply
    call_grammar: Grammar | None = None  # allows any prose, but holds strict tools to their schemas
    call_markers: dict[int, str] = {}  # tokens that `call_grammar` matches by their text
    banned_sequences: list[list[int]] = []  # token sequences that the output must not contain

    @property
    def needs_masks(self) -> bool:
        return bool(self.grammar or self.call_grammar or self.thinking or self.banned_sequences)


# What a request asks of the model. A model with a pooler takes only `Pooling`, and others never do.
Task = Sampling | Pooling


class Picture(Struct, frozen=True):
    """Pixels whose features replace a span of a prompt's embeddings. See `tower_config.py`."""

    start: int  # the position of its first token. The prompt goes on after its last
    rows: int  # of tokens
    columns: int
    digest: bytes  # of its size, its pixels and the request's cache salt
    pixels: bytes  # [y, x, RGB]
    is_indivisible: bool = False  # its tokens see each other, so no chunk may end among them

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns

    def without_pixels(self) -> "Picture":
        return replace(self, pixels=b"")


class Adapter(Struct, frozen=True, weakref=True):
    """A LoRA adapter that the frontend has read and checked. Only its digest identifies it."""

    digest: bytes  # of its file and its scales
    file_digest: bytes
    file_bytes: int
    # Where to look for the file: the frontend's copy, which lasts as long as its `Adapter`, and for
    # a worker on another machine the original
    paths: tuple[str, ...]
    scale: float
    other_scales: dict[str, float]  # by the plain name of a matrix
    size: int  # about the bytes that it takes once loaded, on all ranks together
    source: str = ""  # as the user named it
    changes_tower: bool = False  # it has matrices for a vision tower too, which aren't applied


class TokenScore(Struct, array_like=True, gc=False):
    """The logprob of the token at one position, and the likeliest tokens there."""

    logprob: float
    rank: int
    top_token_ids: list[int]
    top_logprobs: list[float]


# Frontend to engine core


class ModelSource(Struct):
    shape: ModelConfig
    weight_files: list[str]
    gguf_tensors: dict[str, GgufTensor] | None = None  # None for safetensors
    # The files of sentence-transformers' Dense modules, keyed by the prefix for their tensor names
    module_files: dict[str, str] = {}


class Start(Struct, tag=True):
    """The first message. The core passes it on to the workers."""

    config: EngineConfig
    model: ModelSource
    draft_model: ModelSource | None = None
    tokenizer_file: str = ""  # grammars need this and `eos_token_ids`
    eos_token_ids: list[int] = []
    # Live requests rely on `config.max_model_len`, so it can't be lowered. A model that is loaded
    # on demand has such requests from its first start.
    is_restart: bool = False
    suppressed_token_ids: list[int] = []  # no request samples these
    tower: ModelSource | None = None

    @property
    def sources(self) -> list[ModelSource]:
        """All models whose weights the workers load."""
        return [each for each in (self.model, self.draft_model, self.tower) if each]


class SetEos(Struct, tag=True):
    """Completes a `Start` that was sent before the frontend had read the tokenizer."""

    token_ids: list[int]


class Tenant(Struct, frozen=True, array_like=True):
    """The owner of a request. Within a priority, tenants take turns, and so do their users."""

    name: str = "default"
    user: str = ""


# The large fields of `Sampling` that a sibling leaves out, each with its empty value
_SHARED_BY_SIBLINGS: dict[str, Any] = {
    "grammar": None,
    "call_grammar": None,
    "call_openings": [],
    "banned_sequences": [],
}


class AddRequest(Struct, tag=True):
    """Starts one sequence, or resumes it in a new engine core after a restart."""

    id: int
    token_ids: list[int]
    task: Task
    priority: int = 0
    queue_timeout: float | None = None
    tenant: Tenant = Tenant()
    grammar_cost: GrammarCost | None = None
    cache_salt: bytes = b""
    pictures: list[Picture] = []
    adapter: Adapter | None = None
    adapter_room: int = 0  # the bytes that the frontend now allows for all loaded adapters
    is_streamed: bool = False  # the caller takes its tokens as they come
    is_sibling: bool = False  # see `shrink_to_sibling`
    # The rest is for a request that is sent again after a restart.
    has_started: bool = False  # it had been admitted, so a full queue must not refuse it now
    generated: list[int] = []  # the output that the caller already has
    scored: int = 1  # prompt logprobs before this position have been delivered

    def shrink_to_sibling(self) -> None:
        """Leave out what this choice shares with the one sent just before it.

        That keeps the cost of a request's further choices from growing with its prompt and grammar.
        """
        self.is_sibling = True
        self.token_ids = []
        self.pictures = []
        self.task = replace(self.task, **_SHARED_BY_SIBLINGS)

    def restore_from_sibling(self, previous: "AddRequest") -> None:
        """Undo `shrink_to_sibling`, given the request that was sent before this one."""
        shared = {name: getattr(previous.task, name) for name in _SHARED_BY_SIBLINGS}
        self.token_ids = previous.token_ids
        self.pictures = previous.pictures
        self.task = replace(self.task, **shared)


class Abort(Struct, tag=True):
    ids: list[int]


class SetPriority(Struct, tag=True):
    ids: list[int]
    priority: int


class CompileGrammar(Struct, tag=True):
    """Asks for a grammar to be compiled. The core relays it to the workers, and their answer."""

    id: int
    grammar: Grammar
    priority: int = 0


class ReportLoad(Struct, tag=True):
    """Asks the core for one `Load` message."""


class Shutdown(Struct, tag=True):
    """Tells the core to stop the workers, reap them, and exit."""


class Receipt(Struct, tag=True):
    """Flow control: the core sends one every few steps, and the frontend echoes it back.

    The core thus knows how far behind the frontend is, and can wait for it.
    """


class Pause(Struct, tag=True, frozen=True):
    """Gives the device to another model until `Resume`. The core answers with `Paused`."""

    # The priority of the work that takes over, if steps in flight should be dropped for it
    interrupted_by: int | None = None


class Resume(Struct, tag=True, frozen=True):
    pass


class ResizeCache(Struct, tag=True):
    """Limits the KV cache's bytes on all ranks together. One full-length request always fits."""

    size: int


ToCore = (
    Start
    | SetEos
    | AddRequest
    | Abort
    | SetPriority
    | CompileGrammar
    | ReportLoad
    | Shutdown
    | Receipt
    | Pause
    | Resume
    | ResizeCache
)


# Engine core to frontend


class Hello(Struct, tag=True):
    protocol_version: int


class Drafting(Struct, frozen=True):
    """What the scheduler needs to know about speculative decoding."""

    max_drafts: int = 0  # for one request in one step
    extra_rows: int = 0  # input rows that the drafter adds for each request
    # Each result says how many drafts a request could have next, and it is granted no more. So
    # text with nothing to copy takes no budget, and no time to plan.
    makes_offers: bool = False


class DiskCache(Struct, frozen=True):
    """The bytes that one rank writes to the disk for a block and for a snapshot. 0 if it is off."""

    block_bytes: int = 0
    state_bytes: int = 0


class GraphCosts(Struct, frozen=True):
    """Which steps a GPU can replay as CUDA graphs, and what it costs to launch any other."""

    most_rows: int = 0
    launch_seconds: float = 0.0  # the host's time for one eager step, however small


class Ready(Struct, tag=True):
    """Reports that the model is loaded. Rank 0 sends it to the core, which passes it on."""

    num_blocks: int
    max_model_len: int
    steps_in_flight: int = 1
    drafting: Drafting = Drafting()
    num_host_blocks: int = 0
    is_interruptible: bool = False  # workers can drop a step that they have begun
    numbers: str = ""  # the arithmetic that the back end chose, for the log
    groups: CacheGroups = CacheGroups()
    expert_share: float = 0.0  # the fraction of a layer's experts that one token uses, or 0
    disk: DiskCache = DiskCache()
    block_bytes: int = 1  # the memory of one KV block, on all ranks together
    graphs: GraphCosts = GraphCosts()
    weight_bytes: int = 1  # these two are on all ranks together
    spare_bytes: int = 1 << 62  # that adapters may take beside the weights and the caches


Ending = Literal[
    "stop",
    "length",
    "not_finite",
    "grammar_failed",
    "adapter_failed",
    "queue_full",
    "shed",
    "queue_timeout",
]


class RequestStats(Struct):
    queue_seconds: float
    cached_tokens: int
    preemptions: int


class Output(Struct, array_like=True, gc=False):
    """What one step did for one request. It is encoded as an array, so new fields must go last."""

    id: int
    token_ids: list[int]
    scores: list[TokenScore] | None = None
    prompt_scores: list[TokenScore] | None = None
    ending: Ending | None = None
    stats: RequestStats | None = None  # sent when they have changed
    drafts: int = 0  # verified in this step
    vector: bytes | None = None  # the result of a `Pooling` task, in float32


class Outputs(Struct, tag=True):
    outputs: list[Output]


class Load(Struct, tag=True):
    running: dict[int, int] = {}  # sequences, by priority
    waiting: dict[int, int] = {}
    kv_cache_usage: float = 0.0
    kv_bytes_held: int = 0  # by live requests, or promised to their prompts
    progress: int = 0  # a counter that keeps growing while the workers compute, for the watchdog
    in_flight: list[int] = []  # ids of the requests in steps that haven't returned


class GrammarCompiled(Struct, tag=True):
    id: int
    error: str | None
    cost: GrammarCost = GrammarCost()


class Paused(Struct, tag=True):
    """Reports that the last step before a `Pause` has returned."""


class WorkerLost(Struct, tag=True):
    """Reports that a worker has died. It is the core's last message."""

    error_class: str
    cause: str
    in_flight: list[int]


ToFrontend = Hello | Ready | Outputs | Load | GrammarCompiled | WorkerLost | Receipt | Paused
