"""A BERT-style encoder: attention is bidirectional, and each norm follows its residual."""

from camshaft.protocol.model_config import AttentionConfig, DenseConfig, LayerConfig
from camshaft.workers.backends.interface import Rows
from camshaft.workers.models.feed_forwards import Mlp
from camshaft.workers.models.loader import Loader
from camshaft.workers.models.mixers import AttentionMixer
from camshaft.workers.models.residual import Residual


class EncoderLayer:
    def __init__(self, config: LayerConfig, load: Loader, index: int) -> None:
        assert isinstance(config.mixer, AttentionConfig)
        assert isinstance(config.feed_forward, DenseConfig)
        shape = load.shape
        self._ops = load.ops
        self._residual = Residual(load, None)
        self._mixer = AttentionMixer(config.mixer, load, index)
        self._mixer_norm = load.norm(load.names.mixer_norm)
        self._mlp = Mlp(config.feed_forward, load)
        self._mlp_norm = load.norm(load.names.feed_forward_norm)
        pools_one_token = shape.pooler and not shape.pooler.reads_all_tokens
        self._keeps_output_rows = pools_one_token and index == len(shape.layers) - 1

    def forward(self, hidden: Rows) -> Rows:
        ops = self._ops
        add_linear = self._residual.add_linear
        mixed = self._mixer.mix(hidden, angles={})
        if self._keeps_output_rows:
            hidden = ops.keep_output_rows(hidden)
            mixed = ops.keep_output_rows(mixed)
        hidden = ops.normalize(add_linear(hidden, mixed, self._mixer.output), self._mixer_norm)
        hidden = add_linear(hidden, self._mlp.expand(hidden), self._mlp.down)
        return ops.normalize(hidden, self._mlp_norm)


class Encoder:
    def __init__(self, load: Loader) -> None:
        shape = load.shape
        names = load.names
        self._ops = load.ops
        assert names.segment_embedding and names.embedding_norm
        self._embedding, self.head = load.embedding_and_head()
        self._positions = load.positions()
        self._segments = load.table(names.segment_embedding, range(shape.type_vocab_size))
        self._norm = load.norm(names.embedding_norm)
        self._layers = [
            EncoderLayer(each, load.for_layer(n), n) for n, each in enumerate(shape.layers)
        ]

    def forward(self) -> Rows:
        """Return every row if the pooler reads them all, and otherwise only the output rows."""
        ops = self._ops
        hidden = ops.sum_over_ranks(ops.embed(self._embedding, 1.0))
        hidden = ops.add(hidden, ops.embed_segments(self._segments))
        hidden = ops.add(hidden, ops.embed_positions(self._positions))
        hidden = ops.normalize(hidden, self._norm)
        for layer in self._layers:
            hidden = layer.forward(hidden)
            ops.end_layer()
        return hidden
