"""One engine core process, and the socket to it."""

import asyncio
import contextlib
import shutil
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count

import msgspec
import zmq
import zmq.asyncio

from camshaft.errors import CamshaftError, EngineDeadError, rebuild_error
from camshaft.frontend.engine.recovery.early_start import take_or_start
from camshaft.frontend.service.sockets import new_context, receive_each, send_now
from camshaft.protocol.messages import (
    PROTOCOL_VERSION,
    AddRequest,
    CompileGrammar,
    Grammar,
    GrammarCompiled,
    Hello,
    Load,
    Outputs,
    Paused,
    Pooling,
    Ready,
    Receipt,
    ReportLoad,
    Sampling,
    SetEos,
    Shutdown,
    Start,
    ToCore,
    ToFrontend,
    WorkerLost,
)

_SHUTDOWN_SECONDS = 2.0
REPORT_SECONDS = 2.0


class CoreProcess:
    """Starts the process at once, so that it loads its code while the frontend reads files.

    A subclass runs it on another machine, by overriding `_launch` and the two methods after it.
    """

    node: str | None = None  # the address of that machine
    pid = 0

    def __init__(
        self, workers: int, on_outputs: Callable[[Outputs], None], on_paused: Callable[[], None]
    ) -> None:
        # Why the engine died, and the ids of the requests that were being computed just then
        self.death = asyncio.Future[tuple[CamshaftError, list[int]]]()
        self._on_outputs = on_outputs
        self._on_paused = on_paused
        self._forward_outputs = True
        self._loop = asyncio.get_running_loop()
        self._encoder = msgspec.msgpack.Encoder()
        self._replies: asyncio.Queue[ToFrontend | CamshaftError] = asyncio.Queue()
        self._load_reports: deque[asyncio.Future[Load]] = deque()
        self._compiling: dict[int, tuple[Grammar, asyncio.Future[GrammarCompiled | None]]] = {}
        self._grammar_ids = count()
        self._has_connected = False
        self._has_begun_loading = False

        self._context = new_context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.SNDHWM, 0)  # the core drains it, and bounds its own queue
        self._launch(workers)
        self._reader = self._loop.create_task(self._read())

    async def begin_loading(self, start: Start) -> None:
        """Send `start`. Its EOS tokens may still change, until `load_model` is called."""
        hello = await self._next_reply()
        if not isinstance(hello, Hello) or hello.protocol_version != PROTOCOL_VERSION:
            raise EngineDeadError("Camshaft was upgraded while this program ran. Start it again.")
        self.send(start)
        self._has_begun_loading = True

    async def load_model(self, start: Start) -> Ready:
        began_early = self._has_begun_loading
        if not began_early:
            await self.begin_loading(start)
        ready = await self._next_reply()
        assert isinstance(ready, Ready)
        if began_early:
            self.send(SetEos(start.eos_token_ids))
        return ready

    async def run_probe(self, start: Start) -> None:
        """Run the smallest request that the model takes, and wait for its answer."""
        task = Pooling() if start.model.shape.pooler else Sampling(max_tokens=1)
        self._forward_outputs = False
        self.send(AddRequest(id=-1, token_ids=[0], task=task))
        await self._next_reply()
        self._forward_outputs = True

    async def compile_grammar(self, grammar: Grammar, priority: int) -> GrammarCompiled | None:
        """Have the worker compile a grammar. Return None if the engine stops first."""
        if self._socket.closed:
            return None
        answer: asyncio.Future[GrammarCompiled | None] = self._loop.create_future()
        id = next(self._grammar_ids)
        self._compiling[id] = grammar, answer
        self.send(CompileGrammar(id, grammar, priority))
        return await asyncio.shield(answer)

    def unanswered_grammars(self) -> list[Grammar]:
        return [grammar for grammar, _ in self._compiling.values()]

    async def measure_load(self, seconds: float = REPORT_SECONDS) -> Load | None:
        """Ask the core for its load. Return None if it doesn't answer within `seconds`."""
        if not self._socket.closed:
            report = asyncio.Future[Load]()
            self._load_reports.append(report)
            self.send(ReportLoad())
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(asyncio.shield(report), seconds)
        return None

    def send(self, message: ToCore) -> None:
        """Send without waiting. If the core is gone the message is lost, and `death` says so."""
        with contextlib.suppress(zmq.ZMQError):
            send_now(self._socket, self._encoder.encode(message))

    async def shut_down(self) -> None:
        """Like `stop`, without blocking the loop while the workers give back their memory."""
        self._forward_outputs = False
        try:
            if self._has_connected and not self._socket.closed:
                self.send(Shutdown())
                await asyncio.wait([self.death], timeout=_SHUTDOWN_SECONDS)
        finally:
            self.stop(grace_seconds=0)

    def stop(self, grace_seconds: float = _SHUTDOWN_SECONDS) -> None:
        if self._socket.closed:
            return
        self.send(Shutdown())
        # Until it has said hello it can't hear the shutdown, so waiting would be in vain.
        self._end_process(grace_seconds if self._has_connected else 0)
        self._reader.cancel()
        for _, answer in self._compiling.values():
            answer.set_result(None)
        self._context.destroy(linger=0)
        self._remove_socket_file()

    def kill(self, cause: CamshaftError, in_flight: Sequence[int] = ()) -> None:
        self.stop(grace_seconds=0)
        self._replies.put_nowait(cause)
        if not self.death.done():
            self.death.set_result((cause, list(in_flight)))

    async def _next_reply(self) -> ToFrontend:
        reply = await self._replies.get()
        if isinstance(reply, CamshaftError):
            raise reply
        return reply

    async def _read(self) -> None:
        decoder = msgspec.msgpack.Decoder(ToFrontend)
        try:
            async for frames in receive_each(self._socket):
                message = decoder.decode(frames[0])
                if isinstance(message, Outputs) and self._forward_outputs:
                    self._on_outputs(message)
                elif isinstance(message, Receipt):
                    self.send(message)
                elif isinstance(message, Paused):
                    self._on_paused()
                elif isinstance(message, WorkerLost):
                    self.kill(rebuild_error(message.error_class, message.cause), message.in_flight)
                    return
                elif isinstance(message, GrammarCompiled):
                    self._compiling.pop(message.id)[1].set_result(message)
                elif isinstance(message, Load):
                    self._load_reports.popleft().set_result(message)
                else:
                    # The core has connected, so the socket's file can go. From here on, not even
                    # SIGKILL leaves anything behind.
                    self._remove_socket_file()
                    self._has_connected = True
                    self._replies.put_nowait(message)
        except Exception:  # a bug, but callers must not wait for ever
            self.kill(EngineDeadError(f"The frontend crashed:\n{traceback.format_exc()}"))

    def _launch(self, workers: int) -> None:
        """Bind the socket, start the process, and see to it that its death calls `kill`."""
        self._child, self._folder, endpoint = take_or_start(workers)
        self._socket.bind(endpoint)
        self.pid = self._child.pid
        self._loop.add_reader(self._child.lifeline, lambda: self.kill(self._child.cause_of_death()))

    def _end_process(self, grace_seconds: float) -> None:
        self._loop.remove_reader(self._child.lifeline)
        self._child.stop(grace_seconds)

    def _remove_socket_file(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


NewCore = Callable[[int, Callable[[Outputs], None], Callable[[], None]], CoreProcess]
