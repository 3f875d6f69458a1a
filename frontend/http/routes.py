"""The HTTP routes. Each reads its body, calls `Api`, and sends what that returns."""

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
from camshaft.frontend.http.gate import Gate, OriginGuard
from camshaft.frontend.http.responses import (
    GenerationResponse,
    error_response,
    json_response,
    unless_disconnected,
)
from camshaft.frontend.http.storage_routes import StorageRoutes

Result = TypeVar("Result")


def build_http_app(
    api: Api,
    max_body_bytes: int,
    api_keys: Mapping[str, Allowance],
    allowed_origins: list[str],
    storage: Storage | None = None,
) -> ASGIApp:
    routes = _Routes(api, max_body_bytes).build_app(storage)
    return OriginGuard(Gate(routes, api_keys, api.tiers), allowed_origins)


class _Routes:
    def __init__(self, api: Api, max_body_bytes: int) -> None:
        self._api = api
        self._max_body_bytes = max_body_bytes

    def build_app(self, storage: Storage | None) -> Starlette:
        routes = [
            *(Route(path, self.generate, methods=["POST"]) for path in GENERATING_ROUTES),
            *(self._post(path, partial(self._api.pool, path)) for path in POOLING_ROUTES),
            Route("/v1/responses/{id}", self.stored_response, methods=["GET", "DELETE"]),
            self._post("/v1/messages/count_tokens", self._api.count_message_tokens),
            *(StorageRoutes(storage, self._read_body).routes() if storage else ()),
            Route("/v1/models", self.list_models),
            Route("/v1/models/{name:path}", self.describe_model),
            self._post("/tokenize", self._api.tokenize),
            self._post("/detokenize", self._api.detokenize),
            Route("/health", self.health),
            Route("/metrics", self.metrics),
            Route("/version", self.version),
        ]
        expected = CamshaftError, HTTPException, ClientDisconnect
        return Starlette(
            routes=routes, exception_handlers=dict.fromkeys([*expected, Exception], _on_error)
        )

    async def generate(self, request: Request) -> Response:
        generate = partial(self._api.generate, request.scope["path"])
        return GenerationResponse(await self._with_body(request, generate))

    async def stored_response(self, request: Request) -> Response:
        id = request.path_params["id"]
        caller = request.scope["caller"]
        if request.method == "DELETE":
            return json_response(await self._api.delete_response(id, caller))
        if request.query_params.get("stream") == "true":
            raise StatusError("A stored response can't be streamed. Leave stream out.", "stream")
        return json_response(await self._api.retrieve_response(id, caller))

    async def list_models(self, request: Request) -> Response:
        return json_response(self._api.list_models())

    async def describe_model(self, request: Request) -> Response:
        return json_response(self._api.describe_model(request.path_params["name"]))

    async def health(self, request: Request) -> Response:
        failure = self._api.engines.default.health_problem()
        return error_response(failure, request.scope) if failure else Response()

    async def metrics(self, request: Request) -> Response:
        return Response(await self._api.engines.export_metrics(), media_type=CONTENT_TYPE_LATEST)

    async def version(self, request: Request) -> Response:
        return json_response({"version": __version__})

    def _post(self, path: str, handle: Callable[[bytes, Caller], Awaitable[bytes]]) -> Route:
        """Make a route that answers a JSON body with another."""

        async def answer(request: Request) -> Response:
            return json_response(await self._with_body(request, handle))

        return Route(path, answer, methods=["POST"])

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
