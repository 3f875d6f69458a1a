"""What `LLM` and `AsyncLLM` need of an engine. All of it runs on the frontend's loop."""

from collections.abc import Callable, Container
from typing import Annotated, Any, Literal, Protocol

from msgspec import Meta, Struct

from camshaft.errors import InvalidRequestError
from camshaft.frontend.pooling_params import PoolingParams
from camshaft.frontend.requests.checks import INT32
from camshaft.frontend.requests.prompts import Markup, Prompt, TokenPrompt
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.frontend.service.result_stream import ResultStream
from camshaft.frontend.service.turnstile import Urgency
from camshaft.protocol.messages import GrammarCost, Tenant

Priority = Annotated[int, Meta(ge=INT32[0], le=INT32[1])]
Task = Literal["generate", "embed", "score"]  # a model that embeds can also score, by cosine
MAX_REQUEST_ID_LENGTH = 256
CONNECT_SECONDS = 60.0  # the default wait for a daemon that is loading


class EngineInfo(Struct):
    model: str
    max_model_len: int
    max_num_seqs: int
    max_waiting_requests: int
    vocab_size: int
    has_chat_template: bool
    sampling_defaults: dict[str, Any]
    max_tokens_cap: int | None = None  # for requests in OpenAI's format
    markup: Markup = Markup()  # how the model writes thoughts and calls, as far as is known
    shows_tools: bool = False  # the chat template has a place for them
    task: Task = "generate"
    vector_size: int = 0  # of a model that pools


class Job(Struct):
    request_id: str
    prompt: Prompt
    params: SamplingParams
    priority: Priority = 0
    queue_timeout: float | None = None
    tenant: Tenant = Tenant()
    log_id: str | None = None  # the id that the client knows, where `request_id` is one of our own
    markup: Markup = Markup()  # what its caller will look for in the answer
    # With a grammar, an answer that begins with one of these is a tool call, and is left free.
    call_openings: list[str] = []
    call_grammar: str = ""  # in Lark, for the whole answer, if any tool is strict
    cache_salt: bytes = b""  # only jobs with the same one share cached blocks
    # The rest is set by `check`.
    grammar_cost: GrammarCost | None = None
    banned_sequences: list[list[int]] = []
    call_opening_tokens: list[list[int]] = []

    @property
    def urgency(self) -> Urgency:
        return Urgency(self.priority, self.tenant)


class PoolingJob(Struct):
    """Inputs to embed, or documents to score. It gives a `Pooled` for each."""

    id: str  # for the log
    inputs: list[str | list[int]]
    params: PoolingParams
    queries: list[str] | None = None  # to score the inputs against: one for all, or one each
    priority: Priority = 0
    queue_timeout: float | None = None
    tenant: Tenant = Tenant()
    cache_salt: bytes = b""
    add_special_tokens: bool = True
    most_tokens: int | None = None  # in all inputs together
    first_index: int = 0  # of its inputs among the caller's, for errors

    def __post_init__(self) -> None:
        if self.queries is not None and len(self.queries) not in (1, len(self.inputs)):
            raise InvalidRequestError(
                f"There are {len(self.queries)} queries for {len(self.inputs)} documents. Give "
                "one query for all, or one for each.",
                "queries",
            )

    @property
    def urgency(self) -> Urgency:
        return Urgency(self.priority, self.tenant)


class Pooled(Struct, array_like=True):
    token_ids: list[int]
    cached_tokens: int = 0
    vector: bytes = b""  # an embedding, in float32
    score: float = 0.0
    logit: float = 0.0  # the score before any sigmoid, which can make unequal ones equal


def require_task(info: EngineInfo, wanted: Task) -> None:
    if info.task == wanted or (info.task, wanted) == ("embed", "score"):
        return
    asked = {"generate": "generate text", "embed": "give embeddings", "score": "score documents"}
    remedy = {
        "generate": "It generates text. Load an embedding model or a reranker, or start this one "
        "with --runner pooling.",
        "embed": "It is an embedding model. Use /v1/embeddings, or LLM.embed.",
        "score": "It is a reranker. Use /v1/rerank or /score, or LLM.score.",
    }
    raise InvalidRequestError(f"This model can't {asked[wanted]}. {remedy[info.task]}", "model")


def require_call_syntax(info: EngineInfo) -> str:
    """For a request that leaves it to the model whether to call a tool."""
    if info.markup.calls:
        return info.markup.calls
    problem = (
        "This model's chat template has no place for tools, so the model would never see them. "
        "Use a model that was trained for tools, or give a template with --chat-template."
    )
    if info.shows_tools:
        problem = (
            "This model's chat template writes tool calls in a syntax that isn't known. Name one "
            "with --tool-call-parser, or require a call with tool_choice."
        )
    raise InvalidRequestError(problem, "tools")


def refuse_duplicate_id(job: Job, live_ids: Container[str]) -> None:
    if job.request_id in live_ids:
        problem = f"The request id {job.request_id!r} is in use. Give each request its own."
        raise InvalidRequestError(problem, "request_id")


class Service(Protocol):
    info: EngineInfo

    async def check(self, job: Job) -> TokenPrompt:
        """Raise if the job could never run. Returns its tokens, so that they are made just once."""

    async def submit(self, job: Job, stream: ResultStream) -> None:
        """Check the job and start it. Unless this raises, the stream ends exactly once."""

    def start(self, job: Job, stream: ResultStream) -> None:
        """Like `submit`, for a job that has passed `check` and has the prompt that it returned."""

    async def pool(
        self, job: PoolingJob, on_progress: Callable[[int], None] | None = None
    ) -> list[Pooled]:
        """Cancel it to abort. `on_progress` gets the number of tokens of each finished input."""

    def abort(self, request_id: str) -> None:
        """End a request with the finish reason "abort". Unknown and finished ids are ignored."""

    def set_priority(self, request_id: str, priority: int) -> None:
        """Unknown and finished ids are ignored."""

    async def close(self) -> None: ...
