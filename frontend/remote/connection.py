"""A client's socket to a daemon.

It follows the daemon through `camshaft restart`, if that changes no answer. Otherwise it never
reconnects, so nothing stale can reach another daemon.
"""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, count
from typing import Any, Self, TypeVar

import msgspec
import zmq
import zmq.asyncio

from camshaft.errors import (
    CamshaftError,
    DaemonError,
    EngineDeadError,
    InvalidRequestError,
    OverloadedError,
    rebuild_error,
)
from camshaft.frontend.remote import protocol
from camshaft.frontend.remote.runtime import Record, RuntimeFiles
from camshaft.frontend.service.sockets import new_context, receive_each, send_now
from camshaft.protocol.messages import PROTOCOL_VERSION

Reply = TypeVar("Reply", bound=protocol.Numbered)
Listener = Callable[[protocol.Numbered | CamshaftError], None]

_HEARTBEAT_MS = 5_000
_SILENCE_MS = 30_000  # after this, a daemon that is frozen counts as dead


class Connection:
    def __init__(self, files: RuntimeFiles, record: Record) -> None:
        self._files = files  # the endpoint is valid only while this lives
        self._pid = files.holder()
        self._record = record
        self._failure: EngineDeadError | None = None
        self._calls = count(1)
        self._listeners: dict[int, Listener] = {}
        self._unanswered: dict[int, list[bytes]] = {}  # what was sent for calls with no reply yet
        self._connect()

    def _connect(self) -> None:
        self._context = new_context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.RECONNECT_IVL, -1)
        self._socket.setsockopt(zmq.SNDHWM, 0)
        self._socket.setsockopt(zmq.HEARTBEAT_IVL, _HEARTBEAT_MS)
        self._socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, _SILENCE_MS)
        monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._socket.connect(self._files.endpoint)
        self._tasks = asyncio.create_task(self._read()), asyncio.create_task(self._watch(monitor))

    @classmethod
    async def open(cls, files: RuntimeFiles) -> Self:
        if not (record := await _wait_for_record(files)):
            raise files.not_running()
        if record.protocol_version != PROTOCOL_VERSION:
            raise DaemonError(
                f"The daemon runs Camshaft {record.version}, which speaks protocol "
                f"{record.protocol_version}, but this program speaks {PROTOCOL_VERSION}. Stop the "
                "daemon, and start it from the same installation."
            )
        return cls(files, record)

    def begin(self, kind: Callable[..., protocol.Call], *fields: Any, listener: Listener) -> int:
        """Start a call. Its replies and errors go to `listener` until `end`."""
        if self._failure:
            raise type(self._failure)(*self._failure.args)
        call = next(self._calls)
        self._unanswered[call] = [self.send(kind(call, *fields))]
        self._listeners[call] = listener
        return call

    def end(self, call: int) -> None:
        self._listeners.pop(call, None)
        self._unanswered.pop(call, None)

    async def ask(
        self, kind: Callable[..., protocol.Call], *fields: Any, answer: type[Reply]
    ) -> Reply:
        """Make a call that has one reply."""
        replies: asyncio.Queue[protocol.Numbered | CamshaftError] = asyncio.Queue()
        call = self.begin(kind, *fields, listener=replies.put_nowait)
        try:
            reply = await replies.get()
        except asyncio.CancelledError:
            self.send(protocol.AbortCall(call))
            raise
        finally:
            self.end(call)
        if isinstance(reply, CamshaftError):
            raise reply
        assert isinstance(reply, answer)
        return reply

    def send(self, message: protocol.ToDaemon) -> bytes:
        try:
            data = msgspec.msgpack.encode(message, enc_hook=_as_plain_data)
        except (TypeError, OverflowError, UnicodeEncodeError, RecursionError) as error:
            raise InvalidRequestError(f"The request can't be sent to the daemon: {error}") from None
        if len(data) > protocol.MAX_MESSAGE_BYTES:  # the daemon would hang up without a word
            limit = protocol.MAX_MESSAGE_BYTES
            raise InvalidRequestError(f"The request takes {len(data)} bytes; the limit is {limit}.")
        if message.call in self._unanswered:
            self._unanswered[message.call].append(data)
        self._send_encoded(data)
        return data

    def _send_encoded(self, data: bytes) -> None:
        with contextlib.suppress(zmq.ZMQError):  # the daemon is gone, which `_watch` will see
            send_now(self._socket, data)

    def close(self, cause: EngineDeadError | None = None) -> None:
        if self._failure:
            return
        self._failure = cause or EngineDeadError("The connection is closed. Connect again.")
        for task in self._tasks:
            task.cancel()
        self._context.destroy(linger=0)
        for listener in list(self._listeners.values()):
            listener(type(self._failure)(*self._failure.args))

    async def _read(self) -> None:
        decoder = msgspec.msgpack.Decoder(protocol.ToClient)
        try:
            async for frames in receive_each(self._socket):
                reply = decoder.decode(frames[0])
                listener = self._listeners.get(reply.call)
                self._unanswered.pop(reply.call, None)
                if listener and isinstance(reply, protocol.Failure):
                    error = rebuild_error(reply.error_class, reply.message, reply.param)
                    if isinstance(error, OverloadedError) and reply.retry_after:
                        error.retry_after = reply.retry_after
                    listener(error)
                elif listener:
                    listener(reply)
        except msgspec.DecodeError as error:
            self.close(DaemonError(f"The daemon sent a reply that can't be read: {error}"))

    async def _watch(self, monitor: zmq.asyncio.Socket) -> None:
        await monitor.recv_multipart()
        while await self._socket.poll(0):  # noqa: ASYNC110  (lets `_read` take the last replies)
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        before = self._record
        now = await _wait_for_record(self._files)
        if not now or now.run == before.run or self._files.holder() != self._pid:
            problem = "has gone away. See `camshaft logs`, and connect again once it runs."
        elif (now.protocol_version, now.answers) != (before.protocol_version, before.answers):
            problem = "has restarted with another model, version or settings. Connect again."
        elif self._listeners.keys() - self._unanswered.keys():
            problem = "has restarted in the middle of a reply. Connect again."
        else:
            self._record = now
            self._tasks[0].cancel()
            self._context.destroy(linger=0)
            self._connect()
            for data in chain.from_iterable(self._unanswered.values()):
                self._send_encoded(data)
            return
        self.close(DaemonError(f"The daemon {self._files.name!r} {problem}"))


async def _wait_for_record(files: RuntimeFiles) -> Record | None:
    """A daemon that has only just taken the lock, or that is restarting, has none for a while."""
    while files.holder() is not None:
        if record := files.record():
            return record
        await asyncio.sleep(0.02)
    return None


def _as_plain_data(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return str(value) if isinstance(value, str) else list(value)
    if type(value).__module__.startswith("PIL."):
        from camshaft.frontend.images.decoding import to_png

        return to_png(value)
    raise TypeError(f"it holds a {type(value).__name__}, which is not plain data.")
