"""The matrix multiplication of linear layers whose weights are floats or int16.

    target[r, :] = sum over k of source[r, k] * right[k, :]     r < rows <= TILE_ROWS

The right operand is two vectors wide. Each output has its own accumulator, which takes one
multiply-add for each k, in order. So an output's bits don't depend on how many rows share the tile,
which makes results independent of the batch. A *turn* of the loop takes STREAMS values of k.

Only the formats that a model has are ever compiled.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir

from camshaft.workers.backends.cpu.codegen import formats
from camshaft.workers.backends.cpu.codegen.host import LANES, STREAMS, TILE_ROWS, TILE_WIDTH
from camshaft.workers.backends.cpu.codegen.jit import instruction
from camshaft.workers.backends.cpu.codegen.native import Function, compile_functions
from camshaft.workers.backends.cpu.codegen.registers import (
    RowWalker,
    each_row_count,
    in_order,
    opaque,
    rolled_loop,
    variable,
)
from camshaft.workers.backends.cpu.codegen.simd import (
    F32,
    FLOATS,
    I64,
    LINE_WORDS,
    emit_load,
    emit_prefetch,
    emit_store,
)


class Arguments(NamedTuple):
    """The arguments of the function that `emit_multiply` writes. Distances count 4-byte words."""

    rows: Any
    depth: Any
    source: Any
    source_stride: Any
    panel: Any  # right[k] is its row k // STREAMS, in plane k % STREAMS
    plane_stride: Any
    target: Any  # [rows][TILE_WIDTH]
    coming: Any  # the place in the first plane to prefetch from
    coming_step: Any  # how far that moves in a turn
    skip: Any  # only turns with `turn & skip == 0` prefetch
    unpacked: Any  # [depth][TILE_WIDTH]: see `Unpacking`


class Unpacking(Enum):
    """A panel that is slow to widen is widened by its first tile, and kept for the others."""

    NONE = auto()
    WRITES = auto()
    READS = auto()


@cache
def multiply_for(format_name: str, unpacking: Unpacking = Unpacking.NONE) -> int:
    """Return the address of the function for one of `formats.BY_NAME`."""
    constants = formats.BY_NAME[format_name], unpacking
    function = Function(emit_multiply, constants, len(Arguments._fields))
    return compile_functions(f"{format_name} {unpacking}", [function])[0]


def emit_multiply(
    builder: Any, numbers: formats.Format, unpacking: Unpacking, *values: Any
) -> None:
    given = Arguments(*values)
    pointers = {
        name: builder.inttoptr(getattr(given, name), F32.as_pointer())
        for name in ("source", "panel", "target", "coming", "unpacked")
    }
    for rows in each_row_count(builder, given.rows, TILE_ROWS):
        _emit_tile(builder, numbers, unpacking, rows, given._replace(**pointers))


def _emit_prefetches(builder: Any, numbers: formats.Format, given: Arguments, turn: Any) -> None:
    is_due = builder.icmp_unsigned("==", builder.and_(turn, given.skip), I64(0))
    with builder.if_then(is_due, likely=False):
        start = builder.gep(given.coming, [builder.mul(opaque(builder, turn), given.coming_step)])
        for plane in range(STREAMS):
            in_plane = builder.gep(start, [builder.mul(given.plane_stride, I64(plane))])
            for line in range(0, numbers.row_words, LINE_WORDS):
                emit_prefetch(builder, builder.gep(in_plane, [I64(line)]))


def _emit_tile(
    builder: Any, numbers: formats.Format, unpacking: Unpacking, rows: int, given: Arguments
) -> None:
    sums = [[variable(builder, FLOATS(None)) for _ in range(2)] for _ in range(rows)]
    left = RowWalker(builder, given.source, given.source_stride, rows)
    right = RowWalker(builder, given.panel, given.plane_stride, STREAMS)
    unpacked = RowWalker(builder, given.unpacked, I64(0), 1)

    def read_row(k: int) -> list[Any]:
        kept = [unpacked.at(0, k * TILE_WIDTH + half * LANES) for half in range(2)]
        if unpacking is Unpacking.READS:
            return [emit_load(builder, place) for place in kept]
        vectors = numbers.widen(builder, right.at(k), right.at(k, numbers.row_words // 2))
        if unpacking is Unpacking.WRITES:
            for place, vector in zip(kept, vectors, strict=True):
                emit_store(builder, place, vector)
        return vectors

    def emit_inputs(count: int) -> None:
        for k in range(count):
            vectors = read_row(k)
            for row, pair in enumerate(sums):
                factor = left.broadcast(row, k)
                for vector, total in zip(vectors, pair, strict=True):
                    added = numbers.multiply_add(builder, factor, vector, builder.load(total))
                    builder.store(in_order(builder, added), total)
        left.advance(I64(count))
        unpacked.advance(I64(count * TILE_WIDTH))

    with rolled_loop(builder, builder.udiv(given.depth, I64(STREAMS))) as turn:
        _emit_prefetches(builder, numbers, given, turn)
        emit_inputs(STREAMS)
        right.advance(I64(numbers.row_words))
    with rolled_loop(builder, builder.urem(given.depth, I64(STREAMS))):
        emit_inputs(1)
        right.advance(given.plane_stride)
    for row, pair in enumerate(sums):
        for half, total in enumerate(pair):
            place = builder.gep(given.target, [I64(row * TILE_WIDTH + half * LANES)])
            emit_store(builder, place, numbers.to_floats(builder, builder.load(total)))


def _row_reader(numbers: formats.Format) -> Callable[..., Any]:
    @instruction("UniTuple(vector, 2)(pointer, pointer)")
    def read(builder: Any, low: Any, high: Any) -> Any:
        pair = ir.ArrayType(FLOATS, 2)(None)
        for index, vector in enumerate(numbers.widen(builder, low, high)):
            pair = builder.insert_value(pair, vector, index)
        return pair

    return read


read_float32 = _row_reader(formats.BY_NAME["float32"])
read_float16 = _row_reader(formats.BY_NAME["float16"])
read_bfloat16 = _row_reader(formats.BY_NAME["bfloat16"])
read_compact = _row_reader(formats.BY_NAME["compact"])
