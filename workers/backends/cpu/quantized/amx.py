"""Emits the multiplication of quantized matrices on AMX, with the same bits as `tile`.

AMX makes each block's integer dot products. The vector units then scale them and add them up,
exactly as `tile` does. They can read a tile register only through memory, so they work one block
behind. A layout's groups must be whole blocks.
"""

from functools import cache
from typing import Any

from camshaft.workers.backends.cpu.codegen import amx
from camshaft.workers.backends.cpu.codegen.native import (
    Function,
    at,
    compile_functions,
    load_at,
    store_at,
)
from camshaft.workers.backends.cpu.codegen.registers import RowWalker, rolled_loop, variable
from camshaft.workers.backends.cpu.codegen.simd import F32, FLOATS, I64, INTS
from camshaft.workers.backends.cpu.quantized.layout import VECTOR_BYTES, Layout
from camshaft.workers.backends.cpu.quantized.strips import Strip, emit_unpack
from camshaft.workers.backends.cpu.quantized.tile import emit_add_scaled


@cache
def amx_kernels_for(layout: Layout) -> amx.AmxKernels:
    functions = [
        Function(_emit_unpack_panel, (layout,), 4),
        Function(_emit_multiply, (layout,), len(amx.Arguments._fields)),
    ]
    return amx.AmxKernels(*compile_functions(f"{layout} on AMX", functions))


def _unpacked_strips(builder: Any, layout: Layout, blocks: Any, start: Any) -> list[Any]:
    return [at(builder, start, (blocks, n * layout.unpacked().strip_bytes(1))) for n in range(2)]


def _emit_unpack_panel(
    builder: Any, layout: Layout, blocks: Any, panel: Any, plane_bytes: Any, unpacked: Any
) -> None:
    for plane, target in enumerate(_unpacked_strips(builder, layout, blocks, unpacked)):
        strip = at(builder, panel, (plane_bytes, plane))
        emit_unpack(builder, layout, blocks, strip, target, subtracts_zero=True)


def _emit_multiply(builder: Any, layout: Layout, *values: Any) -> None:
    given = amx.Arguments(*values)
    blocks = given.depth
    starts = _unpacked_strips(builder, layout, blocks, given.unpacked)
    strips = [Strip(builder, layout.unpacked(), start, blocks) for start in starts]
    stride = builder.mul(given.source_stride, I64(4))
    source = builder.bitcast(at(builder, given.source), F32.as_pointer())
    activations = RowWalker(builder, source, given.source_stride, amx.ROWS)
    prefetcher = amx.Prefetcher(builder, given, len(strips), blocks)
    stored = [amx.allocate_sums(builder) for _ in strips]
    totals = [[variable(builder, FLOATS(None)) for _ in range(amx.ROWS)] for _ in strips]

    def start_dot(block: Any, half: int) -> None:
        if half == 0:
            quads = at(builder, given.source, (block, 4 * layout.activation_words))
            amx.emit_load_left(builder, amx.LEFT[0], quads, stride)
        amx.emit_zero(builder, amx.SUMS[half])
        amx.emit_load_right(builder, amx.RIGHT[half], strips[half].code_place(block, 0))
        amx.emit_dot(builder, "ss", amx.SUMS[half], amx.LEFT[0], amx.RIGHT[half])

    def store_sums(half: int) -> None:
        amx.emit_store_sums(builder, amx.SUMS[half], stored[half])

    def add_sums(block: Any, half: int) -> None:
        factors = strips[half].factors(block, 0)
        for row, total in enumerate(totals[half]):
            sums = load_at(builder, at(builder, stored[half], row * VECTOR_BYTES), INTS)
            emit_add_scaled(builder, layout, activations, row, 0, sums, factors, total)

    # As each iteration begins, its block's first sums are in memory and its second in a register.
    start_dot(I64(0), 0)
    start_dot(I64(0), 1)
    store_sums(0)
    last_block = builder.sub(blocks, I64(1))
    with rolled_loop(builder, last_block) as block:
        following = builder.add(block, I64(1))
        start_dot(following, 0)
        store_sums(1)
        add_sums(block, 0)
        start_dot(following, 1)
        store_sums(0)
        add_sums(block, 1)
        prefetcher.emit_part()
        activations.advance(I64(layout.activation_words))
    store_sums(1)
    add_sums(last_block, 0)
    add_sums(last_block, 1)
    prefetcher.emit_part()
    for half, column in enumerate(totals):
        for row, total in enumerate(column):
            place = at(builder, given.target, (2 * row + half) * VECTOR_BYTES)
            store_at(builder, place, builder.load(total))
