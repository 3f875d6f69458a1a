"""IR that decodes a strip: for a tile, into the unpacked layout, or into one output's floats."""

from typing import Any

from llvmlite import ir

from camshaft.workers.backends.cpu.codegen.host import LANES
from camshaft.workers.backends.cpu.codegen.native import at, load_at, store_at
from camshaft.workers.backends.cpu.codegen.registers import rolled_loop
from camshaft.workers.backends.cpu.codegen.simd import (
    BYTES,
    F32,
    FLOAT16_BITS,
    FLOATS,
    I32,
    I64,
    INTS,
    emit_from_float16,
    emit_multiply_add,
)
from camshaft.workers.backends.cpu.quantized.dot import look_up
from camshaft.workers.backends.cpu.quantized.layout import (
    BLOCK,
    LINE_BYTES,
    LONG_SPAN,
    QUADS_IN_BLOCK,
    VECTOR_BYTES,
    Layout,
)
from camshaft.workers.weights.matrices import EVERY_BYTE


def _lanes_of(element: Any) -> Any:
    return ir.VectorType(element, LANES)


def _in_every_lane(value: int) -> Any:
    return INTS([value] * LANES)


class Strip:
    """The strip at `start`, which is `blocks` long."""

    def __init__(self, builder: Any, layout: Layout, start: Any, blocks: Any) -> None:
        self._builder, self._layout, self._scales = builder, layout, start
        self._sub_scales = at(builder, start, (blocks, layout.scale_bytes_for_block))
        before = layout.scale_bytes_for_block + layout.sub_scale_bytes_for_block
        size = builder.add(builder.mul(blocks, I64(before)), I64(LINE_BYTES - 1))
        self._numbers = at(builder, start, (builder.and_(size, I64(-LINE_BYTES)), 1))

    def number_place(self, block: Any, vector: int) -> Any:
        step = self._layout.number_bytes_for_block
        return at(self._builder, self._numbers, (block, step), vector * VECTOR_BYTES)

    def scale_place(self, block: Any, group: int, factor: int) -> Any:
        builder, layout = self._builder, self._layout
        size, step = layout.scale_vector_bytes, layout.scale_bytes_for_block
        if not layout.has_sub_scales:
            return at(
                builder, self._scales, (block, step), (group * layout.factors + factor) * size
            )
        span = builder.udiv(block, I64(LONG_SPAN // BLOCK))
        return at(builder, self._scales, (span, layout.factors * size), factor * size)

    def numbers(self, block: Any, quad: int) -> Any:
        """A byte for each number."""
        builder, layout, parts = self._builder, self._layout, []
        for field in layout.bit_fields:
            vector, shift = field.place_of(quad)
            bits = load_at(builder, self.number_place(block, vector), INTS)
            move = builder.lshr if shift > field.lowest_bit else builder.shl
            bits = move(bits, _in_every_lane(abs(shift - field.lowest_bit)))
            mask = ((1 << field.width) - 1 << field.lowest_bit) * EVERY_BYTE
            parts.append(builder.and_(bits, _in_every_lane(mask)))
        numbers = builder.or_(*parts) if len(parts) == 2 else parts[0]
        return look_up(builder, layout.table, numbers) if layout.table else numbers

    def factors(self, block: Any, group: int) -> list[Any]:
        """A group's scale, and its minimum if it has one."""
        builder, layout = self._builder, self._layout
        factors = [self._factor(block, group, factor) for factor in range(layout.factors)]
        # The file's minimum goes with a zero of 0. An unpacked one has been adjusted already.
        if layout.has_minimum and layout.zero and layout != layout.unpacked():
            zero = FLOATS([-float(layout.zero)] * LANES)
            factors[1] = emit_multiply_add(builder, factors[0], zero, factors[1])
        return factors

    def _factor(self, block: Any, group: int, factor: int) -> Any:
        builder, layout = self._builder, self._layout
        place = self.scale_place(block, group, factor)
        if layout.scale_type == "float32":
            value = load_at(builder, place, FLOATS)
        elif layout.scale_type == "float16":
            value = emit_from_float16(builder, load_at(builder, place, FLOAT16_BITS))
        else:
            bits = builder.zext(load_at(builder, place, _lanes_of(ir.IntType(16))), INTS)
            value = builder.bitcast(builder.shl(bits, _in_every_lane(16)), FLOATS)
        if not layout.has_sub_scales:
            return value
        offset = (group * layout.factors + factor) * LANES
        place = at(builder, self._sub_scales, (block, layout.sub_scale_bytes_for_block), offset)
        sub_scale = builder.sitofp(load_at(builder, place, _lanes_of(ir.IntType(8))), FLOATS)
        return builder.fmul(value, sub_scale)  # exact: 11 bits times 8


def emit_unpack(
    builder: Any, layout: Layout, blocks: Any, strip: Any, target: Any, subtracts_zero: bool = False
) -> None:
    """Write the strip at `target` in `layout.unpacked()`.

    With `subtracts_zero`, the numbers become signed bytes whose zero point is 0.
    """
    packed = Strip(builder, layout, strip, blocks)
    unpacked = Strip(builder, layout.unpacked(), target, blocks)
    with rolled_loop(builder, blocks) as block:
        numbers = [packed.numbers(block, quad) for quad in range(QUADS_IN_BLOCK)]
        for quad, vector in enumerate(numbers):
            if subtracts_zero:
                zeros = BYTES([layout.zero] * BYTES.count)
                vector = builder.sub(builder.bitcast(vector, BYTES), zeros)
            store_at(builder, unpacked.number_place(block, quad), vector)
        for group in range(layout.groups_in_block):
            for factor, vector in enumerate(packed.factors(block, group)):
                store_at(builder, unpacked.scale_place(block, group, factor), vector)


def emit_read_output(
    builder: Any, layout: Layout, blocks: Any, strip: Any, lane: Any, target: Any
) -> None:
    """Write one output's weights at `target`, as floats."""
    packed, quad_of_floats = Strip(builder, layout, strip, blocks), ir.VectorType(F32, 4)
    is_signed = layout.is_full_range and not layout.zero

    def of_this_lane(vector: Any) -> Any:
        return builder.shuffle_vector(vector, vector, ir.VectorType(I32, 4)([0] * 4))

    with rolled_loop(builder, blocks) as block:
        for quad in range(QUADS_IN_BLOCK):
            scale, *minimum = (
                of_this_lane(
                    builder.insert_element(each, builder.extract_element(each, lane), I32(0))
                )
                for each in packed.factors(block, 4 * quad // layout.group)
            )
            word = builder.extract_element(packed.numbers(block, quad), lane)
            numbers = builder.bitcast(word, ir.VectorType(ir.IntType(8), 4))
            values = (builder.sitofp if is_signed else builder.uitofp)(numbers, quad_of_floats)
            values = builder.fsub(values, quad_of_floats([float(layout.zero)] * 4))
            values = builder.fmul(values, scale)
            values = builder.fsub(values, minimum[0]) if minimum else values
            store_at(builder, at(builder, target, (block, 4 * BLOCK), 16 * quad), values)
