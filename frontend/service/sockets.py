"""ZeroMQ sockets on the frontend's loop, used so that they neither block it nor starve it."""

import asyncio
import time
from collections.abc import AsyncIterator

import zmq.asyncio

_SECONDS_BETWEEN_YIELDS = 0.02


def new_context(linger_ms: int = 0) -> zmq.asyncio.Context:
    """Make a context whose sockets have their linger set from the start.

    A connection keeps the linger that its socket had when it was bound. If that is set only on
    closing, destroying the context can wait for ever on a peer that has just died.
    """
    context = zmq.asyncio.Context()
    context.setsockopt(zmq.LINGER, linger_ms)
    return context


def send_now(socket: zmq.asyncio.Socket, *frames: bytes) -> None:
    """Send without waiting. Raise `zmq.Again` if the socket has no room."""
    asyncio.ensure_future(socket.send_multipart(frames, zmq.NOBLOCK)).result()


async def receive_each(socket: zmq.asyncio.Socket) -> AsyncIterator[list[bytes]]:
    """Yield each message, and let the event loop's other tasks run now and then.

    pyzmq's `recv` never suspends while messages are queued, which would starve those tasks. But
    suspending after every message would let messages pile up whenever the loop is busy.
    """
    next_yield = 0.0
    while True:
        yield await socket.recv_multipart()
        if time.monotonic() > next_yield:
            await asyncio.sleep(0)
            next_yield = time.monotonic() + _SECONDS_BETWEEN_YIELDS
