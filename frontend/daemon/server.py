"""The daemon's life: claim the name, load the model, serve, and then drain or hand over."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import time
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvloop

from camshaft import __version__
from camshaft.errors import CamshaftError, ConfigError, EngineDeadError
from camshaft.frontend.apis.api import Api
from camshaft.frontend.apis.keys import read_keys
from camshaft.frontend.daemon.calls import Calls
from camshaft.frontend.daemon.gateway import Gateway
from camshaft.frontend.daemon.handover import Greeting, Handover, Order, Program
from camshaft.frontend.daemon.ray_cluster import replicas_on_ray
from camshaft.frontend.daemon.restarts import Restarts
from camshaft.frontend.daemon.settings import DaemonSettings
from camshaft.frontend.engine.engines import Engines
from camshaft.frontend.engine.live_requests import request_logger
from camshaft.frontend.http.addresses import is_loopback
from camshaft.frontend.http.routes import build_http_app
from camshaft.frontend.http.server import HttpServer, listen, url_of
from camshaft.frontend.remote.runtime import Record, RuntimeFiles
from camshaft.frontend.service.lull import Lull
from camshaft.frontend.service.status import Status
from camshaft.frontend.storage import Storage
from camshaft.protocol.messages import PROTOCOL_VERSION
from camshaft.system.machine import state_folder

logger = logging.getLogger(__name__)

_LAST_REPLIES_SECONDS = 2.0
# While a thread does slow work, the loop waits this long for the GIL after each system call.
_GIL_TURN_SECONDS = 0.0005


class Daemon:
    """One daemon, whose `files` must be claimed already. A successor has an `inheritance`."""

    def __init__(
        self, settings: DaemonSettings, files: RuntimeFiles, inheritance: Handover | None = None
    ) -> None:
        self._inheritance = inheritance
        self._handover: Handover | None = None  # for its own successor
        self._lull = Lull()
        self._settings = settings
        self._files = files
        self._state = "loading"
        self._started = time.monotonic()
        self._url: str | None = None
        self._stop = asyncio.Event()  # the first signal: drain, and then exit
        self._hurry = asyncio.Event()  # the second: exit at once
        self._hangup = asyncio.Event()

    def run(self, on_ready: Callable[[], None] = lambda: None) -> None:
        environment = dict(os.environ)  # before Ray changes it
        try:
            self._run_with_engines(on_ready)
        except Exception as error:
            if self._inheritance and self._state == "loading":
                logger.error("The restart has failed. %s", error)
                self._inheritance.fall_back(error, environment)
            raise
        else:
            if self._handover and not self._stop.is_set():
                self._handover.execute(environment)
        finally:
            self._files.release()

    def _run_with_engines(self, on_ready: Callable[[], None]) -> None:
        settings = self._settings
        with contextlib.ExitStack() as stack:
            replicas = None
            if (size := settings.data_parallel_size) > 1:
                replicas = stack.enter_context(replicas_on_ray(settings.engine, size))
            names = settings.served_model_names
            self._engines = Engines(settings.engine, names, settings.hosting, replicas)
            self._model_name = ", ".join(model.name for model in self._engines.models)
            uvloop.run(self._run_with_storage(on_ready))

    async def _run_with_storage(self, on_ready: Callable[[], None]) -> None:
        settings = self._settings
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._hangup.set)
        self._storage = Storage(
            _state_path(settings), settings.max_file_bytes, settings.max_state_bytes
        )
        try:
            await self._storage.recover()
            await self._storage.set_keys(settings.api_keys)
            rereading = asyncio.create_task(self._reread_keys_on_hangup())
            await self._run(on_ready)
            rereading.cancel()
        finally:
            await self._storage.close()

    async def _run(self, on_ready: Callable[[], None]) -> None:
        settings = self._settings
        request_logger.disabled = not settings.log_requests
        inheritance = self._inheritance
        listener = self._listener = self._open_listener()
        self._url = url_of(listener) if listener else None
        http = HttpServer(settings.uvicorn_log_level, self._lull)
        # A successor leaves connections in the listener's queue until it knows that it will live.
        await http.start(listener.dup() if listener and not inheritance else None)
        calls = Calls(self._measure_status, self._storage.batches, self._lull)
        gateway = Gateway(self._files.endpoint, calls.handle, self._lull)
        record = Record(PROTOCOL_VERSION, __version__, self._model_name, settings.shutdown_timeout)
        record.run = uuid.uuid4().hex
        record.answers = settings.digest_answers()
        if not inheritance:
            self._files.publish(record)

        loading = asyncio.create_task(self._engines.start())
        await _until_first(asyncio.shield(loading), self._stop.wait())
        if not loading.done() or loading.exception():
            loading.cancel()
            await asyncio.gather(http.stop(_LAST_REPLIES_SECONDS), gateway.close(grace_seconds=0))
            try:
                with contextlib.suppress(asyncio.CancelledError):
                    await loading
            finally:
                await self._engines.close()
            return

        lone = self._engines.lone_engine  # the daemon ends if that gives up
        api = Api(self._engines, settings.service_tiers, self._storage.responses)
        calls.api.set_result(api)
        app = build_http_app(
            api,
            settings.max_body_bytes,
            settings.api_keys,
            settings.allowed_origins,
            self._storage,
            settings.allow_runtime_lora_updating,
        )
        await self._add_inherited_adapters()
        await self._storage.start(api)
        http.serve(app)
        greeting = Greeting(settings.words, settings.address)
        restarts = Restarts(greeting, self._lull, lambda: http.is_quiet() and gateway.is_quiet())
        try:
            await restarts.listen(self._files.restart_socket)
            self._announce()
            if inheritance:
                self._files.publish(record)
                await http.start(listener.dup() if listener else None)
                await http.take_over(inheritance.connections)
                inheritance.report_success()
            on_ready()
            gave_up = lone.gave_up if lone else asyncio.Event()
            await _until_first(self._stop.wait(), gave_up.wait(), asyncio.shield(restarts.due))
            restarts.close()
            if not restarts.due.cancelled():
                await self._hand_over(*restarts.due.result(), http)
            elif not gave_up.is_set():
                await self._drain()
        finally:
            crash = lone.failure if lone and lone.gave_up.is_set() else None
            await self._engines.close()
            if listener and not self._handover and self._state != "loading":
                listener.close()
            grace = 0 if self._hurry.is_set() else _LAST_REPLIES_SECONDS
            await asyncio.gather(http.stop(grace), gateway.close(grace))
        if crash:
            raise EngineDeadError(*crash.args)
        if not self._handover:
            logger.info("Stopped.")

    def _open_listener(self) -> socket.socket | None:
        if not self._inheritance:
            settings = self._settings
            return listen(settings.host, settings.port) if settings.http else None
        inherited = self._inheritance.listener
        return None if inherited is None else socket.socket(fileno=inherited)

    async def _add_inherited_adapters(self) -> None:
        adapters = self._inheritance.adapters if self._inheritance else {}
        for name, (source, base) in adapters.items():
            try:
                await self._engines.add_adapter(name, source, base)
            except CamshaftError as error:
                logger.warning("The adapter %r is no longer served. %s", name, error)

    async def _hand_over(self, order: Order, command: int, http: HttpServer) -> None:
        self._files.retract()
        self._handover = Handover(
            order.program,
            fallback=Program.this_one(self._settings.words),
            is_detached=self._settings.is_detached,
            lock=self._files.lock_fd,
            command=command,
            listener=self._listener.fileno() if self._listener else None,
            connections=await http.hand_over(),
            adapters=self._engines.added_adapters,
        )
        await self._storage.batches.stop()

    def _announce(self) -> None:
        gc.freeze()  # a full collection of all imported objects would stall the streams
        sys.setswitchinterval(_GIL_TURN_SECONDS)
        self._state = "ready"
        where = f" at {self._url}" if self._url else ""
        what = self._model_name or f"{len(self._engines.models)} pulled models on demand"
        logger.info("Serving %s%s, as the daemon %r.", what, where, self._files.name)
        if variable := self._settings.empty_key_variable:
            logger.warning("%s is set but empty, so requests need no API key.", variable)
        if self._url and not self._settings.api_keys and not is_loopback(self._settings.host):
            logger.warning("Anybody who can reach this port can use it. Consider --api-key.")

    async def _drain(self) -> None:
        self._state = "draining"
        seconds = self._settings.shutdown_timeout
        logger.info("Draining for up to %g s. Another signal stops at once.", seconds)
        await self._storage.batches.stop()
        await _until_first(self._engines.drain(), self._hurry.wait(), asyncio.sleep(seconds))

    async def _reread_keys_on_hangup(self) -> None:
        settings = self._settings
        while await self._hangup.wait():
            self._hangup.clear()
            if not settings.api_key_file:
                logger.info("Got SIGHUP. There is no --api-key-file to reread.")
                continue
            try:
                if not (path := Path(settings.api_key_file)).is_file():  # a pipe could block us
                    raise ConfigError(f"{path} is not a file.")
                keys = read_keys(settings.plain_api_keys, path)
            except (ConfigError, OSError) as error:
                logger.error("Got SIGHUP, but the keys stay as they were. %s", error)
                continue
            await self._storage.set_keys(keys)
            settings.api_keys.clear()  # in place, because the gate holds this dictionary
            settings.api_keys.update(keys)
            logger.info("Got SIGHUP, and reread %s. There are %d keys.", path, len(keys))

    def _on_signal(self) -> None:
        (self._hurry if self._stop.is_set() else self._stop).set()

    async def _measure_status(self) -> Status:
        status = Status(self._files.name, self._state, None, __version__, self._model_name or None)
        status.url = self._url
        status.uptime_seconds = time.monotonic() - self._started
        status.batches = list(self._storage.batches.unfinished())
        await self._engines.fill_in(status)
        lone = self._engines.lone_engine
        if lone and self._state == "ready" and lone.health_problem():
            status.state = lone.supervisor.state
        return status


def _state_path(settings: DaemonSettings) -> Path:
    if settings.state_dir:
        return Path(settings.state_dir)
    try:
        return state_folder().absolute() / settings.name
    except RuntimeError:  # no home folder. Only an upload needs it, and that will fail
        return Path(os.devnull) / settings.name


async def _until_first(*awaitables: Awaitable[object]) -> None:
    waits = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    for wait in waits:
        if not wait.cancel() and not wait.cancelled():
            wait.exception()  # the caller looks for itself
