"""Emits the multiplication of int16 matrices on AMX, which multiplies only bytes.

With each number written as 256 * high + low, where only `high` is signed, a product is

    65536 * high * high + 256 * (high * low + low * high) + low * low

The three sums are combined in int32, so they wrap around just as VNNI's one sum does.

The vector units are idle while AMX multiplies. So each call writes the tile that the call before it
multiplied, with that work's instructions spread between its own. It computes what
`linear.write_tile` does, in the same order.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from camshaft.workers.backends.cpu.codegen import amx
from camshaft.workers.backends.cpu.codegen.activation_functions import (
    emit_at_most,
    emit_gelu,
    emit_limited_up,
    emit_soft_cap,
    emit_swish,
)
from camshaft.workers.backends.cpu.codegen.amx import ROW_BYTES
from camshaft.workers.backends.cpu.codegen.host import STREAMS, TILE_WIDTH
from camshaft.workers.backends.cpu.codegen.jit import instruction
from camshaft.workers.backends.cpu.codegen.native import (
    Function,
    at,
    compile_functions,
    load_at,
    store_at,
)
from camshaft.workers.backends.cpu.codegen.registers import interleave, rolled_loop, variable
from camshaft.workers.backends.cpu.codegen.simd import (
    F32,
    FLOATS,
    I64,
    INTS,
    SHORTS,
    constant,
    emit_prefetch,
    emit_splat,
)
from camshaft.workers.backends.cpu.kernels.linear import Epilogue
from camshaft.workers.backends.cpu.kernels.operation import (
    ADD_LINEAR,
    CAPPED_LINEAR,
    GATED_LINEAR,
    LINEAR,
)

# Inputs are taken 64 at a time, a *chunk*: a row of high bytes, and then one of low bytes.
CHUNK_WORDS = 32
_CHUNK_TURNS = CHUNK_WORDS // STREAMS
_STRIP_CHUNK_BYTES = 2 * amx.TILE_BYTES
_HIGH, _MIXED, _LOW = _SUMS = amx.SUMS[:3]
SUMS_BYTES = 2 * len(_SUMS) * amx.TILE_BYTES  # a tile's sums: [strips][high, mixed, low]


class Pending(NamedTuple):
    """A tile that has been multiplied but not written. These follow the `amx.Arguments`."""

    rows: Any
    sums: Any  # these three are addresses for its first row
    row_scale: Any
    target: Any
    target_stride: Any
    weight_scales: Any  # and these two for its panel
    bias: Any


@cache
def kernels_for(kind: int, epilogue: Epilogue, has_bias: bool) -> amx.AmxKernels:
    constants = kind, epilogue, has_bias
    arguments = len(amx.Arguments._fields + Pending._fields)
    functions = [Function(_emit_unpack, (), 4), Function(_emit_multiply, constants, arguments)]
    return amx.AmxKernels(*compile_functions(f"int16 on AMX {constants}", functions))


def _split_bytes(builder: Any, first: Any, second: Any) -> tuple[Any, Any]:
    """Return the high bytes and the low bytes of two `SHORTS`, each with the two interleaved.

    That reorders a chunk's inputs, but in the same way for weights and activations.
    """
    eight = SHORTS([8] * SHORTS.count)
    low_byte = SHORTS([255] * SHORTS.count)
    high = builder.or_(builder.lshr(first, eight), builder.and_(second, builder.not_(low_byte)))
    low = builder.or_(builder.and_(first, low_byte), builder.shl(second, eight))
    return high, low


@instruction("none(pointer, pointer)")
def split_chunk(builder: Any, source: Any, target: Any) -> None:
    """Write a chunk of int16 activations as its high bytes and its low bytes."""
    halves = [load_at(builder, at(builder, source, n * ROW_BYTES), SHORTS) for n in range(2)]
    for index, vector in enumerate(_split_bytes(builder, *halves)):
        store_at(builder, at(builder, target, index * ROW_BYTES), vector)


def _count_parts(builder: Any, total: Any, size: int) -> Any:
    return builder.udiv(builder.add(total, I64(size - 1)), I64(size))


def _emit_unpack(builder: Any, pairs: Any, panel: Any, plane_bytes: Any, target: Any) -> None:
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
                    store_at(builder, at(builder, row, index * amx.TILE_BYTES), vector)


def _emit_multiply(
    builder: Any, kind: int, epilogue: Epilogue, has_bias: bool, *values: Any
) -> None:
    """With a depth of 0, the function only writes the pending tile."""
    given = amx.Arguments(*values[: len(amx.Arguments._fields)])
    pending = Pending(*values[len(given) :])
    writer = _Writer(builder, kind, epilogue, has_bias, pending, given.source_stride)
    chunks = _count_parts(builder, given.depth, CHUNK_WORDS)
    with builder.if_then(builder.icmp_signed(">", chunks, I64(0))):
        prefetcher = amx.Prefetcher(builder, given, STREAMS, builder.mul(chunks, I64(2)))
        with rolled_loop(builder, I64(2)) as strip:
            weights = at(builder, given.unpacked, (builder.mul(strip, chunks), _STRIP_CHUNK_BYTES))
            for tile in _SUMS:
                amx.emit_zero(builder, tile)
            with rolled_loop(builder, chunks) as chunk:
                left = at(builder, given.source, (chunk, 2 * ROW_BYTES))
                right = at(builder, weights, (chunk, _STRIP_CHUNK_BYTES))
                emit_chunk = partial(_emit_chunk, builder, left, given.source_stride, right)
                with builder.if_else(writer.has_rows()) as (with_rows, without_rows):
                    with with_rows:
                        is_light = kind in (LINEAR, ADD_LINEAR)
                        writer.write_two_rows(partial(emit_chunk, has_gaps=is_light))
                    with without_rows:
                        emit_chunk(has_gaps=True)
                prefetcher.emit_part()
            for index, tile in enumerate(_SUMS):
                place = at(builder, given.target, (strip, SUMS_BYTES // 2), index * amx.TILE_BYTES)
                amx.emit_store_sums(builder, tile, place)
    with rolled_loop(builder, _count_parts(builder, writer.rows_left(), 2)):
        writer.write_two_rows()


def _emit_chunk(builder: Any, left: Any, stride: Any, right: Any, has_gaps: bool) -> None:
    left_high, left_low = amx.LEFT
    right_high, right_low = amx.RIGHT
    stride_bytes = builder.mul(stride, I64(4))
    for emit, *operands in (
        (amx.emit_load_left, left_high, left, stride_bytes),
        (amx.emit_load_right, right_high, right),
        (amx.emit_load_left, left_low, at(builder, left, ROW_BYTES), stride_bytes),
        (amx.emit_load_right, right_low, at(builder, right, amx.TILE_BYTES)),
        (amx.emit_dot, "ss", _HIGH, left_high, right_high),
        (amx.emit_dot, "us", _MIXED, left_low, right_high),
        (amx.emit_dot, "su", _MIXED, left_high, right_low),
        (amx.emit_dot, "uu", _LOW, left_low, right_low),
    ):
        emit(builder, *operands)
        if has_gaps:
            amx.emit_gap(builder)


class _Writer:
    """Emits the code that turns a `Pending` tile's sums into outputs."""

    def __init__(
        self,
        builder: Any,
        kind: int,
        epilogue: Epilogue,
        has_bias: bool,
        tile: Pending,
        source_stride: Any,
    ) -> None:
        self._builder = builder
        self._kind = kind
        self._epilogue = epilogue
        self._has_bias = has_bias
        self._tile = tile
        self._source_stride = source_stride
        self._rows_left = variable(builder, tile.rows)

    def rows_left(self) -> Any:
        return self._builder.load(self._rows_left)

    def has_rows(self) -> Any:
        return self._builder.icmp_signed(">", self.rows_left(), I64(0))

    def write_two_rows(self, *other_work: Callable[[], None]) -> None:
        """An odd last row is computed twice. Interleaved, both copies load before either stores."""
        builder = self._builder
        tile = self._tile
        left = self.rows_left()
        counts = (
            left,
            builder.select(builder.icmp_signed(">", left, I64(1)), builder.sub(left, I64(1)), left),
        )
        builder.store(builder.sub(counts[1], I64(1)), self._rows_left)
        writes = []
        for count in counts:
            row = builder.sub(tile.rows, count)
            sums = at(builder, tile.sums, (row, ROW_BYTES))
            scale = at(builder, tile.row_scale, (builder.mul(row, self._source_stride), 4))
            scale = emit_splat(builder, load_at(builder, scale, F32))
            target = at(builder, tile.target, (builder.mul(row, tile.target_stride), 4))
            for half in range(1 if self._kind == GATED_LINEAR else 2):
                place = at(builder, target, half * ROW_BYTES)
                emit_prefetch(builder, at(builder, place, (tile.target_stride, 8 * amx.ROWS)))
                writes.append(partial(self._write, sums, scale, place, half))
        interleave(builder, [*other_work, *writes])

    def _write(self, sums: Any, row_scale: Any, target: Any, half: int) -> None:
        builder = self._builder
        epilogue = self._epilogue
        x = self._product(sums, row_scale, half)
        if epilogue.limit:
            x = emit_at_most(builder, x, constant(epilogue.limit))
        if self._kind == ADD_LINEAR:
            x = builder.fmul(constant(epilogue.residual_scale), x)
            x = builder.fadd(load_at(builder, target, FLOATS), x)
        elif self._kind == CAPPED_LINEAR:
            x = emit_soft_cap(builder, x, constant(epilogue.cap), constant(2 / epilogue.cap))
        elif epilogue.is_exact_gelu and self._kind != LINEAR:
            x = emit_gelu(builder, x)
        elif self._kind != LINEAR:
            x = emit_swish(builder, x, constant(epilogue.slope), constant(epilogue.cubic))
        if self._kind == GATED_LINEAR:
            up = self._product(sums, row_scale, 1)
            if epilogue.limit:
                up = emit_limited_up(builder, up, constant(epilogue.limit))
            x = builder.fmul(x, up)
        store_at(builder, target, x)

    def _product(self, sums: Any, row_scale: Any, half: int) -> Any:
        builder = self._builder
        total = INTS(None)
        for index in range(len(_SUMS)):
            place = at(builder, sums, half * SUMS_BYTES // 2 + index * amx.TILE_BYTES)
            total = builder.add(
                builder.shl(total, INTS([8] * INTS.count)), load_at(builder, place, INTS)
            )
        scales = load_at(builder, at(builder, self._tile.weight_scales, half * ROW_BYTES), FLOATS)
        x = builder.fmul(builder.fmul(builder.sitofp(total, FLOATS), row_scale), scales)
        if self._has_bias:
            x = builder.fadd(
                x, load_at(builder, at(builder, self._tile.bias, half * ROW_BYTES), FLOATS)
            )
        return x
