"""What each route does, with no HTTP in it.

A request that runs the model goes one way down: its body is *read* into jobs, the engine *prepares*
them, they *run*, and their results are *written* as a reply: see `Api.prepare` and `Api.start`.
"""

import re
import reprlib
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from camshaft.errors import (
    EngineDeadError,
    InvalidRequestError,
    OverloadedError,
    QueueTimeoutError,
)
from camshaft.frontend.apis import dialects
from camshaft.frontend.apis.anthropic import requests as anthropic
from camshaft.frontend.apis.bodies import Json, decode_object, encode, encode_in_slices
from camshaft.frontend.apis.dialects import GENERATING_ROUTES, OPENAI_ROUTES, POOLING_ROUTES
from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.apis.keys import SERVICE_TIERS, Allowance
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.neutral.generation import Context, Reply
from camshaft.frontend.apis.openai import requests as openai
from camshaft.frontend.apis.response_store import MemoryStore, ResponseStore
from camshaft.frontend.apis.responses.items import not_stored
from camshaft.frontend.apis.running_request import RunningRequest
from camshaft.frontend.engine.engines import Choice, Engines, ServedModel
from camshaft.frontend.engine.local_engine import LocalEngine
from camshaft.frontend.engine.request_rules import refuse_more_than_the_queue
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.service.interface import (
    MAX_REQUEST_ID_LENGTH,
    ModelTask,
    Urgency,
    prepare_all,
    require_task,
)
from camshaft.frontend.service.slow_work import INLINE_COST, estimate_cost
from camshaft.protocol.messages import Adapter, Tenant

# Each choice repeats its prompt's logprobs, so a small request could ask for a reply of gigabytes.
MAX_REPEATED_LOGPROBS = 1 << 22
_MAX_DETOKENIZED = 1 << 17  # decoding holds the GIL


# Finds a name's model and adapter for a batch line, in place of `Engines.choose`.
Choose = Callable[[str], Awaitable[Choice | None]]
# Is told of a request's priority before it runs, and holds it back while the daemon restarts.
Admit = Callable[[int], Awaitable[None]]


@dataclass(slots=True)
class Caller:
    """What is known of a request apart from its body: from its headers, its key and its URL."""

    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    priority: int | None = None  # from a header, which beats the body
    allowance: Allowance = field(default_factory=Allowance)
    tier: str | None = None  # from the URL. The body and the model's name beat it
    has_given_id: bool = False  # in a header, which beats the body
    choose: Choose | None = None
    batch_line: str = ""  # names a batch's line in the log
    admit: Admit | None = None
    model: str = ""  # the served model's name, once it has been found


class Decoded(NamedTuple):
    """A request whose body has been decoded, and whose model has been found."""

    route: str
    body: Json
    size: int  # in bytes
    model: ServedModel
    context: Context


# Is told of a batch line's model before the line runs, and whether the line named it.
OnModel = Callable[[ServedModel, bool], Awaitable[None]]


def check_request_id(name: str, given: object) -> str:
    """Accept only an id that is safe in a header and in the log."""
    if not isinstance(given, str) or not re.fullmatch(f"[ -~]{{1,{MAX_REQUEST_ID_LENGTH}}}", given):
        checks.refuse(name, given, f"at most {MAX_REQUEST_ID_LENGTH} printable ASCII characters")
    return given


class Api:
    def __init__(
        self,
        engines: Engines,
        tiers: Mapping[str, int] = SERVICE_TIERS,
        store: ResponseStore | None = None,
    ) -> None:
        self.engines = engines
        self.tiers = tiers
        self._slow_work = engines.slow_work
        self._store = store or MemoryStore()
        self._created = int(time.time())

    async def prepare(self, route: str, data: bytes, caller: Caller) -> Reply:
        """Read a request to generate, and prepare its jobs. A bad one is refused by now."""
        return await self.prepare_decoded(await self.decode(route, data, caller), caller)

    async def prepare_decoded(self, request: Decoded, caller: Caller) -> Reply:
        context = request.context
        require_task(context.engine.info, "generate")
        dialect = GENERATING_ROUTES[request.route]
        reply = await self._read_generation(request.body, request.size, context, caller, dialect)

        await prepare_all(context.engine, reply.jobs)
        _refuse_a_huge_reply(reply)
        return reply

    async def start(self, reply: Reply, caller: Caller) -> RunningRequest:
        """Start a prepared request. The returned object writes its reply."""
        store = partial(self._store.put, caller.allowance.owner)
        running = RunningRequest(reply, self._slow_work, store)
        await running.start()
        return running

    async def pool(self, route: str, data: bytes, caller: Caller) -> bytes:
        """Answer a request for embeddings or scores."""
        return await self.pool_decoded(await self.decode(route, data, caller), caller)

    async def pool_decoded(self, request: Decoded, caller: Caller) -> bytes:
        route, body, size, _, context = request
        task, read = POOLING_ROUTES[route]
        require_task(context.engine.info, task)
        urgency = context.urgency
        cost = estimate_cost(json_bytes=size)
        job, write = await self._slow_work.run(urgency, cost, read, body, context)
        job.priority, job.tenant = urgency
        job.adapter = context.adapter
        job.batch_line = caller.batch_line

        results = await context.engine.pool(job)

        floats = sum(len(each.vector) for each in results) // 4
        cost = estimate_cost(json_bytes=size, results=len(results), floats=floats)
        return await self._slow_work.run(
            urgency, cost, lambda: encode_in_slices(write(results)), never_shed=True
        )

    async def answer(
        self, route: str, body: bytes, caller: Caller, on_model: OnModel | None = None
    ) -> tuple[int, bytes]:
        """Answer one line of a batch file with a status and a body. It is never streamed.

        An error is raised only if it isn't the line's own fault, so that the line may be retried.
        """
        try:
            dialects.check_batch_route(route)
            request = await self.decode(route, body, caller)
            if on_model:
                await on_model(request.model, bool(request.body.get("model")))
            if route in POOLING_ROUTES:
                return 200, await self.pool_decoded(request, caller)
            request.body.update(stream=False, store=False)
            prepared = await self.prepare_decoded(request, caller)
            running = await self.start(prepared, caller)
            try:
                return 200, await running.whole()
            finally:
                running.abort()
        except Exception as error:
            is_transient = isinstance(error, OverloadedError | EngineDeadError)
            if is_transient and not isinstance(error, QueueTimeoutError):
                raise
            status, reply = dialects.describe_error(error, route if route in OPENAI_ROUTES else "")
            self.note_refusal(status, error, route, caller)
            return status, encode(reply)

    def note_refusal(self, status: int, error: Exception, route: str, caller: Caller) -> None:
        names = {"route": route, "id": caller.request_id, "tenant": caller.allowance.tenant}
        self.engines.refusals.note(status, error, caller.model, **names, line=caller.batch_line)

    async def list_models(self) -> Json:
        await self.engines.refresh()
        models = [model for model in self.engines.models if model.card]
        data = [self._describe(name, model) for model in models for name in model.named.names]
        data += [
            self._describe(name, *found) for name, found in self.engines.list_adapters().items()
        ]
        ids = [each["id"] for each in data] or [None]
        page = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
        return {"object": "list", "data": data, **page}

    async def describe_model(self, name: str) -> Json:
        body = anthropic.with_common_names({"model": name}, self.engines.list_names("generate"))
        id, found, _ = await self.find_model(body["model"], None)
        await self.engines.open(found.model)
        return self._describe(id, *found)

    def _describe(self, id: str, model: ServedModel, adapter: Adapter | None = None) -> Json:
        """Give the fields of OpenAI's, vLLM's and Anthropic's APIs, which share the route.

        A pulled model's context limit isn't known until it has been asked for.
        """
        config = model.named.config
        length = longest_answer = None
        if model.engine:
            length = model.engine.info.max_model_len
            longest_answer = min(model.engine.info.max_tokens_cap or length, length)
        return {
            "id": id,
            "object": "model",
            "created": self._created,
            "owned_by": "camshaft",
            "root": adapter.source if adapter else config.model,
            "parent": model.name if adapter else None,
            "max_model_len": length,
            "max_num_seqs": (model.engine.info if model.engine else config).max_num_seqs,
            "type": "model",
            "display_name": id,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created)),
            "lifecycle": "active",
            "max_input_tokens": length,
            "max_tokens": longest_answer,
        }

    async def retrieve_response(self, id: str, caller: Caller) -> bytes:
        if not (found := await self._store.get(caller.allowance.owner, [id])):
            raise not_stored(id)
        return found[id].response

    async def delete_response(self, id: str, caller: Caller) -> Json:
        if not await self._store.delete(caller.allowance.owner, id):
            raise not_stored(id)
        return {"id": id, "object": "response", "deleted": True}

    async def tokenize(self, route: str, data: bytes, caller: Caller) -> bytes:
        """Answer a request that needs only the tokenizer."""
        answer = TOKENIZER_ROUTES[route]
        _, body, _, _, context = await self.decode(route, data, caller)
        # A small body may hold a huge image.
        may_have_images = context.engine.info.takes_images and b"image" in data
        cost = estimate_cost(text_bytes=len(data), images=may_have_images)
        return await self._slow_work.run(
            context.urgency, cost, lambda: encode_in_slices(answer(body, context.engine))
        )

    async def decode(self, route: str, data: bytes, caller: Caller) -> Decoded:
        """Decode a body, and find its engine and its urgency."""
        task = dialects.task_of(route)
        urgency = self._choose_urgency({}, caller, None)  # as far as is known without the body
        cost = estimate_cost(json_bytes=len(data))
        body = await self._slow_work.run(urgency, cost, decode_object, data)
        body = dialects.dialect_of(route).with_common_names(body, self.engines.list_names(task))
        name = checks.text("model", body.get("model", ""))
        name, (model, adapter), tier = await self.find_model(name, task, caller.choose)
        caller.model = model.name
        urgency = self._choose_urgency(body, caller, tier)
        if task and caller.admit:
            await caller.admit(urgency.priority)
        if task and not caller.has_given_id and "request_id" in body:
            caller.request_id = check_request_id("request_id", body["request_id"])
        engine = await self.engines.open(model)
        if task and engine.turns and len(data) <= INLINE_COST:  # it is prepared without a pause
            engine.turns.expect(urgency)
        context = Context(engine, name, caller.request_id, urgency, adapter=adapter)
        return Decoded(route, body, len(data), model, context)

    async def _read_generation(
        self, body: Json, size: int, context: Context, caller: Caller, dialect: dialects.Dialect
    ) -> Reply:
        if referenced := dialect.referenced_responses(body):
            previous = fields.text(body, "previous_response_id", "")
            stored = await self._store.get(caller.allowance.owner, referenced, previous)
            context = context._replace(stored=stored)
            size += sum(each.size for each in stored.values())
        if dialect.tokenizes_while_reading(body):
            cost = estimate_cost(text_bytes=size, images=context.engine.info.takes_images)
        else:
            cost = estimate_cost(json_bytes=size)
        reply = await self._slow_work.run(context.urgency, cost, dialect.read, body, context)
        if has_several := len(reply.jobs) > 1:
            refuse_more_than_the_queue(len(reply.jobs) * reply.params.n, context.engine.info)
        for index, job in enumerate(reply.jobs):
            job.log_id = f"{reply.id}-{index}" if has_several else reply.id
            job.batch_line = caller.batch_line
        return reply

    def _choose_urgency(self, body: Json, caller: Caller, models_tier: str | None) -> Urgency:
        """A number beats a tier, which beats the key's default. The key's limit beats them all."""
        allowance = caller.allowance
        in_body = fields.priority(body)
        priority = in_body if caller.priority is None else caller.priority
        if (tier := body.get("service_tier", "auto")) == "auto":
            tier = models_tier or caller.tier or "auto"
        checks.one_of("service_tier", tier, ("auto", *self.tiers))
        if priority is None:
            priority = self.tiers.get(tier, allowance.default)
        tenant = Tenant(allowance.tenant, fields.end_user(body))
        return Urgency(max(priority, allowance.most_urgent), tenant)

    async def find_model(
        self, name: str, task: ModelTask | None, choose: Choose | None = None
    ) -> tuple[str, Choice, str | None]:
        """Return the name to answer with, what it stands for, and the tier of `MODEL:TIER`."""
        if not (found := await self._look_up(name, task, choose)):
            await self.engines.refresh()  # it may have been pulled just now
        if found := found or await self._look_up(name, task, choose):
            return found
        remedy = "Pull it with `camshaft pull`, or see `camshaft list`."
        if not self.engines.uses_catalog:
            names = " or ".join(
                map(
                    repr,
                    [*(model.name for model in self.engines.models), *self.engines.list_adapters()],
                )
            )
            remedy = f"Use {names}, or add the name with --served-model-name."
        problem = f"The model {reprlib.repr(name)} is not served here. {remedy}"
        raise StatusError(problem if name else f"There is no model. {remedy}", "model", status=404)

    async def _look_up(
        self, name: str, task: ModelTask | None, choose: Choose | None
    ) -> tuple[str, Choice, str | None] | None:
        if not name:
            model = self.engines.find_default(task)
            return (model.name, Choice(model), None) if model else None
        served, _, tier = name.rpartition(":")
        has_tier = tier in self.tiers and name not in self.engines.list_names(None)
        for each, its_tier in [(served, tier), (name, None)] if has_tier else [(name, None)]:
            if found := await choose(each) if choose else self.engines.choose(each):
                return name, found, its_tier
        return None


def _refuse_a_huge_reply(reply: Reply) -> None:
    params = reply.params
    if params.prompt_logprobs is None or not reply.has_prompt_in_each_choice:
        return
    prompts = (job.prompt for job in reply.jobs)
    tokens = sum(len(prompt.token_ids) for prompt in prompts if isinstance(prompt, TokenPrompt))
    repeated = (params.n - 1) * tokens * (1 + params.prompt_logprobs)
    if repeated > MAX_REPEATED_LOGPROBS:
        raise InvalidRequestError(
            f"The choices would repeat {repeated} logprobs of the prompt; the limit is "
            f"{MAX_REPEATED_LOGPROBS}. Ask for those once, with n=1.",
            "n",
        )


def _count_message_tokens(body: Json, engine: LocalEngine) -> Json:
    return {"input_tokens": len(engine.tokenize(anthropic.read_conversation(body).to_prompt()))}


def _tokenize(body: Json, engine: LocalEngine) -> Json:
    wants_names = fields.flag(body, "return_token_strs")
    tokens = engine.tokenize(
        openai.read_conversation(body).to_prompt()
        if "messages" in body
        else openai.text_prompt(body, fields.required(body, "prompt"))
    )
    return {
        "count": len(tokens),
        "max_model_len": engine.info.max_model_len,
        "tokens": tokens,
        "token_strs": engine.tokenizer.token_names(tokens) if wants_names else None,
    }


def _detokenize(body: Json, engine: LocalEngine) -> Json:
    given = checks.items("tokens", fields.required(body, "tokens"), _MAX_DETOKENIZED)
    tokens = checks.token_ids("tokens", given, engine.info.vocab_size)
    return {"prompt": engine.tokenizer.decode(tokens)}


TOKENIZER_ROUTES = {
    "/v1/messages/count_tokens": _count_message_tokens,
    "/tokenize": _tokenize,
    "/detokenize": _detokenize,
}
