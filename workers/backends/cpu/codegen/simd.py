"""Vectors and pointers for numba kernels.

A vector is an LLVM vector of `LANES` float32 values, so LLVM picks the instructions for the host.
Nothing here allows reassociation: a kernel's sums happen in the order in which it is written.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from camshaft.workers.backends.cpu.codegen.host import BYTE_DOT, CONVERTS_FLOAT16, LANES
from camshaft.workers.backends.cpu.codegen.jit import instruction


class _Bfloat16Type(ir.Type):  # type: ignore[misc]
    """LLVM has it, and llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"


I32, I64, F32, BF16 = ir.IntType(32), ir.IntType(64), ir.FloatType(), _Bfloat16Type()
BYTE_POINTER = ir.IntType(8).as_pointer()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
SHORTS, BYTES = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(ir.IntType(8), 4 * LANES)
FLOAT16_BITS, _HALVES = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.HalfType(), LANES)
_AVX512_NAMES = {"pmadd.ub.sw": "pmaddubs.w", "pmadd.wd": "pmaddw.d", "pshuf.b": "pshuf.b"}

# Adding 1.5 * 2**23 rounds to a whole number, and leaves it in the low bits.
ROUNDER = 12582912.0

LINE_WORDS = 16  # in a cache line

# Pieces of IR


def call_llvm(builder: Any, name: str, returns: Any, *values: Any) -> Any:
    kind = ir.FunctionType(returns, [value.type for value in values])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, values)


def call_x86(builder: Any, name: str, returns: Any, *values: Any) -> Any:
    """Call one of AVX2's intrinsics, or its counterpart in AVX-512."""
    whole_name = f"avx512.{_AVX512_NAMES[name]}.512" if LANES == 16 else f"avx2.{name}"
    return call_llvm(builder, f"llvm.x86.{whole_name}", returns, *values)


def constant(value: float) -> Any:
    return FLOATS([value] * LANES)


def int_constant(value: int) -> Any:
    return INTS([value] * LANES)


def emit_load(builder: Any, pointer: Any, kind: Any = FLOATS) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=4, typ=kind)


def emit_store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, FLOATS.as_pointer()), align=4)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    for_reading, into_l2, is_data = I32(0), I32(2), I32(1)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_l2, is_data)


def emit_splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(FLOATS(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, int_constant(0))


def emit_multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, addend)


def pick(builder: Any, vector: Any, places: Sequence[int], second: Any = None) -> Any:
    indices = ir.VectorType(ir.IntType(32), len(places))(list(places))
    return builder.shuffle_vector(vector, vector if second is None else second, indices)


def look_up(builder: Any, codebook: tuple[int, ...], indices: Any) -> Any:
    """Replace each byte, which is below 16, with the value that it indexes in the codebook."""
    indices = builder.bitcast(indices, BYTES)
    values = [value & 255 for value in codebook] * (16 // len(codebook))
    if BYTE_DOT in ("vnni", "pairs"):
        found = call_x86(builder, "pshuf.b", BYTES, BYTES(values * (LANES // 4)), indices)
    else:  # halve the choices with each bit
        choices = [BYTES([value] * BYTES.count) for value in values]
        for bit in (1, 2, 4, 8):
            masked = builder.and_(indices, BYTES([bit] * BYTES.count))
            is_set = builder.icmp_unsigned("!=", masked, BYTES(None))
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [builder.select(is_set, odd, even) for even, odd in pairs]
        [found] = choices
    return builder.bitcast(found, INTS)


def emit_from_float16(builder: Any, stored: Any) -> Any:
    """Widen `FLOAT16_BITS` to floats, exactly."""
    if CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(stored, _HALVES), FLOATS)
    bits = builder.zext(stored, INTS)
    size = builder.and_(bits, int_constant(0x7FFF))
    sign = builder.shl(builder.xor(bits, size), int_constant(16))
    # The exponent gets float32's bias, but that of infinity and NaN stays all ones.
    is_finite = builder.icmp_signed("<", size, int_constant(0x7C00))
    bias = builder.select(is_finite, int_constant((127 - 15) << 23), int_constant((255 - 31) << 23))
    normal = builder.add(builder.shl(size, int_constant(13)), bias)
    subnormal = builder.fmul(builder.sitofp(size, FLOATS), constant(2.0**-24))
    is_subnormal = builder.icmp_signed("<", size, int_constant(0x400))
    size = builder.select(is_subnormal, builder.bitcast(subnormal, INTS), normal)
    return builder.bitcast(builder.or_(sign, size), FLOATS)


def _emit_to_float16(builder: Any, vector: Any) -> Any:
    """Round floats within float16's range, or NaN, to `FLOAT16_BITS`. Ties go to the even one."""
    if CONVERTS_FLOAT16:
        return builder.bitcast(builder.fptrunc(vector, _HALVES), FLOAT16_BITS)
    bits = builder.bitcast(vector, INTS)
    size = builder.and_(bits, int_constant(0x7FFFFFFF))
    sign = builder.lshr(builder.xor(bits, size), int_constant(16))
    # 13 bits are dropped. Adding just under half of their range, and the last bit kept, rounds.
    is_odd = builder.and_(builder.lshr(size, int_constant(13)), int_constant(1))
    normal = builder.add(builder.add(size, is_odd), int_constant(0xFFF - ((127 - 15) << 23)))
    normal = builder.lshr(normal, int_constant(13))
    # The last place of 0.5 is worth 2**-24, as a subnormal's is, so this sum does the rounding.
    subnormal = builder.fadd(builder.bitcast(size, FLOATS), constant(0.5))
    subnormal = builder.and_(builder.bitcast(subnormal, INTS), int_constant(0x7FF))
    size = builder.select(
        builder.icmp_signed("<", size, int_constant((127 - 14) << 23)), subnormal, normal
    )
    size = builder.select(builder.fcmp_unordered("uno", vector, vector), int_constant(0x7E00), size)
    return builder.trunc(builder.or_(sign, size), FLOAT16_BITS)


def emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def emit_fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine all lanes. Every lane gets the result."""
    distance = LANES // 2
    while distance:
        partners = INTS([lane ^ distance for lane in range(LANES)])
        vector = combine(vector, builder.shuffle_vector(vector, vector, partners))
        distance //= 2
    return vector


# Pointers: `floats(address)[i]` is a value, and `pointer + n` is n values further on.


@instruction("pointer(int64)")
def floats(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, F32.as_pointer())


def _view_as(kind: str, element: Any) -> Callable[..., Any]:
    return instruction(f"CPointer({kind})(pointer)")(
        lambda builder, memory: builder.bitcast(memory, element.as_pointer())
    )


as_pointers = _view_as("pointer", F32.as_pointer())
as_int32 = _view_as("int32", I32)
as_int16 = _view_as("int16", ir.IntType(16))
as_int8 = _view_as("int8", ir.IntType(8))


def float16_storer(lanes: int, stride: int) -> Callable[..., None]:
    """Make an instruction that stores a vector's first lanes as float16, `stride` apart.

    A value that is too large becomes the largest float16, not infinity. A NaN stays a NaN.
    """

    @instruction("none(pointer, int64, vector)")
    def store_float16(builder: Any, memory: Any, index: Any, vector: Any) -> None:
        for beyond, limit in ((">", constant(65504.0)), ("<", constant(-65504.0))):
            vector = builder.select(builder.fcmp_ordered(beyond, vector, limit), limit, vector)
        shorts = _emit_to_float16(builder, vector)
        first = builder.gep(builder.bitcast(memory, ir.IntType(16).as_pointer()), [index])
        if (lanes, stride) == (LANES, 1):
            builder.store(shorts, builder.bitcast(first, shorts.type.as_pointer()), 2)
            return
        for lane in range(lanes):
            place = builder.gep(first, [I64(lane * stride)])
            builder.store(builder.extract_element(shorts, I32(lane)), place)

    return store_float16


prefetch = instruction("none(pointer)")(emit_prefetch)


@instruction("none(pointer)")
def touch(builder: Any, pointer: Any) -> None:
    """Load a line, at a valid address. Use it in bursts, where on Zen 3 prefetches did nothing."""
    word = builder.bitcast(pointer, I32.as_pointer())
    builder.load_atomic(word, "monotonic", 4, typ=I32)  # LLVM would remove a plain load


# Vectors. They also take +, -, * and /.

load = instruction("vector(pointer)")(emit_load)
store = instruction("none(pointer, vector)")(emit_store)
splat = instruction("vector(float32)")(emit_splat)
multiply_add = instruction("vector(vector, vector, vector)")(emit_multiply_add)
maximum = instruction("vector(vector, vector)")(emit_maximum)  # a NaN on the right comes through


@instruction("none(pointer, vector)")
def store_int16(builder: Any, pointer: Any, vector: Any) -> None:
    """Round each lane to the nearest integer, and store it."""
    rounded = builder.bitcast(builder.fadd(vector, constant(ROUNDER)), INTS)
    shorts = ir.VectorType(ir.IntType(16), LANES)
    builder.store(builder.trunc(rounded, shorts), builder.bitcast(pointer, shorts.as_pointer()), 4)


@instruction("none(pointer, vector)")
def store_bfloat16(builder: Any, pointer: Any, vector: Any) -> None:
    """Round each lane to the nearest bfloat16, and store it."""
    narrow = ir.VectorType(BF16, LANES)
    builder.store(builder.fptrunc(vector, narrow), builder.bitcast(pointer, narrow.as_pointer()), 4)


@instruction("vector(vector, vector, vector)")
def where_at_most(builder: Any, values: Any, limit: Any, kept: Any) -> Any:
    """Return `kept` in the lanes where `values <= limit`, and zero in the others."""
    return builder.select(builder.fcmp_ordered("<=", values, limit), kept, constant(0.0))


def _emit_any(builder: Any, conditions: Any) -> Any:
    mask = builder.bitcast(conditions, ir.IntType(LANES))
    return builder.icmp_unsigned("!=", mask, mask.type(0))


@instruction("boolean(vector, vector)")
def any_greater(builder: Any, left: Any, right: Any) -> Any:
    return _emit_any(builder, builder.fcmp_ordered(">", left, right))


@instruction("boolean(vector, vector)")
def any_at_least(builder: Any, left: Any, right: Any) -> Any:
    """A NaN counts, so that a search for the greatest lane always ends."""
    return _emit_any(builder, builder.fcmp_unordered(">=", left, right))


@instruction("float32(vector)")
def sum_lanes(builder: Any, vector: Any) -> Any:
    return builder.extract_element(emit_fold(builder, vector, builder.fadd), I32(0))


@instruction("float32(vector)")
def max_lane(builder: Any, vector: Any) -> Any:
    folded = emit_fold(builder, vector, lambda left, right: emit_maximum(builder, left, right))
    return builder.extract_element(folded, I32(0))


@instruction("vector(vector, int64)")
def hadamard_within_lanes(builder: Any, vector: Any, size: Any) -> Any:
    """Do the stages of a Hadamard transform of `size` numbers that stay within one vector."""
    for distance in (1 << stage for stage in range(LANES.bit_length() - 1)):
        partners = INTS([lane ^ distance for lane in range(LANES)])
        signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        swapped = builder.shuffle_vector(vector, vector, partners)
        mixed = emit_multiply_add(builder, vector, signs, swapped)
        vector = builder.select(builder.icmp_signed(">", size, I64(distance)), mixed, vector)
    return vector


def emit_exp(builder: Any, x: Any) -> Any:
    """Emit e**x, to within two ulps. It is exactly 0 for x below -87, and capped at e**88."""
    underflows = builder.fcmp_ordered("<", x, constant(-87.0))
    x = builder.select(underflows, constant(0.0), x)
    x = builder.select(builder.fcmp_ordered(">", x, constant(88.0)), constant(88.0), x)
    # x = n ln 2 + r
    shifted = emit_multiply_add(builder, x, constant(1.4426950408889634), constant(ROUNDER))
    n = builder.fsub(shifted, constant(ROUNDER))
    r = emit_multiply_add(builder, n, constant(-0.693359375), x)  # ln 2 in two parts
    r = emit_multiply_add(builder, n, constant(2.1219444005469057e-4), r)
    series = constant(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = emit_multiply_add(builder, series, r, constant(1 / factorial))
    exponent = builder.add(builder.bitcast(shifted, INTS), int_constant(127))
    two_to_the_n = builder.bitcast(builder.shl(exponent, int_constant(23)), FLOATS)
    return builder.select(underflows, constant(0.0), builder.fmul(series, two_to_the_n))


exp = instruction("vector(vector)")(emit_exp)
