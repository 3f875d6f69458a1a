"""Looks up embeddings, in a plain table or in the panels of a matrix that the LM head shares."""

from typing import NamedTuple

from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, kernel
from camshaft.workers.backends.cpu.codegen.simd import floats
from camshaft.workers.backends.cpu.kernels import linear, quantized_linear
from camshaft.workers.backends.cpu.kernels.operation import (
    PLAIN_ROWS,
    QUANTIZED,
    target_row,
)
from camshaft.workers.backends.cpu.kernels.rowwise import copy_exactly, fill_vectors


class EmbedArguments(NamedTuple):
    matrix: linear.Matrix
    first_token: int  # this rank's part of the vocabulary
    end_token: int
    scale: float

    @property
    def scratch_floats(self) -> int:
        return self.matrix.scratch_floats


@kernel
def embed_row(op: Record, row: int, token: int, scratch: Pointer) -> None:
    """Write a token's scaled embedding, or zeros if another rank holds it."""
    target = target_row(op, row)
    width = op.target_width
    if not op.first_token <= token < op.end_token:
        fill_vectors(target, width, 0.0)
        return
    index = token - op.first_token
    if op.matrix.weight_format == PLAIN_ROWS:
        copy_exactly(floats(op.matrix.weights) + index * width, target, width)
    elif op.matrix.weight_format == QUANTIZED:
        quantized_linear.read_output(op.matrix, index, width, target, scratch)
    else:
        linear.read_output(op.matrix, index, width, target, scratch)
    for column in range(width):
        target[column] = target[column] * op.scale
