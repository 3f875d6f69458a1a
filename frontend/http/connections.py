"""uvicorn's HTTP protocol, with limits that it lacks, and without missed disconnects."""

import asyncio
import select

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_HEAD_BYTES = 1 << 16
HEAD_TOO_LARGE = f"The request line and headers are over the limit of {MAX_HEAD_BYTES} bytes."
MAX_PIPELINED = 64
_PIECE_BYTES = 1 << 12
_HANG_UP_POLL_SECONDS = 0.1


def head_bytes(method: str, target: bytes, headers: list[tuple[bytes, bytes]]) -> int:
    request_line = len(method) + len(target) + len("  HTTP/1.1\r\n")
    return request_line + sum(len(name) + len(value) + len(": \r\n") for name, value in headers) + 2


class BoundedProtocol(HttpToolsProtocol):
    _unfinished_head_bytes: int | None = 0  # None while a body is read
    _overtaken: tuple[RequestResponseCycle, ...] = ()  # unanswered requests before `self.cycle`
    _poll_timer: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        """httptools buffers a head of any size, so it is fed in pieces and watched."""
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
        """uvicorn tells only the last request that it read, which may not be the running one."""
        for cycle in self._overtaken:
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(error)

    def _poll_for_hang_up(self) -> None:
        """While a pipelined request waits, uvicorn doesn't read, and can't see a hang-up."""
        self._poll_timer = None
        if self.transport.is_closing() or not self.pipeline:
            return
        poller = select.poll()
        poller.register(self.transport.get_extra_info("socket").fileno(), select.POLLRDHUP)
        if poller.poll(0):
            self.transport.abort()
        else:
            self._poll_timer = self.loop.call_later(_HANG_UP_POLL_SECONDS, self._poll_for_hang_up)
