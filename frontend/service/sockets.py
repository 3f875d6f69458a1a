"""ZeroMQ sockets on the frontend's loop, used so that they neither block it nor starve it."""

import asyncio
import time
from collections.abc import AsyncIterator

import zmq.asyncio

_TURN_SECONDS = 0.02


def new_context(linger_ms: int = 0) -> zmq.asyncio.Context:
    """A context whose sockets have their linger set from the start.

    A connection keeps the linger that its socket had when it was bound. If that is set only on
    closing, destroying the context can wait for ever on a peer that has just died.
    """
    context = zmq.asyncio.Context()
    context.setsockopt(zmq.LINGER, linger_ms)
    return context


def send_now(socket: zmq.asyncio.Socket, *frames: bytes) -> None:
    """Raises `zmq.Again` rather than wait."""
    asyncio.ensure_future(socket.send_multipart(frames, zmq.NOBLOCK)).result()


async def receive_each(socket: zmq.asyncio.Socket) -> AsyncIterator[list[bytes]]:
    """Yield each message, and let the event loop's other tasks run now and then.

    pyzmq's `recv` never suspends while messages are queued, which would starve those tasks. But
    suspending after every message would let messages pile up whenever the loop is busy.
    """
    turn_ends = 0.0
    while True:
        yield await socket.recv_multipart()
        if time.monotonic() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.monotonic() + _TURN_SECONDS
