"""Looks up embeddings, in a plain table or in the panels of a matrix that the LM head shares."""

from typing import NamedTuple

from camshaft.workers.backends.cpu.codegen import tile
from camshaft.workers.backends.cpu.codegen.host import COMPACTS_WEIGHTS, LANES, STREAMS, TILE_WIDTH
from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, kernel
from camshaft.workers.backends.cpu.codegen.simd import as_int16, as_int32, floats, store
from camshaft.workers.backends.cpu.kernels import linear, quantized_linear
from camshaft.workers.backends.cpu.kernels.operation import (
    BFLOAT16,
    BFLOAT16_PAIRS,
    FLOAT16,
    INT16_PAIRS,
    PLAIN_ROWS,
    QUANTIZED,
    target_row,
)
from camshaft.workers.backends.cpu.kernels.rowwise import copy_exactly, fill_vectors
from camshaft.workers.backends.cpu.kernels.threads import divide_up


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
        _read_output(op.matrix, index, width, target, scratch)
    for column in range(width):
        target[column] = target[column] * op.scale


@kernel
def _read_output(
    matrix: Record, output: int, width: int, target: Pointer, scratch: Pointer
) -> None:
    """Widen one output's weights, so that a tied LM head serves as the embedding table too."""
    words = linear.row_words(matrix)
    column = output % TILE_WIDTH
    inputs_in_row = 2 if matrix.weight_format in (INT16_PAIRS, BFLOAT16_PAIRS) else 1
    turns = divide_up(width, inputs_in_row * STREAMS)
    panel = floats(matrix.weights) + output // TILE_WIDTH * turns * words
    for k in range(width):
        turn, stream = divmod(k >> (inputs_in_row - 1), STREAMS)
        weights = panel + stream * matrix.plane_stride + turn * words
        if COMPACTS_WEIGHTS and linear.is_compact(matrix):
            low, high = tile.read_compact(weights, weights)
            store(scratch, low)
            store(scratch + LANES, high)
            weights = scratch
        if matrix.weight_format == INT16_PAIRS:
            target[k] = as_int16(weights)[2 * column + k % 2] * floats(matrix.weight_scales)[output]
            continue
        if matrix.weight_format == BFLOAT16_PAIRS:
            as_int32(target)[k] = as_int32(weights)[column] >> (k % 2 * 16) << 16
            continue
        if matrix.weight_format == BFLOAT16:
            low, high = tile.read_bfloat16(weights, weights + words // 2)
        elif matrix.weight_format == FLOAT16:
            low, high = tile.read_float16(weights, weights + words // 2)
        else:
            low, high = tile.read_float32(weights, weights + words // 2)
        store(scratch, low)
        store(scratch + LANES, high)
        target[k] = scratch[column]
