"""The one matrix multiplication that linear layers and attention are built from.

    target[r, :] = sum over k of source[r, k] * right[k, :]     r < rows <= TILE_ROWS

The right side is two vectors wide. Each output has its own accumulator, which takes one fused
multiply-add for each k, in order. So an output's bits don't depend on how many rows share the tile,
and that is what makes results independent of the batch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from camshaft.workers.backends.cpu.host import LANES, TILE_ROWS, UNROLL
from camshaft.workers.backends.cpu.simd import (
    FLOAT_POINTER,
    FLOATS,
    I64,
    INTS,
    VECTOR,
    emit_load,
    emit_multiply_add,
    emit_prefetch,
    emit_splat,
    emit_store,
    instruction,
)

_HALVES = ir.VectorType(ir.HalfType(), LANES)

# Each takes pointers to the two halves of one row of the right side, and returns two vectors.
Widen = Callable[[Any, Any, Any], list[Any]]


def _widen_float32(builder: Any, low: Any, high: Any) -> list[Any]:
    return [emit_load(builder, half) for half in (low, high)]


def _widen_float16(builder: Any, low: Any, high: Any) -> list[Any]:
    return [builder.fpext(emit_load(builder, half, _HALVES), FLOATS) for half in (low, high)]


def _widen_bfloat16(builder: Any, low: Any, high: Any) -> list[Any]:
    # The halves are interleaved, and a bfloat16 is the top of a float32: one shift, one mask.
    pairs = emit_load(builder, low, INTS)
    halves = [builder.shl(pairs, INTS([16] * LANES)), builder.and_(pairs, INTS([-65536] * LANES))]
    return [builder.bitcast(half, FLOATS) for half in halves]


@contextmanager
def _rolled_loop(builder: Any, start: Any, stop: Any, step: int) -> Iterator[Any]:
    """LLVM may not unroll it, or row pointers would spill."""
    before = builder.block
    body, after = builder.append_basic_block("turn"), builder.append_basic_block("after")
    builder.cbranch(builder.icmp_signed("<", start, stop), body, after)
    builder.position_at_end(body)
    index = builder.phi(I64)
    yield index
    following = builder.add(index, I64(step))
    index.add_incoming(start, before)
    index.add_incoming(following, builder.block)
    branch = builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
    module = builder.module
    # A loop's metadata must begin with a reference to itself.
    hints = ir.MDValue(module, [], name=str(len(module.metadata)))
    hints.operands = hints, module.add_metadata(["llvm.loop.unroll.disable"])
    branch.set_metadata("llvm.loop", hints)
    builder.position_at_end(after)


def _tile_of(widen: Widen, weight_bytes: int) -> Callable[..., None]:
    """Strides count 4-byte words. `ahead` is two runs to prefetch, a stride for each k."""
    strided = types.Tuple([FLOAT_POINTER, types.int64])
    right_side = types.Tuple([FLOAT_POINTER, FLOAT_POINTER, types.int64])

    two_runs = types.UniTuple(strided, 2)
    turns_in_cache_line = max(64 // (2 * LANES * weight_bytes), 1)

    @instruction(
        types.none(types.int64, types.int64, strided, right_side, strided, two_runs, types.boolean)
    )
    def multiply(builder: Any, rows: Any, depth: Any, *operands: Any) -> None:
        *groups, accumulate = operands
        source, right, target, ahead = (cgutils.unpack_tuple(builder, group) for group in groups)

        def at(matrix: Any, index: Any, offset: Any) -> Any:
            pointer, stride = matrix
            return builder.gep(pointer, [builder.add(builder.mul(index, stride), offset)])

        def emit_turn(sums: dict[tuple[int, int], Any], k: Any, prefetch: bool) -> None:
            for run in ahead if prefetch else ():
                emit_prefetch(builder, at(cgutils.unpack_tuple(builder, run), k, I64(0)))
            halves = widen(builder, *(at((half, right[2]), k, I64(0)) for half in right[:2]))
            for row in range(len(sums) // 2):
                factor = emit_splat(builder, builder.load(at(source, I64(row), k)))
                for half, total in zip(halves, (sums[row, 0], sums[row, 1]), strict=True):
                    builder.store(
                        emit_multiply_add(builder, factor, half, builder.load(total)), total
                    )

        def emit_for(count: int) -> None:
            cells = [(row, half) for row in range(count) for half in range(2)]
            places = {(r, h): at(target, I64(r), I64(h * LANES)) for r, h in cells}
            sums = {cell: cgutils.alloca_once(builder, FLOATS) for cell in cells}
            for cell in cells:
                builder.store(FLOATS([0.0] * LANES), sums[cell])
            with builder.if_then(accumulate):
                for cell in cells:
                    builder.store(emit_load(builder, places[cell]), sums[cell])
            unrolled = builder.and_(depth, I64(-UNROLL))
            with _rolled_loop(builder, I64(0), unrolled, UNROLL) as k:
                for turn in range(UNROLL):
                    emit_turn(sums, builder.add(k, I64(turn)), turn % turns_in_cache_line == 0)
            if UNROLL > 1:
                with _rolled_loop(builder, unrolled, depth, 1) as k:
                    emit_turn(sums, k, prefetch=False)
            for cell in cells:
                emit_store(builder, places[cell], builder.load(sums[cell]))

        done = builder.append_basic_block("tile_done")
        switch = builder.switch(rows, done)
        for count in range(1, TILE_ROWS + 1):
            block = builder.append_basic_block(f"tile_of_{count}")
            switch.add_case(I64(count), block)
            builder.position_at_end(block)
            emit_for(count)
            builder.branch(done)
        builder.position_at_end(done)

    return multiply


def _row_reader(widen: Widen) -> Callable[..., Any]:
    @instruction(types.UniTuple(VECTOR, 2)(FLOAT_POINTER, FLOAT_POINTER))
    def read(builder: Any, low: Any, high: Any) -> Any:
        return cgutils.pack_array(builder, widen(builder, low, high))

    return read


# multiply(rows, depth, (source, stride), (low, high, stride), (target, stride), ahead, accumulate)
multiply_float32 = _tile_of(_widen_float32, 4)
multiply_float16 = _tile_of(_widen_float16, 2)
multiply_bfloat16 = _tile_of(_widen_bfloat16, 2)

read_float32 = _row_reader(_widen_float32)
read_float16 = _row_reader(_widen_float16)
read_bfloat16 = _row_reader(_widen_bfloat16)
