"""Sends results and errors, and notices a client that has gone."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from camshaft.frontend.apis.bodies import encode
from camshaft.frontend.apis.dialects import describe_error
from camshaft.frontend.apis.neutral.generation import Framing
from camshaft.frontend.apis.running_request import RunningRequest

# The first heartbeat waits a little. Sending it commits us to status 200, and until then
# a refusal can still be a 503, which clients know to retry.
_FIRST_HEARTBEAT_SECONDS = 1.0
HEARTBEAT_SECONDS = 10.0

Result = TypeVar("Result")


def json_response(body: object) -> Response:
    data = body if isinstance(body, bytes) else encode(body)  # bytes are JSON already
    return Response(data, media_type="application/json")


def json_route(methods: str, path: str, answer: Callable[[Request], Awaitable[object]]) -> Route:
    """Make a route that sends what `answer` returns as JSON. `methods` is such as "GET DELETE"."""

    async def endpoint(request: Request) -> Response:
        return json_response(await answer(request))

    return Route(path, endpoint, methods=methods.split())


def error_response(error: Exception, scope: Scope) -> Response:
    status, body = describe_error(error, scope["path"])
    scope["refusal"] = status, error  # for the log: see `build_http_app`
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if status == 503:
        headers["Retry-After"] = str(getattr(error, "retry_after", 1))
    return Response(encode(body), status, headers, "application/json")


async def unless_disconnected(receive: Receive, work: Awaitable[Result]) -> Result:
    """Await `work`, and cancel it if the client leaves. The body must have been read already."""

    async def cancel_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:  # the library's way to cancel one's own task
            watcher = asyncio.create_task(cancel_on_disconnect())
            try:
                return await work
            finally:
                watcher.cancel()
    except TimeoutError:
        raise ClientDisconnect from None


def _start_of_stream(framing: Framing) -> Message:
    kind = b"application/x-ndjson" if framing == "lines" else b"text/event-stream; charset=utf-8"
    headers = [
        (b"content-type", kind),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),
    ]
    return {"type": "http.response.start", "status": 200, "headers": headers}


class EventStream(Response):
    """Sends events until they end, or the client leaves."""

    def __init__(self, events: AsyncIterator[bytes], framing: Framing = "events") -> None:
        self._events = events
        self._framing = framing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def stream() -> None:
            await send(_start_of_stream(self._framing))
            async for data in self._events:
                await send({"type": "http.response.body", "body": data, "more_body": True})
            await send({"type": "http.response.body"})

        with contextlib.suppress(ClientDisconnect):
            await unless_disconnected(receive, stream())


class GenerationResponse(Response):
    """Sends a running request's reply, whole or streamed, and aborts it if the client leaves."""

    def __init__(self, running: RunningRequest) -> None:
        self._running = running
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._running.reply.is_streamed:
                await unless_disconnected(receive, self._stream(send))
            else:
                body = await unless_disconnected(receive, self._running.whole())
                await json_response(body)(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            if self._started:  # no usual ending follows, so no client takes this for one
                await self._send(send, self._running.failure_events(error), more=False)
            else:
                await error_response(error, scope)(scope, receive, send)
        finally:
            self._running.abort()

    async def _stream(self, send: Send) -> None:
        self._timer = asyncio.get_running_loop().call_later(_FIRST_HEARTBEAT_SECONDS, self._beat)
        try:
            async for events in self._running.events():
                await self._send(send, events)
        finally:
            self._timer.cancel()
        await self._send(send, self._running.reply.end_of_stream, more=False)

    def _beat(self) -> None:
        """Send a heartbeat, so that clients and proxies don't give up on a request that waits."""
        self._timer = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat)
        self._running.request_heartbeat()

    async def _send(self, send: Send, data: bytes, more: bool = True) -> None:
        if not self._started:
            self._started = True
            await send(_start_of_stream(self._running.reply.framing))
        await send({"type": "http.response.body", "body": data, "more_body": more})
