"""Emits IR that quantizes a row of activations to bytes, with a scale for every 32."""

from typing import Any

from llvmlite import ir

from camshaft.workers.backends.cpu.codegen.host import HAS_AMX
from camshaft.workers.backends.cpu.codegen.native import at, load_at, store_at
from camshaft.workers.backends.cpu.codegen.registers import rolled_loop
from camshaft.workers.backends.cpu.codegen.simd import F32, I32, ROUNDER, call_llvm, pick
from camshaft.workers.backends.cpu.quantized.dot import choose_dot
from camshaft.workers.backends.cpu.quantized.layout import BLOCK, Layout

_FLOATS, _INTS = ir.VectorType(F32, BLOCK), ir.VectorType(I32, BLOCK)
# FP8 weights are decoded to tiny floats. Their inputs grow by this, or products would be subnormal.
FLOAT8_BOOST = 2.0**90
_SMALLEST_PEAK = 0x0D000000  # 4e-31, so that a block of zeros divides by something


def emit_quantize(builder: Any, layout: Layout, blocks: Any, source: Any, target: Any) -> None:
    with rolled_loop(builder, blocks) as block:
        values = load_at(builder, at(builder, source, (block, 4 * BLOCK)), _FLOATS)
        start = at(builder, target, (block, 4 * layout.activation_words))
        if layout.has_float8_codes:
            store_at(builder, start, builder.fmul(values, _FLOATS([FLOAT8_BOOST] * BLOCK)))
        else:
            _write_block(builder, layout, values, start)


def _write_block(builder: Any, layout: Layout, values: Any, start: Any) -> None:
    scale, numbers = _round(builder, values)
    as_bytes = builder.trunc(numbers, ir.VectorType(ir.IntType(8), BLOCK))
    if HAS_AMX:  # AMX sees only the bytes, and an infinity rounds to more than a byte
        numbers = builder.sext(as_bytes, _INTS)
    store_at(builder, start, as_bytes)
    store_at(builder, at(builder, start, BLOCK), scale)
    for group in range(layout.groups_per_block):
        first = group * layout.group_size
        halves = _sum_halves(
            builder, pick(builder, numbers, range(first, first + layout.group_size))
        )
        if layout.zero_point:
            place = at(builder, start, 4 * layout.zero_word(group))
            store_at(builder, place, _zero_term(builder, layout, halves))
        if layout.has_offset:
            total = builder.sitofp(builder.neg(builder.add(*halves)), F32)
            place = at(builder, start, 4 * layout.offset_word(group))
            store_at(builder, place, builder.fmul(total, scale))


def _round(builder: Any, values: Any) -> tuple[Any, Any]:
    """Return the scale, and the values rounded to integers from -127 to 127."""
    # Magnitudes are compared as integers. A NaN is then the largest, and ends up in the scale.
    sizes = builder.and_(builder.bitcast(values, _INTS), _INTS([0x7FFFFFFF] * BLOCK))
    peak = call_llvm(builder, f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, sizes)
    peak = builder.bitcast(call_llvm(builder, "llvm.smax.i32", I32, peak, I32(_SMALLEST_PEAK)), F32)
    inverse = builder.insert_element(_FLOATS(ir.Undefined), builder.fdiv(F32(127), peak), I32(0))
    scaled = builder.fmul(values, builder.shuffle_vector(inverse, inverse, _INTS(None)))
    rounder = _FLOATS([ROUNDER] * BLOCK)
    rounded = builder.bitcast(builder.fadd(scaled, rounder), _INTS)
    return builder.fdiv(peak, F32(127)), builder.sub(rounded, builder.bitcast(rounder, _INTS))


def _sum_halves(builder: Any, numbers: Any) -> list[Any]:
    """Return the sum of every quad's first two numbers, and that of its last two."""
    while (count := numbers.type.count) > 4:
        parts = range(count // 2), range(count // 2, count)
        numbers = builder.add(*(pick(builder, numbers, part) for part in parts))
    sums = [builder.extract_element(numbers, I32(place)) for place in range(4)]
    return [builder.add(*sums[:2]), builder.add(*sums[2:])]


def _zero_term(builder: Any, layout: Layout, halves: list[Any]) -> Any:
    first, second = (builder.mul(half, I32(-layout.zero_point)) for half in halves)
    if not choose_dot(layout).sums_are_pairs:
        return builder.add(first, second)
    return builder.or_(builder.and_(first, I32(0xFFFF)), builder.shl(second, I32(16)))
