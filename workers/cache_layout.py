"""Where each layer keeps its KV within a block, and its part of a recurrent state."""

from collections.abc import Callable
from typing import NamedTuple

from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.model_config import AttentionConfig, DeltaRuleConfig, ModelConfig
from camshaft.protocol.sharding import Shard

# The CPU reads whole spans of 64 tokens, and a draft model may be one token behind.
_TOKENS_BEYOND_WINDOW = 64


def choose_groups(shapes: list[ModelConfig], block_size: int) -> CacheGroups:
    """The kind of attention with less KV becomes one group, and the other is cut to that size.

    `shapes` are the model's and the draft model's, which share block numbers.
    """
    kinds = [_layers_with_kv(shape) for shape in shapes]
    windows = [each.sliding_window or 0 for _, windowed in kinds for each in windowed.values()]
    if not windows:
        return CacheGroups()
    counts = [int(any(full for full, _ in kinds)), 1]
    sizes = [
        [each.num_key_value_heads * each.head_dim for each in kind.values()] for kind in kinds[0]
    ]
    if all(sizes):
        room = min(map(sum, sizes))
        counts = [-(-len(kind) // max(room * len(kind) // sum(kind), 1)) for kind in sizes]
    window_blocks = -(-(max(windows) + _TOKENS_BEYOND_WINDOW) // block_size)
    return CacheGroups(counts[0], counts[1], window_blocks)


class KvPlace(NamedTuple):
    group: int
    offset: int  # like `token_size`, for one token, in the unit of the back end's `kv_size`


class CacheLayout:
    def __init__(
        self,
        shape: ModelConfig,
        shard: Shard,
        groups: CacheGroups,
        kv_size: Callable[[int, int], int],
        head_state_size: Callable[[int, int, int], int],
    ) -> None:
        self.kv: dict[int, KvPlace] = {}  # by layer
        filled = [0] * groups.count
        kinds = range(groups.full), range(groups.full, groups.count)
        for layers, its_groups in zip(_layers_with_kv(shape), kinds, strict=True):
            for layer, attention in layers.items():
                group = min(its_groups, key=filled.__getitem__)
                self.kv[layer] = KvPlace(group, filled[group])
                filled[group] += kv_size(len(shard.heads(attention)[1]), attention.head_dim)
        if shape.is_encoder:  # nothing reads a layer's KV later, so the next one takes its place
            filled = [filled[0] // len(self.kv)]
            self.kv = dict.fromkeys(self.kv, KvPlace(0, 0))
        self.token_size = max(*filled, 1)  # in one block

        self.state_offsets: dict[int, int] = {}  # by layer, in floats
        self.state_size = 0
        for layer, config in enumerate(shape.layers):
            if isinstance(rule := config.mixer, DeltaRuleConfig):
                dims = rule.linear_key_head_dim, rule.linear_value_head_dim
                heads = len(shard.part(rule.linear_num_value_heads))
                self.state_offsets[layer] = self.state_size
                self.state_size += heads * head_state_size(*dims, rule.linear_conv_kernel_dim)


def _layers_with_kv(shape: ModelConfig) -> list[dict[int, AttentionConfig]]:
    """Those with full attention, and those with a window."""
    kinds: list[dict[int, AttentionConfig]] = [{}, {}]
    for layer, config in enumerate(shape.layers):
        if isinstance(mixer := config.mixer, AttentionConfig) and mixer.kv_layer is None:
            kinds[1 if mixer.sliding_window else 0][layer] = mixer
    return kinds
