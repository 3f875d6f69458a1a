"""Runs uvicorn on the daemon's own socket and event loop, with limits on each connection."""

import asyncio
import contextlib
import resource
import select
import socket

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from camshaft.errors import ConfigError, EngineDeadError
from camshaft.frontend.http.responses import error_response

MONITORING_PATHS = "/health", "/metrics"  # these need no key, and answer while the model loads
MAX_HEAD_BYTES = 1 << 16
HEAD_TOO_LARGE = f"The request line and headers are over the limit of {MAX_HEAD_BYTES} bytes."
MAX_PIPELINED = 64
_PIECE_BYTES = 1 << 12
_HANG_UP_POLL_SECONDS = 0.1
_BACKLOG = 4096
_LAST_HANDLER_SECONDS = 1.0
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
        """Give open responses a while to be sent, and then close every connection."""
        self._loading_is_over.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._server.shutdown(), grace_seconds)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        if handlers := self._server.server_state.tasks:  # they end when they see the disconnect
            await asyncio.wait(handlers, timeout=_LAST_HANDLER_SECONDS)


class BoundedProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with limits that it lacks, and without missed disconnects."""

    _unfinished_head_bytes: int | None = 0  # None while a body is read
    _overtaken: tuple[RequestResponseCycle, ...] = ()  # unanswered requests before `self.cycle`
    _poll_timer: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        """Feed the parser in pieces and count them, since it would buffer a head of any size."""
        view = memoryview(data)
        for start in range(0, len(data), _PIECE_BYTES):
            piece = view[start : start + _PIECE_BYTES]
            if self._unfinished_head_bytes is not None:
                self._unfinished_head_bytes += len(piece)
            super().data_received(bytes(piece))
            if self.transport.is_closing():
                return
            if len(self.pipeline) > MAX_PIPELINED:
                self.transport.abort()
                return
        if (self._unfinished_head_bytes or 0) > MAX_HEAD_BYTES:  # a whole head is checked below
            self.send_400_response(HEAD_TOO_LARGE)
        elif self.pipeline and not self._poll_timer:
            self._poll_for_hang_up()

    def on_headers_complete(self) -> None:
        self._unfinished_head_bytes = None
        size = head_bytes(self.parser.get_method().decode(), self.url, self.headers)
        self.scope["state"]["is_head_too_large"] = size > MAX_HEAD_BYTES  # the gate refuses it
        earlier = (*self._overtaken, self.cycle)
        self._overtaken = tuple(cycle for cycle in earlier if cycle and not cycle.response_complete)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._unfinished_head_bytes = 0
        super().on_message_complete()

    def connection_lost(self, error: Exception | None) -> None:
        """Tell every open request, since uvicorn tells only the last one that it read."""
        for cycle in self._overtaken:
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(error)

    def _poll_for_hang_up(self) -> None:
        """Look for a hang-up, which uvicorn misses: it doesn't read while requests are queued."""
        self._poll_timer = None
        if self.transport.is_closing() or not self.pipeline:
            return
        poller = select.poll()
        poller.register(self.transport.get_extra_info("socket").fileno(), select.POLLRDHUP)
        if poller.poll(0):
            self.transport.abort()
        else:
            self._poll_timer = self.loop.call_later(_HANG_UP_POLL_SECONDS, self._poll_for_hang_up)


def head_bytes(method: str, target: bytes, headers: list[tuple[bytes, bytes]]) -> int:
    request_line = len(method) + len(target) + len("  HTTP/1.1\r\n")
    return request_line + sum(len(name) + len(value) + len(": \r\n") for name, value in headers) + 2
