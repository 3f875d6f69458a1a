"""The API-neutral form of a request to generate, and the interface of its reply.

A dialect reads a chat's body into a `Conversation`, which becomes a `Job`. (A plain completion is
read straight into a job for each prompt.) The dialect returns the jobs inside a `Reply`, which
later writes their results in the dialect's own format.
"""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.neutral.tools import MAX_TOOLS, ToolChoice, required_call_grammar
from camshaft.frontend.apis.response_store import StoredResponse
from camshaft.frontend.images.parts import find_images
from camshaft.frontend.outputs import CompletionOutput, RequestOutput
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import ChatPrompt, Markup, Prompt
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.frontend.service.interface import Job, Urgency, require_call_syntax
from camshaft.frontend.text.answers.reader import AnswerReader, schemas_by_name, strict_names
from camshaft.frontend.text.answers.strict import strict_grammar
from camshaft.frontend.text.answers.syntaxes import CALL_SYNTAXES, HARMONY_THOUGHTS, PLAIN_JSON
from camshaft.protocol.messages import Adapter

if TYPE_CHECKING:  # so that a command which only talks to a daemon doesn't load the engine
    from camshaft.frontend.engine.local_engine import LocalEngine

MAX_SEQUENCES = 1024  # prompts times n, in one request
MAX_REPEATED_BYTES = 32 << 20  # in all the copies that a request's sequences get of one part of it
_BYTES_PER_BAD_WORD = 256

# A stream is server-sent events, the same with an `event: TYPE` line before each, or JSON lines.
Framing = Literal["events", "named events", "lines"]


class Context(NamedTuple):
    """What a dialect needs from the server to read a body."""

    engine: "LocalEngine"
    model: str  # the name to answer with
    request_id: str
    urgency: Urgency  # for all further work on the request
    stored: Mapping[str, StoredResponse] = {}  # the earlier responses that the body refers to
    adapter: Adapter | None = None  # the one that the model's name stands for


@dataclass(kw_only=True)
class Conversation:
    """A chat request, with its messages and tools in the form that chat templates take."""

    body: Json  # kept for the extensions that every dialect takes, such as `chat_template_kwargs`
    messages: list[Any]
    tools: list[Json]
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    sampling: Json = field(default_factory=dict)  # keywords of `SamplingParams`
    continue_final_message: bool = False
    separates_thoughts: bool = True  # False leaves the model's reasoning in the answer's text
    enable_thinking: bool | None = None  # None leaves it to the template
    reasoning_effort: Any = None

    def __post_init__(self) -> None:
        if self.reasoning_effort == "none":
            self.enable_thinking = False

    def to_prompt(self) -> ChatPrompt:
        variables: Json = {}
        if self.reasoning_effort is not None:
            variables["reasoning_effort"] = self.reasoning_effort
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        given = self.body.get("chat_template_kwargs", {})
        variables |= checks.json_object("chat_template_kwargs", given)
        return ChatPrompt(
            self.messages,
            fields.flag(self.body, "add_generation_prompt", not self.continue_final_message),
            self.continue_final_message,
            variables,
            checks.items("tools", self.tools, MAX_TOOLS) or None,
        )

    def to_job(self, context: Context) -> Job:
        info = context.engine.info
        prompt = self.to_prompt()
        if info.takes_images and self.body.get("mm_processor_kwargs") and any(find_images(prompt)):
            wanted = "left out. It is a setting of the server: --mm-processor-kwargs"
            checks.refuse("mm_processor_kwargs", self.body["mm_processor_kwargs"], wanted)
        sampling = {"max_tokens": info.sampling_defaults.get("max_tokens"), **self.sampling}
        template_switch = prompt.chat_template_kwargs.get("enable_thinking")
        if self.enable_thinking is False and template_switch is False:
            sampling.setdefault("thinking_token_budget", 0)  # some templates ignore the switch

        mode = self.tool_choice.mode
        callable_tools = self._callable_tools
        call_syntax = None
        if mode == "required":  # the answer will be a call, so no other format applies
            grammar = required_call_grammar(callable_tools, self.tool_choice.allows_several)
            sampling["structured_outputs"] = {"grammar": grammar}
            call_syntax = PLAIN_JSON
        elif mode == "auto" and callable_tools:
            call_syntax = require_call_syntax(info)

        [job] = make_jobs(self.body, [prompt], sampling, context)
        is_harmony = info.markup.thoughts == HARMONY_THOUGHTS  # which is unreadable unless parsed
        separates_thoughts = self.separates_thoughts or is_harmony
        job.markup = Markup(info.markup.thoughts if separates_thoughts else None, call_syntax)
        if call_syntax and mode == "auto":
            syntax = CALL_SYNTAXES[call_syntax]
            job.call_grammar = strict_grammar(syntax, callable_tools, strict_names(self.tools))
            if job.params.structured_outputs or is_harmony:
                job.call_openings = syntax.openings(callable_tools)
        return job

    def new_reader(self, job: Job) -> AnswerReader:
        """Make the parser that splits one choice's output into text, thought and tool calls."""
        forbidden = self._schemas.keys() - self._callable_tools
        several = self.tool_choice.allows_several
        return AnswerReader(job, self._schemas, forbidden, several, strict_names(self.tools))

    @cached_property
    def _schemas(self) -> dict[str, Any]:
        return schemas_by_name(self.tools)

    @cached_property
    def _callable_tools(self) -> dict[str, Any]:
        """The schemas of the tools that `tool_choice` allows, by name."""
        mode, names, _ = self.tool_choice
        for name in names or ():
            if name not in self._schemas:
                checks.refuse("tool_choice", name, "one of the request's tools")
        chosen = self._schemas if names is None else {name: self._schemas[name] for name in names}
        if mode == "required" and not chosen:
            checks.refuse("tool_choice", mode, "none or auto, when there is no tool to call")
        return chosen


def make_jobs(body: Json, prompts: list[Prompt], sampling: Json, context: Context) -> list[Job]:
    """Apply the server's sampling defaults and limits, and read the options of every dialect."""
    info = context.engine.info
    params = SamplingParams(**info.sampling_defaults | sampling)
    cap = info.max_tokens_cap
    if cap is not None and (params.max_tokens is None or params.max_tokens > cap):
        params = replace(params, max_tokens=cap)
    if (sequences := len(prompts) * params.n) > MAX_SEQUENCES:
        problem = f"{len(prompts)} prompts times n={params.n} is over the limit of {MAX_SEQUENCES}."
        raise InvalidRequestError(problem, "n")
    refuse_repetition("the sampling parameters", _bytes_per_sequence(params), sequences)
    timeout = checks.queue_timeout(body.get("queue_timeout"))
    salt = fields.cache_salt(body)
    priority, tenant = context.urgency
    return [  # with ids of our own, because clients repeat theirs
        Job(
            uuid.uuid4().hex,
            prompt,
            params,
            priority,
            timeout,
            tenant,
            cache_salt=salt,
            adapter=context.adapter,
        )
        for prompt in prompts
    ]


def refuse_repetition(what: str, size: int, sequences: int) -> None:
    """Refuse a small request that would grow huge once each sequence has its copy of a part."""
    if (repeated := size * (sequences - 1)) > MAX_REPEATED_BYTES:
        raise InvalidRequestError(
            f"Repeating {what} for {sequences} sequences would take {repeated} bytes; the limit "
            f"is {MAX_REPEATED_BYTES}. Send fewer prompts at once, or lower n.",
            "n",
        )


def _bytes_per_sequence(params: SamplingParams) -> int:
    """Estimate the memory that a sequence takes for its grammar, bad words and stop strings."""
    grammar = params.structured_outputs.to_grammar().source if params.structured_outputs else ""
    # A bad word is tokenized in two spellings for each prompt, and each becomes a list.
    words = sum(_BYTES_PER_BAD_WORD + 2 * len(word) for word in params.bad_words or ())
    return len(grammar) + words + sum(map(len, params.stop or ()))


class Reply(ABC):
    """Writes a request's results as a whole body, or as the frames of a stream."""

    id: str
    framing: Framing = "events"
    end_of_stream = b""  # sent after the last frame
    has_prompt_in_each_choice = False  # its text, ids or logprobs, when the request wants them

    def __init__(self, jobs: list[Job], body: Json, context: Context) -> None:
        self.jobs = jobs  # one for each prompt
        self.params = jobs[0].params
        self.is_streamed = fields.flag(body, "stream")
        self.engine = context.engine

    @abstractmethod
    def whole(self, results: list[RequestOutput]) -> Json:
        """Return the body of a reply that isn't streamed, given each prompt's final result."""

    @abstractmethod
    def frames(self, prompt_index: int, delta: RequestOutput) -> list[Json]:
        """Return the frames for new output of the prompt with that index."""

    @abstractmethod
    def failure(self, error: Exception) -> list[Json]:
        """Return the frames that end a stream which fails after its headers have been sent."""

    def heartbeat(self) -> list[Json]:
        """Return frames that keep an idle stream alive. With none, an SSE comment is sent."""
        return []

    def will_repeat_prompt(self, prompt_index: int, choice: CompletionOutput) -> bool:
        """Say whether the next thing written for this choice may hold the whole prompt."""
        return False

    def take_stored(self) -> StoredResponse | None:
        """Hand over the finished response, once, if it is to be stored."""
        return None

    @abstractmethod
    def _usage(self) -> Json: ...

    def _totals(self, results: Collection[RequestOutput]) -> Json:
        return {"usage": self._usage(), "metrics": self._metrics(results)}

    def _metrics(self, results: Collection[RequestOutput]) -> Json:
        """Return the `metrics` field: the longest times and summed counts over all prompts."""
        each = [result.metrics for result in results]
        times = "queue_seconds", "first_token_seconds", "total_seconds"
        counts = "preemptions", "draft_tokens", "accepted_draft_tokens"
        return {
            **{name: max(getattr(metrics, name) or 0.0 for metrics in each) for name in times},
            "priority": self.jobs[0].priority,
            "cached_tokens": sum(result.num_cached_tokens for result in results),
            **{name: sum(getattr(metrics, name) for metrics in each) for name in counts},
        }
