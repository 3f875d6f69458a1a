"""A decoder-only model: a list of layers, each a mixer and a feed-forward."""

from camshaft.protocol.model_config import LayerConfig
from camshaft.workers.backends.interface import Rows
from camshaft.workers.models.feed_forwards import FEED_FORWARDS
from camshaft.workers.models.layer_inputs import InputGate, LayerInputs
from camshaft.workers.models.loader import Loader
from camshaft.workers.models.mixers import MIXERS
from camshaft.workers.models.residual import Residual
from camshaft.workers.models.rotary import Angles, Rotary


class Layer:
    def __init__(self, config: LayerConfig, load: Loader, index: int) -> None:
        self._ops = load.ops
        names = load.names
        self._is_last = index == len(load.shape.layers) - 1
        self._norm = load.norm(names.mixer_norm)
        self._residual = Residual(load, names.mixer_output_norm)
        self._mixer = MIXERS[type(config.mixer)](config.mixer, load, index)
        self._feed_forward = FEED_FORWARDS[type(config.feed_forward)](config.feed_forward, load)
        self._input_gate = InputGate(load) if load.shape.hidden_size_per_layer_input else None
        self._scale = float(load.floats(names.layer_scale, 1)[0]) if names.layer_scale else 1.0

    def forward(self, hidden: Rows, angles: Angles, layer_input: Rows | None) -> Rows:
        ops = self._ops
        mixed = self._mixer.mix(ops.normalize(hidden, self._norm), angles)
        if self._is_last:  # all caches are written, so only the output rows are still needed
            hidden = ops.keep_output_rows(hidden)
            mixed = ops.keep_output_rows(mixed)
            layer_input = ops.keep_output_rows(layer_input) if self._input_gate else None
        hidden = self._residual.add_linear(hidden, mixed, self._mixer.output)
        hidden = self._feed_forward.add_to(hidden)
        if self._input_gate:
            hidden = self._input_gate.add_to(hidden, layer_input)
        return hidden if self._scale == 1 else ops.scale(hidden, self._scale)


class Decoder:
    def __init__(self, load: Loader) -> None:
        shape = load.shape
        self._ops = load.ops
        self._embedding, self.head = load.embedding_and_head()
        self._positions = load.positions()
        self._inputs = LayerInputs(load) if shape.hidden_size_per_layer_input else None
        self._layers = [Layer(each, load.for_layer(n), n) for n, each in enumerate(shape.layers)]
        self._norm = load.norm(
            load.names.final_norm, scale=1 if shape.pooler else 1 / shape.logits_scaling
        )
        self._rotary = Rotary(load.ops)

    def forward(self) -> Rows:
        ops = self._ops
        hidden = ops.sum_over_ranks(ops.embed(self._embedding, ops.shape.embedding_multiplier))
        if self._positions is not None:
            hidden = ops.add(hidden, ops.embed_positions(self._positions))
        angles = self._rotary.angles()
        inputs = self._inputs.compute(hidden) if self._inputs else [None] * len(self._layers)
        for layer, layer_input in zip(self._layers, inputs, strict=True):
            hidden = layer.forward(hidden, angles, layer_input)
            ops.end_layer()
        return ops.normalize(hidden, self._norm)
