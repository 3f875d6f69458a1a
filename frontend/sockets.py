"""ZeroMQ sockets on the frontend's loop, used so that they neither block it nor starve it."""

import asyncio
from collections.abc import AsyncIterator

import zmq.asyncio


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
    while True:
        yield await socket.recv_multipart()
        await asyncio.sleep(0)  # receiving doesn't yield while messages are queued
