"""Sizes the KV cache, the pool of recurrent states and the host tier from the free memory."""

import logging
import math
from bisect import bisect_right
from typing import NamedTuple

from msgspec.structs import replace

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError
from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.messages import Start
from camshaft.system.machine import available_memory, mappable_memory

logger = logging.getLogger(__name__)

_DEFAULT_MEMORY_SHARE = 0.5  # on a CPU, other programs need memory too
_DEFAULT_HOST_TIER_BYTES = 4 << 30
# Address space to leave for the compiler and for threads, which crash if they can't map it
_MAPPED_LATER = 256 << 20
# The pool of states has room for so many snapshots of each running and recently finished request.
_SNAPSHOTS_PER_REQUEST = 3
_FINISHED_REQUESTS = 8


class Memory(NamedTuple):
    """The bytes available to one rank's caches."""

    free: int
    allowed: int  # by `gpu_memory_utilization`


class Needs(NamedTuple):
    """The cache memory that a model and its draft model need on one rank."""

    groups: CacheGroups
    token_bytes: int  # for one token in one block
    state_bytes: int = 0  # for one recurrent state


class CacheSize(NamedTuple):
    blocks: int
    max_model_len: int
    groups: CacheGroups
    host_blocks: int = 0


def host_memory(config: EngineConfig) -> Memory:
    free = available_memory() // config.tensor_parallel_size
    free = min(free, mappable_memory())
    return Memory(free, int(free * (config.gpu_memory_utilization or _DEFAULT_MEMORY_SHARE)))


def size_host_tier(start: Start, token_bytes: int) -> int:
    """The number of KV blocks to keep in host memory beside a GPU."""
    config = start.config
    free = available_memory()
    wanted = config.kv_offloading_size
    if config.backend != "cuda" or not config.enable_prefix_caching:
        return 0
    total = min(_DEFAULT_HOST_TIER_BYTES, free // 4) if wanted is None else int(wanted * 2**30)
    if total > free and start.is_restart:
        total = free // 4
    elif total > free:
        raise ConfigError(f"kv_offloading_size is above the {free / 2**30:.1f} GiB free. Lower it.")
    return total // (config.tensor_parallel_size * token_bytes * config.block_size)


def size_caches(start: Start, needs: Needs, memory: Memory, steps_in_flight: int) -> CacheSize:
    config = start.config
    states = _count_states(start, needs.state_bytes, memory, steps_in_flight)
    rows_in_flight = steps_in_flight * config.token_budget
    groups = replace(
        needs.groups,
        blocks_in_flight=math.ceil(rows_in_flight / config.block_size),
        num_states=states,
    )
    if (running := groups.max_running(config.max_num_seqs, steps_in_flight)) < config.max_num_seqs:
        logger.warning(
            "The recurrent states that fit in memory let %d requests run at once.", running
        )
    size = CacheSize(*_count_blocks(start, needs._replace(groups=groups), memory), groups)
    if config.device == "cpu" and not start.is_restart:
        _check_mappable(config, needs, size)
    return size


def _check_mappable(config: EngineConfig, needs: Needs, size: CacheSize) -> None:
    """Check the caches and slot tables against `ulimit -v`, which counts reserved memory too."""
    caches = size.blocks * config.block_size * needs.token_bytes
    caches += size.groups.num_states * needs.state_bytes
    slot_items = size.max_model_len * (1 + size.groups.count / config.block_size)
    tables = 4 * config.max_num_seqs * slot_items  # of tokens and of blocks, in int32
    if caches + tables > (room := max(mappable_memory() - _MAPPED_LATER, 0)):
        raise ConfigError(
            f"Tables for {config.max_num_seqs} requests of {size.max_model_len} tokens reserve "
            f"{tables / 1e9:.1f} GB, and the KV cache {caches / 1e9:.1f} GB, but the process's "
            f"limit (ulimit -v or -d) leaves {room / 1e9:.1f} GB. Lower max_model_len or "
            "max_num_seqs, or set a smaller kv_cache_memory_bytes."
        )


def _count_states(start: Start, state_bytes: int, memory: Memory, steps_in_flight: int) -> int:
    """The number of recurrent states. They get up to half of the caches' memory."""
    config = start.config
    fewest = 1 + steps_in_flight
    if not state_bytes:
        return 0
    if fewest * state_bytes > memory.free and not start.is_restart:
        raise ConfigError(
            f"One request's recurrent states take {fewest * state_bytes / 1e9:.2f} GB, but only "
            f"{memory.free / 1e9:.2f} GB of memory is free. Free some, or use a smaller model."
        )
    wanted = (config.max_num_seqs + _FINISHED_REQUESTS) * (fewest + _SNAPSHOTS_PER_REQUEST)
    budget = min(config.kv_cache_memory_bytes or memory.allowed, memory.free)
    return max(min(wanted, budget // 2 // state_bytes), fewest)


def _count_blocks(start: Start, needs: Needs, memory: Memory) -> tuple[int, int]:
    """The number of blocks, and a context limit that fits in them."""
    config = start.config
    groups = needs.groups
    block_bytes = needs.token_bytes * config.block_size
    state_pool_bytes = groups.num_states * needs.state_bytes
    free = memory.free - state_pool_bytes
    wanted_length = config.max_model_len or start.model.shape.max_position_embeddings
    wanted_logical = math.ceil(wanted_length / config.block_size)
    blocks_for_one_request = groups.peak_blocks(wanted_logical)
    allowed_blocks = max(memory.allowed - state_pool_bytes, 0) // block_bytes
    if config.num_gpu_blocks_override:  # to users, a block holds its tokens for all layers
        setting = "num_gpu_blocks_override"
        blocks = config.num_gpu_blocks_override * groups.count
    elif config.kv_cache_memory_bytes:
        setting = "kv_cache_memory_bytes"
        blocks = max(config.kv_cache_memory_bytes - state_pool_bytes, 0) // block_bytes
    else:
        setting = "gpu_memory_utilization"
        blocks = min(allowed_blocks, config.max_num_seqs * wanted_logical * groups.count)

    if start.is_restart:
        # Refusing now would lose every live request. Shrink instead, down to one request of full
        # length. On the CPU even that may exceed what is free: memory is committed only on use.
        if blocks * block_bytes > free:
            blocks = allowed_blocks
        return max(blocks, blocks_for_one_request), wanted_length

    if blocks * block_bytes > free:
        raise ConfigError(
            f"{setting} asks for a KV cache of {blocks * block_bytes / 1e9:.1f} GB, but only "
            f"{free / 1e9:.1f} GB of memory is free. Lower it."
        )
    logical_blocks = bisect_right(range(1, wanted_logical + 1), blocks, key=groups.peak_blocks)
    capacity = logical_blocks * config.block_size
    if capacity == 0:
        raise ConfigError(
            f"One KV block takes {block_bytes * groups.count} bytes, and none fits. "
            f"Raise {setting}."
        )
    if capacity < wanted_length:
        shortfall = f"The KV cache holds {capacity} tokens, but max_model_len is {wanted_length}."
        if config.max_model_len:
            raise ConfigError(f"{shortfall} Lower max_model_len or raise {setting}.")
        logger.warning(
            "%s Using max_model_len=%d; raise %s for more.", shortfall, capacity, setting
        )
    return blocks, min(wanted_length, capacity)
