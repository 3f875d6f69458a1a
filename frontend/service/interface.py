"""What `LLM` and `AsyncLLM` need of an engine. All of it runs on the frontend's loop."""

from collections.abc import Container
from typing import Annotated, Any, Protocol

from msgspec import Meta, Struct

from camshaft.errors import InvalidRequestError
from camshaft.frontend.requests.checks import INT32
from camshaft.frontend.requests.prompts import Markup, Prompt, TokenPrompt
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.frontend.service.result_stream import ResultStream
from camshaft.frontend.service.turnstile import Urgency
from camshaft.protocol.messages import GrammarCost, Tenant

Priority = Annotated[int, Meta(ge=INT32[0], le=INT32[1])]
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
    cache_salt: bytes = b""  # only jobs with the same one share cached blocks
    # The rest is set by `check`.
    grammar_cost: GrammarCost | None = None
    banned_sequences: list[list[int]] = []
    call_opening_tokens: list[list[int]] = []

    @property
    def urgency(self) -> Urgency:
        return Urgency(self.priority, self.tenant)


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

    def abort(self, request_id: str) -> None:
        """End a request with the finish reason "abort". Unknown and finished ids are ignored."""

    def set_priority(self, request_id: str, priority: int) -> None:
        """Unknown and finished ids are ignored."""

    async def close(self) -> None: ...
