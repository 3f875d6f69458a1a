"""One HTTP connection: its limits, and how it is handed to a daemon's successor."""

import asyncio
import os
import select
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from camshaft.frontend.service.lull import Lull

MAX_HEAD_BYTES = 1 << 16
HEAD_TOO_LARGE = f"The request line and headers are over the limit of {MAX_HEAD_BYTES} bytes."
MAX_PIPELINED = 64
_PIECE_BYTES = 1 << 12
_MAX_COPY_BYTES = 64 << 20
_HANG_UP_POLL_SECONDS = 0.1


class BoundedProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with limits that it lacks, and without missed disconnects.

    Before a restart it keeps a copy of each request's bytes, so that a successor can answer it.
    """

    _unfinished_head_bytes: int | None = 0  # None while a body is read
    _overtaken: tuple[RequestResponseCycle, ...] = ()  # unanswered requests before `self.cycle`
    _poll_timer: asyncio.TimerHandle | None = None
    _is_reading = False  # in the middle of a request
    _copy: bytearray | None = None  # all bytes since the connection was last idle
    _ticket: object = None  # stands for the latest request in the lull

    def __init__(self, *arguments: Any, inherited: bytes = b"", **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._lull: Lull = self.app_state["lull"]
        self._inherited = inherited

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        inherited, self._inherited = self._inherited, b""
        if inherited:
            self.data_received(inherited)

    def is_quiet(self) -> bool:
        """Whether another process could carry on from here."""
        is_held = self._copy is not None and self._ticket in self._lull.held
        return (self._is_idle() or is_held) and not self.transport.get_write_buffer_size()

    def hand_over(self) -> tuple[int, bytes]:
        descriptor = os.dup(self.transport.get_extra_info("socket").fileno())
        self.transport.abort()  # the client notices nothing, since the socket stays open
        return descriptor, bytes(self._copy or b"")

    def data_received(self, data: bytes) -> None:
        if self._lull.is_sought and self._copy is None and self._is_idle():
            self._copy = bytearray()
        if self._copy is not None:
            self._copy += data
        if self._lull.has_come:
            self._unset_keepalive_if_required()
            self.transport.pause_reading()
            return
        if len(self._copy or b"") > _MAX_COPY_BYTES:
            self._copy = None  # an upload, which this process will finish
        self._parse(data)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if not self._is_idle():  # pipelined
            self._copy = None
        self._is_reading = True
        self._ticket = ticket = object()

        async def admit(priority: int) -> None:
            await self._lull.admit(ticket, priority, can_be_held=self._copy is not None)

        self.scope["state"] |= {"ticket": ticket, "admit": admit}

    def on_response_complete(self) -> None:
        self._copy = None
        super().on_response_complete()

    def _is_idle(self) -> bool:
        return not self._is_reading and (not self.cycle or self.cycle.response_complete)

    def _parse(self, data: bytes) -> None:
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
        self._is_reading = False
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
