"""What `LLM` and `AsyncLLM` need of an engine. All of it runs on the frontend's loop."""

from collections.abc import Container
from typing import Annotated, Any, Protocol

from msgspec import Meta, Struct

from camshaft.errors import InvalidRequestError
from camshaft.frontend.requests.checks import INT32
from camshaft.frontend.requests.prompts import Prompt, TokenPrompt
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


class Job(Struct):
    request_id: str
    prompt: Prompt
    params: SamplingParams
    priority: Priority = 0
    queue_timeout: float | None = None
    tenant: Tenant = Tenant()
    log_id: str | None = None  # the id that the client knows, where `request_id` is one of our own
    grammar_cost: GrammarCost | None = None  # set by `check`

    @property
    def urgency(self) -> Urgency:
        return Urgency(self.priority, self.tenant)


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
