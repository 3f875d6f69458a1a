"""ZeroMQ sockets on the frontend's loop, used so that they neither block it nor starve it."""

import asyncio
import time
from collections.abc import AsyncIterator

import zmq.asyncio

_TURN_SECONDS = 0.02


def new_context(linger_ms: int = 0) -> zmq.asyncio.Context:
    """A connection keeps the linger that its socket had when it was bound. Set only on closing,
    it comes too late for a peer that has just died, and ending the context hangs for ever.
    """
    context = zmq.asyncio.Context()
    context.setsockopt(zmq.LINGER, linger_ms)
    return context


def send_now(socket: zmq.asyncio.Socket, *frames: bytes) -> None:
    """Raises `zmq.Again` rather than wait."""
    asyncio.ensure_future(socket.send_multipart(frames, zmq.NOBLOCK)).result()


async def receive_each(socket: zmq.asyncio.Socket) -> AsyncIterator[list[bytes]]:
    """Receiving doesn't yield to the loop while messages are queued, so this does now and then.

    Not after every message: on a busy loop they would come faster than its turns, and pile up.
    """
    turn_ends = 0.0
    while True:
        yield await socket.recv_multipart()
        if time.monotonic() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.monotonic() + _TURN_SECONDS
