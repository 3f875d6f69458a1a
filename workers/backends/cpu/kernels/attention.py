"""Attention that reads the paged KV cache in place, with an online softmax as in FlashAttention.

A *query* is one head of one row. The queries that share a KV head are numbered row by row, and a
task takes consecutive ones from a single request. It goes through the context one *span* of 64
tokens at a time, so that all its queries use a span while that is in the CPU's cache. Spans begin
at fixed positions, so a decode and a prefill compute the same sums in the same order.
"""

from typing import NamedTuple

import numpy as np

from camshaft.workers.backends.batch import Ints
from camshaft.workers.backends.cpu.codegen import tile
from camshaft.workers.backends.cpu.codegen.host import (
    LANES,
    MULTIPLIES_BFLOAT16,
    STREAMS,
    TILE_ROWS,
    TILE_WIDTH,
    padded,
)
from camshaft.workers.backends.cpu.codegen.simd import (
    Pointer,
    Record,
    any_greater,
    as_int32,
    as_pointers,
    exp,
    first_of_pairs,
    kernel,
    load,
    max_lane,
    maximum,
    multiply_add,
    prefetch,
    splat,
    store,
    store_bfloat16,
    sum_lanes,
)
from camshaft.workers.backends.cpu.kernels.kv_cache import PAGE_TOKENS, LayerCache, find_page, words
from camshaft.workers.backends.cpu.kernels.operation import (
    BFLOAT16_PAIRS,
    FLOAT16,
    source_row,
    target_row,
)
from camshaft.workers.backends.cpu.kernels.rowwise import copy_exactly, fill_vectors, scale_vectors
from camshaft.workers.backends.cpu.kernels.threads import divide_up, share

QUERIES_IN_TASK = 96
_SPAN = STREAMS * PAGE_TOKENS
_padded = kernel(padded)


class AttentionArguments(NamedTuple):
    cache: LayerCache
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int  # the most tokens that a query sees, or 0 for all
    query_split: int  # which of the step's ways of cutting queries into tasks it uses

    @property
    def scratch_floats(self) -> int:
        for_queries = QUERIES_IN_TASK * (2 * padded(self.head_dim) + LANES + 2)
        return for_queries + (TILE_ROWS + 2) * _SPAN + 4 * STREAMS


class _Scratch(NamedTuple):
    """The parts of a thread's scratch memory."""

    # These have a row for each query.
    queries: Pointer  # [padded head_dim], already scaled
    sums: Pointer  # [padded head_dim], the sum of values times weights
    totals: Pointer  # [LANES], the sum of weights
    peaks: Pointer  # the highest score so far. A weight is exp(score - peak)
    positions: Pointer  # the last position that the query sees
    # These describe the current span.
    scores: Pointer  # [TILE_ROWS][_SPAN], which `_weigh` turns into weights
    value_rows: Pointer  # a pointer to each row of values
    pages: Pointer  # pointers to its pages, and then to the next span's


@kernel
def _lay_out(memory: Pointer, width: int) -> _Scratch:
    sums = memory + QUERIES_IN_TASK * width
    totals = sums + QUERIES_IN_TASK * width
    peaks = totals + QUERIES_IN_TASK * LANES
    positions = as_int32(peaks + QUERIES_IN_TASK)
    scores = peaks + 2 * QUERIES_IN_TASK
    rows = scores + TILE_ROWS * _SPAN
    pages = as_pointers(rows + 2 * _SPAN)
    return _Scratch(memory, sums, totals, peaks, positions, scores, rows, pages)


@kernel
def count_tasks(op: Record, split_starts: Ints) -> int:
    bounds = split_starts[op.query_split + 1] - split_starts[op.query_split]
    return int((bounds - 1) * op.kv_heads)


@kernel
def find_task(op: Record, task: int, bounds: Ints, split_starts: Ints) -> tuple[int, int, int]:
    """Return a task's KV head, its first query and the end of its queries."""
    # Go backwards, so that a prompt's longest tasks aren't left for last.
    kv_head, index = divmod(op.tasks - 1 - task, op.tasks // op.kv_heads)
    index += split_starts[op.query_split]
    return kv_head, int(bounds[index]), int(bounds[index + 1])


@kernel
def attend(
    op: Record, kv_head: int, first: int, end: int, horizons: Ints, blocks: Ints, memory: Pointer
) -> None:
    """Compute queries `first` to `end` of one KV head. `blocks` is their block table."""
    queries_per_kv_head = op.heads // op.kv_heads
    dim = op.head_dim
    width = _padded(op.head_dim)
    first_head = kv_head * queries_per_kv_head
    scratch = _lay_out(memory, width)
    count = end - first
    for query in range(first, end):  # each is in another row, which the hardware doesn't foresee
        row, head = divmod(query, queries_per_kv_head)
        for i in range(0, dim, tile.LINE_WORDS):
            prefetch(source_row(op, row) + (first_head + head) * dim + i)
            prefetch(target_row(op, row) + (first_head + head) * dim + i)
    for index in range(count):
        row, head = divmod(first + index, queries_per_kv_head)
        query = source_row(op, row) + (first_head + head) * dim
        scaled = scratch.queries + index * width
        for i in range(0, dim, LANES):  # nothing uses what this reads past the head's end
            store(scaled + i, load(query + i) * splat(op.scale))
        fill_vectors(scratch.sums + index * width, width, 0.0)
        if MULTIPLIES_BFLOAT16 and op.cache.format == BFLOAT16_PAIRS:
            _round_in_place(scaled, width)
        store(scratch.totals + index * LANES, splat(0))
        scratch.peaks[index] = -3e38  # finite, or a span that the window hides would give NaN
        scratch.positions[index] = horizons[row]

    last = scratch.positions[count - 1]
    tiles = divide_up(count, TILE_ROWS)
    # Skipping the spans before the window changes no bit: they would add exact zeros.
    origin = max(scratch.positions[0] + 1 - op.window, 0) // _SPAN * _SPAN if op.window else 0
    _find_next_pages(op, scratch, blocks, kv_head, origin, last)
    for line in range(0, op.cache.head_stride, tile.LINE_WORDS):
        for page in range(STREAMS):
            prefetch(scratch.pages[STREAMS + page] + line)
    for start in range(origin, last + 1, _SPAN):
        _find_next_pages(op, scratch, blocks, kv_head, start + _SPAN, last)
        _find_value_rows(op, scratch)
        for index in range(tiles):
            tile_first, tile_end = share(count, tiles, index)
            seen = min(scratch.positions[tile_end - 1] + 1 - start, _SPAN)
            if seen > 0:
                _score(op, scratch, tile_first, tile_end, seen)
                for query in range(tile_first, tile_end):
                    _update_peak(op, scratch, query, (query - tile_first) * _SPAN, start)
                for query in range(tile_first, tile_end):  # apart, so that queries overlap
                    _weigh(op, scratch, query, (query - tile_first) * _SPAN, start)
                _add_values(op, scratch, tile_first, tile_end, start, seen)

    for index in range(count):
        row, head = divmod(first + index, queries_per_kv_head)
        total = splat(sum_lanes(load(scratch.totals + index * LANES)))
        sums = scratch.sums + index * width
        for i in range(0, dim, LANES):
            store(sums + i, load(sums + i) / total)
        copy_exactly(sums, target_row(op, row) + (first_head + head) * dim, dim)


@kernel
def _find_next_pages(
    op: Record, scratch: _Scratch, blocks: Ints, kv_head: int, start: int, last: int
) -> None:
    """Make the next span the current one, and look up the pages of the span at `start`.

    Past the end of the context, the last page repeats.
    """
    for page in range(STREAMS):
        scratch.pages[page] = scratch.pages[STREAMS + page]
        position = min(start + page * PAGE_TOKENS, last)
        scratch.pages[STREAMS + page] = find_page(op.cache, blocks, position, kv_head)


@kernel
def _find_value_rows(op: Record, scratch: _Scratch) -> None:
    count = PAGE_TOKENS // 2 if op.cache.format == BFLOAT16_PAIRS else PAGE_TOKENS
    rows = as_pointers(scratch.value_rows)
    size = _row_words(op, _padded(op.head_dim))
    for page in range(STREAMS):
        values = scratch.pages[page] + words(op.cache, op.head_dim * PAGE_TOKENS)
        for row in range(count):
            rows[page * count + row] = values + row * size


@kernel
def _row_words(op: Record, columns: int) -> int:
    """Return the words in a row of the cache. A row of bfloat16 pairs holds two rows' values."""
    return columns >> 1 if op.cache.format == FLOAT16 else columns


@kernel
def _round_in_place(row: Pointer, width: int) -> None:
    """Round queries or attention weights to bfloat16, to multiply a cache in bfloat16 pairs."""
    for column in range(0, width, LANES):
        store_bfloat16(row + (column >> 1), load(row + column))


@kernel
def _prefetch_plan(op: Record, scratch: _Scratch, values: int, first: int) -> Record:
    """Build a tile's prefetch argument. Only the first tile prefetches, from the next span."""
    pages = scratch.pages
    offset = words(op.cache, values)
    coming = pages[4] + offset, pages[5] + offset, pages[6] + offset, pages[7] + offset
    return coming, _row_words(op, TILE_WIDTH), -1 if first else 0


@kernel
def _score(op: Record, scratch: _Scratch, first: int, end: int, seen: int) -> None:
    """Multiply queries `first` to `end` by the span's first `seen` keys."""
    width = _padded(op.head_dim)
    key_row = _row_words(op, PAGE_TOKENS)
    queries = scratch.queries + first * width, width
    for token in range(0, seen, TILE_WIDTH):
        low = scratch.pages[token // PAGE_TOKENS] + words(op.cache, token % PAGE_TOKENS)
        middle = token + LANES
        high = scratch.pages[middle // PAGE_TOKENS] + words(op.cache, middle % PAGE_TOKENS)
        keys = (low, high, key_row, STREAMS * key_row)
        scores = (scratch.scores + token, _SPAN)
        ahead = _prefetch_plan(op, scratch, token * op.head_dim // STREAMS, first)
        if op.cache.format == FLOAT16:
            tile.multiply_float16(end - first, op.head_dim, queries, keys, scores, ahead)
        elif MULTIPLIES_BFLOAT16 and op.cache.format == BFLOAT16_PAIRS:
            pairs = op.head_dim // 2
            tile.multiply_bfloat16_pairs(end - first, pairs, queries, keys, scores, ahead)
        else:
            tile.multiply_float32(end - first, op.head_dim, queries, keys, scores, ahead)


@kernel
def _update_peak(op: Record, scratch: _Scratch, query: int, offset: int, start: int) -> None:
    """Mask a query's scores for the span, and rescale its sums if they hold a new peak."""
    scores = scratch.scores + offset
    visible = scratch.positions[query] + 1 - start
    for token in range(min(visible - op.window, _SPAN) if op.window else 0):
        scores[token] = -np.inf
    end = max(min(visible, _SPAN), 0)  # `_add_values` reads no further
    for token in range(end, end + -end % LANES):
        scores[token] = -np.inf
    peak = splat(scratch.peaks[query])
    highest = peak
    for token in range(0, end, LANES):
        highest = maximum(highest, load(scores + token))
    if start == 0:  # there are no sums to rescale yet
        scratch.peaks[query] = max_lane(highest)
    elif any_greater(highest, peak):
        scratch.peaks[query] = max_lane(highest)
        shrink = exp(peak - splat(scratch.peaks[query]))
        scale_vectors(scratch.totals + query * LANES, LANES, shrink)
        width = _padded(op.head_dim)
        scale_vectors(scratch.sums + query * width, width, shrink)


@kernel
def _weigh(op: Record, scratch: _Scratch, query: int, offset: int, start: int) -> None:
    """Turn a query's scores for the span into weights."""
    scores = scratch.scores + offset
    peak = splat(scratch.peaks[query])
    totals = load(scratch.totals + query * LANES)
    for token in range(0, min(scratch.positions[query] + 1 - start, _SPAN), LANES):
        weights = exp(load(scores + token) - peak)
        store(scores + token, weights)
        totals = totals + weights
    store(scratch.totals + query * LANES, totals)
    if MULTIPLIES_BFLOAT16 and op.cache.format == BFLOAT16_PAIRS:
        _round_in_place(scores, _SPAN)


@kernel
def _add_values(op: Record, scratch: _Scratch, first: int, end: int, start: int, seen: int) -> None:
    """Add the span's weighted values to the sums of queries `first` to `end`.

    The tokens that all these queries see come first, and then those that only the later ones see.
    Multiplying masked values by zero instead would let a later token's NaN reach an earlier one.
    """
    width = _padded(op.head_dim)
    done = 0
    in_pairs = int(MULTIPLIES_BFLOAT16 and op.cache.format == BFLOAT16_PAIRS)
    for query in range(first, end):
        visible = max(min(scratch.positions[query] + 1 - start, seen), 0)
        depth = (visible >> in_pairs) - done
        weights = scratch.scores + (query - first) * _SPAN + done, _SPAN
        for column in range(0, width if depth > 0 else 0, TILE_WIDTH):
            values = as_pointers(scratch.value_rows + 2 * done), _row_words(op, column)
            sums = scratch.sums + query * width + column, width
            ahead = _prefetch_plan(op, scratch, (op.head_dim + column) * PAGE_TOKENS, first)
            if op.cache.format == FLOAT16:
                tile.accumulate_float16(end - query, depth, weights, values, sums, ahead)
            elif MULTIPLIES_BFLOAT16 and in_pairs:
                tile.accumulate_bfloat16_pairs(end - query, depth, weights, values, sums, ahead)
            else:
                tile.accumulate_float32(end - query, depth, weights, values, sums, ahead)
        done += depth
        if MULTIPLIES_BFLOAT16 and in_pairs and visible % 2:
            _add_half_a_pair(scratch, query, weights[0][depth], done, width)


@kernel
def _add_half_a_pair(scratch: _Scratch, query: int, weights: float, pair: int, width: int) -> None:
    """Add the value of the query's own token, but not that of the next token in its pair."""
    weight = first_of_pairs(splat(weights))
    values = as_pointers(scratch.value_rows)[pair]
    for column in range(0, width, LANES):
        sums = scratch.sums + query * width + column
        store(sums, multiply_add(weight, first_of_pairs(load(values + column)), load(sums)))
