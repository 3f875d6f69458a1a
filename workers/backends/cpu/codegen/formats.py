"""The number formats that `tile` can take as its right operand."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding, ir

from camshaft.workers.backends.cpu.codegen import compact
from camshaft.workers.backends.cpu.codegen.host import BYTE_DOT, LANES, TILE_WIDTH
from camshaft.workers.backends.cpu.codegen.simd import (
    BF16,
    FLOAT16_BITS,
    FLOATS,
    I32,
    INTS,
    SHORTS,
    call_llvm,
    call_x86,
    emit_from_float16,
    emit_load,
    emit_multiply_add,
    int_constant,
)


class Format(NamedTuple):
    """The functions that emit one format's LLVM IR. Sums are typed as floats, even integer ones."""

    row_words: int  # the 4-byte words in one row of the right operand
    widen: Callable[[Any, Any, Any], list[Any]]  # loads a row's two halves as two vectors
    multiply_add: Callable[[Any, Any, Any, Any], Any] = emit_multiply_add
    to_floats: Callable[[Any, Any], Any] = lambda builder, sums: sums


def _widen_float32(builder: Any, low: Any, high: Any) -> list[Any]:
    return [emit_load(builder, half) for half in (low, high)]


def _widen_float16(builder: Any, low: Any, high: Any) -> list[Any]:
    halves = (emit_load(builder, half, FLOAT16_BITS) for half in (low, high))
    return [emit_from_float16(builder, half) for half in halves]


def _widen_bfloat16(builder: Any, low: Any, high: Any) -> list[Any]:
    # The halves are interleaved, and a bfloat16 is the top of a float32: one shift, one mask.
    pairs = emit_load(builder, low, INTS)
    halves = [builder.shl(pairs, int_constant(16)), builder.and_(pairs, int_constant(-65536))]
    return [builder.bitcast(half, FLOATS) for half in halves]


def multiply_add_int16_pairs(builder: Any, words: Any, weights: Any, sums: Any) -> Any:
    if BYTE_DOT == "vnni":
        # In assembly, because on Intel LLVM splits this instruction in two, which halves the rate.
        binding.initialize_native_asmparser()
        text = ("" if LANES == 16 else "{vex} ") + "vpdpwssd $3, $2, $0"
        kind = ir.FunctionType(FLOATS, [FLOATS] * 3)
        constraints = "=v,0,v,v" if LANES == 16 else "=x,0,x,x"
        return builder.asm(kind, text, constraints, [sums, words, weights], False)
    pairs = [builder.bitcast(vector, SHORTS) for vector in (weights, words)]
    if BYTE_DOT == "pairs":
        products = call_x86(builder, "pmadd.wd", INTS, *pairs)
    else:
        wide = builder.mul(*(builder.sext(each, ir.VectorType(I32, 2 * LANES)) for each in pairs))
        halves = (INTS(list(range(first, 2 * LANES, 2))) for first in range(2))
        products = builder.add(*(builder.shuffle_vector(wide, wide, half) for half in halves))
    return builder.bitcast(builder.add(builder.bitcast(sums, INTS), products), FLOATS)


def _multiply_add_bfloat16_pairs(builder: Any, words: Any, weights: Any, sums: Any) -> Any:
    pairs = (builder.bitcast(vector, ir.VectorType(BF16, 2 * LANES)) for vector in (weights, words))
    return call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)


def _ints_to_floats(builder: Any, sums: Any) -> Any:
    return builder.sitofp(builder.bitcast(sums, INTS), FLOATS)


BY_NAME = {
    "float32": Format(TILE_WIDTH, _widen_float32),
    "float16": Format(LANES, _widen_float16),
    "bfloat16": Format(LANES, _widen_bfloat16),
    # In these, each row holds two inputs side by side.
    "int16 pairs": Format(TILE_WIDTH, _widen_float32, multiply_add_int16_pairs, _ints_to_floats),
    "compact": Format(compact.ROW_WORDS, compact.widen, multiply_add_int16_pairs, _ints_to_floats),
    "bfloat16 pairs": Format(TILE_WIDTH, _widen_float32, _multiply_add_bfloat16_pairs),
}
