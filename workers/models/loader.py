"""Reads this rank's slice of each part of a model, and hands it to the back end."""

import numpy as np

from camshaft.protocol.model_config import ModelConfig
from camshaft.workers.backends.interface import Matrix, Norm, Ops
from camshaft.workers.weights.checkpoint import Checkpoint
from camshaft.workers.weights.matrices import Quantized, Stored, Weight, stack

Part = tuple[str, int, range]  # a matrix's name, all its outputs, and those to take


class Loader:
    """Splits matrices as Megatron does: qkv, gate and up by output, and the two that follow them by
    input. So ranks need just one all-reduce after attention, and one after the MLP.
    """

    def __init__(self, shape: ModelConfig, checkpoint: Checkpoint, ops: Ops) -> None:
        self._shape, self._checkpoint, self._ops = shape, checkpoint, ops
        self._names, self._shard = shape.tensor_names, ops.shard

    def norm(self, name: str, width: int | None = None) -> Norm:
        shape, width = self._shape, width or self._shape.hidden_size
        weight = self._checkpoint.read_vector(f"{name}.weight", width).astype(np.float32)
        bias = None
        if shape.norm == "layer":
            bias = self._ops.load_parameter(self._checkpoint.read_vector(f"{name}.bias", width))
        if shape.norm == "rms_plus_one":
            weight += 1
        return Norm(self._ops.load_parameter(weight), bias, shape.rms_norm_eps)

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        """Tied tables share one matrix, which may be stored under either name or under both.

        If both are stored and differ, config.json is wrong. As in transformers, each is then used.
        """
        size = self._shape.vocab_size, self._shape.hidden_size
        names = [f"{self._names.embedding}.weight", f"{self._names.head}.weight"]

        def read(name: str) -> Stored:
            return self._checkpoint.read(name, *size, part=self._shard.vocabulary)

        if self._shape.tie_word_embeddings:
            stored = [name for name in names if name in self._checkpoint] or names[:1]
            table = read(stored[0])
            if len(stored) == 1 or _have_same_bits(table, read(stored[1])):
                matrix = self._ops.load_matrix([table])
                return matrix, matrix
        embedding, head = (self._ops.load_matrix([read(name)]) for name in names)
        return embedding, head

    def position_table(self, name: str) -> Matrix:
        size = self._shape.max_position_embeddings, self._shape.hidden_size
        return self._ops.load_matrix([self._checkpoint.read(f"{name}.weight", *size)])

    def qkv(self, layer: str) -> Matrix:
        shape, shard, names = self._shape, self._shard, self._names.qkv
        counts = shape.num_attention_heads, shape.num_key_value_heads, shape.num_key_value_heads
        parts, before = [], 0
        for index, heads in enumerate((shard.heads, shard.kv_heads, shard.kv_heads)):
            name, total = (
                (names[0], sum(counts)) if len(names) == 1 else (names[index], counts[index])
            )
            parts.append((f"{layer}.{name}", total * shape.head_dim, self._values(heads, before)))
            before += counts[index] if len(names) == 1 else 0
        return self._ops.load_matrix(*self._by_output(parts, shape.qkv_bias))

    def attention_output(self, layer: str) -> Matrix:
        shape, name = self._shape, f"{layer}.{self._names.attention_output}"
        inputs, part = shape.num_attention_heads * shape.head_dim, self._values(self._shard.heads)
        return self._by_input(name, inputs, part, shape.attention_output_bias)

    def up(self, layer: str) -> Matrix:
        names, size = (self._names.gate, self._names.up), self._shape.intermediate_size
        parts = [(f"{layer}.{name}", size, self._shard.inner) for name in names if name]
        load = self._ops.load_gated_matrix if self._names.gate else self._ops.load_matrix
        return load(*self._by_output(parts, self._shape.mlp_bias))

    def down(self, layer: str) -> Matrix:
        shape, name = self._shape, f"{layer}.{self._names.down}"
        return self._by_input(name, shape.intermediate_size, self._shard.inner, shape.mlp_bias)

    def _values(self, heads: range, before: int = 0) -> range:
        size = self._shape.head_dim
        return range((before + heads.start) * size, (before + heads.stop) * size)

    def _by_output(self, parts: list[Part], has_bias: bool) -> tuple[list[Stored], Weight | None]:
        hidden, read = self._shape.hidden_size, self._checkpoint.read_vector
        weights = [self._matrix(name, size, hidden, part, 0) for name, size, part in parts]
        if not has_bias:
            return weights, None
        return weights, stack([read(f"{name}.bias", size, part) for name, size, part in parts])

    def _by_input(self, name: str, inputs: int, part: range, has_bias: bool) -> Matrix:
        hidden, bias = self._shape.hidden_size, None
        if has_bias and part.start == 0:  # one rank adds it
            bias = self._checkpoint.read_vector(f"{name}.bias", hidden)
        return self._ops.load_matrix([self._matrix(name, hidden, inputs, part, 1)], bias)

    def _matrix(self, name: str, outputs: int, inputs: int, part: range, axis: int) -> Stored:
        if not self._names.layers_are_transposed:
            return self._checkpoint.read(f"{name}.weight", outputs, inputs, part=part, axis=axis)
        stored = self._checkpoint.read(f"{name}.weight", inputs, outputs, part=part, axis=1 - axis)
        return np.ascontiguousarray(stack([stored]).T)


def _have_same_bits(first: Stored, second: Stored) -> bool:
    if isinstance(first, Quantized) or isinstance(second, Quantized):
        return False
    as_integers = f"u{first.itemsize}"  # comparing bfloat16 values is many times slower
    return first.dtype == second.dtype and np.array_equal(
        first.view(as_integers), second.view(as_integers)
    )
