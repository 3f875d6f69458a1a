"""Several replicas behind one endpoint, as a Ray Serve application. Needs `camshaft[ray]`.

`build_app` is public. Its one deployment is the frontend, which starts the replicas as
`camshaft launch --data-parallel-size` does.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from ray import serve
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from camshaft.config import EngineConfig, build_config
from camshaft.errors import ConfigError
from camshaft.frontend.apis.api import Api
from camshaft.frontend.apis.bodies import DEFAULT_MAX_BODY_BYTES
from camshaft.frontend.apis.keys import SERVICE_TIERS, Allowance, read_keys
from camshaft.frontend.daemon.settings import DEFAULT_MAX_FILE_GIB, DEFAULT_MAX_STATE_GIB
from camshaft.frontend.engine.engines import Engines
from camshaft.frontend.engine.replicas.on_ray import plan_replicas
from camshaft.frontend.http.addresses import read_origins
from camshaft.frontend.http.routes import build_http_app
from camshaft.frontend.service.interface import Priority
from camshaft.frontend.storage import Storage

__all__ = ["build_app"]

# Ray's own queue ignores priorities. With a limit that is never reached, every request goes
# straight to the frontend, which queues or sheds it by priority.
_NEVER_REACHED = 1 << 20


class _Settings(msgspec.Struct):
    engine: EngineConfig
    replicas: int
    cpus_per_replica: int
    served_model_names: list[str]
    api_keys: dict[str, Allowance]
    allowed_origins: list[str]
    service_tiers: dict[str, int]
    state_dir: str | None
    allow_runtime_lora_updating: bool = False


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
    api_key_file: str | Path | None = None,
    service_tiers: Mapping[str, int] | None = None,
    state_dir: str | Path | None = None,
    allow_runtime_lora_updating: bool = False,
    **settings: Any,
) -> Any:
    """Make a Ray Serve application. `settings` are each engine's, as listed in docs/settings.md.

    `api_key_file` is read now. `state_dir` turns on files, batches and background responses, and
    must be the same folder on every node.
    """
    for name, value in (
        ("served_model_names", served_model_names),
        ("api_keys", api_keys),
        ("allowed_origins", allowed_origins),
    ):
        if isinstance(value, str) or not all(isinstance(each, str) and each for each in value):
            raise ConfigError(f"{name} must be a list of strings, none of them empty.")
    if not isinstance(replicas, int) or replicas < 1:
        raise ConfigError(f"replicas can't be {replicas!r}. Give a number from 1 up.")
    try:
        tiers = SERVICE_TIERS | msgspec.convert(service_tiers or {}, dict[str, Priority])
    except msgspec.ValidationError as error:
        raise ConfigError(f"service_tiers must map names to priorities. {error}.") from None
    placed = {"device": "cuda", "tensor_parallel_size": gpus_per_replica}
    if not gpus_per_replica:
        placed = {"device": "cpu"}
    settings = {"bulk_priority": tiers["flex"]} | placed | settings
    settings |= {"model": model, "tool_call_parser": tool_call_parser}
    given = _Settings(
        build_config(settings, runs_here=False),
        replicas,
        cpus_per_replica,
        list(served_model_names),
        read_keys(api_keys, Path(api_key_file) if api_key_file else None),
        read_origins(allowed_origins),
        tiers,
        str(Path(state_dir).absolute()) if state_dir else None,
        allow_runtime_lora_updating is True,
    )
    deployment = serve.deployment(
        _Frontend,
        name="camshaft",
        max_ongoing_requests=_NEVER_REACHED,
        ray_actor_options={"num_cpus": 0},  # the cluster's CPUs may all be the replicas'
    )
    return deployment.bind(msgspec.msgpack.encode(given))


class _Frontend:
    async def __init__(self, encoded_settings: bytes) -> None:  # type: ignore[misc]
        settings = msgspec.msgpack.decode(encoded_settings, type=_Settings)
        self._storage = storage = None
        replicas = plan_replicas(settings.engine, settings.replicas, settings.cpus_per_replica)
        self._engines = Engines(settings.engine, settings.served_model_names, replicas=replicas)
        if settings.state_dir:
            limits = DEFAULT_MAX_FILE_GIB << 30, DEFAULT_MAX_STATE_GIB << 30
            self._storage = storage = Storage(Path(settings.state_dir), *limits)
            await storage.recover()
            await storage.set_keys(settings.api_keys)
        self._engine = await self._engines.load()
        api = Api(self._engines, settings.service_tiers, storage.responses if storage else None)
        self._app = build_http_app(
            api,
            DEFAULT_MAX_BODY_BYTES,
            settings.api_keys,
            settings.allowed_origins,
            storage,
            settings.allow_runtime_lora_updating,
        )
        if storage:
            await storage.start(api)

    async def __call__(self, request: Request) -> Response:
        return _HandOver(self._app)

    async def check_health(self) -> None:
        if self._engine.gave_up.is_set():
            raise RuntimeError(str(self._engine.failure))

    async def __del__(self) -> None:
        if self._storage:
            await self._storage.batches.stop()
        await self._engines.close()
        if self._storage:
            await self._storage.close()


class _HandOver(Response):
    """Hands a request to our app. Ray calls a response as ASGI, with the body still unread."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
