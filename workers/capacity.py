"""Whether the weights fit, and the size of KV cache that the rest of the memory allows."""

import logging
import math
from typing import NamedTuple

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError
from camshaft.protocol.messages import Start
from camshaft.protocol.sharding import weight_bytes_by_rank
from camshaft.system.machine import available_memory

logger = logging.getLogger(__name__)

_DEFAULT_MEMORY_SHARE = 0.5  # on a CPU, other programs need memory too
_DEFAULT_HOST_TIER_BYTES = 4 << 30


class Memory(NamedTuple):
    """The bytes that are there for one rank's KV cache."""

    free: int
    allowed: int  # by `gpu_memory_utilization`


def host_memory(config: EngineConfig) -> Memory:
    free = available_memory() // config.tensor_parallel_size
    return Memory(free, int(free * (config.gpu_memory_utilization or _DEFAULT_MEMORY_SHARE)))


def size_host_tier(start: Start, token_bytes: int) -> int:
    """The number of KV blocks to keep in host memory beside a GPU."""
    config = start.config
    free, wanted = available_memory(), config.kv_offloading_size
    if config.backend != "cuda" or not config.enable_prefix_caching:
        return 0
    total = min(_DEFAULT_HOST_TIER_BYTES, free // 4) if wanted is None else int(wanted * 2**30)
    if total > free and start.is_restart:
        total = free // 4
    elif total > free:
        raise ConfigError(f"kv_offloading_size is above the {free / 2**30:.1f} GiB free. Lower it.")
    return total // (config.tensor_parallel_size * token_bytes * config.block_size)


def check_weights_fit(start: Start) -> None:
    if start.config.device != "cpu":
        return
    needed, available = sum(weight_bytes_by_rank(start)), available_memory()
    if needed > available:
        raise ConfigError(
            f"The weights take {needed / 1e9:.1f} GB, but only {available / 1e9:.1f} GB of memory "
            "is free. Free some, or use a smaller model or int8 quantization."
        )


def size_cache(start: Start, token_bytes: int, memory: Memory) -> tuple[int, int]:
    """Choose the number of blocks and a context limit that fits in them."""
    config, free = start.config, memory.free
    block_bytes = token_bytes * config.block_size
    wanted_length = config.max_model_len or start.model.shape.max_position_embeddings
    blocks_for_one_request = math.ceil(wanted_length / config.block_size)
    allowed_blocks = max(memory.allowed, 0) // block_bytes
    if config.num_gpu_blocks_override:
        setting, blocks = "num_gpu_blocks_override", config.num_gpu_blocks_override
    elif config.kv_cache_memory_bytes:
        setting, blocks = "kv_cache_memory_bytes", config.kv_cache_memory_bytes // block_bytes
    else:
        setting = "gpu_memory_utilization"
        blocks = min(allowed_blocks, config.max_num_seqs * blocks_for_one_request)

    if start.is_restart:
        # Refusing now would lose every live request. Shrink instead, down to one request of full
        # length. On the CPU even that may exceed what is free: memory is committed only on use.
        if blocks * block_bytes > free or blocks < blocks_for_one_request:
            blocks = max(allowed_blocks, blocks_for_one_request)
        return blocks, wanted_length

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
