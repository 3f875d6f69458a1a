"""uvicorn, on a socket and a loop that the daemon owns."""

import asyncio
import contextlib
import resource
import socket

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from camshaft.errors import ConfigError, EngineDeadError
from camshaft.frontend.http.connections import BoundedProtocol
from camshaft.frontend.http.gate import MONITORING_PATHS
from camshaft.frontend.http.responses import error_response

_BACKLOG = 4096
_LAST_HANDLER_SECONDS = 1.0
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so they never race us


def listen(host: str, port: int) -> socket.socket:
    """Call before the model loads, so that a port in use is reported at once."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a stream takes one
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        problem = f"Can't listen on {host}:{port}: {str(error.strerror).partition(' (while')[0]}."
        raise ConfigError(f"{problem} Choose another --port or --host.") from None


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer:
    """Starts before the model loads. Until `serve`, monitoring gets a 503 and other requests wait.

    It leaves out uvicorn's main loop, which wakes ten times a second and takes the signals.
    """

    def __init__(self, log_level: str) -> None:
        self._app: ASGIApp | None = None
        self._loading_is_over = asyncio.Event()
        config = uvicorn.Config(
            self._handle,
            interface="asgi3",
            http=BoundedProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=log_level,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)

    async def start(self, listener: socket.socket | None) -> None:
        await self._server.startup([listener] if listener else [])

    def serve(self, app: ASGIApp) -> None:
        self._app = app
        self._loading_is_over.set()

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in MONITORING_PATHS:
            await self._loading_is_over.wait()
        app = self._app or error_response(EngineDeadError("The model has not loaded yet."), scope)
        await app(scope, receive, send)

    async def stop(self, grace_seconds: float) -> None:
        """Gives open responses a while to be sent."""
        self._loading_is_over.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._server.shutdown(), grace_seconds)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        if handlers := self._server.server_state.tasks:  # they end when they see the disconnect
            await asyncio.wait(handlers, timeout=_LAST_HANDLER_SECONDS)
