"""What a dialect makes of a body: the jobs to run, and the writer of their reply."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.store import Stored
from camshaft.frontend.outputs import CompletionOutput, RequestOutput
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import Markup, Prompt
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.frontend.service.interface import EngineInfo, Job
from camshaft.frontend.text.tokenizer import Tokenizer

MAX_SEQUENCES = 1024  # prompts times n, in one request
MAX_REPEATED_BYTES = 32 << 20  # of a request's parts that each further sequence gets a copy of
_BYTES_PER_BAD_WORD = 256


class Context(NamedTuple):
    """What the server adds to a body."""

    info: EngineInfo
    tokenizer: Tokenizer
    has_reasoning_parser: bool
    model: str  # the name to answer with
    request_id: str
    stored: Mapping[str, Stored]  # the earlier responses that the body refers to


@dataclass(slots=True)
class Generation:
    prompts: list[Prompt]
    params: SamplingParams
    stream: bool
    queue_timeout: float | None
    cache_salt: bytes
    markup: Markup = field(default_factory=Markup)
    call_openings: list[str] = field(default_factory=list)
    call_grammar: str = ""


def read_generation(
    body: Json, prompts: list[Prompt], sampling: Json, info: EngineInfo
) -> Generation:
    params, cap = SamplingParams(**info.sampling_defaults | sampling), info.max_tokens_cap
    if cap is not None and (params.max_tokens is None or params.max_tokens > cap):
        params = replace(params, max_tokens=cap)
    if len(prompts) * params.n > MAX_SEQUENCES:
        problem = f"{len(prompts)} prompts times n={params.n} is over the limit of {MAX_SEQUENCES}."
        raise InvalidRequestError(problem, "n")
    refuse_repetition("the sampling parameters", _estimate_size(params), len(prompts) * params.n)
    timeout = checks.queue_timeout(body.get("queue_timeout"))
    return Generation(
        prompts, params, fields.flag(body, "stream"), timeout, fields.cache_salt(body)
    )


def refuse_repetition(what: str, size: int, sequences: int) -> None:
    """Refuses a small request that would grow huge once each sequence has its copy of a part."""
    if (repeated := size * (sequences - 1)) > MAX_REPEATED_BYTES:
        raise InvalidRequestError(
            f"Repeating {what} for {sequences} sequences would take {repeated} bytes; the limit "
            f"is {MAX_REPEATED_BYTES}. Send fewer prompts at once, or lower n.",
            "n",
        )


def _estimate_size(params: SamplingParams) -> int:
    """Counts the bytes that each sequence takes for its grammar and its lists of strings."""
    grammar = params.structured_outputs.to_grammar().source if params.structured_outputs else ""
    # A bad word is tokenized in two spellings for each prompt, and each becomes a list.
    words = sum(_BYTES_PER_BAD_WORD + 2 * len(word) for word in params.bad_words or ())
    return len(grammar) + words + sum(map(len, params.stop or ()))


class Reply(ABC):
    """Writes one request's results as a body, or as the frames of a stream."""

    id: str
    names_events = False  # each frame has an `event:` line, with its type
    end_of_stream = b""
    has_prompt_in_each_choice = False  # whatever is asked for of it: its text, ids or logprobs

    def __init__(self, request: Generation, context: Context) -> None:
        self.request, self._context = request, context
        self.jobs: list[Job] = []  # one for each prompt, from when they have been checked

    @abstractmethod
    def whole(self, results: list[RequestOutput]) -> Json: ...

    @abstractmethod
    def frames(self, prompt: int, delta: RequestOutput) -> list[Json]: ...

    @abstractmethod
    def failure(self, error: Exception) -> list[Json]:
        """The last frames of a stream that has begun."""

    def heartbeat(self) -> list[Json]:
        """Frames that show a waiting client that it isn't forgotten. If none, a comment is sent."""
        return []

    def will_repeat_prompt(self, prompt: int, choice: CompletionOutput) -> bool:
        """Whether the next thing that is written for this choice may hold the whole prompt."""
        return False

    def take_stored(self) -> Stored | None:
        """What to keep of a finished reply, if anything."""
        return None

    def _metrics(self, latest: Iterable[RequestOutput]) -> dict[str, Any]:
        """Of several prompts, the longest times and the summed counts."""
        results = list(latest)
        each = [result.metrics for result in results]
        times = "queue_seconds", "first_token_seconds", "total_seconds"
        counts = "preemptions", "draft_tokens", "accepted_draft_tokens"
        return {
            **{name: max(getattr(metrics, name) or 0.0 for metrics in each) for name in times},
            "priority": self.jobs[0].priority,
            "cached_tokens": sum(result.num_cached_tokens for result in results),
            **{name: sum(getattr(metrics, name) for metrics in each) for name in counts},
        }
