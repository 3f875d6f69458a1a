"""How the tile computes with each type of number that it can find on its right side."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from camshaft.workers.backends.cpu.codegen.host import LANES, TILE_WIDTH
from camshaft.workers.backends.cpu.codegen.simd import (
    BF16,
    FLOATS,
    INTS,
    call_llvm,
    emit_load,
    emit_multiply_add,
)


class Format(NamedTuple):
    """Its functions write LLVM IR. Sums are typed as floats, whatever their bits hold."""

    row_words: int  # the 4-byte words in one row of the right side
    widen: Callable[[Any, Any, Any], list[Any]]  # pointers to a row's two halves, to two vectors
    multiply_add: Callable[[Any, Any, Any, Any], Any] = emit_multiply_add
    to_floats: Callable[[Any, Any], Any] = lambda builder, sums: sums


def _widen_float32(builder: Any, low: Any, high: Any) -> list[Any]:
    return [emit_load(builder, half) for half in (low, high)]


def _widen_float16(builder: Any, low: Any, high: Any) -> list[Any]:
    stored = ir.VectorType(ir.HalfType(), LANES)
    return [builder.fpext(emit_load(builder, half, stored), FLOATS) for half in (low, high)]


def _widen_bfloat16(builder: Any, low: Any, high: Any) -> list[Any]:
    # The halves are interleaved, and a bfloat16 is the top of a float32: one shift, one mask.
    pairs = emit_load(builder, low, INTS)
    halves = [builder.shl(pairs, INTS([16] * LANES)), builder.and_(pairs, INTS([-65536] * LANES))]
    return [builder.bitcast(half, FLOATS) for half in halves]


_BYTE_PAIRS, _SHORT_PAIRS, _INT_PAIRS = (
    ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (8, 16, 32)
)


def _widen_int8(builder: Any, low: Any, high: Any) -> list[Any]:
    return [builder.sext(emit_load(builder, half, _BYTE_PAIRS), _INT_PAIRS) for half in (low, high)]


def _multiply_add_pairs(builder: Any, words: Any, weights: Any, sums: Any) -> Any:
    """Each word is two int16 inputs. Written so that x86 does both in one `pmaddwd`."""
    products = builder.mul(builder.sext(builder.bitcast(words, _SHORT_PAIRS), _INT_PAIRS), weights)
    even, odd = (
        builder.shuffle_vector(products, products, INTS(list(range(first, 2 * LANES, 2))))
        for first in (0, 1)
    )
    total = builder.add(builder.bitcast(sums, INTS), builder.add(even, odd))
    return builder.bitcast(total, FLOATS)


def _multiply_add_bfloat16_pairs(builder: Any, words: Any, weights: Any, sums: Any) -> Any:
    pairs = (builder.bitcast(vector, ir.VectorType(BF16, 2 * LANES)) for vector in (weights, words))
    return call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)


def _ints_to_floats(builder: Any, sums: Any) -> Any:
    return builder.sitofp(builder.bitcast(sums, INTS), FLOATS)


FLOAT32 = Format(TILE_WIDTH, _widen_float32)
FLOAT16 = Format(LANES, _widen_float16)
BFLOAT16 = Format(LANES, _widen_bfloat16)
INT8 = Format(LANES, _widen_int8, _multiply_add_pairs, _ints_to_floats)  # a row is two inputs
BFLOAT16_PAIRS = Format(TILE_WIDTH, _widen_float32, _multiply_add_bfloat16_pairs)  # likewise
