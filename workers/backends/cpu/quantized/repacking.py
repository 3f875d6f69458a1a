"""Compiles the packing of a quantized type, so that a model loads as fast as memory is copied.

`packing.write_strips` and the type's decoder say what goes where, in a dozen passes of numpy. For
nearly every type, each bit that they write is a copy of one bit of the record, or its inverse. So
they are run once on records that have a single bit set, which shows where each bit goes, and a
function is emitted that moves the bits in one pass. A type for which that is untrue keeps numpy.
"""

import ctypes
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from camshaft.protocol.quantization import Scheme
from camshaft.workers.backends.cpu.codegen import native
from camshaft.workers.backends.cpu.codegen.host import LANES
from camshaft.workers.backends.cpu.codegen.native import at, load_at, store_at
from camshaft.workers.backends.cpu.codegen.registers import rolled_loop
from camshaft.workers.backends.cpu.codegen.simd import I32, I64, INTS, int_constant
from camshaft.workers.backends.cpu.quantized.layout import BLOCK, Layout
from camshaft.workers.backends.cpu.quantized.packing import layout_for, write_strips
from camshaft.workers.weights.matrices import Array, Fields, Quantized

_TRIALS = 16  # random records, which must come out as the single bits predict


class _Item(NamedTuple):
    """One number that a record adds to each lane of a strip: a scale, a sub-scale, or codes."""

    section: int
    offset: int  # in bytes, from the record's first item in that section
    size: int


def strip_writer(parts: list[Quantized]) -> Callable[[NDArray[np.int64], NDArray[np.uint8]], None]:
    """Return a function that does as `write_strips` does, for the parts' rows one after another."""
    first = parts[0]
    _, count, size = first.records.shape
    if not (function := _compile(first.scheme, first.decode, size)):
        joined = replace(first, records=np.concatenate([part.records for part in parts]))
        return partial(write_strips, joined)
    assert all(part.records[0].flags.c_contiguous for part in parts)
    zeros = np.zeros(count * size, np.uint8)  # for row -1
    starts = [p.records.ctypes.data + p.records.strides[0] * np.arange(len(p)) for p in parts]
    _, *sections = _section_starts(layout_for(first.scheme), first.stored_inputs // BLOCK)

    def write(rows: NDArray[np.int64], strips: NDArray[np.uint8]) -> None:
        addresses = np.ascontiguousarray(np.concatenate([*starts, [zeros.ctypes.data]])[rows])
        target = strips.ctypes.data, strips.strides[0]
        function(len(strips), count, addresses.ctypes.data, *target, *sections)

    return write


def _section_starts(layout: Layout, blocks: int) -> tuple[int, int, int]:
    return 0, blocks * layout.scale_bytes_per_block, layout.codes_start(blocks)


@cache
def _compile(
    scheme: Scheme, decode: Callable[[Array], Fields], size: int
) -> Callable[..., None] | None:
    named: Any = decode.func if isinstance(decode, partial) else decode  # it binds the scheme
    key = repr((scheme, named.__module__, named.__qualname__, size))
    addresses = native.compile_if_possible(key, 1, partial(_plan, scheme, decode, size))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(addresses[0]) if addresses else None


def _plan(scheme: Scheme, decode: Callable[[Array], Fields], size: int) -> list[native.Function]:
    """Return the function that moves a record's bits, or none if packing does more than that."""
    layout = layout_for(scheme)
    blocks = scheme.inputs_per_scale // BLOCK
    per_block = layout.scale_bytes_per_block, layout.sub_scale_bytes_per_block
    strides = [blocks * each for each in (*per_block, layout.code_bytes_per_block)]
    items = [
        _Item(section, offset, item_size)
        for section, item_size in enumerate((scheme.scale_bytes, 1, 4))
        for offset in range(0, strides[section], LANES * item_size)
    ]

    def pack(records: Array) -> Array:
        """Return the items of each record."""
        rows = np.arange(len(records) + -len(records) % LANES).reshape(-1, LANES) % len(records)
        strips = np.zeros((len(rows), layout.strip_bytes(blocks)), np.uint8)
        write_strips(Quantized(scheme, records[:, None], decode, range(0)), rows, strips)
        starts = _section_starts(layout, blocks)
        numbers = [
            strips[:, starts[section] + offset :][:, : LANES * width].copy().view(f"u{width}")
            for section, offset, width in items
        ]
        return np.stack(numbers, axis=-1).reshape(-1, len(items))[: len(records)].astype(np.uint32)

    single_bits = np.packbits(np.eye(8 * size + 1, 8 * size, dtype=bool), axis=1, bitorder="little")
    *results, inverted = pack(single_bits)
    copies = np.array(results) ^ inverted  # [the record's bits, items]
    trials = np.frombuffer(random.Random(0).randbytes(_TRIALS * size), np.uint8).reshape(-1, size)
    for record, packed in zip(trials, pack(trials), strict=True):
        is_set = np.unpackbits(record, bitorder="little").astype(bool)
        if not np.array_equal(np.bitwise_or.reduce(copies[is_set]) ^ inverted, packed):
            return []
    return [native.Function(_emit, (items, strides, copies, inverted.tolist()), 7)]


def _emit(
    builder: Any,
    items: list[_Item],
    strides: list[int],
    copies: Array,
    inverted: list[int],
    *arguments: Any,
) -> None:
    strips, records, addresses, target, strip_stride, *section_starts = arguments
    size = len(copies) // 8
    with rolled_loop(builder, strips) as strip:
        table = at(builder, addresses, (strip, 8 * LANES))
        rows = [load_at(builder, at(builder, table, 8 * lane), I64) for lane in range(LANES)]
        start = builder.add(target, builder.mul(strip, strip_stride))
        sections = [builder.add(start, each) for each in (I64(0), *section_starts)]
        with rolled_loop(builder, records) as record:

            @cache
            def read_word(byte: int) -> Any:
                words = INTS(None)
                for lane, row in enumerate(rows):
                    word = load_at(builder, at(builder, row, (record, size), byte), I32)
                    words = builder.insert_element(words, word, I32(lane))
                return words

            for item, column, flips in zip(items, copies.T, inverted, strict=True):
                terms = []
                for (byte, shift), mask in _group_moves(column, size).items():
                    move = builder.shl if shift > 0 else builder.lshr
                    moved = move(read_word(byte), int_constant(abs(shift)))
                    terms.append(builder.and_(moved, int_constant(mask)))
                value = builder.xor(reduce(builder.or_, terms, INTS(None)), int_constant(flips))
                value = builder.trunc(value, ir.VectorType(ir.IntType(8 * item.size), LANES))
                place = sections[item.section], (record, strides[item.section]), item.offset
                store_at(builder, at(builder, *place), value)


def _group_moves(copies: Array, size: int) -> dict[tuple[int, int], int]:
    """Group an item's bits by the word that they come from and their shift. Returns their masks."""
    masks: dict[tuple[int, int], int] = defaultdict(int)
    for source in np.flatnonzero(copies).tolist():
        byte = max(size - 4 - (size - 1 - source // 8) // 4 * 4, 0)  # codes end with the record
        for bit in range(32):
            if int(copies[source]) >> bit & 1:
                masks[byte, bit - (source - 8 * byte)] |= 1 << bit
    return masks
