"""The one matrix multiplication that linear layers and attention are built from.

    target[r, :] = sum over k of source[r, k] * right[k, :]     r < rows <= TILE_ROWS

The right side is two vectors wide. Each output has its own accumulator, which takes one
multiply-add for each k, in order. So an output's bits don't depend on how many rows share the tile,
and that is what makes results independent of the batch.

Strides and offsets count 4-byte words. The arguments of every `multiply_*` are:

    rows, depth
    (source, stride)
    (low, high, apart, stride)   the halves of right[k] are k % STREAMS * apart
                                 + k // STREAMS * stride from these
    (target, stride)
    (pointers, stride)           STREAMS places to prefetch from, and how far each moves in a turn

In `accumulate_*` the right side is (table, offset), with right[k] at table[k] + offset, and the
sums go on from what the target holds.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from camshaft.workers.backends.cpu import formats
from camshaft.workers.backends.cpu.host import LANES, STREAMS, TILE_ROWS, VECTOR_IS_ONE_REGISTER
from camshaft.workers.backends.cpu.simd import (
    FLOAT_POINTER,
    FLOATS,
    I64,
    VECTOR,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    instruction,
)

LINE_WORDS = 16  # in a cache line

_STRIDED = types.Tuple([FLOAT_POINTER, types.int64])
_IN_STREAMS = types.Tuple([FLOAT_POINTER, FLOAT_POINTER, types.int64, types.int64])
_IN_TABLE = types.Tuple([types.CPointer(FLOAT_POINTER), types.int64])
_AHEAD = types.Tuple([types.UniTuple(FLOAT_POINTER, STREAMS), types.int64])


@contextmanager
def _rolled_loop(builder: Any, stop: Any) -> Iterator[Any]:
    """LLVM may not unroll it, or row pointers would spill."""
    before = builder.block
    body, after = builder.append_basic_block("turn"), builder.append_basic_block("after")
    builder.cbranch(builder.icmp_signed("<", I64(0), stop), body, after)
    builder.position_at_end(body)
    index = builder.phi(I64)
    yield index
    following = builder.add(index, I64(1))
    index.add_incoming(I64(0), before)
    index.add_incoming(following, builder.block)
    branch = builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
    module = builder.module
    # A loop's metadata must begin with a reference to itself.
    hints = ir.MDValue(module, [], name=str(len(module.metadata)))
    hints.operands = hints, module.add_metadata(["llvm.loop.unroll.disable"])
    branch.set_metadata("llvm.loop", hints)
    builder.position_at_end(after)


def _in_order(builder: Any, vector: Any) -> Any:
    """Has it computed here. Or LLVM starts later loads first, and runs out of registers."""
    if not VECTOR_IS_ONE_REGISTER:
        return vector
    return builder.asm(ir.FunctionType(FLOATS, [FLOATS]), "", "=v,0,~{memory}", [vector], True)


def _opaque(builder: Any, value: Any) -> Any:
    """Keeps it in a register. Or LLVM works it out again in every turn, from how it came about."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], False)


def _tile_of(numbers: formats.Format, from_table: bool = False) -> Callable[..., None]:
    right_side = _IN_TABLE if from_table else _IN_STREAMS

    @instruction(types.none(types.int64, types.int64, _STRIDED, right_side, _STRIDED, _AHEAD))
    def multiply(builder: Any, rows: Any, depth: Any, *groups: Any) -> None:
        source, right, target, ahead = (cgutils.unpack_tuple(builder, group) for group in groups)

        def at(pointer: Any, stride: Any, index: Any, offset: Any) -> Any:
            return builder.gep(pointer, [builder.add(builder.mul(index, stride), offset)])

        def emit_input(sources: list[Any], sums: list[list[Any]], turn: Any, stream: Any) -> None:
            k = builder.add(builder.mul(turn, I64(STREAMS)), stream)
            if from_table:
                low = builder.gep(builder.load(builder.gep(right[0], [k])), [right[1]])
                high = builder.gep(low, [I64(numbers.row_words // 2)])
            else:
                offset = builder.mul(stream, right[2])
                low, high = (at(half, right[3], turn, offset) for half in right[:2])
            halves = numbers.widen(builder, low, high)
            for row, pair in zip(sources, sums, strict=True):
                factor = emit_splat(builder, builder.load(builder.gep(row, [k])))
                for half, total in zip(halves, pair, strict=True):
                    added = numbers.multiply_add(builder, factor, half, builder.load(total))
                    builder.store(_in_order(builder, added), total)

        def emit_for(count: int) -> None:
            sums = [[cgutils.alloca_once(builder, FLOATS) for _ in range(2)] for _ in range(count)]
            cells = [
                (total, at(target[0], target[1], I64(row), I64(half * LANES)))
                for row, pair in enumerate(sums)
                for half, total in enumerate(pair)
            ]
            for total, place in cells:
                builder.store(emit_load(builder, place) if from_table else FLOATS(None), total)
            starts = (at(source[0], source[1], I64(row), I64(0)) for row in range(count))
            sources = [_opaque(builder, start) for start in starts]
            turns = builder.udiv(depth, I64(STREAMS))
            with _rolled_loop(builder, turns) as turn:
                for stream, coming in enumerate(cgutils.unpack_tuple(builder, ahead[0])):
                    for line in range(0, numbers.row_words, LINE_WORDS):
                        emit_prefetch(builder, at(coming, ahead[1], turn, I64(line)))
                    emit_input(sources, sums, turn, I64(stream))
            with _rolled_loop(builder, builder.urem(depth, I64(STREAMS))) as stream:
                emit_input(sources, sums, turns, stream)
            for total, place in cells:
                emit_store(builder, place, numbers.to_floats(builder, builder.load(total)))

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


def _row_reader(numbers: formats.Format) -> Callable[..., Any]:
    @instruction(types.UniTuple(VECTOR, 2)(FLOAT_POINTER, FLOAT_POINTER))
    def read(builder: Any, low: Any, high: Any) -> Any:
        return cgutils.pack_array(builder, numbers.widen(builder, low, high))

    return read


multiply_float32 = _tile_of(formats.FLOAT32)
multiply_float16 = _tile_of(formats.FLOAT16)
multiply_bfloat16 = _tile_of(formats.BFLOAT16)
multiply_int8 = _tile_of(formats.INT8)

accumulate_float32 = _tile_of(formats.FLOAT32, from_table=True)
accumulate_float16 = _tile_of(formats.FLOAT16, from_table=True)

read_float32 = _row_reader(formats.FLOAT32)
read_float16 = _row_reader(formats.FLOAT16)
read_bfloat16 = _row_reader(formats.BFLOAT16)
