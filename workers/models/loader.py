"""Reads this rank's slice of each part of a model, and hands it to the back end."""

import numpy as np
from numpy.typing import NDArray

from camshaft.protocol.tower_config import NormKind
from camshaft.workers.backends.interface import Adaptable, Indexes, Matrix, Norm, Ops, Part
from camshaft.workers.weights.checkpoint import Checkpoint
from camshaft.workers.weights.matrices import Quantized, Stored, Weight, join, stack, take_rows


class Loader:
    """Loads tensors of one layer, or else those outside the layers.

    Matrices are split as in Megatron: the first of a mixer or a feed-forward is column-parallel,
    and the last is row-parallel. So ranks need just one all-reduce after each.
    """

    def __init__(self, checkpoint: Checkpoint, ops: Ops, layer: int | None = None) -> None:
        self.shape = ops.shape
        self.ops = ops
        self._checkpoint = checkpoint
        self.names = ops.shape.tensor_names
        self.original_names = ops.shape.original_names or self.names
        self._prefix, self._original_prefix = (
            "" if layer is None else f"{names.layer.format(layer)}."
            for names in (self.names, self.original_names)
        )
        self.shard = ops.shard

    def for_layer(self, index: int) -> "Loader":
        return Loader(self._checkpoint, self.ops, index)

    def for_model(self) -> "Loader":
        return Loader(self._checkpoint, self.ops)

    def has(self, full_name: str) -> bool:
        return self._prefix + full_name in self._checkpoint

    def floats(self, full_name: str, *shape: int, part: range | None = None) -> NDArray[np.float32]:
        stored = self._checkpoint.read(self._prefix + full_name, *shape, part=part)
        return stack([stored]).astype(np.float32)

    def norm(
        self, name: str, width: int | None = None, scale: float = 1.0, kind: NormKind | None = None
    ) -> Norm:
        kind = kind or self.shape.norm
        width = width or self.shape.hidden_size
        bias = None
        weight = self.floats(f"{name}.weight", width)
        if kind == "layer":
            bias = self.ops.load_parameter(self.floats(f"{name}.bias", width) * scale)
        if kind == "layer_without_bias":
            bias = self.ops.load_parameter(np.zeros(width, np.float32))
        if kind == "rms_plus_one":
            weight += 1
        return self.rms_norm(weight * scale)._replace(bias=bias)

    def norm_if_any(self, name: str | None, width: int | None = None) -> Norm | None:
        return self.norm(name, width) if name else None

    def rms_norm(self, weight: Weight) -> Norm:
        return Norm(self.ops.load_parameter(weight), None, self.shape.rms_norm_eps)

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        """Load the token embedding and the LM head. A model with a pooler has no head.

        Tied tables share one matrix, which may be stored under either name or under both. If both
        are stored and differ, config.json is wrong. As in transformers, each is then used.
        """
        names = [self.names.embedding, self.names.head]
        width = self.shape.hidden_size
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
        shape = self.shape
        name = self.names.head
        if shape.tie_word_embeddings and not self.has(f"{name}.weight"):
            name = self.names.embedding
        part = range(token, token + 1)
        return self.floats(
            f"{name}.weight", shape.head_size or shape.vocab_size, shape.hidden_size, part=part
        )

    def token_table(self, name: str, width: int) -> Stored:
        size = self.shape.vocab_size
        return self._checkpoint.read(f"{name}.weight", size, width, part=self.ops.vocabulary)

    def positions(self) -> Matrix | None:
        if not (name := self.names.position_embedding):
            return None
        first = self.shape.first_position
        return self.table(name, range(first, first + self.shape.max_position_embeddings))

    def table(self, name: str, rows: range) -> Matrix:
        """Load `rows` of an embedding table, on every rank. The tensor must end where they do."""
        size = rows.stop, self.shape.hidden_size
        return self.ops.load_table(self._checkpoint.read(f"{name}.weight", *size, part=rows))

    def replicated_matrix(
        self, name: str, outputs: int, inputs: int, has_bias: bool = False
    ) -> Matrix:
        weight = self._checkpoint.read(f"{self._prefix}{name}.weight", outputs, inputs)
        bias = self.floats(f"{name}.bias", outputs) if has_bias else None
        matrix = self.ops.load_matrix([weight], bias)
        return self._adaptable(matrix, [(name, outputs, range(outputs))], inputs, range(inputs))

    def router(self, full_names: tuple[str, ...], experts: int) -> Matrix:
        name = self._choose(full_names)
        weight = self._checkpoint.read(name, experts, self.shape.hidden_size)
        bias = (
            stack([self._checkpoint.read(_bias_of(name), experts)]) if self.shape.mlp_bias else None
        )
        return self.ops.load_exact_matrix(stack([weight]), bias)

    def column_parallel(
        self,
        parts: list[Part],
        has_bias: bool,
        is_gated: bool = False,
        originally: list[Part] | None = None,
    ) -> Matrix:
        """Load this rank's outputs of several matrices, fused into one.

        `originally` is the same in the original checkpoint, if GGUF differs in more than names.
        """
        weights = [self._some_outputs(*part) for part in parts]
        bias = None
        if has_bias:
            bias = stack(
                [self.floats(f"{n}.bias", size)[np.array(rows)] for n, size, rows in parts]
            )
        matrix = (self.ops.load_gated_matrix if is_gated else self.ops.load_matrix)(weights, bias)
        hidden = self.shape.hidden_size
        return self._adaptable(matrix, originally or parts, hidden, range(hidden))

    def row_parallel(
        self, name: str, inputs: int, part: range, has_bias: bool, originally: Indexes | None = None
    ) -> Matrix:
        """Load this rank's inputs of a matrix whose outputs are the hidden state."""
        hidden = self.shape.hidden_size
        bias = None
        if has_bias and part.start == 0:  # one rank adds it
            bias = self.floats(f"{name}.bias", hidden)
        matrix = self.ops.load_matrix([self._matrix(name, hidden, inputs, part, 1)], bias)
        columns = part if originally is None else originally
        return self._adaptable(matrix, [(name, hidden, range(hidden))], inputs, columns)

    def _adaptable(
        self, matrix: Matrix, parts: list[Part], all_inputs: int, inputs: Indexes
    ) -> Matrix:
        original = self.names.translate_to(self.original_names)
        parts = [
            (self._original_prefix + original.get(n, n), size, rows) for n, size, rows in parts
        ]
        self.ops.add_adaptable(Adaptable(matrix, parts, all_inputs, inputs))
        return matrix

    def experts(
        self, full_names: tuple[str, ...], shape: tuple[int, int, int], part: range, axis: int
    ) -> Stored:
        """Read a slice of [experts, outputs, inputs], as [experts x outputs, inputs]."""
        name = self._choose(full_names)
        read = self._checkpoint.read
        count, outputs, inputs = shape
        if "{}" in name:
            each = (name.format(n) for n in range(count))
            return join([read(one, outputs, inputs, part=part, axis=axis - 1) for one in each])
        # Qwen3-VL's were published transposed, and transformers saves them the usual way.
        is_usual = outputs != inputs and self._checkpoint.shape_of(name) == shape
        if is_usual or not self.names.experts_are_transposed or self._checkpoint.is_quantized(name):
            return read(name, *shape, part=part, axis=axis)
        stored = stack([read(name, count, inputs, outputs, part=part, axis=3 - axis)])
        by_expert = stored.reshape(count, -1, stored.shape[1]).swapaxes(1, 2)
        return by_expert.reshape(-1, by_expert.shape[2])

    def expert_biases(self, full_names: tuple[str, ...], count: int, outputs: int) -> Weight:
        return stack([self._checkpoint.read(_bias_of(self._choose(full_names)), count, outputs)])

    def _choose(self, full_names: tuple[str, ...]) -> str:
        """The first name that the checkpoint has, or else the first, so that reading it fails."""
        found = (name for name in full_names if self.has(name.format(0)))
        return self._prefix + next(found, full_names[0])

    def _some_outputs(self, name: str, outputs: int, rows: Indexes) -> Stored:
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


def _bias_of(full_name: str) -> str:
    return full_name.removesuffix("weight") + ("bias" if full_name.endswith("weight") else "_bias")


def _have_same_bits(first: Stored, second: Stored) -> bool:
    if isinstance(first, Quantized) or isinstance(second, Quantized):
        return False
    as_integers = f"u{first.itemsize}"  # comparing bfloat16 values is many times slower
    return first.dtype == second.dtype and np.array_equal(
        first.view(as_integers), second.view(as_integers)
    )
