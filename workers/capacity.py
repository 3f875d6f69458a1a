"""How much of the machine a worker may use, and the size of KV cache that follows."""

import logging
import math
import os
from pathlib import Path

import psutil

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError
from camshaft.messages import Start
from camshaft.model_config import ModelConfig

logger = logging.getLogger(__name__)

_DEFAULT_MEMORY_SHARE = 0.5  # on a CPU the memory is everybody's
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def _cgroups() -> list[Path]:
    """This process's control group and those above it. The limits of all of them apply."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = next((Path(line.removeprefix("0::/")) for line in lines if line[:3] == "0::"), Path())
    return [_CGROUP_ROOT / group for group in (own, *own.parents)]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def usable_cores() -> int:
    """Physical cores, because two threads on one core would share its vector units."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cpus = os.sched_getaffinity(0)
    cores = len({tuple(_words(Path(topology.format(cpu)))) or cpu for cpu in cpus})
    for group in _cgroups():
        quota, period = _words(group / "cpu.max") or ("max", "")
        if quota != "max":
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def available_memory() -> int:
    available = psutil.virtual_memory().available
    for group in _cgroups():
        [limit] = _words(group / "memory.max") or ["max"]
        if limit != "max":
            usage = _words(group / "memory.stat")  # not memory.current: page cache can be dropped
            available = min(available, int(limit) - int(usage[usage.index("anon") + 1]))
    return available


def check_weights_fit(start: Start) -> None:
    sources = filter(None, [start.model, start.draft_model])
    weight_files = [file for source in sources for file in source.weight_files]
    needed, available = sum(Path(file).stat().st_size for file in weight_files), available_memory()
    if needed > available:
        raise ConfigError(
            f"The weights take {needed / 1e9:.1f} GB, but only {available / 1e9:.1f} GB of memory "
            "is free. Free some, or use a smaller model."
        )


def size_cache(
    config: EngineConfig, model: ModelConfig, token_bytes: int, free: int
) -> tuple[int, int]:
    """Choose the number of blocks and a context limit that fits in them."""
    block_bytes = token_bytes * config.block_size
    wanted_length = config.max_model_len or model.max_position_embeddings
    if config.num_gpu_blocks_override:
        setting, blocks = "num_gpu_blocks_override", config.num_gpu_blocks_override
    elif config.kv_cache_memory_bytes:
        setting, blocks = "kv_cache_memory_bytes", config.kv_cache_memory_bytes // block_bytes
    else:
        share = config.gpu_memory_utilization or _DEFAULT_MEMORY_SHARE
        every_slot_full = config.max_num_seqs * math.ceil(wanted_length / config.block_size)
        blocks = min(int(free * share) // block_bytes, every_slot_full)
        setting = "gpu_memory_utilization"
    if blocks * block_bytes > free:
        raise ConfigError(
            f"{setting} asks for a KV cache of {blocks * block_bytes / 1e9:.1f} GB, but only "
            f"{free / 1e9:.1f} GB of memory is free. Lower it."
        )
    capacity = blocks * config.block_size
    if capacity == 0:
        raise ConfigError(
            f"One KV block takes {block_bytes} bytes, and none fits. Raise {setting}."
        )
    if capacity < wanted_length:
        shortfall = f"The KV cache holds {capacity} tokens, but max_model_len is {wanted_length}."
        if config.max_model_len:
            raise ConfigError(f"{shortfall} Lower max_model_len or raise {setting}.")
        logger.warning(
            "%s Using max_model_len=%d; raise %s for more.", shortfall, capacity, setting
        )
    return blocks, min(wanted_length, capacity)
