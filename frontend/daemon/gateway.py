"""The daemon's socket: takes clients' calls, and never lets one client hold up another."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

import msgspec
import zmq
import zmq.asyncio

from camshaft.errors import (
    CamshaftError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    sendable_text,
)
from camshaft.frontend.remote import protocol
from camshaft.frontend.service.lull import Lull
from camshaft.frontend.service.sockets import new_context, receive_each, send_now

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_BACKLOG_MESSAGES = 256  # for each client. Beyond it, each request's deltas merge into one
_RETRY_SECONDS = 0.02
_PING_SECONDS = 0.2
_LINGER_MS = 1000


class Aborted(CamshaftError):
    """The client gave the call up, or left, before its job had started."""


class CallState:
    """Passes an abort or a new priority on to a call, even if it comes before the call is ready."""

    def __init__(self, tenant: str, client_memory: dict[str, Any]) -> None:
        self.tenant = tenant
        self.client_memory = client_memory  # shared by a client's calls, while it has any open
        self.set_priority: Callable[[int], object] = self._remember_priority
        self.new_priority: int | None = None  # if it came before anybody listened
        self._aborted = False
        self._abort: Callable[[], object] | None = None

    def abort_with(self, abort: Callable[[], object]) -> None:
        self._abort = abort
        if self._aborted:
            abort()

    async def unless_aborted(self, work: Awaitable[Result]) -> Result:
        """Await `work`. If the client aborts, cancel it and raise `Aborted`."""
        deadline = asyncio.timeout(None)  # asyncio's safe way for a task to be cut short

        def expire() -> None:
            if not deadline.expired():
                deadline.reschedule(0)

        try:
            async with deadline:
                self.abort_with(expire)
                try:
                    return await work
                finally:
                    self._abort = None
        except TimeoutError:
            raise Aborted("The call was aborted.") from None

    def abort(self) -> None:
        self._aborted = True
        if self._abort:
            self._abort()

    def _remember_priority(self, priority: int) -> None:
        self.new_priority = priority


Handler = Callable[[protocol.Call, CallState], AsyncGenerator[protocol.ToClient, None]]


@dataclass
class _Client:
    """A connected client. It is forgotten whenever it has no open calls."""

    identity: bytes
    tenant: str = ""
    calls: dict[int, CallState] = field(default_factory=dict)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_gone: bool = False
    memory: dict[str, Any] = field(default_factory=dict)


class Gateway:
    def __init__(self, endpoint: str, handler: Handler, lull: Lull) -> None:
        self._lull = lull
        self._handler = handler
        self._clients: dict[bytes, _Client] = {}
        self._calls: set[asyncio.Task[None]] = set()
        self._has_calls = asyncio.Event()
        self._encode = msgspec.msgpack.Encoder().encode
        self._context = new_context(_LINGER_MS)
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)  # or it drops what it can't send
        self._socket.setsockopt(zmq.SNDHWM, _BACKLOG_MESSAGES)
        self._socket.setsockopt(zmq.MAXMSGSIZE, protocol.MAX_MESSAGE_BYTES)
        self._socket.setsockopt(zmq.BACKLOG, 1024)
        self._socket.bind(endpoint)
        self._tasks = asyncio.create_task(self._read()), asyncio.create_task(self._ping())

    def is_quiet(self) -> bool:
        """Whether no open call has begun. Clients send such calls again after a restart."""
        calls = (state for client in self._clients.values() for state in client.calls.values())
        return all(state in self._lull.held for state in calls)

    async def close(self, grace_seconds: float) -> None:
        """Give open calls a while to send their last replies, and then close the socket."""
        if self._calls and not self._lull.has_come:
            await asyncio.wait(self._calls, timeout=grace_seconds)
        for task in [*self._tasks, *self._calls]:
            task.cancel()
        self._context.destroy(linger=min(_LINGER_MS, int(1000 * grace_seconds)))

    async def _read(self) -> None:
        decoder = msgspec.msgpack.Decoder(protocol.ToDaemon)
        async for identity, *frames in receive_each(self._socket):
            if self._lull.has_come:
                return
            try:
                [frame] = frames
                self._dispatch(identity, decoder.decode(frame))
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                logger.warning("Dropped a client's message that could not be read: %.200r", error)
                self._refuse_unreadable(identity, frames, error)

    def _refuse_unreadable(self, identity: bytes, frames: list[bytes], error: Exception) -> None:
        """Answer a message that has at least a readable call number, since its sender waits."""
        with suppress(msgspec.DecodeError, ValueError, RecursionError, IndexError, zmq.ZMQError):
            call = msgspec.msgpack.decode(frames[0], type=_HasCall).call
            refusal = InvalidRequestError(f"The daemon can't read this request: {error}")
            send_now(self._socket, identity, self._encode(_failure(call, refusal)))

    def _dispatch(self, identity: bytes, message: protocol.ToDaemon) -> None:
        client = self._clients.get(identity) or _Client(identity)
        if isinstance(message, protocol.AbortCall):
            if state := client.calls.get(message.call):
                state.abort()
        elif isinstance(message, protocol.SetCallPriority):
            if state := client.calls.get(message.call):
                state.set_priority(message.priority)
        elif len(client.calls) >= 2 * protocol.MAX_OPEN_CALLS:
            return  # it doesn't even read its refusals
        elif message.call not in client.calls:
            is_refused = len(client.calls) >= protocol.MAX_OPEN_CALLS
            client.tenant = client.tenant or self._name_tenant(message)
            self._clients[identity] = client
            client.calls[message.call] = CallState(client.tenant, client.memory)
            task = asyncio.create_task(self._serve(client, message, is_refused))
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)
            self._has_calls.set()

    def _name_tenant(self, first_call: protocol.Call) -> str:
        """Make the client a tenant. Numbers are reused, so that metrics need only a few labels."""
        kind = "batch" if isinstance(first_call, protocol.AskApi) else "client"
        in_use = {client.tenant for client in self._clients.values()}
        return next(name for number in count(1) if (name := f"{kind}:{number}") not in in_use)

    async def _serve(self, client: _Client, message: protocol.Call, is_refused: bool) -> None:
        try:
            if is_refused:  # here, so that the refusal waits for room as any reply does
                raise OverloadedError(f"A client may have {protocol.MAX_OPEN_CALLS} requests open.")
            async with aclosing(self._handler(message, client.calls[message.call])) as replies:
                async for reply in replies:
                    await self._send(client, reply)
        except Exception as error:
            await self._send(client, _failure(message.call, error))
        finally:
            state = client.calls.pop(message.call)
            self._lull.forget(state)
            state.abort()
            if not client.calls:
                del self._clients[client.identity]

    async def _send(self, client: _Client, reply: protocol.ToClient) -> None:
        data = self._encode(reply)
        async with client.turn:  # so that just one call polls for room
            while not self._try_to_send(client, data):  # noqa: ASYNC110  (ZeroMQ has no event for it)
                await asyncio.sleep(_RETRY_SECONDS)

    def _try_to_send(self, client: _Client, data: bytes) -> bool:
        """Return False if the client's backlog is full. If the client is gone, abort its calls."""
        try:
            send_now(self._socket, client.identity, data)
        except zmq.Again:
            return False
        except zmq.ZMQError:
            if not client.is_gone:
                client.is_gone = True
                for state in client.calls.values():
                    state.abort()
        return True

    async def _ping(self) -> None:
        """Find clients that have gone.

        ZeroMQ tells us only when we send, and a queued request has nothing to send.
        """
        ping = self._encode(protocol.Ping(0))
        while await self._has_calls.wait():
            await asyncio.sleep(_PING_SECONDS)
            for client in self._clients.values():
                client.is_gone = False  # calls that were read after it left must be aborted too
                self._try_to_send(client, ping)
            if not self._clients:
                self._has_calls.clear()


class _HasCall(msgspec.Struct):
    call: int


def _failure(call: int, error: Exception) -> protocol.Failure:
    if not isinstance(error, CamshaftError):
        logger.error("A request failed because of a bug.", exc_info=error)
        error = GenerationError("The daemon failed on this request. Its log has the cause.")
    message = sendable_text(error)
    return protocol.Failure(
        call,
        type(error).__name__,
        message,
        getattr(error, "param", None),
        getattr(error, "retry_after", None),
    )
