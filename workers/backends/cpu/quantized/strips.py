"""Emits IR that decodes a strip: for a tile, into the unpacked layout, or into floats."""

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
    constant,
    emit_from_float16,
    emit_multiply_add,
    int_constant,
    look_up,
)
from camshaft.workers.backends.cpu.quantized.layout import (
    BLOCK,
    LINE_BYTES,
    QUADS_IN_BLOCK,
    VECTOR_BYTES,
    Layout,
)
from camshaft.workers.weights.matrices import EVERY_BYTE

FLOAT8_FACTOR = 2.0**120  # the difference between the two types' exponent biases


def _lanes_of(element: Any) -> Any:
    return ir.VectorType(element, LANES)


class Strip:
    """Emits the addresses and the decoding of the strip at `start`, which is `blocks` long."""

    def __init__(self, builder: Any, layout: Layout, start: Any, blocks: Any) -> None:
        self._builder = builder
        self._layout = layout
        self._scales = start
        self._sub_scales = at(builder, start, (blocks, layout.scale_bytes_per_block))
        before = layout.scale_bytes_per_block + layout.sub_scale_bytes_per_block
        size = builder.add(builder.mul(blocks, I64(before)), I64(LINE_BYTES - 1))
        self._codes = at(builder, start, (builder.and_(size, I64(-LINE_BYTES)), 1))

    def code_place(self, block: Any, vector: int) -> Any:
        step = self._layout.code_bytes_per_block
        return at(self._builder, self._codes, (block, step), vector * VECTOR_BYTES)

    def scale_place(self, block: Any, group: int, factor: int) -> Any:
        layout = self._layout
        size = layout.scale_vector_bytes
        if layout.inputs_per_scale > layout.group_size:
            index = self._builder.udiv(block, I64(layout.inputs_per_scale // BLOCK))
            offsets = (index, layout.factors * size), factor * size
        else:
            offsets = (
                (block, layout.scale_bytes_per_block),
                (group * layout.factors + factor) * size,
            )
        return at(self._builder, self._scales, *offsets)

    def codes(self, block: Any, quad: int) -> Any:
        """Decode a quad of every output, to one byte for each code."""
        builder, layout = self._builder, self._layout
        parts = []
        for field in layout.bit_fields:
            vector, shift = field.place_of(quad)
            bits = load_at(builder, self.code_place(block, vector), INTS)
            move = builder.lshr if shift > field.lowest_bit else builder.shl
            bits = move(bits, int_constant(abs(shift - field.lowest_bit)))
            mask = ((1 << field.width) - 1 << field.lowest_bit) * EVERY_BYTE
            parts.append(builder.and_(bits, int_constant(mask)))
        codes = builder.or_(*parts) if len(parts) == 2 else parts[0]
        return look_up(builder, layout.codebook, codes) if layout.codebook else codes

    def factors(self, block: Any, group: int) -> list[Any]:
        """Decode a group's scale, and its offset if it has one."""
        builder, layout = self._builder, self._layout
        factors = [self._factor(block, group, factor) for factor in range(layout.factors)]
        if layout.scales_offset:
            factors[1] = builder.fmul(*factors)
        if layout.offset_shift:
            shift = constant(-layout.offset_shift)
            factors[1] = emit_multiply_add(builder, factors[0], shift, factors[1])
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
            value = builder.bitcast(builder.shl(bits, int_constant(16)), FLOATS)
        if not layout.has_sub_scales:
            return value
        offset = (group * layout.factors + factor) * LANES
        place = at(builder, self._sub_scales, (block, layout.sub_scale_bytes_per_block), offset)
        sub_scales = load_at(builder, place, _lanes_of(ir.IntType(8)))
        if not layout.has_float8_sub_scales:
            return builder.fmul(value, builder.sitofp(sub_scales, FLOATS))  # exact: 11 bits times 8
        # As a float16, the same bits mean 1/256 of the value, subnormal ones included.
        halves = builder.shl(builder.zext(sub_scales, FLOAT16_BITS), FLOAT16_BITS([7] * LANES))
        return builder.fmul(value, builder.fmul(emit_from_float16(builder, halves), constant(256)))


def emit_float8(builder: Any, quads: Any, byte: int) -> Any:
    """Decode one of the four FP8 numbers in each lane, divided by `FLOAT8_FACTOR`."""
    kind = quads.type
    on_top = builder.shl(quads, kind([24 - 8 * byte] * kind.count))
    bits = builder.and_(
        builder.ashr(on_top, kind([4] * kind.count)), kind([0x87F00000 - 2**32] * kind.count)
    )
    return builder.bitcast(bits, ir.VectorType(F32, kind.count))


def emit_unpack(
    builder: Any, layout: Layout, blocks: Any, strip: Any, target: Any, subtracts_zero: bool = False
) -> None:
    """Write the strip at `target` in `layout.unpacked()`.

    With `subtracts_zero`, the codes become signed bytes whose zero point is 0.
    """
    packed = Strip(builder, layout, strip, blocks)
    unpacked = Strip(builder, layout.unpacked(), target, blocks)
    with rolled_loop(builder, blocks) as block:
        codes = [packed.codes(block, quad) for quad in range(QUADS_IN_BLOCK)]
        for quad, vector in enumerate(codes):
            if subtracts_zero:
                zeros = BYTES([layout.zero_point] * BYTES.count)
                vector = builder.sub(builder.bitcast(vector, BYTES), zeros)
            store_at(builder, unpacked.code_place(block, quad), vector)
        for group in range(layout.groups_per_block):
            for factor, vector in enumerate(packed.factors(block, group)):
                store_at(builder, unpacked.scale_place(block, group, factor), vector)


def emit_read_output(
    builder: Any, layout: Layout, blocks: Any, strip: Any, lane: Any, target: Any
) -> None:
    """Write one output's weights at `target`, as floats."""
    packed = Strip(builder, layout, strip, blocks)
    quad_of_floats = ir.VectorType(F32, 4)
    is_signed = layout.is_full_range and not layout.zero_point

    def of_this_lane(vector: Any) -> Any:
        first = builder.insert_element(vector, builder.extract_element(vector, lane), I32(0))
        return builder.shuffle_vector(first, first, ir.VectorType(I32, 4)([0] * 4))

    with rolled_loop(builder, blocks) as block:
        for quad in range(QUADS_IN_BLOCK):
            scale, *offset = map(of_this_lane, packed.factors(block, 4 * quad // layout.group_size))
            word = builder.extract_element(packed.codes(block, quad), lane)
            codes = builder.bitcast(word, ir.VectorType(ir.IntType(8), 4))
            values = (builder.sitofp if is_signed else builder.uitofp)(codes, quad_of_floats)
            values = builder.fsub(values, quad_of_floats([float(layout.zero_point)] * 4))
            if layout.has_float8_codes:
                values = emit_float8(builder, builder.zext(codes, ir.VectorType(I32, 4)), 0)
                values = builder.fmul(values, quad_of_floats([FLOAT8_FACTOR] * 4))
            values = builder.fmul(values, scale)
            values = builder.fsub(values, offset[0]) if offset else values
            store_at(builder, at(builder, target, (block, 4 * BLOCK), 16 * quad), values)
