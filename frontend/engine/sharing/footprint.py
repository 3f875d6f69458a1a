"""Fits a model into a memory budget before it is loaded, by estimating what it will take."""

import logging
from typing import NamedTuple

from msgspec.structs import replace

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError
from camshaft.protocol.messages import Start
from camshaft.protocol.model_config import KvSpec, StateSpec
from camshaft.protocol.sharding import Shard
from camshaft.protocol.weight_memory import weight_bytes_by_rank
from camshaft.system.gpus import find_gpus, free_bytes
from camshaft.system.machine import available_memory

logger = logging.getLogger(__name__)

_SHARE_OF_FREE_MEMORY = 0.8
# What a rank takes besides its weights and caches: its code, its activations and its part of a core
_RANK_BYTES = {"cpu": 300 << 20, "reference": 600 << 20, "cuda": 1500 << 20}
_PADDING = 1.05  # of packed weights and of KV blocks
_SHARE_FOR_CACHE = 1 / 8  # of the budget: for one request's KV, or for all of a cache of fixed size
_SHORTEST_DEFAULT_CONTEXT = 2048
_TOKENS_BEYOND_WINDOW = 128
_STATES_FOR_A_REQUEST = 4
_SCALE_BYTES = 4  # for each key and each value, in the CPU's integer caches


class Footprint(NamedTuple):
    """A model's bytes, on all ranks together."""

    fixed: int = 0  # weights and processes
    least_cache: int = 0
    most_cache: int = 0  # the same, if the cache can't be resized


def default_budget(device: str) -> int:
    free = available_memory() if device == "cpu" else sum(free_bytes(find_gpus(1)))
    return int(_SHARE_OF_FREE_MEMORY * free)


def fit_into_budget(start: Start, budget: int, name: str) -> Footprint:
    """Settle `start`'s context limit and cache size, which a worker would derive from free memory.

    On GPUs the budget is that of each one, and so is the result.
    """
    config = start.config
    ranks = config.tensor_parallel_size if config.device == "cpu" else 1
    weights = sum(sorted(weight_bytes_by_rank(start))[-ranks:])
    fixed = int(_PADDING * weights) + ranks * _RANK_BYTES[config.backend]

    def cache_for(tokens: int) -> int:
        return ranks * _estimate_cache(start, tokens)

    given = ranks * (config.kv_cache_memory_bytes or 0)
    if config.num_gpu_blocks_override:
        given = cache_for(config.num_gpu_blocks_override * config.block_size)
    room = given or int(budget * (config.gpu_memory_utilization or _SHARE_FOR_CACHE))
    length = longest = config.max_model_len or start.model.shape.max_position_embeddings
    shortest = config.block_size if given else _SHORTEST_DEFAULT_CONTEXT
    while not config.max_model_len and length > shortest and cache_for(length) > room:
        length = 1 << (length - 1).bit_length() - 1  # a round number survives most restarts
    if length < longest:
        logger.warning(
            "%s gets a context of %d tokens, and not its %d, to leave memory for other models. Set "
            "max_model_len for more.",
            *(name, length, longest),
        )
    least = cache_for(length)
    most = max(min(config.max_num_seqs * least, budget - fixed), least)
    if given or config.gpu_memory_utilization or not _can_resize_cache(start):
        least = most = max(given or min(most, room), least)
    if fixed + least > budget:
        raise ConfigError(
            f"{name} needs {(fixed + least) / 1e9:.1f} GB, of which {least / 1e9:.1f} GB is KV "
            f"cache, but the budget for all models is {budget / 1e9:.1f} GB. Raise "
            "--max-memory-bytes, or lower max_model_len."
        )
    start.config = replace(
        config, max_model_len=length, kv_cache_memory_bytes=most // ranks or None
    )
    return Footprint(fixed, least, most)


def _specs(start: Start) -> list[KvSpec | StateSpec | None]:
    """What each layer caches on the last rank, which has the largest slices."""
    ranks = start.config.tensor_parallel_size
    shapes = [each.shape for each in (start.model, start.draft_model) if each]
    layers = [layer for shape in shapes if not shape.is_encoder for layer in shape.layers]
    return [layer.mixer.cache_spec(Shard(ranks - 1, ranks)) for layer in layers]


def _can_resize_cache(start: Start) -> bool:
    has_states = any(isinstance(spec, StateSpec) for spec in _specs(start))
    return start.config.backend == "cpu" and not has_states


def _estimate_cache(start: Start, tokens: int) -> int:
    """The bytes of one rank's caches for a request of this length."""
    config = start.config
    kv = states = 0
    for spec in _specs(start):
        if isinstance(spec, StateSpec):
            states += 4 * spec.heads * spec.key_dim * spec.value_dim * _STATES_FOR_A_REQUEST
        elif spec:
            widest = spec.window + _TOKENS_BEYOND_WINDOW + 2 * config.token_budget
            kept = min(tokens, widest) if spec.window else tokens
            padded_dim = -(-spec.head_dim // 32) * 32
            kv += kept * 2 * spec.heads * (padded_dim * _bytes_per_value(config) + _SCALE_BYTES)
    # A worker gives states half of the caches' memory.
    return int(_PADDING * (2 * max(kv, states) if states else kv))


def _bytes_per_value(config: EngineConfig) -> int:
    if config.kv_cache_dtype == "int8":
        return 1
    is_wide = config.dtype in ("float32", "float") and config.kv_cache_dtype == "auto"
    return 4 if is_wide or config.backend == "reference" else 2
