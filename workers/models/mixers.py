"""Mixers: the half of a layer through which a token sees earlier ones.

Their `mix` computes all but the `output` projection, which the layer fuses with the residual.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from camshaft.protocol.model_config import (
    AttentionConfig,
    ConvolutionConfig,
    DeltaRuleConfig,
    ModelConfig,
)
from camshaft.workers.backends.interface import (
    UNLIMITED,
    Attention,
    Convolution,
    DeltaRule,
    Part,
    Rows,
)
from camshaft.workers.models.loader import Loader
from camshaft.workers.models.rotary import Angles

_BUCKETS = 32
_BIAS_MARGIN = 64  # kernels read the biases of so many tokens at a time


class AttentionMixer:
    def __init__(self, config: AttentionConfig, load: Loader, layer: int) -> None:
        self._ops = load.ops
        self._rotary = config.rotary, config.head_dim
        names = load.names
        dim = config.head_dim
        heads, kv_heads = config.heads(load.shard)
        has_kv = config.kv_layer is None
        has_bias = load.shape.qkv_bias
        window = config.sliding_window or UNLIMITED
        sinks = bias = None
        if names.sinks:
            all_sinks = load.floats(names.sinks, config.num_attention_heads)
            sinks = load.ops.load_parameter(all_sinks[heads])
        origin = load.shape.max_position_embeddings + _BIAS_MARGIN
        if names.relative_bias:
            table = f"{names.relative_bias}.weight"
            by_bucket = load.for_model().floats(table, _BUCKETS, config.num_attention_heads)
            by_distance = by_bucket[_relative_buckets(np.arange(-origin, origin))]
            bias = load.ops.load_parameter(by_distance.T[heads].ravel())
        self._attention = Attention(
            layer=layer if config.kv_layer is None else config.kv_layer,
            heads=len(heads),
            kv_heads=len(kv_heads),
            head_dim=dim,
            scale=config.query_scale or dim**-0.5,
            window=window,
            lookahead=_lookahead(load.shape, config),
            stores_kv=has_kv,
            query_norm=load.norm_if_any(names.query_norm, dim),
            key_norm=load.norm_if_any(names.key_norm if has_kv else None, dim),
            normalizes_values=config.normalizes_values,
            query_growth=config.query_growth,
            growth_period=config.rotary.original_max_position_embeddings if config.rotary else 1,
            score_cap=config.score_cap or 0.0,
            sinks=sinks,
            bias=bias,
            bias_origin=origin if names.relative_bias else 0,
        )
        # GGUF's converter may have split a fused matrix.
        qkv, gate = _split_off_gate(config, find_qkv(config, names.qkv, heads, kv_heads), heads)
        original_qkv, original_gate = _split_off_gate(
            config, find_qkv(config, load.original_names.qkv, heads, kv_heads), heads
        )
        self._gate = (
            load.column_parallel(gate, has_bias, originally=original_gate) if gate else None
        )
        self._qkv = load.column_parallel(qkv, has_bias, originally=original_qkv)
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
        original_heads = list(map(config.original_head, heads))
        original_values = _columns(original_heads, value_dim)
        original_rows = [
            np.concatenate([keys, all_keys + keys, 2 * all_keys + original_values]),
            original_values,
            *[np.array(original_heads)] * 2,
        ]
        originally: list[Part] = [
            (*p[:2], rows) for p, rows in zip(parts, original_rows, strict=True)
        ]
        self._projection = load.column_parallel(parts, has_bias=False, originally=originally)
        self.output = load.row_parallel(
            names.delta_output, all_values, inputs, False, original_values
        )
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


class ConvolutionMixer:
    def __init__(self, config: ConvolutionConfig, load: Loader, layer: int) -> None:
        self._ops = load.ops
        names = load.names
        size = config.channels
        own = load.shard.part(size)
        parts: list[Part] = [
            (names.convolution_input, 3 * size, _span(own, 1, n * size)) for n in range(3)
        ]
        self._projection = load.column_parallel(parts, has_bias=False)
        self.output = load.row_parallel(names.convolution_output, size, own, has_bias=False)
        weights = load.floats(f"{names.convolution}.weight", size, 1, config.taps)[own]
        weights = load.ops.load_parameter(weights.T.ravel())
        self._convolution = Convolution(layer, len(own), config.taps, weights)

    def mix(self, x: Rows, angles: Angles) -> Rows:
        return self._ops.convolve(self._ops.linear(x, self._projection), self._convolution)


Mixer = AttentionMixer | DeltaRuleMixer | ConvolutionMixer
# The module that implements each member of `MixerConfig`
MIXERS: dict[type, Callable[[Any, Loader, int], Mixer]] = {
    AttentionConfig: AttentionMixer,
    DeltaRuleConfig: DeltaRuleMixer,
    ConvolutionConfig: ConvolutionMixer,
}


def _lookahead(shape: ModelConfig, config: AttentionConfig) -> int:
    """The most tokens that a query sees after its own, if its horizon allows."""
    if not shape.pictures:
        return (config.sliding_window or UNLIMITED) - 1
    is_causal = shape.pictures.sees_ahead_in == "windowed" and not config.sliding_window
    return 0 if is_causal else UNLIMITED


def _relative_buckets(distances: NDArray[np.int64]) -> NDArray[np.int64]:
    """T5's buckets. Each direction has one for each distance below 8, then two for each octave."""
    squares = np.maximum(distances**2, 1)
    far = np.minimum(np.log2(squares).astype(np.int64) + 2, _BUCKETS // 2 - 1)
    buckets = np.where(squares < 64, abs(distances), far)
    return np.where(distances > 0, buckets + _BUCKETS // 2, buckets)


def find_qkv(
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


def _split_off_gate(
    config: AttentionConfig, qkv: list[Part], heads: range
) -> tuple[list[Part], list[Part]]:
    """The parts that attention itself takes, and those of any output gate."""
    query, key, value = qkv
    gate: list[Part] = []
    if config.has_output_gate:
        name, size, _ = query
        query = name, 2 * size, _columns([2 * head for head in heads], config.head_dim)
        gate = [(name, 2 * size, _columns([2 * head + 1 for head in heads], config.head_dim))]
    if config.kv_layer is not None:
        return [query], gate
    return [query, key, key if config.values_from_keys else value], gate


def _span(heads: range, dim: int, start: int = 0) -> range:
    return range(start + heads.start * dim, start + heads.stop * dim)


def _columns(heads: Sequence[int], dim: int) -> NDArray[np.int64]:
    return np.concatenate([np.arange(head * dim, (head + 1) * dim) for head in heads])
