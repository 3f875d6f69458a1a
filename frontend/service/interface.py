"""Jobs, and the `Service` that runs them. All of its methods run on the frontend's event loop."""

import asyncio
from collections.abc import Callable, Container
from typing import Annotated, Any, Literal, NamedTuple, Protocol

from msgspec import Meta, Struct

from camshaft.errors import InvalidRequestError
from camshaft.frontend.lora_request import LoRARequest
from camshaft.frontend.pooling_params import PoolingParams
from camshaft.frontend.requests.checks import INT32
from camshaft.frontend.requests.prompts import Markup, Prompt, TokenPrompt
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.frontend.service.result_stream import ResultStream
from camshaft.protocol.messages import Adapter, GrammarCost, Tenant

Priority = Annotated[int, Meta(ge=INT32[0], le=INT32[1])]
ModelTask = Literal["generate", "embed", "score"]  # a model that embeds can also score, by cosine
MAX_REQUEST_ID_LENGTH = 256
CONNECT_SECONDS = 60.0  # the default wait for a daemon that is loading


class Urgency(NamedTuple):
    """All that decides a request's place in any queue."""

    priority: int = 0
    tenant: Tenant = Tenant()


class EngineInfo(Struct):
    """What callers need to know about the loaded model and its limits."""

    model: str
    max_model_len: int
    max_num_seqs: int
    max_waiting_requests: int
    vocab_size: int
    has_chat_template: bool
    sampling_defaults: dict[str, Any]
    max_tokens_cap: int | None = None  # from generation_config; it binds only HTTP and batch files
    markup: Markup = Markup()  # how the model writes thoughts and calls, as far as is known
    shows_tools: bool = False  # the chat template has a place for them
    task: ModelTask = "generate"
    vector_size: int = 0  # the size of an embedding, or 0 for a model that generates
    takes_images: bool = False


class Job(Struct):
    """One prompt to complete, with its parameters. It becomes `params.n` sequences."""

    request_id: str
    prompt: Prompt
    params: SamplingParams
    priority: Priority = 0
    queue_timeout: float | None = None
    tenant: Tenant = Tenant()
    log_id: str | None = None  # the id that the client knows, where `request_id` is one of our own
    batch_line: str = ""  # names a batch's line in the log
    markup: Markup = Markup()  # what its caller will look for in the answer
    # With a grammar, an answer that begins with one of these is a tool call, and is left free.
    call_openings: list[str] = []
    call_grammar: str = ""  # a Lark grammar for the whole answer, if any tool is strict
    cache_salt: bytes = b""  # only jobs with the same one share cached blocks
    lora_request: LoRARequest | None = None
    adapter: Adapter | None = None  # by the model's name, or after `prepare` by `lora_request`
    # `Service.prepare` sets the rest.
    adapter_room: int = 0
    grammar_cost: GrammarCost | None = None
    banned_sequences: list[list[int]] = []
    call_opening_tokens: list[list[int]] = []

    @property
    def urgency(self) -> Urgency:
        return Urgency(self.priority, self.tenant)


class PoolingJob(Struct):
    """Inputs to embed, or documents to score. Its result is a `Pooled` for each."""

    id: str  # for the log
    inputs: list[str | list[int]]
    params: PoolingParams
    queries: list[str] | None = None  # to score the inputs against: one for all, or one each
    priority: Priority = 0
    queue_timeout: float | None = None
    tenant: Tenant = Tenant()
    cache_salt: bytes = b""
    add_special_tokens: bool = True
    max_total_tokens: int | None = None  # a limit on all inputs together
    first_index: int = 0  # where `inputs` begins in the caller's list, for error messages
    batch_line: str = ""  # these four are as in `Job`
    lora_request: LoRARequest | None = None
    adapter: Adapter | None = None
    adapter_room: int = 0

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
    """The embedding or the score of one input."""

    token_ids: list[int]
    cached_tokens: int = 0
    vector: bytes = b""  # an embedding, in float32
    score: float = 0.0
    logit: float = 0.0  # the score before any sigmoid, which can make unequal ones equal


def require_task(info: EngineInfo, wanted: ModelTask) -> None:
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
    """Name the model's tool-call syntax, which is needed whenever it may choose to call one."""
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
    """Runs jobs: `LocalEngine` does so in child processes, and `RemoteEngine` in a daemon."""

    info: EngineInfo

    async def prepare(self, job: Job) -> None:
        """Replace the job's prompt by its tokens. Raise if the job could never run."""

    async def submit(self, job: Job, stream: ResultStream) -> None:
        """Prepare the job and start it. `RemoteEngine` does both in one round trip."""

    def start(self, job: Job, stream: ResultStream) -> None:
        """Start a prepared job. Unless this raises, the stream ends exactly once."""

    async def pool(
        self, job: PoolingJob, on_progress: Callable[[int], None] | None = None
    ) -> list[Pooled]:
        """Embed or score, until cancelled. `on_progress` gets each finished input's length."""

    def abort(self, request_id: str) -> None:
        """End a request with the finish reason "abort". Unknown and finished ids are ignored."""

    def set_priority(self, request_id: str, priority: int) -> None:
        """Change a live request's priority. Unknown and finished ids are ignored."""

    async def close(self) -> None: ...


async def prepare_all(service: Service, jobs: list[Job], keeps_pictures: bool = True) -> None:
    """Prepare every job before any starts, so that one bad prompt wastes no work on the others.

    A long list's pixels wouldn't fit in memory. So unless it `keeps_pictures`, a job with images is
    only checked, and keeps the prompt that it had.
    """
    for index, job in enumerate(jobs):
        given = job.prompt
        try:
            await service.prepare(job)
            if not keeps_pictures and isinstance(job.prompt, TokenPrompt) and job.prompt.pictures:
                job.prompt = given
        except InvalidRequestError as error:
            raise name_the_prompt(error, index, len(jobs)) from None
        if index + 1 < len(jobs):
            await asyncio.sleep(0)  # lets other callers' streams go on


def name_the_prompt(error: InvalidRequestError, index: int, total: int) -> InvalidRequestError:
    return InvalidRequestError(f"At index {index}: {error}", error.param) if total > 1 else error
