"""Several engines behind one endpoint, on Ray Serve. Needs `camshaft[ray]`.

`build_app` is public. Ray places and restarts the replicas, and spreads requests over them.
"""

from collections.abc import Collection, Sequence
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from camshaft.config import build_config
from camshaft.errors import ConfigError
from camshaft.frontend.apis.api import Api
from camshaft.frontend.apis.bodies import DEFAULT_MAX_BODY_BYTES
from camshaft.frontend.apis.keys import plain_keys
from camshaft.frontend.apis.response_store import MemoryStore, StoredResponse
from camshaft.frontend.engine.engines import Engines
from camshaft.frontend.http.addresses import read_origins
from camshaft.frontend.http.routes import build_http_app

__all__ = ["build_app"]

# Ray's own queue ignores priorities. With a limit that is never reached, every request goes
# straight to an engine, which queues or sheds it by priority.
_NEVER_REACHED = 1 << 20


def build_app(
    model: str,
    *,
    replicas: int = 1,
    cpus_per_replica: int = 1,
    gpus_per_replica: int = 0,
    served_model_names: Sequence[str] = (),
    api_keys: Sequence[str] = (),
    tool_call_parser: str | None = None,
    allowed_origins: Sequence[str] = (),
    **settings: Any,
) -> Any:
    """Make a Ray Serve application. `settings` are each engine's, as listed in docs/settings.md."""
    for name, value in (
        ("served_model_names", served_model_names),
        ("api_keys", api_keys),
        ("allowed_origins", allowed_origins),
    ):
        if isinstance(value, str) or not all(isinstance(each, str) and each for each in value):
            raise ConfigError(f"{name} must be a list of strings, none of them empty.")
    placed = {"device": "cuda", "tensor_parallel_size": gpus_per_replica}
    if not gpus_per_replica:
        placed = {"device": "cpu", "num_threads": cpus_per_replica}
    settings = placed | settings | {"model": model, "tool_call_parser": tool_call_parser}
    build_config(settings | {"device": "cpu", "kv_offloading_size": None})  # refuse mistakes here
    deployment = serve.deployment(
        _Replica,
        name="camshaft",
        num_replicas=replicas,
        max_ongoing_requests=_NEVER_REACHED,
        ray_actor_options={"num_cpus": cpus_per_replica, "num_gpus": gpus_per_replica},
    )
    store = None
    if replicas > 1:  # a conversation's next request may go to any of them
        store = serve.deployment(
            MemoryStore,
            name="camshaft-responses",
            max_ongoing_requests=_NEVER_REACHED,
            ray_actor_options={"num_cpus": 0},
        ).bind()
    origins = read_origins(allowed_origins)
    return deployment.bind(settings, list(served_model_names), list(api_keys), origins, store)


class _Replica:
    async def __init__(  # type: ignore[misc]
        self,
        settings: dict[str, Any],
        names: list[str],
        keys: list[str],
        origins: list[str],
        store: Any,
    ) -> None:
        engines = Engines(build_config(settings), names)
        self._engine = await engines.load()
        api = Api(engines, store=None if store is None else _SharedStore(store))
        self._app = build_http_app(api, DEFAULT_MAX_BODY_BYTES, plain_keys(keys), origins)

    async def __call__(self, request: Request) -> Response:
        return _HandOver(self._app)

    async def check_health(self) -> None:
        if self._engine.gave_up.is_set():
            raise RuntimeError(str(self._engine.failure))

    async def __del__(self) -> None:
        if hasattr(self, "_engine"):
            await self._engine.close()


class _SharedStore:
    """A `ResponseStore` that forwards to the `MemoryStore` in a deployment of its own."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def put(self, owner: str, stored: StoredResponse) -> None:
        await self._handle.put.remote(owner, stored)

    async def get(
        self, owner: str, ids: Collection[str], in_full: str = ""
    ) -> dict[str, StoredResponse]:
        return dict(await self._handle.get.remote(owner, ids))

    async def delete(self, owner: str, id: str) -> bool:
        return bool(await self._handle.delete.remote(owner, id))


class _HandOver(Response):
    """Hands a request to our app. Ray calls a response as ASGI, with the body still unread."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
