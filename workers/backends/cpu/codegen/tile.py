"""The one matrix multiplication that linear layers and attention are built from.

    target[r, :] = sum over k of source[r, k] * right[k, :]     r < rows <= TILE_ROWS

The right operand is two vectors wide. Each output has its own accumulator, which takes one
multiply-add for each k, in order. So an output's bits don't depend on how many rows share the tile,
which makes results independent of the batch. A *turn* of the loop takes STREAMS values of k.

Strides and offsets count 4-byte words. The arguments of every `multiply_*` are:

    rows, depth
    (source, stride)
    (low, high, apart, stride)   the halves of right[k] are k % STREAMS * apart
                                 + k // STREAMS * stride from these
    (target, stride)
    (pointers, stride, skip)     STREAMS places to prefetch from, and how far each moves in a turn.
                                 Only turns with `turn & skip == 0` prefetch

In `accumulate_*` the right operand is (table, offset), with right[k] at table[k] + offset, and the
sums go on from what the target holds.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from camshaft.workers.backends.cpu.codegen import formats
from camshaft.workers.backends.cpu.codegen.host import LANES, STREAMS, TILE_ROWS
from camshaft.workers.backends.cpu.codegen.registers import (
    RowWalker,
    each_row_count,
    in_order,
    opaque,
    rolled_loop,
)
from camshaft.workers.backends.cpu.codegen.simd import (
    FLOAT_POINTER,
    FLOATS,
    I64,
    VECTOR,
    emit_load,
    emit_prefetch,
    emit_store,
    instruction,
)

LINE_WORDS = 16  # in a cache line

_STRIDED = types.Tuple([FLOAT_POINTER, types.int64])
_IN_STREAMS = types.Tuple([FLOAT_POINTER, FLOAT_POINTER, types.int64, types.int64])
_IN_TABLE = types.Tuple([types.CPointer(FLOAT_POINTER), types.int64])
_AHEAD = types.Tuple([types.UniTuple(FLOAT_POINTER, STREAMS), types.int64, types.int64])


class _InStreams:
    """Walks the right operand of a `multiply_*`, whose rows are spread over STREAMS places."""

    def __init__(self, builder: Any, numbers: formats.Format, right: list[Any]) -> None:
        low, high, self._apart, self._stride = right
        self._halves = [RowWalker(builder, half, self._apart, STREAMS) for half in (low, high)]

    def halves(self, stream: int) -> list[Any]:
        return [half.at(stream) for half in self._halves]

    def advance(self, inputs: int) -> None:
        """Move on by a whole turn, or by one input within the last, partial turn."""
        for half in self._halves:
            half.advance(self._stride if inputs == STREAMS else self._apart)


class _InTable:
    """Walks the right operand of an `accumulate_*`, whose rows are found in a table."""

    def __init__(self, builder: Any, numbers: formats.Format, right: list[Any]) -> None:
        self._builder = builder
        self._offset = right[1]
        self._half = numbers.row_words // 2
        self._cursor = cgutils.alloca_once_value(builder, right[0])

    def halves(self, stream: int) -> list[Any]:
        builder = self._builder
        row = builder.load(builder.gep(builder.load(self._cursor), [I64(stream)]))
        low = builder.gep(row, [self._offset])
        return [low, builder.gep(low, [I64(self._half)])]

    def advance(self, inputs: int) -> None:
        builder = self._builder
        builder.store(builder.gep(builder.load(self._cursor), [I64(inputs)]), self._cursor)


def _emit_prefetches(builder: Any, numbers: formats.Format, ahead: list[Any], turn: Any) -> None:
    pointers, stride, skip = ahead
    is_due = builder.icmp_unsigned("==", builder.and_(turn, skip), I64(0))
    with builder.if_then(is_due, likely=False):
        offset = builder.mul(opaque(builder, turn), stride)
        for pointer in cgutils.unpack_tuple(builder, pointers):
            for line in range(0, numbers.row_words, LINE_WORDS):
                emit_prefetch(builder, builder.gep(pointer, [builder.add(offset, I64(line))]))


def _emit_tile(
    builder: Any, numbers: formats.Format, from_table: bool, rows: int, depth: Any, tuples: Any
) -> None:
    source, right, target, ahead = (cgutils.unpack_tuple(builder, each) for each in tuples)
    sums = [[cgutils.alloca_once(builder, FLOATS) for _ in range(2)] for _ in range(rows)]
    row_starts = [builder.gep(target[0], [builder.mul(target[1], I64(n))]) for n in range(rows)]
    cells = [
        (total, builder.gep(row_starts[row], [I64(half * LANES)]))
        for row, pair in enumerate(sums)
        for half, total in enumerate(pair)
    ]
    for total, place in cells:
        builder.store(emit_load(builder, place) if from_table else FLOATS(None), total)
    left = RowWalker(builder, source[0], source[1], rows)
    right_side = (_InTable if from_table else _InStreams)(builder, numbers, right)

    def emit_inputs(count: int) -> None:
        for k in range(count):
            vectors = numbers.widen(builder, *right_side.halves(k))
            for row, pair in enumerate(sums):
                factor = left.broadcast(row, k)
                for vector, total in zip(vectors, pair, strict=True):
                    added = numbers.multiply_add(builder, factor, vector, builder.load(total))
                    builder.store(in_order(builder, added), total)
        left.advance(I64(count))
        right_side.advance(count)

    with rolled_loop(builder, builder.udiv(depth, I64(STREAMS))) as turn:
        _emit_prefetches(builder, numbers, ahead, turn)
        emit_inputs(STREAMS)
    with rolled_loop(builder, builder.urem(depth, I64(STREAMS))):
        emit_inputs(1)
    for total, place in cells:
        emit_store(builder, place, numbers.to_floats(builder, builder.load(total)))


def _tile_of(numbers: formats.Format, from_table: bool = False) -> Callable[..., None]:
    right_side = _IN_TABLE if from_table else _IN_STREAMS

    @instruction(types.none(types.int64, types.int64, _STRIDED, right_side, _STRIDED, _AHEAD))
    def multiply(builder: Any, rows: Any, depth: Any, *tuples: Any) -> None:
        for count in each_row_count(builder, rows, TILE_ROWS):
            _emit_tile(builder, numbers, from_table, count, depth, tuples)

    return multiply


def _row_reader(numbers: formats.Format) -> Callable[..., Any]:
    @instruction(types.UniTuple(VECTOR, 2)(FLOAT_POINTER, FLOAT_POINTER))
    def read(builder: Any, low: Any, high: Any) -> Any:
        return cgutils.pack_array(builder, numbers.widen(builder, low, high))

    return read


multiply_float32 = _tile_of(formats.FLOAT32)
multiply_float16 = _tile_of(formats.FLOAT16)
multiply_bfloat16 = _tile_of(formats.BFLOAT16)
multiply_int16_pairs = _tile_of(formats.INT16_PAIRS)  # only if host.MULTIPLIES_INT16
multiply_bfloat16_pairs = _tile_of(formats.BFLOAT16_PAIRS)  # only if host.MULTIPLIES_BFLOAT16

accumulate_float32 = _tile_of(formats.FLOAT32, from_table=True)
accumulate_float16 = _tile_of(formats.FLOAT16, from_table=True)
accumulate_bfloat16_pairs = _tile_of(formats.BFLOAT16_PAIRS, from_table=True)

read_float32 = _row_reader(formats.FLOAT32)
read_float16 = _row_reader(formats.FLOAT16)
read_bfloat16 = _row_reader(formats.BFLOAT16)
