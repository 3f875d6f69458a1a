"""Has Ray place each replica's engine core. It needs `camshaft[ray]`.

A Ray actor is only the core's parent process: it holds the replica's CPUs and GPUs, finds the model
on its node, and reports the core's death. The core connects straight to the frontend, so no request
or token passes through Ray.
"""

import asyncio
import contextlib
import logging
import os
import select
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import ray
import zmq
from msgspec.structs import replace

from camshaft import __version__
from camshaft.config import EngineConfig
from camshaft.device_choice import check_gpus
from camshaft.errors import CamshaftError, ConfigError, EngineDeadError, ModelError, rebuild_error
from camshaft.frontend.engine.recovery.core_process import CoreProcess
from camshaft.frontend.engine.replicas.cluster import Replicas
from camshaft.frontend.model.loading import find_model
from camshaft.protocol.messages import FRONTEND_KEY_VARIABLE, Outputs, Ready, Start
from camshaft.system.children import Child
from camshaft.system.machine import usable_cores

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 15.0  # before saying that a replica has no node yet
_CONNECT_SECONDS = 60.0


def plan_replicas(
    config: EngineConfig, size: int, cpus: int | None = None, home: str | None = None
) -> Replicas:
    """Plan replicas on the Ray cluster that this process has joined.

    `cpus` is for each. `home` is their home folder, if it isn't that of Ray's processes.
    """
    ranks = config.tensor_parallel_size
    options: dict[str, Any] = {"scheduling_strategy": "SPREAD"}
    if config.device == "cuda":
        options |= {"num_cpus": cpus or 1, "num_gpus": ranks}
    else:
        cpus = cpus or (config.num_threads or _share_threads(size, ranks)) * ranks
        options |= {"num_cpus": cpus, "num_gpus": 0}
    orders = _Orders(config, options["num_cpus"], str(Path.cwd()), __version__)
    if home:
        options["runtime_env"] = {"env_vars": {"HOME": home}}
    return Replicas(size, partial(_RayCore, msgspec.msgpack.encode(orders), options))


def _share_threads(replicas: int, ranks: int) -> int:
    """Find the most threads for each rank with which all replicas fit on today's nodes."""
    nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    fitting = (
        threads
        for threads in range(1, max(nodes) + 1)
        if sum(cpus // (threads * ranks) for cpus in nodes) >= replicas
    )
    return max(fitting, default=1)


class _Orders(msgspec.Struct):
    """What the frontend tells every replica's actor."""

    config: EngineConfig
    cpus: int
    working_folder: str
    version: str


class _Found(msgspec.Struct):
    """An actor's answer: where it is, and where the model's files are on that node."""

    start: Start
    node: str
    pid: int


class _Parent:
    """The actor. Its methods return a `_Found` or an error's class and text, as msgpack."""

    def start_core(self, encoded_orders: bytes, workers: int, endpoint: str, key: str) -> bytes:
        orders = msgspec.msgpack.decode(encoded_orders, type=_Orders)
        with contextlib.suppress(OSError):  # relative paths work where a node has that folder
            os.chdir(orders.working_folder)
        node = ray.util.get_node_ip_address()
        try:
            if orders.version != __version__:
                raise ConfigError(f"It has Camshaft {__version__}. Install {orders.version} there.")
            if orders.config.device == "cuda":
                check_gpus(workers)
            os.environ[FRONTEND_KEY_VARIABLE] = key
            self._core = Child("engine core", "camshaft.engine_core", f"{workers} {endpoint}")
            found = find_model(_fit_to_node(orders.config, orders.cpus))
        except CamshaftError as error:
            return msgspec.msgpack.encode([type(error).__name__, f"On {node}: {error}"])
        found.start.tokenizer_file = str(found.tokenizer_files.folder.absolute() / "tokenizer.json")
        return msgspec.msgpack.encode(_Found(found.start, node, self._core.pid))

    def wait_for_death(self) -> bytes:
        select.select([self._core.lifeline], [], [])
        error = self._core.cause_of_death()
        return msgspec.msgpack.encode([type(error).__name__, str(error)])


def _fit_to_node(config: EngineConfig, cpus: int) -> EngineConfig:
    """Give a replica on CPUs the same share of its node's memory as it has of the cores."""
    if config.device != "cpu":
        return config
    threads = config.num_threads or max(cpus // config.tensor_parallel_size, 1)
    share = config.gpu_memory_utilization or 0.5 * min(cpus / usable_cores(), 1)
    return replace(config, num_threads=threads, gpu_memory_utilization=share)


_ParentActor = ray.remote(_Parent)


class _RayCore(CoreProcess):
    """An engine core on whichever node Ray finds for it."""

    def __init__(
        self,
        orders: bytes,
        options: dict[str, Any],
        workers: int,
        on_outputs: Callable[[Outputs], None],
        on_paused: Callable[[], None],
    ) -> None:
        self._orders = orders
        self._options = options
        self._found: asyncio.Future[Start | None] = asyncio.Future()
        super().__init__(workers, on_outputs, on_paused)

    async def load_model(self, start: Start) -> Ready:
        """Load with the node's own paths, threads and memory."""
        await asyncio.wait([self._found], timeout=_PATIENCE_SECONDS)
        if not self._found.done():
            logger.warning(
                "A replica waits for a node with %d CPUs and %d GPUs free, or for its download.",
                *(self._options["num_cpus"], self._options["num_gpus"]),
            )
        if not (there := await asyncio.shield(self._found)):
            raise (await self.death)[0]
        if there.model.shape != start.model.shape:
            self.kill(error := ModelError(f"{self.node} has another model under that name."))
            raise error
        config = replace(there.config, max_model_len=start.config.max_model_len)
        shared = {"eos_token_ids": start.eos_token_ids, "is_restart": start.is_restart}
        return await super().load_model(replace(there, config=config, **shared))

    def _launch(self, workers: int) -> None:
        # Only a core that has been given the public key can connect, and the traffic is encrypted.
        key, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_server = True
        host = ray.util.get_node_ip_address()
        self._socket.ipv6 = ":" in host
        self._socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._watcher = self._loop.create_task(self._watch(workers, endpoint, key.decode()))

    async def _watch(self, workers: int, endpoint: str, key: str) -> None:
        """Start the core, and report its end. Calls that wait for Ray's head run in threads."""
        actor = None
        try:
            actor = await asyncio.to_thread(_ParentActor.options(**self._options).remote)
            answer = _decode(await actor.start_core.remote(self._orders, workers, endpoint, key))
            if isinstance(answer, _Found):
                self.node = answer.node
                self.pid = answer.pid
                self._found.set_result(answer.start)
                self._loop.call_later(_CONNECT_SECONDS, self._check_connected, endpoint)
                answer = _decode(await actor.wait_for_death.remote())
            assert not isinstance(answer, _Found)
            self.kill(rebuild_error(*answer))
        except Exception as error:
            self.kill(EngineDeadError(f"Ray lost its actor: {' '.join(str(error).split())}"))
        finally:
            if actor:
                self._loop.run_in_executor(None, ray.kill, actor)

    def _check_connected(self, endpoint: str) -> None:
        if not self._has_connected and not self._socket.closed:
            problem = f"The replica on {self.node} can't reach the frontend at {endpoint}."
            self.kill(ConfigError(f"{problem} Let the nodes connect to any port of this machine."))

    def _end_process(self, grace_seconds: float) -> None:
        self._watcher.cancel()
        if not self._found.done():
            self._found.set_result(None)

    def _remove_socket_file(self) -> None:
        """A TCP socket has none."""


def _decode(answer: bytes) -> _Found | tuple[str, str]:
    decoded: _Found | tuple[str, str] = msgspec.msgpack.decode(
        answer, type=_Found | tuple[str, str]
    )
    return decoded
