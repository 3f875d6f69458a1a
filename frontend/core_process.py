"""One engine core process, and the socket to it."""

import asyncio
import contextlib
import os
import shutil
import tempfile
import traceback
from collections import deque
from collections.abc import Callable

import msgspec
import zmq
import zmq.asyncio

from camshaft.children import Child
from camshaft.errors import CamshaftError, EngineDeadError
from camshaft.frontend.sockets import receive_each, send_now
from camshaft.messages import (
    PROTOCOL_VERSION,
    Hello,
    Load,
    Outputs,
    Ready,
    ReportLoad,
    Shutdown,
    Start,
    ToCore,
    ToFrontend,
)

_LONGEST_TEMP_FOLDER = 70  # a socket's whole path must fit in 107 bytes
_SHUTDOWN_SECONDS = 2.0
_REPORT_SECONDS = 2.0


class CoreProcess:
    """Starts the process at once, so that it loads its code while the frontend reads files."""

    def __init__(
        self,
        workers: int,
        on_outputs: Callable[[Outputs], None],
        on_death: Callable[[CamshaftError], None],
    ) -> None:
        self._on_outputs, self._on_death = on_outputs, on_death
        self._loop = asyncio.get_running_loop()
        self._encoder = msgspec.msgpack.Encoder()
        self._news: asyncio.Queue[Hello | Ready | CamshaftError] = asyncio.Queue()
        self._load_reports: deque[asyncio.Future[Load]] = deque()

        fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER
        self._folder = tempfile.mkdtemp(prefix="camshaft-", dir=None if fits else "/tmp")
        endpoint = f"ipc://{self._folder}/core"
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.SNDHWM, 0)  # the core drains it, and bounds its own queue
        self._socket.bind(endpoint)

        self._child = Child("engine core", "camshaft.engine_core", f"{workers} {endpoint}")
        self._loop.add_reader(self._child.lifeline, self._notice_death)
        self._reader = self._loop.create_task(self._read())

    async def load_model(self, start: Start) -> Ready:
        hello = await self._next_news()
        if not isinstance(hello, Hello) or hello.protocol_version != PROTOCOL_VERSION:
            raise EngineDeadError("Camshaft was upgraded while this program ran. Start it again.")
        self.send(start)
        ready = await self._next_news()
        assert isinstance(ready, Ready)
        return ready

    async def measure_load(self) -> Load:
        """Empty if the core doesn't answer."""
        if not self._socket.closed:
            report = asyncio.Future[Load]()
            self._load_reports.append(report)
            self.send(ReportLoad())
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(asyncio.shield(report), _REPORT_SECONDS)
        return Load()

    def send(self, message: ToCore) -> None:
        """Never waits. If the core is gone the message is lost, and `on_death` will say so."""
        with contextlib.suppress(zmq.ZMQError):
            send_now(self._socket, self._encoder.encode(message))

    def stop(self) -> None:
        if self._socket.closed:
            return
        self._loop.remove_reader(self._child.lifeline)
        self.send(Shutdown())
        self._child.stop(_SHUTDOWN_SECONDS)
        self._reader.cancel()
        self._context.destroy(linger=0)
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _next_news(self) -> Hello | Ready:
        news = await self._news.get()
        if isinstance(news, CamshaftError):
            raise news
        return news

    async def _read(self) -> None:
        decoder = msgspec.msgpack.Decoder(ToFrontend)
        try:
            async for frames in receive_each(self._socket):
                message = decoder.decode(frames[0])
                if isinstance(message, Outputs):
                    self._on_outputs(message)
                elif isinstance(message, Load):
                    self._load_reports.popleft().set_result(message)
                else:
                    # Connected: from here on, not even SIGKILL leaves a file behind.
                    shutil.rmtree(self._folder, ignore_errors=True)
                    self._news.put_nowait(message)
        except Exception:  # a bug, but callers must not wait for ever
            self._die(EngineDeadError(f"The frontend crashed:\n{traceback.format_exc()}"))

    def _notice_death(self) -> None:
        self._die(self._child.cause_of_death())

    def _die(self, cause: CamshaftError) -> None:
        self.stop()
        self._news.put_nowait(cause)
        self._on_death(cause)
