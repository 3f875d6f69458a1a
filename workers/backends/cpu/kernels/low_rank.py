"""Adds each row's LoRA term to a product. `backends/low_rank.py` explains the terms.

SHRINK is an operation of its own. It writes a row's values, and in front of them the `ENTRY` of the
row's adapter. Expanding is part of a matrix's epilogue, so it comes before any activation. Every
sum belongs to one row, so neither depends on the other rows.
"""

from typing import NamedTuple

import numpy as np

from camshaft.protocol.messages import MAX_LORA_RANK
from camshaft.workers.backends.cpu.codegen import tile
from camshaft.workers.backends.cpu.codegen.entries import Entry
from camshaft.workers.backends.cpu.codegen.host import LANES, TILE_WIDTH
from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, Vector, kernel
from camshaft.workers.backends.cpu.codegen.simd import (
    LINE_WORDS,
    as_int32,
    as_pointers,
    floats,
    load,
    multiply_add,
    prefetch,
    splat,
    sum_lanes,
)
from camshaft.workers.backends.cpu.kernels.operation import (
    StepArrays,
    operation_at,
    source_row,
    target_row,
    view,
)
from camshaft.workers.backends.cpu.kernels.threads import divide_up, share

# An adapter is a table with one of these for each adaptable matrix. A and B are in runs of
# TILE_WIDTH values: float32, or bfloat16 with the run's halves interleaved.
ENTRY = np.dtype(
    [
        ("a", np.int64),  # [ranks, runs]
        ("b", np.int64),  # [panels, width]
        ("starts", np.int64),  # for each half of a panel
        ("ranks", np.int32),  # a multiple of RANKS_AT_ONCE, and 0 if the matrix isn't adapted
        ("width", np.int32),
        ("run_words", np.int64),
    ]
)
_A, _B, _STARTS = range(3)  # as pointers
_RANKS, _WIDTH, _RUN_WORDS = 6, 7, 8  # as words
_ENTRY_WORDS = ENTRY.itemsize // 4
_VALUES = 16  # the first of them in a row
ROW_WORDS = _VALUES + 4 * MAX_LORA_RANK  # a fused matrix has up to four parts
RANKS_AT_ONCE = 4
NO_ADAPTER = -1


class ShrinkArguments(NamedTuple):
    matrix: int  # its index among the adaptable ones


class LowRank(NamedTuple):
    """Where a matrix finds its rows' shrunk values."""

    rows: int = 0  # 0 in the program for steps without adapters
    stride: int = 0
    first_panel: int = 0  # of this part of the matrix


@kernel
def count_tasks(rows: int, threads: int) -> int:
    """A task is some rows, or if they are too few for all threads, some ranks of one row."""
    return min(rows, 4 * threads) if rows >= 2 * threads else rows * divide_up(2 * threads, rows)


@kernel
def _read_run(weights: Pointer, run_words: int) -> tuple[Vector, Vector]:
    if run_words == TILE_WIDTH:
        return tile.read_float32(weights, weights + LANES)  # type: ignore[no-any-return]
    return tile.read_bfloat16(weights, weights)  # type: ignore[no-any-return]


@kernel
def _add_run(sums: Vector, low: Vector, high: Vector, weights: Pointer, run_words: int) -> Vector:
    prefetch(weights + 8 * LINE_WORDS)
    first, second = _read_run(weights, run_words)
    return sums + multiply_add(high, second, low * first)


@Entry
def shrink(step: StepArrays, address: int, task: int, _first: int, _end: int, memory: int) -> None:
    op = view(operation_at(address), ShrinkArguments)
    pieces = max(op.tasks // op.rows, 1)
    first_row, end_row = share(op.rows, op.tasks // pieces, task // pieces)
    runs = divide_up(op.source_width, TILE_WIDTH)
    for row in range(first_row, end_row):
        target = target_row(op, row)
        own = step.output_rows[row] if op.only_output_rows else row
        adapter = as_int32(floats(step.adapter_rows))[own]
        if adapter == NO_ADAPTER:
            as_int32(target)[_WIDTH] = 0
            continue
        entry = as_pointers(floats(step.adapters))[adapter] + op.matrix * _ENTRY_WORDS
        for word in range(_ENTRY_WORDS if task % pieces == 0 else 0):
            as_int32(target)[word] = as_int32(entry)[word]
        source = source_row(op, row)
        for column in range(op.source_width, runs * TILE_WIDTH):  # the padding may hold anything
            source[column] = 0
        words = as_int32(entry)[_RUN_WORDS]
        apart = runs * words
        first, end = share(as_int32(entry)[_RANKS] // RANKS_AT_ONCE, pieces, task % pieces)
        for rank in range(first * RANKS_AT_ONCE, end * RANKS_AT_ONCE, RANKS_AT_ONCE):
            sums_0 = sums_1 = sums_2 = sums_3 = splat(0)
            weights = as_pointers(entry)[_A] + rank * apart
            for run in range(runs):
                low = load(source + run * TILE_WIDTH)
                high = load(source + (run * TILE_WIDTH + LANES))
                at = weights + run * words
                sums_0 = _add_run(sums_0, low, high, at, words)
                sums_1 = _add_run(sums_1, low, high, at + apart, words)
                sums_2 = _add_run(sums_2, low, high, at + 2 * apart, words)
                sums_3 = _add_run(sums_3, low, high, at + 3 * apart, words)
            target[_VALUES + rank] = sum_lanes(sums_0)
            target[_VALUES + rank + 1] = sum_lanes(sums_1)
            target[_VALUES + rank + 2] = sum_lanes(sums_2)
            target[_VALUES + rank + 3] = sum_lanes(sums_3)


@kernel
def expand(found: Record, row: int, panel: int, low: Vector, high: Vector) -> tuple[Vector, Vector]:
    """Add a row's term to its products with one panel."""
    shrunk = floats(found.rows) + row * found.stride
    width = as_int32(shrunk)[_WIDTH]
    if width == 0:
        return low, high
    panel += found.first_panel
    words = as_int32(shrunk)[_RUN_WORDS]
    weights = as_pointers(shrunk)[_B] + panel * width * words
    starts = as_int32(as_pointers(shrunk)[_STARTS])
    for_low = shrunk + (_VALUES + starts[2 * panel])
    for_high = shrunk + (_VALUES + starts[2 * panel + 1])
    low_term = high_term = splat(0)
    for index in range(width):
        prefetch(weights + (width + index) * words)  # the next panel's
        first, second = _read_run(weights + index * words, words)
        low_term = multiply_add(splat(for_low[index]), first, low_term)
        high_term = multiply_add(splat(for_high[index]), second, high_term)
    return low + low_term, high + high_term
