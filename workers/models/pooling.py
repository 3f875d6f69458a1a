"""Turns an encoder or a decoder into a model that gives one vector for each input."""

from camshaft.protocol.model_config import PoolerConfig
from camshaft.workers.backends.interface import Matrix, Model, Norm, Rows
from camshaft.workers.models.feed_forwards import ACTIVATIONS
from camshaft.workers.models.loader import Loader


class PooledModel:
    head = None

    def __init__(self, body: Model, config: PoolerConfig, load: Loader) -> None:
        self._body = body
        self._config = config
        self._ops = load.ops
        self._projections: list[tuple[Matrix, str | None, Norm | None]] = []
        inputs = load.shape.hidden_size
        for each in config.projections:
            weight = load.floats(f"{each.name}.weight", each.outputs, inputs)
            bias = load.floats(f"{each.name}.bias", each.outputs) if each.has_bias else None
            norm = load.norm_if_any(each.norm, each.outputs)
            self._projections.append(
                (load.ops.load_exact_matrix(weight, bias), each.activation, norm)
            )
            inputs = each.outputs
        if config.answer_tokens:
            wanted, *unwanted = map(load.head_row, config.answer_tokens)
            weight = (wanted - sum(unwanted)) / load.shape.logits_scaling
            self._projections.append((load.ops.load_exact_matrix(weight), None, None))

    def forward(self) -> Rows:
        ops = self._ops
        vectors = self._body.forward()
        if self._config.reads_all_tokens:
            vectors = ops.pool(vectors, self._config.mode)
        for matrix, activation, norm in self._projections:
            if activation == "gelu":
                vectors = ops.activated_linear(vectors, matrix, ACTIVATIONS[activation])
            else:
                vectors = (ops.tanh_linear if activation else ops.linear)(vectors, matrix)
            vectors = ops.normalize(vectors, norm) if norm else vectors
        return vectors
