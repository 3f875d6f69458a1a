"""Runs uvicorn on the daemon's own socket and event loop."""

import asyncio
import contextlib
import resource
import socket
from functools import partial

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from camshaft.errors import ConfigError, EngineDeadError
from camshaft.frontend.http.connection import BoundedProtocol
from camshaft.frontend.http.responses import error_response
from camshaft.frontend.service.lull import Lull

MONITORING_PATHS = "/health", "/metrics"  # these need no key, and answer while the model loads
_BACKLOG = 4096
_LAST_HANDLER_SECONDS = 1.0
_LAST_ACCEPT_SECONDS = 0.01
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so they never race us


def listen(host: str, port: int) -> socket.socket:
    """Open the port. Do so before the model loads, to report a port in use at once."""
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

    def __init__(self, log_level: str, lull: Lull) -> None:
        self._lull = lull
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
        self._server.lifespan.state["lull"] = lull  # each connection gets this state

    async def start(self, listener: socket.socket | None) -> None:
        await self._server.startup([listener] if listener else [])

    def serve(self, app: ASGIApp) -> None:
        self._app = app
        self._loading_is_over.set()

    def is_quiet(self) -> bool:
        return all(each.is_quiet() for each in self._connections())

    async def hand_over(self) -> list[tuple[int, bytes]]:
        """In a lull, give up each connection as a descriptor, with the bytes yet to be answered."""
        for server in self._server.servers:
            server.close()
        await asyncio.sleep(_LAST_ACCEPT_SECONDS)  # one just accepted isn't listed at once
        still_open = [each for each in self._connections() if not each.transport.is_closing()]
        return [each.hand_over() for each in still_open]

    async def take_over(self, connections: list[tuple[int, bytes]]) -> None:
        server = self._server
        for descriptor, unanswered in connections:
            state = server.lifespan.state
            protocol = partial(
                BoundedProtocol, server.config, server.server_state, state, inherited=unanswered
            )
            with contextlib.suppress(OSError):  # its client has left
                await asyncio.get_running_loop().connect_accepted_socket(
                    protocol, socket.socket(fileno=descriptor)
                )

    def _connections(self) -> list[BoundedProtocol]:
        found = self._server.server_state.connections
        return [each for each in found if isinstance(each, BoundedProtocol)]

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in MONITORING_PATHS:
            await self._loading_is_over.wait()
        app = self._app or error_response(EngineDeadError("The model has not loaded yet."), scope)
        try:
            await app(scope, receive, send)
        finally:
            self._lull.forget(scope["state"]["ticket"])

    async def stop(self, grace_seconds: float) -> None:
        """Give open responses a while to be sent, and then close every connection."""
        self._loading_is_over.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._server.shutdown(), grace_seconds)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        if handlers := self._server.server_state.tasks:  # they end when they see the disconnect
            await asyncio.wait(handlers, timeout=_LAST_HANDLER_SECONDS)
