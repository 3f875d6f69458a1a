"""Mixers: the half of a layer through which a token sees earlier ones.

Their `mix` computes all but the `output` projection, which the layer fuses with the residual.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from camshaft.protocol.model_config import AttentionConfig, DeltaRuleConfig
from camshaft.workers.backends.interface import Attention, DeltaRule, Rows
from camshaft.workers.models.loader import Loader, Part
from camshaft.workers.models.rotary import Angles


class AttentionMixer:
    def __init__(self, config: AttentionConfig, load: Loader, layer: int) -> None:
        self._ops = load.ops
        self._rotary = config.rotary, config.head_dim
        names = load.names
        dim = config.head_dim
        heads, kv_heads = config.heads(load.shard)
        has_kv = config.kv_layer is None
        has_bias = load.shape.qkv_bias
        self._attention = Attention(
            layer=layer if config.kv_layer is None else config.kv_layer,
            heads=len(heads),
            kv_heads=len(kv_heads),
            head_dim=dim,
            scale=config.query_scale or dim**-0.5,
            window=config.sliding_window or 0,
            stores_kv=has_kv,
            query_norm=load.norm_if_any(names.query_norm, dim),
            key_norm=load.norm_if_any(names.key_norm if has_kv else None, dim),
            normalizes_values=config.normalizes_values,
        )
        query, key, value = _find_qkv(config, names.qkv, heads, kv_heads)
        self._gate = None
        if config.has_output_gate:
            name, size, _ = query
            query = name, 2 * size, _columns([2 * head for head in heads], dim)
            gate = name, 2 * size, _columns([2 * head + 1 for head in heads], dim)
            self._gate = load.ops.load_matrix(*load.column_parallel([gate], has_bias))
        parts = [query, key, key if config.values_from_keys else value] if has_kv else [query]
        self._qkv = load.ops.load_matrix(*load.column_parallel(parts, has_bias))
        inputs = config.num_attention_heads * dim
        has_bias = load.shape.attention_output_bias
        self.output = load.row_parallel(names.attention_output, inputs, _span(heads, dim), has_bias)

    def mix(self, x: Rows, angles: Angles) -> Rows:
        ops = self._ops
        attended = ops.attend(ops.linear(x, self._qkv), angles.get(self._rotary), self._attention)
        if self._gate is None:
            return attended
        return ops.multiply_by_sigmoid(attended, ops.linear(x, self._gate))


class DeltaRuleMixer:
    """The gated delta rule. A rank has some value heads, and whichever key heads those use."""

    def __init__(self, config: DeltaRuleConfig, load: Loader, layer: int) -> None:
        self._ops = load.ops
        names = load.names
        parameter = load.ops.load_parameter
        key_dim = config.linear_key_head_dim
        value_dim = config.linear_value_head_dim
        all_heads = config.linear_num_value_heads
        taps = config.linear_conv_kernel_dim
        all_keys = config.linear_num_key_heads * key_dim
        all_values = all_heads * value_dim
        heads, key_heads = config.heads(load.shard)
        keys = _columns(key_heads, key_dim)
        values = _columns(heads, value_dim)
        channels = np.concatenate([keys, all_keys + keys, 2 * all_keys + values])
        all_channels = 2 * all_keys + all_values
        inputs = _span(heads, value_dim)

        parts: list[Part] = [
            (names.delta_qkv, all_channels, channels),
            (names.delta_gate, all_values, inputs),
            (names.delta_strength, all_heads, heads),
            (names.delta_decay, all_heads, heads),
        ]
        self._projection = load.ops.load_matrix(*load.column_parallel(parts, has_bias=False))
        self.output = load.row_parallel(names.delta_output, all_values, inputs, has_bias=False)
        convolution = load.floats(f"{names.delta_convolution}.weight", all_channels, 1, taps)
        rates = load.floats(names.decay_rate, all_heads)[heads]
        self._rule = DeltaRule(
            layer=layer,
            key_heads=len(key_heads),
            value_heads=len(heads),
            key_dim=key_dim,
            value_dim=value_dim,
            taps=taps,
            key_head_of=parameter(np.searchsorted(key_heads, list(map(config.key_head_of, heads)))),
            convolution=parameter(convolution[channels].T.ravel()),
            decay_rates=parameter(-np.exp(rates) if names.decay_rate_is_log else rates),
            decay_biases=parameter(load.floats(names.decay_bias, all_heads)[heads]),
            # Unlike the family's other norms, this one never has 1 added to its weights.
            norm=load.rms_norm(load.floats(f"{names.delta_norm}.weight", value_dim)),
        )

    def mix(self, x: Rows, angles: Angles) -> Rows:
        return self._ops.delta_rule(self._ops.linear(x, self._projection), self._rule)


# The module that implements each member of `MixerConfig`
MIXERS: dict[type, Callable[[Any, Loader, int], AttentionMixer | DeltaRuleMixer]] = {
    AttentionConfig: AttentionMixer,
    DeltaRuleConfig: DeltaRuleMixer,
}


def _find_qkv(
    config: AttentionConfig, names: tuple[str, ...], heads: range, kv_heads: range
) -> list[Part]:
    dim = config.head_dim
    queries = config.num_attention_heads * dim
    keys = config.num_key_value_heads * dim
    sizes = [queries, keys, keys]
    starts = [0, 0, 0]
    if len(names) == 1:  # fused
        names = names * 3
        sizes = [sum(sizes)] * 3
        starts = [0, queries, queries + keys]
    parts = zip(names, sizes, (heads, kv_heads, kv_heads), starts, strict=True)
    return [(name, size, _span(held, dim, start)) for name, size, held, start in parts]


def _span(heads: range, dim: int, start: int = 0) -> range:
    return range(start + heads.start * dim, start + heads.stop * dim)


def _columns(heads: Sequence[int], dim: int) -> NDArray[np.int64]:
    return np.concatenate([np.arange(head * dim, (head + 1) * dim) for head in heads])
