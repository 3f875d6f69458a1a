"""The routes."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeVar

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from camshaft import __version__
from camshaft.errors import CamshaftError
from camshaft.frontend.apis.api import Api, Caller
from camshaft.frontend.apis.dialects import GENERATING_ROUTES, POOLING_ROUTES
from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.apis.keys import Allowance
from camshaft.frontend.batches.stored.storage import Storage
from camshaft.frontend.engine.reporting.metrics import Metrics
from camshaft.frontend.http.gate import Gate
from camshaft.frontend.http.origins import OriginGuard
from camshaft.frontend.http.responses import (
    ExchangeResponse,
    error_response,
    json_response,
    unless_disconnected,
)
from camshaft.frontend.http.storage_routes import StorageRoutes

Result = TypeVar("Result")


def build_http_app(
    api: Api,
    metrics: Metrics,
    max_body_bytes: int,
    api_keys: Mapping[str, Allowance],
    allowed_origins: list[str],
    storage: Storage | None = None,
) -> ASGIApp:
    routes = _Routes(api, metrics, max_body_bytes).build_app(storage)
    return OriginGuard(Gate(routes, api_keys, api.tiers), allowed_origins)


class _Routes:
    def __init__(self, api: Api, metrics: Metrics, max_body_bytes: int) -> None:
        self._api, self._metrics, self._max_body_bytes = api, metrics, max_body_bytes

    def build_app(self, storage: Storage | None) -> Starlette:
        routes = [
            *(Route(path, self.generate, methods=["POST"]) for path in GENERATING_ROUTES),
            *(Route(path, self.pool, methods=["POST"]) for path in POOLING_ROUTES),
            Route("/v1/responses/{id}", self.stored_response, methods=["GET", "DELETE"]),
            Route("/v1/messages/count_tokens", self.count_tokens, methods=["POST"]),
            *(StorageRoutes(storage, self._read_body).routes() if storage else ()),
            Route("/v1/models", self.list_models),
            Route("/v1/models/{name:path}", self.describe_model),
            Route("/tokenize", self.tokenize, methods=["POST"]),
            Route("/detokenize", self.detokenize, methods=["POST"]),
            Route("/health", self.health),
            Route("/metrics", self.metrics),
            Route("/version", self.version),
        ]
        expected = CamshaftError, HTTPException, ClientDisconnect
        return Starlette(
            routes=routes, exception_handlers=dict.fromkeys([*expected, Exception], _on_error)
        )

    async def generate(self, request: Request) -> Response:
        opening = partial(self._api.open, request.scope["path"])
        return ExchangeResponse(await self._with_body(request, opening))

    async def pool(self, request: Request) -> Response:
        answer = await self._with_body(request, partial(self._api.pool, request.scope["path"]))
        return Response(answer, media_type="application/json")

    async def stored_response(self, request: Request) -> Response:
        id, caller = request.path_params["id"], request.scope["caller"]
        if request.method == "DELETE":
            return json_response(await self._api.delete_response(id, caller))
        if request.query_params.get("stream") == "true":
            raise StatusError("A stored response can't be streamed. Leave stream out.", "stream")
        return Response(
            await self._api.retrieve_response(id, caller), media_type="application/json"
        )

    async def count_tokens(self, request: Request) -> Response:
        return json_response(await self._with_body(request, self._api.count_message_tokens))

    async def list_models(self, request: Request) -> Response:
        return json_response(self._api.list_models())

    async def describe_model(self, request: Request) -> Response:
        return json_response(self._api.describe_model(request.path_params["name"]))

    async def tokenize(self, request: Request) -> Response:
        answer = await self._with_body(request, self._api.tokenize)
        return Response(answer, media_type="application/json")

    async def detokenize(self, request: Request) -> Response:
        return json_response(await self._with_body(request, self._api.detokenize))

    async def health(self, request: Request) -> Response:
        failure = self._api.engine.health_problem()
        return error_response(failure, request.scope) if failure else Response()

    async def metrics(self, request: Request) -> Response:
        engine = self._api.engine
        load, is_up = await engine.measure_load(), not engine.health_problem()
        page = self._metrics.export(load, is_up, engine.supervisor.restarts)
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    async def version(self, request: Request) -> Response:
        return json_response({"version": __version__})

    async def _with_body(
        self, request: Request, handle: Callable[[bytes, Caller], Awaitable[Result]]
    ) -> Result:
        body = await self._read_body(request)
        return await unless_disconnected(request.receive, handle(body, request.scope["caller"]))

    async def _read_body(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        data = bytearray()
        async for piece in request.stream():
            data += piece
            self._check_size(len(data))
        return bytes(data)

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            problem = f"The body is over the limit of {self._max_body_bytes} bytes."
            raise StatusError(f"{problem} Shorten it, or raise --max-body-bytes.", status=413)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)  # nobody is there to read it
    if isinstance(error, HTTPException):
        problem = f"{error.detail}: there is no route {request.method} {request.scope['path']!r}."
        response = error_response(StatusError(problem, status=error.status_code), request.scope)
        response.headers.update(error.headers or {})
        return response
    return error_response(error, request.scope)
