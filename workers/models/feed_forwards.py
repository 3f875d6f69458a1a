"""Feed-forwards: the half of a layer that treats each token alone.

Their `add_to` returns the hidden state with the residual added.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from camshaft.protocol.model_config import DenseConfig, ExpertsConfig
from camshaft.workers.backends.interface import Activation, Experts, Rows
from camshaft.workers.models.loader import Loader, Part
from camshaft.workers.models.residual import Residual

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
        load_up = ops.load_gated_matrix if names.gate else ops.load_matrix
        self._up = load_up(*load.column_parallel(parts, has_bias))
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
    if names.experts_gate and not any(map(load.has, names.experts_gate_and_up)):
        apart = names.experts_gate, names.experts_up
        gate_and_up = [load.experts(each, (count, size, width), inner, axis=1) for each in apart]
    else:
        fused = names.experts_gate_and_up
        halves = inner, range(size + inner.start, size + inner.stop)
        gate_and_up = [load.experts(fused, (count, 2 * size, width), h, axis=1) for h in halves]
    scales = load.floats(names.expert_scales, count) if names.expert_scales else np.ones(count)
    return Experts(
        count=count,
        chosen=config.num_experts_per_tok,
        normalizes=config.norm_topk_prob,
        scales=ops.load_parameter(scales),
        gate_and_up=ops.load_experts(gate_and_up, count),
        down=ops.load_experts([down], count),
        activation=ACTIVATIONS[load.shape.activation],
    )
