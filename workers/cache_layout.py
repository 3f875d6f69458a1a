"""Assigns each layer its KV cache group, its offset in a block, and its offset in a state."""

from collections.abc import Callable
from typing import NamedTuple

from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.model_config import KvSpec, ModelConfig, StateSpec
from camshaft.protocol.sharding import WHOLE_MODEL, Shard

# The CPU reads whole spans of 64 tokens, and a draft model may be one token behind.
_TOKENS_BEYOND_WINDOW = 64


class _CacheSpecs:
    """What a model's mixers cache on one rank, sorted by kind and keyed by layer."""

    def __init__(self, shape: ModelConfig, shard: Shard) -> None:
        self.full: dict[int, KvSpec] = {}
        self.windowed: dict[int, KvSpec] = {}
        self.states: dict[int, StateSpec] = {}
        for layer, config in enumerate(shape.layers):
            spec = config.mixer.cache_spec(shard)
            if isinstance(spec, StateSpec):
                self.states[layer] = spec
            elif spec:
                (self.windowed if spec.window and not shape.is_encoder else self.full)[layer] = spec


def choose_groups(shapes: list[ModelConfig], block_size: int) -> CacheGroups:
    """Divide the attention layers into KV cache groups of about equal size.

    Of full and windowed attention, the kind with less KV becomes one group, and the other is split
    into groups of that size. `shapes` holds the model and any draft model: they share block ids.
    """
    models = [_CacheSpecs(shape, WHOLE_MODEL) for shape in shapes]
    windows = [spec.window for model in models for spec in model.windowed.values()]
    if not windows:
        return CacheGroups()
    counts = [int(any(model.full for model in models)), 1]
    kinds = models[0].full, models[0].windowed
    sizes = [[spec.heads * spec.head_dim for spec in kind.values()] for kind in kinds]
    if all(sizes):
        smaller = min(map(sum, sizes))
        counts = [-(-len(kind) // max(smaller * len(kind) // sum(kind), 1)) for kind in sizes]
    window_blocks = -(-(max(windows) + _TOKENS_BEYOND_WINDOW) // block_size)
    return CacheGroups(counts[0], counts[1], window_blocks)


class KvPlace(NamedTuple):
    group: int
    offset: int  # within one token's KV, in the unit of the back end's `kv_size`


class CacheLayout:
    """One rank's layout. The back end supplies the sizes, since it may pad them."""

    def __init__(
        self,
        shape: ModelConfig,
        shard: Shard,
        groups: CacheGroups,
        kv_size: Callable[[int, int], int],
        head_state_size: Callable[[int, int, int], int],
    ) -> None:
        specs = _CacheSpecs(shape, shard)
        self.kv: dict[int, KvPlace] = {}  # by layer
        filled = [0] * groups.count
        for layers, candidates in (
            (specs.full, range(groups.full)),
            (specs.windowed, range(groups.full, groups.count)),
        ):
            for layer, kv in layers.items():
                group = min(candidates, key=filled.__getitem__)
                self.kv[layer] = KvPlace(group, filled[group])
                filled[group] += kv_size(kv.heads, kv.head_dim)
        if (
            shape.is_encoder and self.kv
        ):  # nothing reads a layer's KV later, so the next overwrites it
            filled = [filled[0] // len(self.kv)]
            self.kv = dict.fromkeys(self.kv, KvPlace(0, 0))
        self.token_size = max(*filled, 1)  # one token's KV in one block

        self.state_offsets: dict[int, int] = {}  # by layer, in floats
        self.state_size = 0
        for layer, state in specs.states.items():
            self.state_offsets[layer] = self.state_size
            head_size = head_state_size(state.key_dim, state.value_dim, state.taps)
            self.state_size += state.heads * head_size
