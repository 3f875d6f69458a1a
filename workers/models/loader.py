"""Reads this rank's slice of each part of a model, and hands it to the back end."""

import numpy as np
from numpy.typing import NDArray

from camshaft.protocol.model_config import ModelConfig
from camshaft.workers.backends.interface import Matrix, Norm, Ops
from camshaft.workers.weights.checkpoint import Checkpoint
from camshaft.workers.weights.matrices import Quantized, Stored, Weight, join, stack, take_rows

Outputs = range | NDArray[np.int64]
Part = tuple[str, int, Outputs]  # a matrix's name, all its outputs, and those to take


class Loader:
    """Matrices are split as in Megatron: the first of a mixer or a feed-forward by output, and the
    last by input. So ranks need just one all-reduce after each.

    Names are within `prefix`, which is a layer's.
    """

    def __init__(
        self, shape: ModelConfig, checkpoint: Checkpoint, ops: Ops, prefix: str = ""
    ) -> None:
        self.shape, self.ops, self._checkpoint, self._prefix = shape, ops, checkpoint, prefix
        self.names, self.shard = shape.tensor_names, ops.shard

    def for_layer(self, index: int) -> "Loader":
        return Loader(self.shape, self._checkpoint, self.ops, self.names.layer.format(index) + ".")

    def has(self, whole_name: str) -> bool:
        return self._prefix + whole_name in self._checkpoint

    def floats(self, whole_name: str, *shape: int) -> NDArray[np.float32]:
        return stack([self._checkpoint.read(self._prefix + whole_name, *shape)]).astype(np.float32)

    def norm(self, name: str, width: int | None = None, scale: float = 1.0) -> Norm:
        width, bias = width or self.shape.hidden_size, None
        weight = self.floats(f"{name}.weight", width)
        if self.shape.norm == "layer":
            bias = self.ops.load_parameter(self.floats(f"{name}.bias", width) * scale)
        if self.shape.norm == "rms_plus_one":
            weight += 1
        return self.rms_norm(weight * scale)._replace(bias=bias)

    def norm_if_any(self, name: str | None, width: int | None = None) -> Norm | None:
        return self.norm(name, width) if name else None

    def rms_norm(self, weight: Weight) -> Norm:
        return Norm(self.ops.load_parameter(weight), None, self.shape.rms_norm_eps)

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        """Tied tables share one matrix, which may be stored under either name or under both.

        If both are stored and differ, config.json is wrong. As in transformers, each is then used.
        A model with a pooler has no head.
        """
        names, width = [self.names.embedding, self.names.head], self.shape.hidden_size
        if self.shape.is_encoder:
            return self.ops.load_table(self.token_table(names[0], width)), None
        if self.shape.pooler:
            return self.ops.load_matrix([self.token_table(names[0], width)]), None
        if self.shape.tie_word_embeddings:
            stored = [name for name in names if self.has(f"{name}.weight")] or names[:1]
            table = self.token_table(stored[0], width)
            if len(stored) == 1 or _have_same_bits(table, self.token_table(stored[1], width)):
                matrix = self.ops.load_matrix([table])
                return matrix, matrix
        embedding, head = (self.ops.load_matrix([self.token_table(name, width)]) for name in names)
        return embedding, head

    def head_row(self, token: int) -> NDArray[np.float32]:
        """The weights that give one token's logit, as [1, hidden_size]. Every rank has them."""
        shape, name = self.shape, self.names.head
        if shape.tie_word_embeddings and not self.has(f"{name}.weight"):
            name = self.names.embedding
        size, part = (shape.vocab_size, shape.hidden_size), range(token, token + 1)
        return stack([self._checkpoint.read(f"{name}.weight", *size, part=part)]).astype(np.float32)

    def token_table(self, name: str, width: int) -> Stored:
        size = self.shape.vocab_size
        return self._checkpoint.read(f"{name}.weight", size, width, part=self.ops.vocabulary)

    def positions(self) -> Matrix | None:
        if not (name := self.names.position_embedding):
            return None
        first = self.shape.first_position
        return self.table(name, range(first, first + self.shape.max_position_embeddings))

    def table(self, name: str, rows: range) -> Matrix:
        """Embeddings, from one of a tensor's rows to its end. Every rank has them all."""
        size = rows.stop, self.shape.hidden_size
        return self.ops.load_table(self._checkpoint.read(f"{name}.weight", *size, part=rows))

    def whole_matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        """Every rank has all of it."""
        weight = self._checkpoint.read(f"{self._prefix}{name}.weight", outputs, inputs)
        return self.ops.load_matrix([weight])

    def router(self, whole_names: tuple[str, ...], experts: int) -> Matrix:
        weight = self._checkpoint.read(self._choose(whole_names), experts, self.shape.hidden_size)
        return self.ops.load_exact_matrix(stack([weight]))

    def by_output(self, parts: list[Part], has_bias: bool) -> tuple[list[Stored], Weight | None]:
        weights = [self._some_outputs(*part) for part in parts]
        if not has_bias:
            return weights, None
        biases = [self.floats(f"{name}.bias", size)[np.array(rows)] for name, size, rows in parts]
        return weights, stack(biases)

    def by_input(self, name: str, inputs: int, part: range, has_bias: bool) -> Matrix:
        hidden, bias = self.shape.hidden_size, None
        if has_bias and part.start == 0:  # one rank adds it
            bias = self.floats(f"{name}.bias", hidden)
        return self.ops.load_matrix([self._matrix(name, hidden, inputs, part, 1)], bias)

    def experts(
        self, whole_names: tuple[str, ...], shape: tuple[int, int, int], part: range, axis: int
    ) -> Stored:
        """`part` of an axis of [experts, outputs, inputs], as [experts x outputs, inputs]."""
        name, read = self._choose(whole_names), self._checkpoint.read
        if "{}" not in name:
            return read(name, *shape, part=part, axis=axis)
        count, *size = shape
        return join([read(name.format(n), *size, part=part, axis=axis - 1) for n in range(count)])

    def _choose(self, whole_names: tuple[str, ...]) -> str:
        """The one that the checkpoint has. With none, reading the first will give the error."""
        found = (name for name in whole_names if self.has(name.format(0)))
        return self._prefix + next(found, whole_names[0])

    def _some_outputs(self, name: str, outputs: int, rows: Outputs) -> Stored:
        hidden = self.shape.hidden_size
        if isinstance(rows, range):
            return self._matrix(name, outputs, hidden, rows, 0)
        span = range(rows.min(), rows.max() + 1)
        return take_rows(self._matrix(name, outputs, hidden, span, 0), rows - span.start)

    def _matrix(self, name: str, outputs: int, inputs: int, part: range, axis: int) -> Stored:
        name = f"{self._prefix}{name}.weight"
        if not self.names.layers_are_transposed:
            return self._checkpoint.read(name, outputs, inputs, part=part, axis=axis)
        stored = self._checkpoint.read(name, inputs, outputs, part=part, axis=1 - axis)
        return np.ascontiguousarray(stack([stored]).T)


def _have_same_bits(first: Stored, second: Stored) -> bool:
    if isinstance(first, Quantized) or isinstance(second, Quantized):
        return False
    as_integers = f"u{first.itemsize}"  # comparing bfloat16 values is many times slower
    return first.dtype == second.dtype and np.array_equal(
        first.view(as_integers), second.view(as_integers)
    )
