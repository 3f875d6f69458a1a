"""A decoder or an encoder: a list of layers, each a mixer and a feed-forward."""

from camshaft.protocol.model_config import DenseConfig, LayerConfig
from camshaft.workers.backends.interface import Rows
from camshaft.workers.models.feed_forwards import FEED_FORWARDS, Mlp
from camshaft.workers.models.layer_inputs import InputGate, LayerInputs
from camshaft.workers.models.loader import Loader
from camshaft.workers.models.mixers import MIXERS
from camshaft.workers.models.residual import Residual
from camshaft.workers.models.rotary import Angles, Rotary


class Layer:
    def __init__(self, config: LayerConfig, load: Loader, index: int) -> None:
        self._ops = load.ops
        names = load.names
        self._keeps_output_rows = _needs_only_output_rows(load, index)
        self._norm = load.norm(names.mixer_norm) if index or load.shape.has_first_norm else None
        self._residual = Residual(load, names.mixer_output_norm)
        self._mixer = MIXERS[type(config.mixer)](config.mixer, load, index)
        self._feed_forward = FEED_FORWARDS[type(config.feed_forward)](config.feed_forward, load)
        self._input_gate = InputGate(load) if load.shape.hidden_size_per_layer_input else None
        self._scale = float(load.floats(names.layer_scale, 1)[0]) if names.layer_scale else 1.0

    def forward(self, hidden: Rows, angles: Angles, layer_input: Rows | None) -> Rows:
        ops = self._ops
        mixed = self._mixer.mix(ops.normalize(hidden, self._norm) if self._norm else hidden, angles)
        if self._keeps_output_rows:
            hidden = ops.keep_output_rows(hidden)
            mixed = ops.keep_output_rows(mixed)
            layer_input = ops.keep_output_rows(layer_input) if self._input_gate else None
        hidden = self._residual.add_linear(hidden, mixed, self._mixer.output)
        hidden = self._feed_forward.add_to(hidden)
        if self._input_gate:
            hidden = self._input_gate.add_to(hidden, layer_input)
        return hidden if self._scale == 1 else ops.scale(hidden, self._scale)


class PostNormLayer:
    """A layer of the original transformer and of BERT, in which each norm follows its residual."""

    def __init__(self, config: LayerConfig, load: Loader, index: int) -> None:
        assert isinstance(config.feed_forward, DenseConfig)
        self._ops = load.ops
        self._keeps_output_rows = _needs_only_output_rows(load, index)
        self._residual = Residual(load, None)
        self._mixer = MIXERS[type(config.mixer)](config.mixer, load, index)
        self._mixer_norm = load.norm(load.names.mixer_norm)
        self._mlp = Mlp(config.feed_forward, load)
        self._mlp_norm = load.norm(load.names.feed_forward_norm)

    def forward(self, hidden: Rows, angles: Angles, layer_input: None) -> Rows:
        ops = self._ops
        add_linear = self._residual.add_linear
        mixed = self._mixer.mix(hidden, angles)
        if self._keeps_output_rows:
            hidden = ops.keep_output_rows(hidden)
            mixed = ops.keep_output_rows(mixed)
        hidden = ops.normalize(add_linear(hidden, mixed, self._mixer.output), self._mixer_norm)
        hidden = add_linear(hidden, self._mlp.expand(hidden), self._mlp.down)
        return ops.normalize(hidden, self._mlp_norm)


def _needs_only_output_rows(load: Loader, index: int) -> bool:
    """Whether this is the last layer, after whose mixer nothing reads the other rows."""
    pooler = load.shape.pooler
    return index == len(load.shape.layers) - 1 and not (pooler and pooler.reads_all_tokens)


class Transformer:
    def __init__(self, load: Loader) -> None:
        shape = load.shape
        names = load.names
        self._ops = load.ops
        self._embedding, self.head = load.embedding_and_head()
        self._positions = load.positions()
        self._segments = None
        if names.segment_embedding:
            self._segments = load.table(names.segment_embedding, range(shape.type_vocab_size))
        self._embedding_norm = load.norm_if_any(names.embedding_norm)
        self._inputs = LayerInputs(load) if shape.hidden_size_per_layer_input else None
        kind = PostNormLayer if shape.norms_follow_residuals else Layer
        self._layers = [kind(each, load.for_layer(n), n) for n, each in enumerate(shape.layers)]
        scale = 1 if shape.pooler else 1 / shape.logits_scaling
        self._norm = load.norm(names.final_norm, scale=scale) if names.final_norm else None
        self._rotary = Rotary(load.ops)

    def forward(self) -> Rows:
        """Return every row if a pooler reads them all, and otherwise only the output rows."""
        ops = self._ops
        hidden = ops.sum_over_ranks(ops.embed(self._embedding, ops.shape.embedding_multiplier))
        if pictures := ops.shape.pictures:
            hidden = ops.overlay(hidden, 0, adds=False)
        if self._segments is not None:
            hidden = ops.add(hidden, ops.embed_segments(self._segments))
        if self._positions is not None:
            hidden = ops.add(hidden, ops.embed_positions(self._positions))
        if self._embedding_norm:
            hidden = ops.normalize(hidden, self._embedding_norm)
        angles = self._rotary.angles()
        inputs = self._inputs.compute(hidden) if self._inputs else [None] * len(self._layers)
        for done, (layer, layer_input) in enumerate(zip(self._layers, inputs, strict=True), 1):
            hidden = layer.forward(hidden, angles, layer_input)
            if pictures and done <= pictures.added_layers:
                hidden = ops.overlay(hidden, done * ops.shape.hidden_size, adds=True)
            ops.end_layer()
        return ops.normalize(hidden, self._norm) if self._norm else hidden
