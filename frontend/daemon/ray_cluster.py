"""Joins the Ray cluster that `RAY_ADDRESS` names, or starts a private one on this machine."""

import contextlib
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from camshaft.config import EngineConfig
from camshaft.device_choice import check_gpus
from camshaft.errors import ConfigError
from camshaft.frontend.engine.replicas.cluster import Replicas
from camshaft.protocol.sharding import threads_for

_OBJECT_STORE_BYTES = 80 << 20  # the least that Ray allows. Nothing is put there


@contextlib.contextmanager
def replicas_on_ray(config: EngineConfig, size: int) -> Iterator[Replicas]:
    """Enter this before anything else imports Ray, which reads its environment only once."""
    if not find_spec("ray"):
        raise ConfigError("--data-parallel-size needs Ray: pip install 'camshaft[ray]'.")
    address = os.environ.get("RAY_ADDRESS")
    if address and address.startswith("ray://"):
        raise ConfigError(
            "Replicas connect to this process, so it must run on a node of the cluster. Set "
            "RAY_ADDRESS to the head's HOST:PORT or to auto, not to a Ray Client address."
        )
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a call after the end would start a cluster
    with _join(config, size, address) if address else _start_private(config, size) as replicas:
        yield replicas


@contextlib.contextmanager
def _join(config: EngineConfig, size: int, address: str) -> Iterator[Replicas]:
    import ray

    from camshaft.frontend.engine.replicas.on_ray import plan_replicas

    try:
        joined = ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ConfigError(f"Can't join the Ray cluster at RAY_ADDRESS={address}: {error}") from None
    with joined:
        yield plan_replicas(config, size)


@contextlib.contextmanager
def _start_private(config: EngineConfig, size: int) -> Iterator[Replicas]:
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name: use only loopback
    # Or any user of this machine could run code as this one, through Ray's ports.
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
    import ray

    from camshaft.frontend.engine.replicas.on_ray import plan_replicas

    ranks = config.tensor_parallel_size
    threads = threads_for(config, size)
    if config.device == "cuda":
        check_gpus(size * ranks)
    home = str(Path.home())
    # A socket's whole path must fit in 107 bytes, and Ray's are long.
    with tempfile.TemporaryDirectory(
        prefix="ray", dir="/tmp", ignore_cleanup_errors=True
    ) as folder:
        # Unless it finds this file in its home folder, Ray asks the clouds' metadata addresses
        # where it runs, even with its statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = folder
        try:
            started = ray.init(
                "local",
                num_cpus=size * ranks * threads,
                num_gpus=size * ranks if config.device == "cuda" else 0,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                _temp_dir=folder,
            )
        finally:
            os.environ["HOME"] = home
        with started:
            yield plan_replicas(config, size, ranks * threads, home)
