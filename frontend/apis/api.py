"""What each route does, with no HTTP in it."""

import re
import reprlib
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from camshaft.errors import EngineDeadError, OverloadedError, QueueTimeoutError
from camshaft.frontend.apis import dialects
from camshaft.frontend.apis.anthropic import requests as anthropic
from camshaft.frontend.apis.bodies import Json, decode_object, encode, encode_in_slices
from camshaft.frontend.apis.dialects import (
    GENERATING_ROUTES,
    OPENAI_ROUTES,
    POOLING_ROUTES,
    Dialect,
)
from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.apis.exchange import Exchange
from camshaft.frontend.apis.keys import SERVICE_TIERS, Allowance, choose_priority
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.neutral.generation import Context
from camshaft.frontend.apis.openai import requests as openai
from camshaft.frontend.apis.pooling.requests import PoolingContext
from camshaft.frontend.apis.response_store import MemoryStore, ResponseStore
from camshaft.frontend.apis.responses.items import not_stored
from camshaft.frontend.engine.local_engine import LocalEngine
from camshaft.frontend.requests import checks
from camshaft.frontend.service.interface import MAX_REQUEST_ID_LENGTH, require_task
from camshaft.frontend.service.turnstile import Urgency
from camshaft.protocol.messages import Tenant

_MAX_DETOKENIZED = 1 << 17  # decoding holds the GIL
_BODY_BYTES_PER_TEXT_BYTE = 8  # reading a body is about this much quicker than tokenizing
_TEXT_BYTES_PER_RESULT = 16  # writing one, without its vector, takes about as long as these


@dataclass(slots=True)
class Caller:
    """What is known of a request apart from its body."""

    request_id: str
    priority: int | None = None  # beats the body's
    allowance: Allowance = field(default_factory=Allowance)
    tier: str | None = None  # from the URL. The body's fields and the model's name beat it
    has_given_id: bool = False  # in a header, which beats the body's

    def take_id_from(self, body: Json) -> None:
        if not self.has_given_id and "request_id" in body:
            self.request_id = check_request_id("request_id", body["request_id"])


def check_request_id(name: str, given: object) -> str:
    """It goes into a header and the log."""
    if not isinstance(given, str) or not re.fullmatch(f"[ -~]{{1,{MAX_REQUEST_ID_LENGTH}}}", given):
        checks.refuse(name, given, f"at most {MAX_REQUEST_ID_LENGTH} printable ASCII characters")
    return given


class Api:
    def __init__(
        self,
        engine: LocalEngine,
        model_names: Sequence[str],
        tiers: Mapping[str, int] = SERVICE_TIERS,
        store: ResponseStore | None = None,
    ) -> None:
        self.engine, self.tiers, self._store = engine, tiers, store or MemoryStore()
        self.model_names = list(model_names) or [engine.info.model]
        self._created = int(time.time())

    async def open(
        self, route: str, data: bytes, caller: Caller, fixed_fields: Json | None = None
    ) -> Exchange:
        engine, dialect = self.engine, GENERATING_ROUTES[route]
        body, model, urgency = await self._decode(data, caller, dialect)
        require_task(engine.info, "generate")
        body |= fixed_fields or {}
        stored = {}
        if referenced := dialect.referenced_responses(body):
            stored = await self._store.get(caller.allowance.owner, referenced)
        caller.take_id_from(body)
        has_reasoning_parser = engine.config.reasoning_parser is not None
        context = Context(
            engine.info, engine.tokenizer, has_reasoning_parser, model, caller.request_id, stored
        )
        size = len(data) + sum(each.size for each in stored.values())
        if not dialect.tokenizes_while_reading(body):
            size //= _BODY_BYTES_PER_TEXT_BYTE
        reply = await engine.slow_work.run(urgency, size, dialect.read, body, context)
        exchange = Exchange(engine, reply, urgency, self._store, caller.allowance.owner)
        await exchange.start()
        return exchange

    async def pool(self, route: str, data: bytes, caller: Caller) -> bytes:
        engine, (task, read) = self.engine, POOLING_ROUTES[route]
        body, model, urgency = await self._decode(data, caller)
        require_task(engine.info, task)
        caller.take_id_from(body)
        context = PoolingContext(engine.info, engine.pooling_rules.frame, model, caller.request_id)
        size = len(data) // _BODY_BYTES_PER_TEXT_BYTE
        job, write = await engine.slow_work.run(urgency, size, read, body, context)
        job.priority, job.tenant = urgency
        results = await engine.pool(job)
        size += sum(_TEXT_BYTES_PER_RESULT + len(each.vector) // 16 for each in results)
        return await engine.slow_work.run(
            urgency, size, lambda: encode_in_slices(write(results)), is_owed=True
        )

    async def answer(self, route: str, body: bytes, allowance: Allowance) -> tuple[int, bytes]:
        """The status and the body for one line of a batch file, which is never streamed.

        Raises only those errors that aren't the line's own, so that it may be tried again.
        """
        try:
            dialects.check_batch_route(route)
            caller = Caller(uuid.uuid4().hex, allowance=allowance)
            if route in POOLING_ROUTES:
                return 200, await self.pool(route, body, caller)
            exchange = await self.open(route, body, caller, {"stream": False, "store": False})
            try:
                return 200, await exchange.whole()
            finally:
                exchange.abort()
        except Exception as error:
            is_passing = isinstance(error, OverloadedError | EngineDeadError)
            if is_passing and not isinstance(error, QueueTimeoutError):
                raise
            status, reply = dialects.describe_error(error, route if route in OPENAI_ROUTES else "")
            return status, encode(reply)

    def list_models(self) -> Json:
        names = self.model_names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return {"object": "list", "data": list(map(self.describe_model, names)), **page}

    def describe_model(self, name: str) -> Json:
        """Gives the fields of OpenAI's, vLLM's and Anthropic's APIs, which share the route."""
        info = self.engine.info
        id, _ = self._read_model(anthropic.with_common_names({"model": name}, self.model_names))
        return {
            "id": id,
            "object": "model",
            "created": self._created,
            "owned_by": "camshaft",
            "root": info.model,
            "parent": None,
            "max_model_len": info.max_model_len,
            "max_num_seqs": info.max_num_seqs,
            "type": "model",
            "display_name": id,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created)),
            "lifecycle": "active",
            "max_input_tokens": info.max_model_len,
            "max_tokens": min(info.max_tokens_cap or info.max_model_len, info.max_model_len),
        }

    async def retrieve_response(self, id: str, caller: Caller) -> bytes:
        if not (found := await self._store.get(caller.allowance.owner, [id])):
            raise not_stored(id)
        return found[id].response

    async def delete_response(self, id: str, caller: Caller) -> Json:
        if not await self._store.delete(caller.allowance.owner, id):
            raise not_stored(id)
        return {"id": id, "object": "response", "deleted": True}

    async def count_message_tokens(self, data: bytes, caller: Caller) -> Json:
        def count() -> Json:
            prompt = self.engine.tokenizer.encode(anthropic.read_conversation(body).to_prompt())
            return {"input_tokens": len(prompt.token_ids)}

        body, _, urgency = await self._decode(data, caller, dialects.MESSAGES)
        return await self.engine.slow_work.run(urgency, len(data), count)

    async def tokenize(self, data: bytes, caller: Caller) -> bytes:
        body, _, urgency = await self._decode(data, caller)
        return await self.engine.slow_work.run(urgency, len(data), self._tokenize, body)

    async def detokenize(self, data: bytes, caller: Caller) -> Json:
        body, _, urgency = await self._decode(data, caller)
        return await self.engine.slow_work.run(urgency, len(data) // 4, self._detokenize, body)

    def _tokenize(self, body: Json) -> bytes:
        tokenizer, with_names = self.engine.tokenizer, fields.flag(body, "return_token_strs")
        tokens = tokenizer.encode(
            openai.read_conversation(body).to_prompt()
            if "messages" in body
            else openai.text_prompt(body, fields.required(body, "prompt"))
        ).token_ids
        names = tokenizer.token_names(tokens) if with_names else None
        counts = {"count": len(tokens), "max_model_len": self.engine.info.max_model_len}
        return encode_in_slices(counts | {"tokens": tokens, "token_strs": names})

    def _detokenize(self, body: Json) -> Json:
        given = checks.items("tokens", fields.required(body, "tokens"), _MAX_DETOKENIZED)
        tokens = checks.token_ids("tokens", given, self.engine.info.vocab_size)
        return {"prompt": self.engine.tokenizer.decode(tokens)}

    async def _decode(
        self, data: bytes, caller: Caller, dialect: Dialect = dialects.CHAT
    ) -> tuple[Json, str, Urgency]:
        """The body, the model's name, and the priority and tenant for all further work on it."""
        urgency = self._read_urgency({}, caller, None)  # as far as is known before it is read
        size = len(data) // _BODY_BYTES_PER_TEXT_BYTE
        body = await self.engine.slow_work.run(urgency, size, decode_object, data)
        body = dialect.with_common_names(body, self.model_names)
        model, models_tier = self._read_model(body)
        return body, model, self._read_urgency(body, caller, models_tier)

    def _read_urgency(self, body: Json, caller: Caller, models_tier: str | None) -> Urgency:
        in_body = fields.priority(body)
        asked = in_body if caller.priority is None else caller.priority
        if (tier := body.get("service_tier", "auto")) == "auto":
            tier = models_tier or caller.tier or "auto"
        priority = choose_priority(asked, tier, self.tiers, caller.allowance)
        return Urgency(priority, Tenant(caller.allowance.tenant, fields.end_user(body)))

    def _read_model(self, body: Json) -> tuple[str, str | None]:
        """The name to answer with, and the tier that `MODEL:TIER` selects."""
        name = checks.text("model", body.get("model", "")) or self.model_names[0]
        if name in self.model_names:
            return name, None
        for served in self.model_names:
            if name.startswith(f"{served}:") and (tier := name[len(served) + 1 :]) in self.tiers:
                return name, tier
        problem = (
            f"The model {reprlib.repr(name)} is not served here. Use {self.model_names[0]!r}, "
            "or add the name with --served-model-name."
        )
        raise StatusError(problem, "model", status=404)
