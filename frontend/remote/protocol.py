"""What clients and the daemon say to each other, as msgpack over ZeroMQ.

A client numbers its *calls*, and every reply names its call. A `Failure` ends any call.
"""

from msgspec import Struct

from camshaft.frontend.outputs import RequestOutput
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.service.interface import EngineInfo, Job, Pooled, PoolingJob, Priority
from camshaft.frontend.service.status import BatchStatus, Status

MAX_MESSAGE_BYTES = 64 << 20
MAX_OPEN_CALLS = 16384  # for each client


class Numbered(Struct, tag=True):
    call: int


# Client to daemon


class Join(Numbered):
    """Answered by `Joined` once the daemon takes requests."""

    model: str = ""  # here and below, none means the first that can do the task


class SetLoaded(Numbered):
    """Answered by `StatusReport`, with only that model, once it is loaded or unloaded."""

    model: str
    is_loaded: bool
    keep_alive: float | None


class AddAdapter(Numbered):
    """Answered by `StatusReport`. `SetLoaded` removes one."""

    name: str
    source: str
    base: str


class ReplaceReplica(Numbered):
    """Answered by `StatusReport`, once the new replica takes requests."""

    number: int


class AskStatus(Numbered):
    """Answered by `StatusReport`."""


class AskBatches(Numbered):
    """Answered by `BatchList`, after the batches in `cancel` have been told to cancel."""

    cancel: list[str]
    most_ended: int


class ExportBatch(Numbered):
    """Answered by `BatchRecords`, until one is empty."""

    id: str


class Prepare(Numbered):
    """Answered by `Accepted`."""

    job: Job
    model: str = ""


class Submit(Numbered):
    """Answered by `Accepted`, and then by a `Delta` until one is finished."""

    job: Job
    final_only: bool
    model: str = ""


class Pool(Numbered):
    """Answered by `PoolResults`."""

    job: PoolingJob
    model: str = ""


class AskApi(Numbered):
    """One line of a batch file. Answered by `ApiAnswer`."""

    route: str
    body: bytes  # JSON
    default_priority: Priority
    name: str = ""  # for the log


class AbortCall(Numbered):
    """Aborts a call, which still gets its last reply."""


class SetCallPriority(Numbered):
    priority: Priority


Call = (
    Join
    | SetLoaded
    | AddAdapter
    | ReplaceReplica
    | AskStatus
    | AskBatches
    | ExportBatch
    | Prepare
    | Submit
    | Pool
    | AskApi
)
ToDaemon = Call | AbortCall | SetCallPriority


# Daemon to client


class Joined(Numbered):
    info: EngineInfo


class StatusReport(Numbered):
    status: Status


class BatchList(Numbered):
    batches: list[BatchStatus]


class BatchRecords(Numbered):
    lines: bytes


class Accepted(Numbered):
    prompt: TokenPrompt  # without pixels, so a prompt with images is submitted as it was given


class Delta(Numbered):
    output: RequestOutput  # without its prompt, which the client has


class PoolResults(Numbered):
    results: list[Pooled]


class ApiAnswer(Numbered):
    status: int
    body: bytes  # JSON


class Failure(Numbered):
    error_class: str
    message: str
    param: str | None = None
    retry_after: int | None = None


class Ping(Numbered):
    """Finds a client that is gone: sending this to one fails."""


ToClient = (
    Joined
    | StatusReport
    | BatchList
    | BatchRecords
    | Accepted
    | Delta
    | PoolResults
    | ApiAnswer
    | Failure
    | Ping
)
