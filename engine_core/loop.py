"""The busy loop: drain the input, commit results, dispatch steps, reply, and sleep when idle."""

import logging
import math
import os
import signal
import time
from collections.abc import Iterator, Sequence

import msgspec
import zmq

from camshaft.engine_core.engine import Engine
from camshaft.engine_core.executor import Executor
from camshaft.protocol.messages import (
    FRONTEND_KEY_VARIABLE,
    PROTOCOL_VERSION,
    Hello,
    Shutdown,
    ToCore,
)

logger = logging.getLogger(__name__)

_MESSAGES_PER_TURN = 1024  # so that a flood of requests can't keep the workers waiting
_decoder = msgspec.msgpack.Decoder(ToCore)


def serve(endpoint: str, executor: Executor) -> None:
    try:
        frontend = zmq.Context().socket(zmq.DEALER)
        frontend.setsockopt(zmq.SNDHWM, 0)  # the engine bounds what is unread
        frontend.setsockopt(zmq.RECONNECT_IVL, 10)  # ms. It may have started us before it listens
        if endpoint.startswith("tcp:"):
            frontend.curve_serverkey = os.environ[FRONTEND_KEY_VARIABLE].encode()
            frontend.curve_publickey, frontend.curve_secretkey = zmq.curve_keypair()
            frontend.ipv6 = "[" in endpoint
            # A broken connection loses messages. Going on over a new one would skip tokens.
            frontend.setsockopt(zmq.RECONNECT_IVL, -1)
        frontend.connect(endpoint)
        _run(frontend, executor)
    finally:
        executor.stop()


def _run(frontend: zmq.Socket[bytes], executor: Executor) -> None:
    engine = Engine(executor)
    encode = msgspec.msgpack.Encoder().encode
    frontend.send(encode(Hello(PROTOCOL_VERSION)))
    while True:
        readable = _wait([frontend, *executor.descriptors()], engine.spin_seconds, engine.wake_at)
        for request in _drain(frontend) if frontend in readable else ():
            if isinstance(request, Shutdown):
                return
            engine.on_frontend_message(request)
        for result in executor.receive():
            engine.on_worker_message(result)
        engine.on_transferred(executor.receive_transferred(readable))
        if cause := executor.find_death(readable):
            executor.stop()
            for reply in [*engine.take_replies(), engine.worker_lost(cause)]:
                frontend.send(encode(reply))
            signal.pause()  # the frontend ends this process once it has read that
        engine.dispatch()  # before replying: the workers are idle until then
        for reply in engine.take_replies():
            frontend.send(encode(reply))


def _wait(
    sources: list[zmq.Socket[bytes] | int], spin_seconds: float, wake_at: float | None
) -> set[object]:
    watched = [(source, zmq.POLLIN) for source in sources]
    spin_until = time.monotonic() + spin_seconds
    events: Sequence[tuple[object, int]] = []
    while not events and time.monotonic() < spin_until:
        events = zmq.zmq_poll(watched, 0)
    if not events:
        timeout = -1 if wake_at is None else max(math.ceil(1000 * (wake_at - time.monotonic())), 0)
        events = zmq.zmq_poll(watched, timeout)
    return {source for source, _ in events}


def _drain(frontend: zmq.Socket[bytes]) -> Iterator[ToCore]:
    for _ in range(_MESSAGES_PER_TURN):
        try:
            yield _decoder.decode(frontend.recv(zmq.NOBLOCK))
        except zmq.Again:
            return
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            logger.warning("Dropped a message that could not be read: %r", error)
