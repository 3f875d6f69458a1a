"""*Compact* weights: int16 that came from bfloat16, stored in 12 bits each without loss.

A bfloat16 has 8 significant bits. If an output's scale is a power of two, so have its int16
weights: each is a *size* below 256 times a *factor*, which is a power of two with a sign. A byte
holds the size, and a nibble picks the factor. One stream then has a quarter less to read.

A panel's row has two vectors of int16. Their numbers alternate, and are stored as

    sizes     [4 * LANES] bytes
    factors   [2 * LANES] bytes: low nibbles for the first half of the sizes, high for the second
"""

from typing import Any

from llvmlite import ir

from camshaft.workers.backends.cpu.codegen.entries import Array
from camshaft.workers.backends.cpu.codegen.host import LANES
from camshaft.workers.backends.cpu.codegen.jit import instruction, kernel
from camshaft.workers.backends.cpu.codegen.native import store_at
from camshaft.workers.backends.cpu.codegen.simd import (
    BYTES,
    FLOATS,
    I32,
    INTS,
    SHORTS,
    call_x86,
    emit_load,
    floats,
    int_constant,
    look_up,
    pick,
)

ROW_WORDS = 3 * LANES // 2
LARGEST = 255 << 6  # the factors are bytes, and two products must add up within an int16
# By nibble: a bit for the sign, and three for a shift of up to 6.
_FACTORS = tuple(sign << shift for sign in (1, -1) for shift in (*range(7), 0))
_NIBBLES = ir.VectorType(I32, LANES // 2)


def widen(builder: Any, start: Any, _: Any) -> list[Any]:
    """Emit code that reads a row as its two vectors of int16."""
    sizes = emit_load(builder, start, INTS)
    nibbles = emit_load(builder, builder.gep(start, [I32(LANES)]), _NIBBLES)
    twice = pick(builder, nibbles, 2 * list(range(LANES // 2)))
    shifted = builder.lshr(twice, INTS([0] * (LANES // 2) + [4] * (LANES // 2)))
    indexes = builder.and_(shifted, int_constant(0x0F0F0F0F))
    factors = builder.bitcast(look_up(builder, _FACTORS, indexes), BYTES)
    # The instruction multiplies bytes, and adds each two neighbours.
    first, both = (
        call_x86(builder, "pmadd.ub.sw", SHORTS, builder.bitcast(each, BYTES), factors)
        for each in (builder.and_(sizes, int_constant(0x00FF00FF)), sizes)
    )
    return [builder.bitcast(each, FLOATS) for each in (first, builder.sub(both, first))]


@kernel
def compress(plain: Array, compact: Array) -> None:
    """Convert rows of a panel from int16. Both arrays are of bytes."""
    source, target = floats(plain.ctypes.data), floats(compact.ctypes.data)
    for row in range(len(compact) // (4 * ROW_WORDS)):
        _compress_row(source + row * 2 * LANES, target + row * ROW_WORDS)


@instruction("none(pointer, pointer)")
def _compress_row(builder: Any, source: Any, target: Any) -> None:
    count = 4 * LANES
    shorts, ints, reals, octets = (
        ir.VectorType(kind, count) for kind in (ir.IntType(16), I32, ir.FloatType(), ir.IntType(8))
    )
    alternating = [index // 2 + index % 2 * count // 2 for index in range(count)]
    values = builder.sext(pick(builder, emit_load(builder, source, shorts), alternating), ints)
    is_negative = builder.icmp_signed("<", values, ints(None))
    sizes = builder.select(is_negative, builder.neg(values), values)
    # A float's exponent tells how many bits are above the lowest 8.
    as_floats = builder.sitofp(builder.or_(sizes, ints([128] * count)), reals)
    exponents = builder.lshr(builder.bitcast(as_floats, ints), ints([23] * count))
    shifts = builder.sub(exponents, ints([127 + 7] * count))
    signs = builder.select(is_negative, ints([8] * count), ints(None))
    indexes = builder.trunc(builder.or_(signs, shifts), octets)
    low, high = (pick(builder, indexes, range(n, n + count // 2)) for n in (0, count // 2))
    nibbles = builder.or_(low, builder.shl(high, high.type([4] * (count // 2))))
    store_at(builder, target, builder.trunc(builder.lshr(sizes, shifts), octets))
    store_at(builder, builder.gep(target, [I32(LANES)]), nibbles)
