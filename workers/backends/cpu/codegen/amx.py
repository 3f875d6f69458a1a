"""Intel's AMX instructions as LLVM IR, and the multiplication of int16 matrices with them.

AMX has eight *tile registers*. One instruction multiplies 16 rows of up to 64 bytes by 16 columns,
and adds the products to 16 x 16 int32 sums. Integer sums are exact in any order, so the results
have the same bits as VNNI's.

Weights stay packed as the vector kernels read them. For each format, `AmxKernels.unpack` copies one
panel into scratch memory in the form that AMX loads, and `multiply` then uses it for many rows.
"""

from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from camshaft.workers.backends.cpu.codegen.host import STREAMS, TILE_WIDTH
from camshaft.workers.backends.cpu.codegen.native import (
    Function,
    at,
    compile_functions,
    load_at,
    store_at,
)
from camshaft.workers.backends.cpu.codegen.registers import rolled_loop
from camshaft.workers.backends.cpu.codegen.simd import (
    FLOAT_POINTER,
    FLOATS,
    I64,
    INTS,
    SHORTS,
    emit_prefetch,
    instruction,
)

ROWS = 16  # in a tile register
ROW_BYTES = 64
TILE_BYTES = ROWS * ROW_BYTES
# The registers that `configure` shapes for sums, for activations and for weights
SUMS = 0, 1, 2, 3
LEFT = 4, 5
RIGHT = 6, 7

# Int16 inputs are taken 64 at a time, a *chunk*: a row of high bytes, and then one of low bytes.
CHUNK_WORDS = 32
_CHUNK_TURNS = CHUNK_WORDS // STREAMS
_STRIP_CHUNK_BYTES = 2 * TILE_BYTES


class AmxKernels(NamedTuple):
    """The addresses of one weight format's native functions."""

    unpack: int  # takes (depth, panel, plane_bytes, unpacked)
    multiply: int  # takes `Arguments`


class Arguments(NamedTuple):
    """The arguments of `AmxKernels.multiply`, which always multiplies ROWS rows."""

    depth: Any  # the matrix's inputs, in int16 pairs or in quantized blocks
    source: Any
    source_stride: Any  # in words
    unpacked: Any
    target: Any  # [ROWS][TILE_WIDTH] floats
    # This call prefetches `prefetch_bytes` of each plane, beginning with `prefetch` in the first.
    prefetch: Any
    prefetch_bytes: Any
    plane_bytes: Any


def _assemble(builder: Any, text: str, *values: Any) -> None:
    """Emit inline assembly. LLVM doesn't track the tile registers, so it must keep the order."""
    binding.initialize_native_asmparser()
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder.asm(kind, text, ",".join(["r"] * len(values) + ["~{memory}"]), values, True)


@instruction(types.none(types.int64))
def configure(builder: Any, inputs: Any) -> None:
    """Shape this thread's tile registers for products over `inputs` bytes at a time."""
    config = cgutils.alloca_once(builder, INTS)
    store_at(builder, config, INTS([1] + [0] * 15))  # palette 1
    quads = builder.udiv(inputs, I64(4))
    for registers, rows, width in (
        (SUMS, I64(ROWS), I64(ROW_BYTES)),
        (LEFT, I64(ROWS), inputs),
        (RIGHT, quads, I64(ROW_BYTES)),
    ):
        for tile in registers:
            store_at(
                builder, at(builder, config, 16 + 2 * tile), builder.trunc(width, ir.IntType(16))
            )
            store_at(builder, at(builder, config, 48 + tile), builder.trunc(rows, ir.IntType(8)))
    _assemble(builder, "ldtilecfg ($0)", config)


@instruction(types.none())
def release(builder: Any) -> None:
    """Clear the tile registers, so that context switches needn't save their 8 KB."""
    _assemble(builder, "tilerelease")


def emit_zero(builder: Any, tile: int) -> None:
    _assemble(builder, f"tilezero %tmm{tile}")


def emit_load_left(builder: Any, tile: int, place: Any, stride_bytes: Any) -> None:
    """Load activations, with the hint that leaves the L1 cache to the weights."""
    _assemble(builder, f"tileloaddt1 ($0,$1,1), %tmm{tile}", place, stride_bytes)


def emit_load_right(builder: Any, tile: int, place: Any) -> None:
    _assemble(builder, f"tileloadd ($0,$1,1), %tmm{tile}", place, I64(ROW_BYTES))


def emit_store_sums(builder: Any, tile: int, place: Any) -> None:
    _assemble(builder, f"tilestored %tmm{tile}, ($0,$1,1)", place, I64(ROW_BYTES))


def emit_dot(builder: Any, signs: str, sums: int, left: int, right: int) -> None:
    """Add `left @ right` to `sums`. `signs` has an s (signed) or a u for each of the two."""
    _assemble(builder, f"tdpb{signs}d %tmm{right}, %tmm{left}, %tmm{sums}")


def allocate_sums(builder: Any) -> Any:
    """Return stack memory for one register of sums, aligned to cache lines."""
    with builder.goto_entry_block():
        memory = builder.alloca(ir.ArrayType(INTS, ROWS))
    memory.align = ROW_BYTES
    return memory


class Prefetcher:
    """Spreads a call's share of the next panel's prefetches over `parts` loop iterations."""

    def __init__(self, builder: Any, given: Arguments, planes: int, parts: Any) -> None:
        self._builder = builder
        self._starts = [at(builder, given.prefetch, (given.plane_bytes, n)) for n in range(planes)]
        lines = builder.udiv(given.prefetch_bytes, builder.mul(parts, I64(ROW_BYTES)))
        self._lines = builder.add(lines, I64(1))
        spacing = builder.udiv(given.prefetch_bytes, builder.mul(parts, self._lines))
        self._spacing = builder.add(spacing, I64(1))
        self._offset = cgutils.alloca_once_value(builder, I64(0))

    def emit_part(self) -> None:
        builder = self._builder
        with rolled_loop(builder, self._lines):
            offset = builder.load(self._offset)
            for start in self._starts:
                emit_prefetch(builder, builder.gep(start, [offset]))
            builder.store(builder.add(offset, self._spacing), self._offset)


# Int16. With each number written as 256 * high + low, where only `high` is signed, a product is
#     65536 * high * high + 256 * (high * low + low * high) + low * low
# The shifts and sums wrap around at 32 bits, as VNNI's sums do.


def _split_bytes(builder: Any, first: Any, second: Any) -> tuple[Any, Any]:
    """Return the high bytes and the low bytes of two `SHORTS`, each with the two interleaved.

    That reorders a chunk's inputs, but in the same way for weights and activations.
    """
    eight = SHORTS([8] * SHORTS.count)
    low_byte = SHORTS([255] * SHORTS.count)
    high = builder.or_(builder.lshr(first, eight), builder.and_(second, builder.not_(low_byte)))
    low = builder.or_(builder.and_(first, low_byte), builder.shl(second, eight))
    return high, low


@instruction(types.none(FLOAT_POINTER, FLOAT_POINTER))
def split_chunk(builder: Any, source: Any, target: Any) -> None:
    """Write a chunk of int16 activations as its high bytes and its low bytes."""
    halves = [load_at(builder, at(builder, source, n * ROW_BYTES), SHORTS) for n in range(2)]
    for index, vector in enumerate(_split_bytes(builder, *halves)):
        store_at(builder, at(builder, target, index * ROW_BYTES), vector)


def _count_parts(builder: Any, total: Any, size: int) -> Any:
    return builder.udiv(builder.add(total, I64(size - 1)), I64(size))


def _emit_unpack_int16(builder: Any, pairs: Any, panel: Any, plane_bytes: Any, target: Any) -> None:
    """Write a panel as [strips][chunks][high, low] tiles, with zeros beyond its last input."""
    turns = _count_parts(builder, pairs, STREAMS)
    chunks = _count_parts(builder, pairs, CHUNK_WORDS)

    def load_row(turn: Any, stream: int, strip: int) -> Any:
        exists = builder.icmp_unsigned("<", turn, turns)
        turn = builder.select(exists, turn, I64(0))  # never read past the matrix's end
        place = at(builder, panel, (plane_bytes, stream), (turn, 4 * TILE_WIDTH), strip * ROW_BYTES)
        return builder.select(exists, load_at(builder, place, SHORTS), SHORTS(None))

    half = _CHUNK_TURNS // 2
    with rolled_loop(builder, chunks) as chunk, rolled_loop(builder, I64(half)) as turn_in_chunk:
        turn = builder.add(builder.mul(chunk, I64(_CHUNK_TURNS)), turn_in_chunk)
        rows = at(
            builder, target, (chunk, _STRIP_CHUNK_BYTES), (turn_in_chunk, STREAMS * ROW_BYTES)
        )
        for strip in range(2):
            for stream in range(STREAMS):
                first = load_row(turn, stream, strip)
                second = load_row(builder.add(turn, I64(half)), stream, strip)
                row = at(builder, rows, (chunks, strip * _STRIP_CHUNK_BYTES), stream * ROW_BYTES)
                for index, vector in enumerate(_split_bytes(builder, first, second)):
                    store_at(builder, at(builder, row, index * TILE_BYTES), vector)


def _emit_multiply_int16(builder: Any, *values: Any) -> None:
    given = Arguments(*values)
    chunks = _count_parts(builder, given.depth, CHUNK_WORDS)
    stride = builder.mul(given.source_stride, I64(4))
    prefetcher = Prefetcher(builder, given, STREAMS, builder.mul(chunks, I64(2)))
    # The two mixed products share a register, one straight after the other. While the core's other
    # hyperthread is busy, that is a third faster than four registers.
    highs, mixed, lows = SUMS[:3]
    stored = {tile: allocate_sums(builder) for tile in (highs, mixed, lows)}
    left_high, left_low = LEFT
    right_high, right_low = RIGHT

    with rolled_loop(builder, I64(2)) as strip:
        weights = at(builder, given.unpacked, (builder.mul(strip, chunks), _STRIP_CHUNK_BYTES))
        for tile in stored:
            emit_zero(builder, tile)
        with rolled_loop(builder, chunks) as chunk:
            left = at(builder, given.source, (chunk, 2 * ROW_BYTES))
            right = at(builder, weights, (chunk, _STRIP_CHUNK_BYTES))
            emit_load_left(builder, left_high, left, stride)
            emit_load_right(builder, right_high, right)
            emit_dot(builder, "ss", highs, left_high, right_high)
            emit_load_left(builder, left_low, at(builder, left, ROW_BYTES), stride)
            emit_dot(builder, "us", mixed, left_low, right_high)
            emit_load_right(builder, right_low, at(builder, right, TILE_BYTES))
            emit_dot(builder, "su", mixed, left_high, right_low)
            emit_dot(builder, "uu", lows, left_low, right_low)
            prefetcher.emit_part()
        for tile, memory in stored.items():
            emit_store_sums(builder, tile, memory)
        for row in range(ROWS):
            total = INTS(None)
            for memory in stored.values():
                sums = load_at(builder, at(builder, memory, row * ROW_BYTES), INTS)
                total = builder.add(builder.shl(total, INTS([8] * INTS.count)), sums)
            place = at(builder, given.target, 4 * TILE_WIDTH * row, (strip, ROW_BYTES))
            store_at(builder, place, builder.sitofp(total, FLOATS))


@cache
def int16_kernels() -> AmxKernels:
    functions = [
        Function(_emit_unpack_int16, (), 4),
        Function(_emit_multiply_int16, (), len(Arguments._fields)),
    ]
    return AmxKernels(*compile_functions("int16 on AMX", functions))
