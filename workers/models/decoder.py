"""A decoder-only transformer."""

import math

from camshaft.protocol.model_config import ModelConfig, RotaryConfig
from camshaft.workers.backends.interface import Activation, Attention, Matrix, Norm, Ops, Rows
from camshaft.workers.models.loader import Loader
from camshaft.workers.models.rotary import rotary_frequencies
from camshaft.workers.weights.checkpoint import Checkpoint

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # since tanh(x) = 2 sigmoid(2x) - 1
_ACTIVATIONS = {
    "silu": Activation(1, 0),
    "gelu_tanh": Activation(_GELU_SLOPE, 0.044715 * _GELU_SLOPE),
}


class Layer:
    def __init__(self, shape: ModelConfig, load: Loader, index: int) -> None:
        names, slides = shape.tensor_names, index in shape.sliding_layers
        layer = names.layer.format(index)

        def norm_if_any(name: str | None, width: int | None = None) -> Norm | None:
            return load.norm(f"{layer}.{name}", width) if name else None

        self.rotary: RotaryConfig | None = (slides and shape.sliding_rotary) or shape.rotary
        # YaRN lengthens queries and keys alike, which comes to a larger scale.
        stretch = (self.rotary and self.rotary.attention_factor) or 1.0
        self.attention = Attention(
            layer=index,
            scale=(shape.query_scale or shape.head_dim**-0.5) * stretch**2,
            window=shape.sliding_window if slides else 0,
            query_norm=norm_if_any(names.query_norm, shape.head_dim),
            key_norm=norm_if_any(names.key_norm, shape.head_dim),
        )
        self.attention_norm = load.norm(f"{layer}.{names.attention_norm}")
        self.qkv, self.attention_output = load.qkv(layer), load.attention_output(layer)
        self.attention_output_norm = norm_if_any(names.attention_output_norm)
        self.mlp_norm = load.norm(f"{layer}.{names.mlp_norm}")
        self.up, self.down = load.up(layer), load.down(layer)
        self.mlp_output_norm = norm_if_any(names.mlp_output_norm)


class Decoder:
    def __init__(self, shape: ModelConfig, checkpoint: Checkpoint, ops: Ops) -> None:
        self.shape, self.ops = shape, ops
        load, names = Loader(shape, checkpoint, ops), shape.tensor_names
        self.embedding, self.head = load.embedding_and_head()
        self.positions = names.position_embedding and load.position_table(names.position_embedding)
        self.layers = [Layer(shape, load, index) for index in range(shape.num_hidden_layers)]
        self.norm = load.norm(names.final_norm)
        self.frequencies = {
            rotary: ops.load_parameter(rotary_frequencies(rotary, shape.head_dim))
            for rotary in (shape.rotary, shape.sliding_rotary)
            if rotary
        }

    def forward(self) -> Rows:
        ops, shape = self.ops, self.shape
        hidden = ops.sum_over_ranks(ops.embed(self.embedding, shape.embedding_scale))
        if self.positions:
            hidden = ops.add(hidden, ops.embed_positions(self.positions))
        angles = {rotary: ops.rotary_angles(its) for rotary, its in self.frequencies.items()}
        activate = ops.gated_linear if shape.tensor_names.gate else ops.activated_linear
        for layer in self.layers:
            qkv = ops.linear(ops.normalize(hidden, layer.attention_norm), layer.qkv)
            attended = ops.attend(qkv, layer.rotary and angles[layer.rotary], layer.attention)
            if layer is self.layers[-1]:  # all KV is stored, so only sampled rows need go on
                hidden, attended = ops.keep_output_rows(hidden), ops.keep_output_rows(attended)
            hidden = self._add(
                hidden, attended, layer.attention_output, layer.attention_output_norm
            )
            normed = ops.normalize(hidden, layer.mlp_norm)
            inner = activate(normed, layer.up, _ACTIVATIONS[shape.activation])
            hidden = self._add(hidden, inner, layer.down, layer.mlp_output_norm)
        return ops.normalize(hidden, self.norm)

    def _add(self, hidden: Rows, x: Rows, matrix: Matrix, norm: Norm | None) -> Rows:
        ops = self.ops
        if norm is None and ops.group.size == 1:
            return ops.add_linear(hidden, x, matrix)
        result = ops.sum_over_ranks(ops.linear(x, matrix))
        return ops.add(hidden, ops.normalize(result, norm) if norm else result)
