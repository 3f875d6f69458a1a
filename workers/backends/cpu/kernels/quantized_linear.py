"""Runs linear layers and lookups on quantized matrices, with the functions of `quantized`."""

from camshaft.workers.backends.cpu.codegen.host import LANES, TILE_WIDTH
from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, kernel
from camshaft.workers.backends.cpu.codegen.native import call_native
from camshaft.workers.backends.cpu.codegen.simd import as_int32, floats
from camshaft.workers.backends.cpu.kernels.linear import (
    PRODUCT_FLOATS,
    Task,
    tile_bounds,
    write_tile,
)
from camshaft.workers.backends.cpu.kernels.operation import source_row, target_row
from camshaft.workers.backends.cpu.kernels.rowwise import copy_exactly, fill_vectors
from camshaft.workers.backends.cpu.kernels.threads import is_interrupted, share
from camshaft.workers.backends.cpu.quantized.kernels import TILES_TO_UNPACK
from camshaft.workers.backends.cpu.quantized.layout import BLOCK
from camshaft.workers.weights.matrices import NO_INPUT

_PREFETCH_BYTES = 768
_BLOCKS_IN_A_PIECE = 24  # with fewer, a task would cost more than it saves


@kernel
def run_task(op: Record, task: Task, scratch: Pointer, interrupt: tuple[int, int]) -> None:
    matrix = op.matrix
    quantized = matrix.quantized
    kernels = quantized.kernels
    tiles = task.end_tile - task.first_tile
    size = quantized.strip_bytes
    apart = 4 * matrix.plane_stride
    first_unpacked = scratch + PRODUCT_FLOATS
    unpacked = first_unpacked, first_unpacked + quantized.unpacked_strip_bytes // 4
    step = size // (quantized.blocks * tiles)
    for panel in range(task.first_panel, task.end_panel):
        if is_interrupted(interrupt):
            return
        start = matrix.weights + panel * size
        multiply = kernels.multiply
        strips = floats(start), floats(start + apart)
        if tiles >= TILES_TO_UNPACK:
            for half in range(2):
                call_native(kernels.unpack, quantized.blocks, strips[half], unpacked[half])
            multiply = kernels.multiply_unpacked
            strips = unpacked
        for index in range(tiles):
            # A lone tile fetches a little way ahead. Several each fetch a part of the next panel.
            near = quantized.codes_start + _PREFETCH_BYTES
            coming = start + (size + index * size // tiles if tiles > 1 else near)
            first, end = tile_bounds(task, index)
            source = source_row(op, first), op.source_stride
            ahead = coming, coming + apart, step
            call_native(multiply, end - first, quantized.blocks, *source, *strips, scratch, *ahead)
            write_tile(op, task, panel, first, end, scratch)


@kernel
def most_pieces(op: Record) -> int:
    """Return the most tasks that may share the rounding of a row. Each block has its own scale."""
    quantized = op.matrix.quantized
    is_rearranged = quantized.order or op.source_width < quantized.blocks * BLOCK
    return 1 if is_rearranged else int(max(quantized.blocks // _BLOCKS_IN_A_PIECE, 1))


@kernel
def quantize_row(op: Record, row: int, piece: int, scratch: Pointer) -> None:
    quantized = op.matrix.quantized
    source = source_row(op, row)
    inputs = quantized.blocks * BLOCK
    if quantized.order:
        order = as_int32(floats(quantized.order))
        for index in range(inputs):
            scratch[index] = source[order[index]] if order[index] != NO_INPUT else 0
        source = scratch
    elif op.source_width < inputs:  # the matrix's other inputs are multiplied by zero
        fill_vectors(scratch, inputs, 0.0)
        copy_exactly(source, scratch + quantized.first_input, op.source_width)
        source = scratch
    first, end = share(quantized.blocks, op.pieces, piece)
    target = target_row(op, row) + first * (op.target_width // quantized.blocks)
    call_native(quantized.kernels.quantize, end - first, source + first * BLOCK, target)


@kernel
def read_output(matrix: Record, output: int, width: int, target: Pointer, scratch: Pointer) -> None:
    """Dequantize one output's weights, which for a tied LM head are a token's embedding."""
    quantized = matrix.quantized
    panel, column = divmod(output, TILE_WIDTH)
    plane, lane = divmod(column, LANES)
    strip = matrix.weights + plane * 4 * matrix.plane_stride + panel * quantized.strip_bytes
    call_native(quantized.kernels.read_output, quantized.blocks, strip, lane, scratch)
    copy_exactly(scratch, target, width)
