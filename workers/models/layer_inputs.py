"""Gemma 4's per-layer embeddings: each layer gets an input of its own for every token."""

from camshaft.workers.backends.interface import Rows
from camshaft.workers.models.feed_forwards import ACTIVATIONS
from camshaft.workers.models.loader import Loader


class LayerInputs:
    """Computes every layer's input from the token and from its usual embedding."""

    def __init__(self, load: Loader) -> None:
        self._ops = load.ops
        names = load.names
        self._width = load.shape.hidden_size_per_layer_input
        hidden = load.shape.hidden_size
        total = len(load.shape.layers) * self._width
        self._table = load.ops.load_matrix([load.token_table(names.inputs_embedding, total)])
        self._projection = load.replicated_matrix(names.inputs_projection, total, hidden)
        self._norm = load.norm(names.inputs_norm, self._width)

    def compute(self, embedded: Rows) -> list[Rows]:
        ops = self._ops
        width = self._width
        inputs = []
        looked_up = ops.sum_over_ranks(ops.embed(self._table, width**0.5))
        projected = ops.scale(ops.linear(embedded, self._projection), ops.shape.hidden_size**-0.5)
        for first in range(0, len(ops.shape.layers) * width, width):
            normed = ops.normalize(ops.columns(projected, first, width), self._norm)
            inputs.append(
                ops.scale(ops.add(normed, ops.columns(looked_up, first, width)), 0.5**0.5)
            )
        return inputs


class InputGate:
    """Adds one layer's input to the hidden state, gated by that state."""

    def __init__(self, load: Loader) -> None:
        self._ops = load.ops
        names = load.names
        width = load.shape.hidden_size_per_layer_input
        hidden = load.shape.hidden_size
        self._gate = load.replicated_matrix(names.input_gate, width, hidden)
        self._projection = load.replicated_matrix(names.input_projection, hidden, width)
        self._norm = load.norm(names.input_norm)
        self._activation = ACTIVATIONS[load.shape.activation]

    def add_to(self, hidden: Rows, layer_input: Rows) -> Rows:
        ops = self._ops
        gated = ops.multiply(
            ops.activated_linear(hidden, self._gate, self._activation), layer_input
        )
        return ops.add(hidden, ops.normalize(ops.linear(gated, self._projection), self._norm))
