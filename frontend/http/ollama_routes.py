"""The routes of Ollama's API that load, list and fetch models, around those that run one."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from camshaft.errors import CamshaftError, ModelError
from camshaft.frontend.apis import dialects
from camshaft.frontend.apis.api import Api, Caller
from camshaft.frontend.apis.bodies import Json, decode_object, encode
from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.ollama import models, reply, requests
from camshaft.frontend.http.responses import (
    HEARTBEAT_SECONDS,
    EventStream,
    GenerationResponse,
    json_response,
    json_route,
)
from camshaft.frontend.model.catalog import canonical_name
from camshaft.frontend.model.pulling import pull, remove
from camshaft.frontend.requests import checks
from camshaft.frontend.service.status import Status
from camshaft.frontend.service.threads import in_background

# Reads a request's body, and passes it to the handler with the route and the caller.
Post = Callable[
    [Callable[[str, bytes, Caller], Awaitable[Response]], str, Request], Awaitable[Response]
]

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(:\w[\w.-]{0,95})?", re.ASCII)


class OllamaRoutes:
    def __init__(self, api: Api, post: Post) -> None:
        self._api = api
        self._engines = api.engines
        self._pulling: asyncio.Task[object] | None = None
        handlers = {
            **dict.fromkeys([*dialects.OLLAMA_ROUTES, *dialects.OLLAMA_POOLING_ROUTES], self._run),
            "/api/show": self._show,
            "/api/pull": self._pull,
        }
        self.routes = [
            json_route("GET", "/api/version", _version),
            json_route("GET", "/api/tags", self._list),
            json_route("GET", "/api/ps", self._list_loaded),
            *(
                Route(path, partial(post, handle, path), methods=["POST"])
                for path, handle in handlers.items()
            ),
            Route("/api/delete", partial(post, self._delete, "/api/delete"), methods=["DELETE"]),
        ]

    async def _run(self, route: str, data: bytes, caller: Caller) -> Response:
        request = await self._api.decode(route, data, caller)
        keep_alive = requests.read_keep_alive(request.body)
        model = request.model
        context = request.context
        if requests.is_empty(request.body):
            if keep_alive == 0:
                _check_may_manage(caller)
                await self._engines.unload(model)
                return json_response(reply.describe_load(route, context.model, "unload"))
            await context.engine.load(context.urgency)
            response = json_response(reply.describe_load(route, context.model, "load"))
        elif route in dialects.OLLAMA_ROUTES:
            prepared = await self._api.prepare_decoded(request, caller)
            response = GenerationResponse(await self._api.start(prepared, caller))
        else:
            response = json_response(await self._api.pool_decoded(request, caller))
        # The operator has said how long named models stay.
        if self._engines.uses_catalog and may_manage(caller):
            self._engines.set_keep_alive(model, keep_alive)
        return response

    async def _list(self, request: Request) -> Json:
        await self._engines.refresh()
        pairs = [(name, each.card) for each in self._engines.models for name in each.named.names]
        pairs += [(name, each.model.card) for name, each in self._engines.list_adapters().items()]
        return {"models": [models.describe_listed(name, card) for name, card in pairs if card]}

    async def _list_loaded(self, request: Request) -> Json:
        await self._engines.fill_in(status := Status("", ""))
        loaded = [
            models.describe_loaded(each, model.card, model.named.config.device == "cuda")
            for each in status.models
            if (model := self._engines.find(each.name)) and model.engine
            if model.card and model.engine.supervisor.is_loaded
        ]
        return {"models": loaded}

    async def _show(self, route: str, data: bytes, caller: Caller) -> Response:
        request = await self._api.decode(route, data, caller)
        engine = request.context.engine
        return json_response(models.describe_in_full(engine, request.model.card or engine.card))

    async def _pull(self, route: str, data: bytes, caller: Caller) -> Response:
        body = requests.with_common_names(decode_object(data), [])
        name = canonical_name(fields.text(body, "model"))
        await self._engines.refresh()
        if self._engines.find(name):  # clients pull a model just to make sure of it
            return json_response({"status": "success"})
        self._check_allowed("pull", caller)
        if not _is_on_the_hub(name):
            checks.refuse("model", name, "a name on the hub, such as hf.co/owner/repo:Q4_K_M")
        if self._pulling and not self._pulling.done():
            raise StatusError("Another model is being pulled. Try again later.", status=429)
        config = replace(self._engines.config, model=name)
        shared = self._engines.hosting.shared if self._engines.hosting else []
        self._pulling = pulling = asyncio.create_task(in_background(pull, config, None, shared))
        if fields.flag(body, "stream"):
            return EventStream(self._report(pulling, name), "lines")
        await asyncio.shield(pulling)
        return json_response({"status": "success"})

    async def _report(self, pulling: asyncio.Task[object], name: str) -> AsyncIterator[bytes]:
        while not pulling.done():
            yield encode({"status": f"pulling {name}"}) + b"\n"
            await asyncio.wait([pulling], timeout=HEARTBEAT_SECONDS)
        try:
            pulling.result()
            yield encode({"status": "success"}) + b"\n"
        except CamshaftError as error:
            yield encode(reply.describe_error(error)[1]) + b"\n"

    async def _delete(self, route: str, data: bytes, caller: Caller) -> Response:
        self._check_allowed("rm", caller)
        name = fields.text(requests.with_common_names(decode_object(data), []), "model")
        try:
            await in_background(remove, name)
        except ModelError as error:
            raise StatusError(str(error), "model", status=404) from None
        await self._engines.refresh()
        return Response()

    def _check_allowed(self, command: str, caller: Caller) -> None:
        _check_may_manage(caller)
        if not (self._engines.hosting and self._engines.hosting.allow_pull):
            raise StatusError(
                f"Requests may not change this server's models. Run `camshaft {command} MODEL` on "
                "it, or start it with no MODEL and --allow-pull.",
                status=403,
            )


def may_manage(caller: Caller) -> bool:
    """A key that is kept from ordinary priority must not make such requests wait for a load."""
    return caller.allowance.most_urgent <= 0


def _check_may_manage(caller: Caller) -> None:
    if not may_manage(caller):
        problem = "This key is limited to priorities above 0, so it may not manage models."
        raise StatusError(problem, status=403)


def _is_on_the_hub(name: str) -> bool:
    """A name such as `models/x` could be a relative path too, which no request may open."""
    match = _HUB_NAME.fullmatch(name)
    return bool(match and not Path(name).exists() and not Path(match[1]).exists())


async def _version(request: Request) -> Json:
    return {"version": models.VERSION}
