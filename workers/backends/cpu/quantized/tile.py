"""Emits IR that multiplies a few rows of quantized activations by a panel.

A quantization group's dot product is an exact integer. These are scaled and added to a float in one
fixed order. So an output's bits depend neither on the other rows, nor on whether the panel was
unpacked first. With FP8 weights, the dot products are sums of floats, likewise in one order.
"""

from typing import Any, NamedTuple

from camshaft.workers.backends.cpu.codegen.host import TILE_ROWS, VECTOR_REGISTERS
from camshaft.workers.backends.cpu.codegen.native import at, load_at, store_at
from camshaft.workers.backends.cpu.codegen.registers import (
    RowWalker,
    allocate,
    each_row_count,
    in_order,
    rolled_loop,
)
from camshaft.workers.backends.cpu.codegen.simd import (
    F32,
    FLOATS,
    I64,
    INTS,
    constant,
    emit_multiply_add,
    emit_prefetch,
)
from camshaft.workers.backends.cpu.quantized.activations import FLOAT8_BOOST
from camshaft.workers.backends.cpu.quantized.dot import choose_dot
from camshaft.workers.backends.cpu.quantized.layout import QUADS_IN_BLOCK, VECTOR_BYTES, Layout
from camshaft.workers.backends.cpu.quantized.strips import FLOAT8_FACTOR, Strip, emit_float8


class Arguments(NamedTuple):
    """The arguments of the function that `emit_multiply` writes. Distances are in bytes."""

    rows: Any
    blocks: Any
    source: Any
    source_stride: Any  # in words
    first_strip: Any
    second_strip: Any
    target: Any  # [rows][TILE_WIDTH] floats
    first_coming: Any  # two places to prefetch from
    second_coming: Any
    coming_step: Any  # how far they move with each block


def tile_rows(layout: Layout) -> int:
    if layout.has_float8_codes:
        return TILE_ROWS - 1  # decoding needs a mask and a spare register
    return TILE_ROWS - choose_dot(layout).spare_registers // 2


def emit_multiply(builder: Any, layout: Layout, lines: int, *values: Any) -> None:
    """Emit a function that also prefetches `lines` cache lines per block from two places."""
    given = Arguments(*values)
    for rows in each_row_count(builder, given.rows, tile_rows(layout)):
        kind = _Float8Tile if layout.has_float8_codes else _Tile
        kind(builder, layout, rows, lines, given).emit()


class _Tile:
    def __init__(
        self, builder: Any, layout: Layout, rows: int, lines: int, given: Arguments
    ) -> None:
        self._builder = builder
        self._layout = layout
        self._rows = rows
        self._lines = lines
        self._given = given
        self._dot = choose_dot(layout)(builder)
        starts = given.first_strip, given.second_strip
        self._strips = [Strip(builder, layout, start, given.blocks) for start in starts]
        source = builder.bitcast(at(builder, given.source), F32.as_pointer())
        self._left = RowWalker(builder, source, given.source_stride, rows)
        self._targets = {
            (row, half): at(builder, given.target, (2 * row + half) * VECTOR_BYTES)
            for row in range(rows)
            for half in range(2)
        }
        # The integer sums need registers most. The floats get some only if there is room.
        self._totals = self._targets
        if 4 * rows + 8 <= VECTOR_REGISTERS:
            self._totals = {cell: allocate(builder, FLOATS) for cell in self._targets}

    def emit(self) -> None:
        builder, layout = self._builder, self._layout
        for total in self._totals.values():
            store_at(builder, total, FLOATS(None))
        with rolled_loop(builder, self._given.blocks) as block:
            for group in range(layout.groups_per_block):
                self._scale_and_add(block, group, self._dot_products(block, group))
            self._left.advance(I64(layout.activation_words))
        for cell, total in self._totals.items():
            store_at(builder, self._targets[cell], load_at(builder, total, FLOATS))

    def _prefetch(self, block: Any, quad: int) -> None:
        """Issue a quad's share of the block's prefetches. All at once, they gain less."""
        builder, given = self._builder, self._given
        offset = builder.mul(block, given.coming_step)
        apart = builder.udiv(given.coming_step, I64(self._lines))
        for nth in range(2 * self._lines):
            if nth * QUADS_IN_BLOCK // (2 * self._lines) == quad:
                coming = given.second_coming if nth % 2 else given.first_coming
                emit_prefetch(builder, at(builder, coming, (offset, 1), (apart, nth // 2)))

    def _word(self, row: int, word: int) -> Any:
        """Load one word of a row's block into every lane, as integers."""
        return self._builder.bitcast(self._left.broadcast(row, word), INTS)

    def _dot_products(self, block: Any, group: int) -> dict[tuple[int, int], Any]:
        layout, dot = self._layout, self._dot
        sums: dict[tuple[int, int], Any] = {}
        quads = range(group * layout.group_size // 4, (group + 1) * layout.group_size // 4)
        for quad in quads:
            self._prefetch(block, quad)
            weights = [dot.prepare(strip.codes(block, quad)) for strip in self._strips]
            for row in range(self._rows):
                if quad == quads[0]:
                    start = INTS(None)
                    if layout.zero_point:
                        start = self._word(row, layout.zero_word(group))
                    sums[row, 0] = sums[row, 1] = start
                activations = self._word(row, quad)
                for half in range(2):
                    added = dot.add(sums[row, half], weights[half], activations)
                    sums[row, half] = in_order(self._builder, added)
        return sums

    def _scale_and_add(self, block: Any, group: int, sums: dict[tuple[int, int], Any]) -> None:
        for half, strip in enumerate(self._strips):
            factors = strip.factors(block, group)
            for row in range(self._rows):
                dots = self._dot.finish(sums[row, half])
                total = self._totals[row, half]
                emit_add_scaled(
                    self._builder, self._layout, self._left, row, group, dots, factors, total
                )


class _Float8Tile(_Tile):
    def _dot_products(self, block: Any, group: int) -> dict[tuple[int, int], Any]:
        builder = self._builder
        sums = dict.fromkeys(self._totals, FLOATS(None))
        for index in range(4 * QUADS_IN_BLOCK):
            quad, byte = divmod(index, 4)
            if byte == 0:
                self._prefetch(block, quad)
            weights = [
                emit_float8(builder, strip.codes(block, quad), byte) for strip in self._strips
            ]
            for row in range(self._rows):
                activation = self._left.broadcast(row, index)
                for half in range(2):
                    added = emit_multiply_add(builder, activation, weights[half], sums[row, half])
                    sums[row, half] = in_order(builder, added)
        return sums

    def _scale_and_add(self, block: Any, group: int, sums: dict[tuple[int, int], Any]) -> None:
        builder = self._builder
        for half, strip in enumerate(self._strips):
            [scale] = strip.factors(block, group)
            scale = builder.fmul(scale, constant(FLOAT8_FACTOR / FLOAT8_BOOST))
            for row in range(self._rows):
                total = self._totals[row, half]
                added = emit_multiply_add(
                    builder, sums[row, half], scale, load_at(builder, total, FLOATS)
                )
                store_at(builder, total, in_order(builder, added))


def emit_add_scaled(
    builder: Any,
    layout: Layout,
    activations: RowWalker,
    row: int,
    group: int,
    dots: Any,
    factors: list[Any],
    total: Any,
) -> None:
    """Scale one row's integer dot products with a quantization group, and add them to `*total`."""
    scale, *offset = factors
    scaled = builder.fmul(builder.sitofp(dots, FLOATS), scale)
    row_scale = activations.broadcast(row, QUADS_IN_BLOCK)
    result = emit_multiply_add(builder, scaled, row_scale, load_at(builder, total, FLOATS))
    if offset:
        row_sum = activations.broadcast(row, layout.offset_word(group))
        result = emit_multiply_add(builder, offset[0], row_sum, result)
    store_at(builder, total, in_order(builder, result))
