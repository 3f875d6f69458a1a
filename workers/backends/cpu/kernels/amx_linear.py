"""Runs linear layers of many rows on AMX, for int16 and quantized weights."""

from camshaft.workers.backends.cpu.codegen import amx
from camshaft.workers.backends.cpu.codegen.host import LANES, STREAMS, TILE_WIDTH
from camshaft.workers.backends.cpu.codegen.native import call_native
from camshaft.workers.backends.cpu.codegen.simd import Pointer, Record, floats, kernel, prefetch
from camshaft.workers.backends.cpu.kernels.linear import (
    PRODUCT_FLOATS,
    Task,
    find_target,
    tile_bounds,
    write_tile,
)
from camshaft.workers.backends.cpu.kernels.operation import QUANTIZED
from camshaft.workers.backends.cpu.kernels.threads import divide_up, is_interrupted


@kernel
def run_task(op: Record, task: Task, scratch: Pointer, interrupt: tuple[int, int]) -> None:
    # A task takes far longer than these, and the next may need other shapes or another thread.
    amx.configure(op.matrix.amx.inputs_per_dot)
    _multiply_panels(op, task, scratch, interrupt)
    amx.release()


@kernel
def _multiply_panels(op: Record, task: Task, scratch: Pointer, interrupt: tuple[int, int]) -> None:
    matrix = op.matrix
    kernels = matrix.amx.kernels
    if matrix.weight_format == QUANTIZED:
        depth = matrix.quantized.blocks
        panel_bytes = matrix.quantized.strip_bytes  # in each plane
    else:
        depth = op.source_width - matrix.amx.split_words - 1
        panel_bytes = 4 * TILE_WIDTH * divide_up(depth, STREAMS)
    plane_bytes = 4 * matrix.plane_stride
    unpacked = scratch + PRODUCT_FLOATS
    tiles = task.end_tile - task.first_tile
    prefetch_bytes = divide_up(panel_bytes, tiles)  # each tile fetches a part of the next panel

    for panel in range(task.first_panel, task.end_panel):
        weights = matrix.weights + panel * panel_bytes
        call_native(kernels.unpack, depth, weights, plane_bytes, unpacked)
        for index in range(tiles):
            if is_interrupted(interrupt):
                return
            first, end = tile_bounds(task, index)
            targets = find_target(op, task, panel, 0)
            for row in range(first, end):  # the hardware doesn't foresee a walk down columns
                prefetch(targets + row * op.target_stride)
                prefetch(targets + row * op.target_stride + LANES)
            # A short tile is filled up with neighbouring rows, whose products are ignored.
            start = max(end - amx.ROWS, 0)
            source = floats(op.source) + start * op.source_stride, op.source_stride
            ahead = weights + panel_bytes + index * prefetch_bytes, prefetch_bytes, plane_bytes
            call_native(kernels.multiply, depth, *source, unpacked, scratch, *ahead)
            write_tile(op, task, panel, first, end, scratch + (first - start) * TILE_WIDTH)


@kernel
def split_row(op: Record, row: int) -> None:
    """Fill the start of a row of int16 activations with the rest, split into bytes."""
    target = floats(op.target) + row * op.target_stride
    words = op.matrix.amx.split_words
    for word in range(0, words, amx.CHUNK_WORDS):
        amx.split_chunk(target + words + word, target + word)
