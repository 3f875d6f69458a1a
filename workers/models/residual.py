"""Adds the result of a mixer or a feed-forward to the hidden state."""

from camshaft.workers.backends.interface import Experts, Matrix, Rows
from camshaft.workers.models.loader import Loader


class Residual:
    def __init__(self, load: Loader, norm_name: str | None) -> None:
        self._ops = load.ops
        self._norm = load.norm_if_any(norm_name)
        self._scale = load.shape.residual_multiplier

    def add(self, hidden: Rows, result: Rows) -> Rows:
        """Add a `result` that is already summed over the ranks."""
        ops = self._ops
        return ops.add(
            hidden, ops.normalize(result, self._norm) if self._norm else result, self._scale
        )

    def add_linear(self, hidden: Rows, x: Rows, matrix: Matrix) -> Rows:
        """Add `x` times a row-parallel matrix, in one fused operation where possible."""
        ops = self._ops
        if self._norm is None and ops.communicator.size == 1:
            return ops.add_linear(hidden, x, matrix, self._scale)
        return self.add(hidden, ops.sum_over_ranks(ops.linear(x, matrix)))

    def add_experts(self, hidden: Rows, x: Rows, router_logits: Rows, experts: Experts) -> Rows:
        """Add the mixture of experts, likewise fused where possible."""
        ops = self._ops
        if self._norm is None and ops.communicator.size == 1:
            return ops.add_experts(hidden, x, router_logits, experts, self._scale)
        return self.add(hidden, ops.sum_over_ranks(ops.mix_experts(x, router_logits, experts)))
