"""Runs linear layers of many rows on AMX, for int16 and quantized weights."""

from camshaft.workers.backends.cpu.codegen import amx
from camshaft.workers.backends.cpu.codegen.host import LANES, STREAMS, TILE_WIDTH
from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, kernel
from camshaft.workers.backends.cpu.codegen.native import call_native
from camshaft.workers.backends.cpu.codegen.simd import floats, prefetch
from camshaft.workers.backends.cpu.kernels.amx_int16 import (
    CHUNK_WORDS,
    SUMS_BYTES,
    split_chunk,
)
from camshaft.workers.backends.cpu.kernels.linear import (
    PRODUCT_FLOATS,
    Task,
    find_target,
    tile_bounds,
    write_tile,
)
from camshaft.workers.backends.cpu.kernels.operation import QUANTIZED, source_row, target_row
from camshaft.workers.backends.cpu.kernels.threads import divide_up, is_interrupted


@kernel
def run_task(op: Record, task: Task, scratch: Pointer, interrupt: tuple[int, int]) -> None:
    # A task takes far longer than these, and the thread's next one may need other shapes.
    amx.configure(op.matrix.amx.inputs_per_dot)
    if op.matrix.weight_format == QUANTIZED:
        _multiply_quantized(op, task, scratch, interrupt)
    else:
        _multiply_int16(op, task, scratch, interrupt)
    amx.release()


@kernel
def _find_operands(op: Record, task: Task, index: int, weights: int, panel_bytes: int) -> Record:
    """Return the first row that a tile loads, and the tile's arguments for source and prefetch."""
    # A short tile is filled up with neighbouring rows, whose products are ignored.
    start = max(tile_bounds(task, index)[1] - amx.ROWS, 0)
    part = divide_up(panel_bytes, task.end_tile - task.first_tile)  # of the next panel
    ahead = weights + panel_bytes + index * part, part, 4 * op.matrix.plane_stride
    return start, (source_row(op, start), op.source_stride), ahead


@kernel
def _multiply_quantized(
    op: Record, task: Task, scratch: Pointer, interrupt: tuple[int, int]
) -> None:
    kernels = op.matrix.amx.kernels
    blocks = op.matrix.quantized.blocks
    strip_bytes = op.matrix.quantized.strip_bytes
    unpacked = scratch + PRODUCT_FLOATS
    for panel in range(task.first_panel, task.end_panel):
        weights = op.matrix.weights + panel * strip_bytes
        call_native(kernels.unpack, blocks, weights, 4 * op.matrix.plane_stride, unpacked)
        for index in range(task.end_tile - task.first_tile):
            if is_interrupted(interrupt):
                return
            first, end = tile_bounds(task, index)
            for row in range(first, end):  # the hardware doesn't foresee a walk down columns
                prefetch(find_target(op, task, panel, row))
                prefetch(find_target(op, task, panel, row) + LANES)
            start, source, ahead = _find_operands(op, task, index, weights, strip_bytes)
            call_native(kernels.multiply, blocks, *source, unpacked, scratch, *ahead)
            write_tile(op, task, panel, first, end, scratch + (first - start) * TILE_WIDTH)


@kernel
def _multiply_int16(op: Record, task: Task, scratch: Pointer, interrupt: tuple[int, int]) -> None:
    matrix = op.matrix
    kernels = matrix.amx.kernels
    pairs = op.source_width - matrix.amx.split_words - 1
    panel_bytes = 4 * TILE_WIDTH * divide_up(pairs, STREAMS)  # in each plane
    sums = scratch
    other_sums = sums + SUMS_BYTES // 4
    unpacked = other_sums + SUMS_BYTES // 4
    pending = 0, sums, sums, sums, 0, sums, sums  # the fields of an `amx_int16.Pending`: no rows
    for panel in range(task.first_panel, task.end_panel):
        weights = matrix.weights + panel * panel_bytes
        call_native(kernels.unpack, pairs, weights, 4 * matrix.plane_stride, unpacked)
        for index in range(task.end_tile - task.first_tile):
            if is_interrupted(interrupt):
                return
            start, source, ahead = _find_operands(op, task, index, weights, panel_bytes)
            call_native(kernels.multiply, pairs, *source, unpacked, sums, *ahead, *pending)
            first, end = tile_bounds(task, index)
            pending = (
                end - first,
                sums + (first - start) * LANES,
                source_row(op, first) + (op.source_width - 1),
                find_target(op, task, panel, first),
                op.target_stride,
                floats(matrix.weight_scales) + panel * TILE_WIDTH,
                floats(matrix.bias) + panel * TILE_WIDTH,
            )
            sums, other_sums = other_sums, sums
    call_native(kernels.multiply, 0, 0, op.source_stride, 0, 0, 0, 0, 0, *pending)


@kernel
def split_row(op: Record, row: int) -> None:
    """Fill the start of a row of int16 activations with the rest, split into bytes."""
    target = target_row(op, row)
    words = op.matrix.amx.split_words
    for word in range(0, words, CHUNK_WORDS):
        split_chunk(target + words + word, target + word)
