"""Feed-forwards: the half of a layer that treats each token alone.

Their `add_to` returns the hidden state with the residual added.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from camshaft.protocol.model_config import DenseConfig, ExpertsConfig
from camshaft.workers.backends.interface import Activation, Experts, Part, Rows
from camshaft.workers.models.loader import Loader
from camshaft.workers.models.residual import Residual
from camshaft.workers.weights.matrices import Stored, Weight, take_rows

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # since tanh(x) = 2 sigmoid(2x) - 1
ACTIVATIONS = {
    "silu": Activation(1, 0),
    "gelu_tanh": Activation(_GELU_SLOPE, 0.044715 * _GELU_SLOPE),
    "gelu": Activation(0, 0, is_exact_gelu=True),
}


class Mlp:
    def __init__(self, config: DenseConfig, load: Loader) -> None:
        ops = load.ops
        names = load.names
        size = config.intermediate_size
        inner = load.shard.part(size)
        has_bias = load.shape.mlp_bias
        parts: list[Part] = [(name, size, inner) for name in (names.gate, names.up) if name]
        if names.gate == names.up:
            parts = [(names.up, 2 * size, half) for half in _halves(inner, size)]
        self._up = load.column_parallel(parts, has_bias, is_gated=bool(names.gate))
        self.down = load.row_parallel(names.down, size, inner, has_bias)
        self._multiply = ops.gated_linear if names.gate else ops.activated_linear
        self._activation = ACTIVATIONS[load.shape.activation]

    def expand(self, x: Rows) -> Rows:
        return self._multiply(x, self._up, self._activation)


class DenseFeedForward:
    def __init__(self, config: DenseConfig, load: Loader) -> None:
        self._ops = load.ops
        self._norm = load.norm(load.names.feed_forward_norm)
        self._mlp = Mlp(config, load)
        self._residual = Residual(load, load.names.feed_forward_output_norm)

    def add_to(self, hidden: Rows) -> Rows:
        inner = self._mlp.expand(self._ops.normalize(hidden, self._norm))
        return self._residual.add_linear(hidden, inner, self._mlp.down)


class ExpertsFeedForward:
    """A mixture of experts. Each rank has a slice of every expert, so routing can't skew work."""

    def __init__(self, config: ExpertsConfig, load: Loader) -> None:
        self._ops = load.ops
        names = load.names
        width = load.shape.hidden_size
        self._norm = load.norm(names.feed_forward_norm)
        self._router = load.router(names.router, config.num_experts)
        self._experts = _load_experts(config, load)
        self._shared = config.shared and Mlp(config.shared, load)
        self._residual = Residual(load, names.feed_forward_output_norm)
        # Qwen3.5 has a gate for the shared expert, and Gemma 4 the norms.
        self._shared_gate = self._router_norm = None
        if names.shared_gate:
            self._shared_gate = load.router((f"{names.shared_gate}.weight",), 1)
        if names.router_norm:
            self._router_norm = load.rms_norm(load.floats(names.router_norm, width) * width**-0.5)
        self._experts_norm = load.norm_if_any(names.experts_norm)
        self._experts_output_norm = load.norm_if_any(names.experts_output_norm)
        self._shared_output_norm = load.norm_if_any(names.shared_output_norm)

    def add_to(self, hidden: Rows) -> Rows:
        ops = self._ops
        x = self._ops.normalize(hidden, self._norm)
        for_router = ops.normalize(hidden, self._router_norm) if self._router_norm else x
        for_experts = ops.normalize(hidden, self._experts_norm) if self._experts_norm else x
        routing = for_experts, ops.linear(for_router, self._router), self._experts
        if not self._shared:
            return self._residual.add_experts(hidden, *routing)
        shared = ops.linear(self._shared.expand(x), self._shared.down)
        if self._shared_gate is not None:
            shared = ops.multiply_by_sigmoid(shared, ops.linear(x, self._shared_gate))
        if self._experts_output_norm and self._shared_output_norm:
            routed = ops.sum_over_ranks(ops.mix_experts(*routing))
            routed = ops.normalize(routed, self._experts_output_norm)
            shared = ops.normalize(ops.sum_over_ranks(shared), self._shared_output_norm)
            return self._residual.add(hidden, ops.add(routed, shared))
        both = ops.add_experts(shared, *routing, 1.0)
        return self._residual.add(hidden, ops.sum_over_ranks(both))


# The module that implements each member of `FeedForwardConfig`
FEED_FORWARDS: dict[type, Callable[[Any, Loader], DenseFeedForward | ExpertsFeedForward]] = {
    DenseConfig: DenseFeedForward,
    ExpertsConfig: ExpertsFeedForward,
}


def _load_experts(config: ExpertsConfig, load: Loader) -> Experts:
    ops = load.ops
    names = load.names
    count = config.num_experts
    size = config.moe_intermediate_size
    width = load.shape.hidden_size
    inner = load.shard.part(size)
    down = load.experts(names.experts_down, (count, width, size), inner, axis=2)
    gate_and_up, biases = _read_gates_and_ups(load, count, size)
    down_bias = None
    if load.shape.mlp_bias and inner.start == 0:  # one rank adds it
        down_bias = load.expert_biases(names.experts_down, count, width)[None]
    scales = load.floats(names.expert_scales, count) if names.expert_scales else np.ones(count)
    activation = ACTIVATIONS[load.shape.activation]
    if config.swiglu_limit:
        activation = Activation(config.swiglu_alpha, 0, limit=config.swiglu_limit)
    return Experts(
        count=count,
        chosen=config.num_experts_per_tok,
        normalizes=config.norm_topk_prob,
        scales=ops.load_parameter(scales),
        gate_and_up=ops.load_experts(gate_and_up, count, biases),
        down=ops.load_experts([down], count, down_bias),
        activation=activation,
    )


def _read_gates_and_ups(load: Loader, count: int, size: int) -> tuple[list[Stored], Weight | None]:
    """Read this rank's slice of all experts' gates, then of their ups, and of any biases."""
    names = load.names
    inner = load.shard.part(size)
    is_fused = not names.experts_gate or any(map(load.has, names.experts_gate_and_up))
    sources = (
        [names.experts_gate_and_up] * 2 if is_fused else [names.experts_gate, names.experts_up]
    )
    shape = count, size * (1 + is_fused), load.shape.hidden_size
    if is_fused and names.gates_alternate:
        both = range(2 * inner.start, 2 * inner.stop)
        alternating = load.experts(sources[0], shape, both, axis=1)
        weights = [take_rows(alternating, slice(first, None, 2)) for first in range(2)]
        parts = [both[::2], both[1::2]]
    else:
        parts = _halves(inner, size) if is_fused else [inner, inner]
        weights = [
            load.experts(each, shape, part, axis=1)
            for each, part in zip(sources, parts, strict=True)
        ]
    if not load.shape.mlp_bias:
        return weights, None
    biases = (load.expert_biases(each, *shape[:2]) for each in sources)
    return weights, np.stack([bias[:, part] for bias, part in zip(biases, parts, strict=True)])


def _halves(inner: range, size: int) -> list[range]:
    """A rank's rows of a matrix that holds `size` gates, and then as many ups."""
    return [inner, range(size + inner.start, size + inner.stop)]
