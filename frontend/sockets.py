"""ZeroMQ sockets on the frontend's loop, used so that they neither block it nor starve it."""

import asyncio
from collections.abc import AsyncIterator

import zmq.asyncio


def send_now(socket: zmq.asyncio.Socket, *frames: bytes) -> None:
    """Raises `zmq.Again` rather than wait."""
    asyncio.ensure_future(socket.send_multipart(frames, zmq.NOBLOCK)).result()


async def receive_each(socket: zmq.asyncio.Socket) -> AsyncIterator[list[bytes]]:
    while True:
        yield await socket.recv_multipart()
        await asyncio.sleep(0)  # receiving doesn't yield while messages are queued
