"""What each route does, with no HTTP in it."""

import reprlib
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from camshaft.errors import EngineDeadError, OverloadedError, QueueTimeoutError
from camshaft.frontend.apis.bodies import Json, decode_object
from camshaft.frontend.apis.encoding import encode, encode_in_slices
from camshaft.frontend.apis.openai import requests
from camshaft.frontend.apis.openai.chat_reply import ChatReply
from camshaft.frontend.apis.openai.errors import StatusError, describe_error
from camshaft.frontend.apis.openai.exchange import Exchange
from camshaft.frontend.apis.openai.replies import CompletionReply
from camshaft.frontend.apis.priorities import SERVICE_TIERS, Allowance, choose_priority
from camshaft.frontend.engine.local_engine import LocalEngine
from camshaft.frontend.requests import checks
from camshaft.frontend.service.turnstile import Urgency
from camshaft.protocol.messages import Tenant

GENERATING_ROUTES = {
    "/v1/chat/completions": (requests.parse_chat, ChatReply),
    "/v1/completions": (requests.parse_completion, CompletionReply),
}
_MAX_DETOKENIZED = 1 << 17  # decoding holds the GIL
_BODY_BYTES_PER_TEXT_BYTE = 8  # reading a body is about this much quicker than tokenizing


@dataclass(frozen=True, slots=True)
class Caller:
    """What is known of a request apart from its body."""

    request_id: str
    priority: int | None = None  # beats the body's
    allowance: Allowance = field(default_factory=Allowance)
    tier: str | None = None  # from the URL. The body's fields and the model's name beat it


class OpenAIApi:
    def __init__(
        self,
        engine: LocalEngine,
        model_names: Sequence[str],
        tiers: Mapping[str, int] = SERVICE_TIERS,
        tool_call_parser: str | None = None,
    ) -> None:
        self.engine, self.tiers = engine, tiers
        has_reasoning = engine.config.reasoning_parser is not None
        self._served = requests.Served(
            engine.info.sampling_defaults,
            engine.info.max_tokens_cap,
            tool_call_parser,
            has_reasoning,
        )
        self.model_names = list(model_names) or [engine.info.model]
        self._created = int(time.time())

    async def open(
        self, route: str, data: bytes, caller: Caller, may_stream: bool = True
    ) -> Exchange:
        parse, reply_class = GENERATING_ROUTES[route]
        body, model, urgency = await self._decode(data, caller)
        body = body if may_stream else body | {"stream": False}
        size = len(data) // _BODY_BYTES_PER_TEXT_BYTE
        request = await self.engine.slow_work.run(urgency, size, parse, body, self._served)
        request.priority, request.tenant = urgency
        reply = reply_class(request, caller.request_id, model, self.engine.tokenizer)
        exchange = Exchange(self.engine, request, reply)
        await exchange.start()
        return exchange

    async def answer(self, route: str, body: bytes, allowance: Allowance) -> tuple[int, bytes]:
        """The status and the body for one line of a batch file, which is never streamed.

        Raises only those errors that aren't the line's own, so that it may be tried again.
        """
        try:
            if route not in GENERATING_ROUTES:
                checks.refuse("url", route, " or ".join(GENERATING_ROUTES))
            caller = Caller(uuid.uuid4().hex, allowance=allowance)
            exchange = await self.open(route, body, caller, may_stream=False)
            try:
                return 200, await exchange.whole()
            finally:
                exchange.abort()
        except Exception as error:
            is_passing = isinstance(error, OverloadedError | EngineDeadError)
            if is_passing and not isinstance(error, QueueTimeoutError):
                raise
            status, reply = describe_error(error)
            return status, encode(reply)

    def describe_model(self, name: str) -> Json:
        return {
            "id": self._read_model({"model": name})[0],
            "object": "model",
            "created": self._created,
            "owned_by": "camshaft",
            "root": self.engine.info.model,
            "parent": None,
            "max_model_len": self.engine.info.max_model_len,
        }

    async def tokenize(self, data: bytes, caller: Caller) -> bytes:
        body, _, urgency = await self._decode(data, caller)
        return await self.engine.slow_work.run(urgency, len(data), self._tokenize, body)

    async def detokenize(self, data: bytes, caller: Caller) -> Json:
        body, _, urgency = await self._decode(data, caller)
        return await self.engine.slow_work.run(urgency, len(data) // 4, self._detokenize, body)

    def _tokenize(self, body: Json) -> bytes:
        tokenizer, with_names = self.engine.tokenizer, requests.flag(body, "return_token_strs")
        tokens = tokenizer.encode(
            requests.chat_prompt(body)
            if "messages" in body
            else requests.text_prompt(body, requests.required(body, "prompt"))
        ).token_ids
        names = tokenizer.token_names(tokens) if with_names else None
        counts = {"count": len(tokens), "max_model_len": self.engine.info.max_model_len}
        return encode_in_slices(counts | {"tokens": tokens, "token_strs": names})

    def _detokenize(self, body: Json) -> Json:
        given = checks.items("tokens", requests.required(body, "tokens"), _MAX_DETOKENIZED)
        tokens = checks.token_ids("tokens", given, self.engine.info.vocab_size)
        return {"prompt": self.engine.tokenizer.decode(tokens)}

    async def _decode(self, data: bytes, caller: Caller) -> tuple[Json, str, Urgency]:
        """The body, the model's name, and the priority and tenant for all further work on it."""
        urgency = self._read_urgency({}, caller, None)  # as far as is known before it is read
        size = len(data) // _BODY_BYTES_PER_TEXT_BYTE
        body = await self.engine.slow_work.run(urgency, size, decode_object, data)
        model, models_tier = self._read_model(body)
        return body, model, self._read_urgency(body, caller, models_tier)

    def _read_urgency(self, body: Json, caller: Caller, models_tier: str | None) -> Urgency:
        in_body = requests.priority(body)
        asked = in_body if caller.priority is None else caller.priority
        if (tier := body.get("service_tier", "auto")) == "auto":
            tier = models_tier or caller.tier or "auto"
        priority = choose_priority(asked, tier, self.tiers, caller.allowance)
        return Urgency(priority, Tenant(caller.allowance.tenant, requests.end_user(body)))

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
