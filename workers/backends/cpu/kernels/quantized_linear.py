"""Linear layers and the embedding over quantized matrices, whose functions are in `quantized`."""

from camshaft.workers.backends.cpu.codegen.host import LANES, TILE_ROWS, TILE_WIDTH
from camshaft.workers.backends.cpu.codegen.native import call_native
from camshaft.workers.backends.cpu.codegen.simd import Pointer, Record, floats, kernel
from camshaft.workers.backends.cpu.kernels.linear import Task, tile_bounds, write_tile
from camshaft.workers.backends.cpu.kernels.threads import is_interrupted
from camshaft.workers.backends.cpu.quantized.kernels import TILES_TO_UNPACK
from camshaft.workers.backends.cpu.quantized.layout import BLOCK

PRODUCT_FLOATS = TILE_ROWS * TILE_WIDTH  # in the scratch memory, before the unpacked panel
_PREFETCH_BYTES = 1024


@kernel
def run_task(op: Record, task: Task, scratch: Pointer, interrupt: tuple[int, int]) -> None:
    tiles, size, apart = task.end_tile - task.first_tile, op.strip_bytes, 4 * op.plane_stride
    unpacked = scratch + PRODUCT_FLOATS, scratch + PRODUCT_FLOATS + op.unpacked_strip_bytes // 4
    step = size // (op.blocks * tiles)
    for panel in range(task.first_panel, task.end_panel):
        if is_interrupted(interrupt):
            return
        start = op.weights + panel * size
        multiply, strips = op.multiply, (floats(start), floats(start + apart))
        if tiles >= TILES_TO_UNPACK:
            for half in range(2):
                call_native(op.unpack, op.blocks, strips[half], unpacked[half])
            multiply, strips = op.multiply_unpacked, unpacked
        for index in range(tiles):
            # A lone tile fetches a little way ahead. Several each fetch a part of the next panel.
            near = op.numbers_offset + _PREFETCH_BYTES
            coming = start + (size + index * size // tiles if tiles > 1 else near)
            first, end = tile_bounds(task, index)
            source = floats(op.source) + first * op.source_stride, op.source_stride
            ahead = coming, coming + apart, step
            call_native(multiply, end - first, op.blocks, *source, *strips, scratch, *ahead)
            write_tile(op, task, panel, first, end, scratch)


@kernel
def quantize_row(op: Record, row: int, scratch: Pointer) -> None:
    source = floats(op.source) + row * op.source_stride
    if op.source_width < op.blocks * BLOCK:  # the matrix's other inputs are multiplied by zero
        for column in range(op.blocks * BLOCK):
            scratch[column] = 0
        for column in range(op.source_width):
            scratch[op.first_input + column] = source[column]
        source = scratch
    call_native(op.quantize, op.blocks, source, floats(op.target) + row * op.target_stride)


@kernel
def read_output(op: Record, output: int, target: Pointer, scratch: Pointer) -> None:
    panel, column = divmod(output, TILE_WIDTH)
    strip = op.weights + column // LANES * 4 * op.plane_stride + panel * op.strip_bytes
    call_native(op.read_output, op.blocks, strip, column % LANES, scratch)
    for k in range(op.target_width):
        target[k] = scratch[k]
