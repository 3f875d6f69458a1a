"""The HTTP routes. Each reads its body, calls `Api`, and sends what that returns."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeVar

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from camshaft import __version__
from camshaft.errors import CamshaftError, EngineDeadError, ModelError
from camshaft.frontend.apis.api import TOKENIZER_ROUTES, Api, Caller
from camshaft.frontend.apis.bodies import MAX_IMAGE_BYTES_IN_BODY, decode_object, is_over_limit
from camshaft.frontend.apis.dialects import GENERATING_ROUTES, POOLING_ROUTES
from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.apis.keys import Allowance
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.responses.reply import ResponseReply
from camshaft.frontend.http.gate import Gate, OriginGuard
from camshaft.frontend.http.ollama_routes import OllamaRoutes, may_manage
from camshaft.frontend.http.page import page_routes
from camshaft.frontend.http.response_routes import ResponseRoutes
from camshaft.frontend.http.responses import (
    GenerationResponse,
    error_response,
    json_route,
    unless_disconnected,
)
from camshaft.frontend.http.server import MONITORING_PATHS
from camshaft.frontend.http.storage_routes import storage_routes
from camshaft.frontend.storage import Storage

Result = TypeVar("Result")


def build_http_app(
    api: Api,
    max_body_bytes: int,
    api_keys: Mapping[str, Allowance],
    allowed_origins: list[str],
    storage: Storage | None = None,
    allows_lora_updating: bool = False,
) -> ASGIApp:
    read_body = partial(_read_body, max_body_bytes)
    responses = ResponseRoutes(api, storage.responses if storage else None)

    async def post(
        handle: Callable[[str, bytes, Caller], Awaitable[Result]], path: str, request: Request
    ) -> Result:
        work = handle(path, await read_body(request), request.scope["caller"])
        return await unless_disconnected(request.receive, work)

    async def generate(path: str, data: bytes, caller: Caller) -> Response:
        reply = await api.prepare(path, data, caller)
        if isinstance(reply, ResponseReply) and reply.is_background:
            return await responses.create_in_background(caller.allowance.owner, reply)
        return GenerationResponse(await api.start(reply, caller))

    async def models(request: Request) -> object:
        name = request.path_params.get("name")
        return await (api.list_models() if name is None else api.describe_model(name))

    async def health(request: Request) -> Response:
        failure = api.engines.health_problem()
        if name := request.query_params.get("model"):
            if not (model := api.engines.find(name)):  # this route needs no key, so it lists none
                raise StatusError("That model is not served here.", "model", status=404)
            failure = model.problem()
        if failure:
            raise EngineDeadError(str(failure))
        return Response()

    async def metrics(request: Request) -> Response:
        batches = storage.batches.unfinished() if storage else ()
        return Response(await api.engines.export_metrics(batches), media_type=CONTENT_TYPE_LATEST)

    async def version(request: Request) -> object:
        return {"version": __version__}

    async def update_adapter(loads: bool, request: Request) -> Response:
        if not may_manage(request.scope["caller"]):
            raise StatusError("This key may not change the adapters.", status=403)
        body = decode_object(await read_body(request))
        name = fields.text(body, "lora_name")
        if not loads:
            if not api.engines.remove_adapter(name):
                raise StatusError("No adapter has that name.", "lora_name", status=404)
            return PlainTextResponse("The adapter has been removed.")
        if api.engines.choose(name) and not fields.flag(body, "load_inplace"):
            raise StatusError(
                "That name is in use. To replace an adapter, set load_inplace.",
                "lora_name",
                status=400,
            )
        try:
            source, base = fields.text(body, "lora_path"), fields.text(body, "base_model_name", "")
            await api.engines.add_adapter(name, source, base)
        except ModelError as error:
            raise StatusError(str(error), "lora_path", status=400) from None
        return PlainTextResponse("The adapter has been added.")

    adapter_routes = [
        Route(f"/v1/{verb}_lora_adapter", partial(update_adapter, verb == "load"), methods=["POST"])
        for verb in ("load", "unload")
        if allows_lora_updating
    ]
    ollama_routes = OllamaRoutes(api, post).routes
    taken = {route.path for route in ollama_routes}
    routes = [
        *(
            Route(path, partial(post, generate, path), methods=["POST"])
            for path in GENERATING_ROUTES
            if path not in taken
        ),
        *(
            json_route("POST", path, partial(post, api.pool, path))
            for path in POOLING_ROUTES
            if path not in taken
        ),
        *(json_route("POST", path, partial(post, api.tokenize, path)) for path in TOKENIZER_ROUTES),
        *(storage_routes(storage, read_body) if storage else ()),
        *responses.routes,
        *ollama_routes,
        *page_routes(api, storage),
        *adapter_routes,
        json_route("GET", "/v1/models", models),
        json_route("GET", "/v1/models/{name:path}", models),
        Route("/health", health),
        Route("/metrics", metrics),
        json_route("GET", "/version", version),
    ]
    errors = CamshaftError, HTTPException, ClientDisconnect, Exception
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _on_error))
    guarded = OriginGuard(Gate(app, api_keys, api.tiers), allowed_origins, bool(api_keys))

    async def noting_refusals(scope: Scope, receive: Receive, send: Send) -> None:
        await guarded(scope, receive, send)
        if "refusal" in scope and scope["path"] not in MONITORING_PATHS:
            status, error = scope.pop("refusal")
            api.note_refusal(status, error, scope["path"], scope.get("caller") or Caller(""))

    return noting_refusals


async def _read_body(max_bytes: int, request: Request) -> bytes:
    too_large = StatusError(
        f"The body is over the limit of {max_bytes} bytes, besides {MAX_IMAGE_BYTES_IN_BODY} for "
        "images. Shorten it, or raise --max-body-bytes.",
        status=413,
    )
    most = max_bytes + MAX_IMAGE_BYTES_IN_BODY
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    pieces = []
    size = 0
    async for piece in request.stream():
        pieces.append(piece)
        if (size := size + len(piece)) > most:
            raise too_large
    if is_over_limit(data := b"".join(pieces), max_bytes):
        raise too_large
    return data


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)  # nobody is there to read it
    if isinstance(error, HTTPException):
        problem = f"{error.detail}: there is no route {request.method} {request.scope['path']!r}."
        response = error_response(StatusError(problem, status=error.status_code), request.scope)
        response.headers.update(error.headers or {})
        return response
    return error_response(error, request.scope)
