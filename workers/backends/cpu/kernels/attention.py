"""Attention that reads the paged KV cache in place, with an online softmax as in FlashAttention.

`attention_plan.py` cuts it into tasks, and `codegen/attention_span.py` has the arithmetic. A task
goes through its context one span of 64 tokens at a time, so that all its queries use a span while
that is in the CPU's cache. Spans begin at fixed positions, so a decode and a prefill compute the
same sums in the same order.
"""

import math
from functools import cache
from typing import NamedTuple

from camshaft.workers.backends.batch import Ints
from camshaft.workers.backends.cpu.codegen import attention_span
from camshaft.workers.backends.cpu.codegen.attention_span import (
    BIAS,
    FIRST,
    LAST,
    NO_PEAK,
    PAGE_TOKENS,
    QUERY_SCALARS,
    SCALE,
    SPAN,
    SPAN_PAGES,
    PageLayout,
    Scoring,
)
from camshaft.workers.backends.cpu.codegen.entries import Entry
from camshaft.workers.backends.cpu.codegen.host import LANES, TILE_ROWS, padded
from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, kernel
from camshaft.workers.backends.cpu.codegen.native import Function, call_native, compile_functions
from camshaft.workers.backends.cpu.codegen.simd import (
    LINE_WORDS,
    as_int32,
    as_pointers,
    floats,
    load,
    prefetch,
    splat,
    store,
    sum_lanes,
    touch,
)
from camshaft.workers.backends.cpu.kernels import attention_plan
from camshaft.workers.backends.cpu.kernels.attention_plan import (
    MOST_QUERIES,
    UNSPLIT,
    Item,
    Plan,
)
from camshaft.workers.backends.cpu.kernels.kv_cache import LayerCache, find_page, round_for_scores
from camshaft.workers.backends.cpu.kernels.operation import (
    StepArrays,
    operation_at,
    source_row,
    target_row,
    view,
)
from camshaft.workers.backends.cpu.kernels.rowwise import (
    copy_exactly,
    copy_vectors,
    fill_vectors,
    scale_vectors,
)
from camshaft.workers.backends.cpu.kernels.threads import divide_up, is_interrupted, share

_padded = kernel(padded)


class Kernels(NamedTuple):
    """The addresses of the native functions for one layout of pages."""

    span: int
    merge: int


@cache
def kernels_for(page: PageLayout, scoring: Scoring) -> Kernels:
    functions = [
        Function(attention_span.emit_span, (page, scoring), len(attention_span.Arguments._fields)),
        Function(attention_span.emit_merge, (page.head_dim,), 2),
    ]
    return Kernels(*compile_functions(repr((page, scoring)), functions))


class AttentionArguments(NamedTuple):
    """The arguments of ATTEND and MERGE_SEGMENTS."""

    cache: LayerCache
    kernels: Kernels
    plan: Plan
    is_first_with_plan: bool  # so it writes the plan for each step
    heads: int
    kv_heads: int
    head_dim: int
    state_words: int
    segment: int  # its length in tokens
    # The rest are as in `Attention`.
    scale: float
    window: int
    lookahead: int
    query_growth: float
    growth_period: int
    sinks: int
    bias: int
    bias_origin: int

    @property
    def scratch_floats(self) -> int:
        for_a_query = attention_span.query_words(self.head_dim) + self.state_words
        return MOST_QUERIES * for_a_query + (TILE_ROWS + 1) * SPAN + padded(self.head_dim)


class _Scratch(NamedTuple):
    """The parts of a thread's scratch memory."""

    pages: Pointer  # the addresses of the current pages, and then of the next ones
    scores: Pointer
    spare: Pointer  # one head
    queries: Pointer  # each with its state in the current segment
    merged: Pointer  # each query's state in the segments so far


@kernel
def _query_words(op: Record) -> int:
    return int(op.state_words + QUERY_SCALARS + _padded(op.head_dim))


@kernel
def _lay_out(op: Record, memory: Pointer) -> _Scratch:
    spare = memory + (TILE_ROWS + 1) * SPAN
    queries = spare + _padded(op.head_dim)
    return _Scratch(
        memory, memory + SPAN, spare, queries, queries + MOST_QUERIES * _query_words(op)
    )


@Entry
def attend(step: StepArrays, address: int, task: int, _first: int, _end: int, memory: int) -> None:
    op = view(operation_at(address), AttentionArguments)
    scratch = _lay_out(op, floats(memory))
    # Go backwards, so that a prompt's longest tasks aren't left for last.
    item = attention_plan.read_item(op.plan.items, op.tasks - 1 - task)
    first_token, end_token = attention_plan.find_context(op, step, item.first, item.end)
    blocks = step.blocks[step.slots[item.first // (op.heads // op.kv_heads)]]
    count = item.end - item.first
    all_queries = count * (item.end_head - item.first_head)
    # Skipping the spans before the window changes no bit: they would add exact zeros.
    start = max(item.first_segment * op.segment, first_token // SPAN * SPAN)
    stop = min(item.end_segment * op.segment, end_token)
    _find_next_pages(op, scratch, blocks, item.first_head, start, stop)
    for line in range(0, op.cache.head_stride, LINE_WORDS):
        for page in range(SPAN_PAGES):
            touch(as_pointers(scratch.pages)[SPAN_PAGES + page] + line)
    _load_queries(op, step, scratch, item)

    origin = first_token // op.segment
    all_segments = divide_up(end_token, op.segment) - origin
    for segment in range(item.first_segment, item.end_segment):
        if is_interrupted((step.interrupt_signal, step.id)):
            return
        for index in range(all_queries):
            _clear(op, scratch.queries + index * _query_words(op))
        while start < min((segment + 1) * op.segment, stop):
            for kv_head in range(item.first_head, item.end_head):
                if kv_head + 1 < item.end_head:
                    _move_to_next_head(op, scratch)
                else:
                    _find_next_pages(op, scratch, blocks, item.first_head, start + SPAN, stop)
                first = (kv_head - item.first_head) * count
                is_last = kv_head + 1 == item.end_head and start + SPAN >= stop
                _attend_to_span(op, scratch, first, first + count, start, is_last)
            start += SPAN
        for index in range(all_queries):
            state = scratch.queries + index * _query_words(op)
            if item.part == UNSPLIT:
                _merge(op, scratch.merged + index * op.state_words, state, segment - origin)
            else:
                head, query = divmod(index, count)
                own = item.part + (query * op.kv_heads + item.first_head + head) * all_segments
                part = floats(op.plan.parts) + (own + segment - origin) * op.state_words
                copy_vectors(state, part, op.state_words)
    for index in range(all_queries if item.part == UNSPLIT else 0):
        head, query = divmod(index, count)
        state = scratch.merged + index * op.state_words
        _write_result(op, state, item.first_head + head, item.first + query)


@Entry
def merge_segments(
    step: StepArrays, address: int, task: int, _first: int, _end: int, memory: int
) -> None:
    op = view(operation_at(address), AttentionArguments)
    first, end = share(attention_plan.count_items(op.plan.merges) * op.kv_heads, op.tasks, task)
    for index in range(first, end):
        item = attention_plan.read_item(op.plan.merges, index // op.kv_heads)
        kv_head = index % op.kv_heads
        segments = item.end_segment - item.first_segment
        states = floats(op.plan.parts) + (item.part + kv_head * segments) * op.state_words
        for nth in range(segments):
            _merge(op, floats(memory), states + nth * op.state_words, nth)
        _write_result(op, floats(memory), kv_head, item.first)


@kernel
def _find_head(op: Record, kv_head: int, query: int) -> tuple[int, int]:
    """Return a query's row, and its first column there."""
    queries_per_kv_head = op.heads // op.kv_heads
    row, head = divmod(query, queries_per_kv_head)
    return row, (kv_head * queries_per_kv_head + head) * op.head_dim


@kernel
def _load_queries(op: Record, step: StepArrays, scratch: _Scratch, item: Item) -> None:
    count = item.end - item.first
    all_queries = count * (item.end_head - item.first_head)
    for index in range(all_queries):  # they are in many rows, which the hardware doesn't foresee
        row, column = _find_head(op, item.first_head + index // count, item.first + index % count)
        for offset in range(0, op.head_dim, LINE_WORDS):
            prefetch(source_row(op, row) + column + offset)
            prefetch(target_row(op, row) + column + offset)
    for index in range(all_queries):
        row, column = _find_head(op, item.first_head + index // count, item.first + index % count)
        source = source_row(op, row) + column
        scalars = scratch.queries + index * _query_words(op) + op.state_words
        vector = scalars + QUERY_SCALARS
        position = step.positions[row]
        scale = op.scale / math.log(2)
        if op.query_growth:
            scale *= 1 + op.query_growth * math.log(1 + position // op.growth_period)
        if op.cache.is_integer:
            scale *= round_for_scores(op.cache, source, op.head_dim, scratch.spare, vector, False)
        else:
            copy_vectors(source, vector, op.head_dim)
        scalars[SCALE] = scale
        as_int32(scalars)[FIRST] = attention_plan.first_seen(op, step, row)
        as_int32(scalars)[LAST] = attention_plan.last_seen(op, step, row)
        if op.bias:
            as_int32(scalars)[BIAS] = (2 * (column // op.head_dim) + 1) * op.bias_origin - position


@kernel
def _clear(op: Record, state: Pointer) -> None:
    fill_vectors(state, op.state_words - LANES, 0.0)
    store(state + (op.state_words - LANES), splat(NO_PEAK))


@kernel
def _merge(op: Record, merged: Pointer, state: Pointer, nth: int) -> None:
    if nth:
        call_native(op.kernels.merge, merged, state)
    else:
        copy_vectors(state, merged, op.state_words)


@kernel
def _write_result(op: Record, state: Pointer, kv_head: int, query: int) -> None:
    row, column = _find_head(op, kv_head, query)
    total = sum_lanes(load(state + _padded(op.head_dim)))
    if op.sinks:
        peak = state[op.state_words - LANES]
        total += math.exp(floats(op.sinks)[column // op.head_dim] - peak * math.log(2))
    scale_vectors(state, op.head_dim, splat(1) / splat(total))
    copy_exactly(state, target_row(op, row) + column, op.head_dim)


@kernel
def _find_next_pages(
    op: Record, scratch: _Scratch, blocks: Ints, kv_head: int, start: int, stop: int
) -> None:
    """Make the next pages the current ones, and look up those of the span at `start`.

    Past the task's last token, its last page repeats.
    """
    for page in range(SPAN_PAGES):
        position = min(start + page * PAGE_TOKENS, stop - 1)
        _queue_page(scratch, page, find_page(op.cache, blocks, position, kv_head))


@kernel
def _move_to_next_head(op: Record, scratch: _Scratch) -> None:
    for page in range(SPAN_PAGES):
        _queue_page(
            scratch, page, as_pointers(scratch.pages)[SPAN_PAGES + page] + op.cache.head_stride
        )


@kernel
def _queue_page(scratch: _Scratch, index: int, coming: Pointer) -> None:
    pages = as_pointers(scratch.pages)
    pages[index] = pages[SPAN_PAGES + index]
    pages[SPAN_PAGES + index] = coming


@kernel
def _seen_by(op: Record, scratch: _Scratch, query: int, start: int) -> tuple[int, int]:
    """Return the bounds of the tokens that a query sees of the span at `start`."""
    scalars = as_int32(scratch.queries + query * _query_words(op) + op.state_words)
    return max(scalars[FIRST] - start, 0), min(scalars[LAST] + 1 - start, SPAN)


@kernel
def _attend_to_span(
    op: Record, scratch: _Scratch, first: int, last: int, start: int, ends_task: bool
) -> None:
    """Attend with the queries from `first` up to `last`, which share a KV head."""
    coming = scratch.pages if ends_task else scratch.pages + 2 * SPAN_PAGES
    while first < last:
        end = first + divide_up(last - first, divide_up(last - first, TILE_ROWS))
        # Both bounds grow from query to query.
        earliest = _seen_by(op, scratch, first, start)
        latest = _seen_by(op, scratch, end - 1, start)
        while not op.cache.is_integer and latest != earliest:  # all must see the same tokens
            end -= 1
            latest = _seen_by(op, scratch, end - 1, start)
        is_partial = earliest[1] < SPAN or latest[0] > 0
        seen = earliest[0], latest[1]
        if seen[0] < seen[1]:
            tile = end - first, scratch.queries + first * _query_words(op)
            memory = scratch.pages, coming, scratch.scores
            call_native(op.kernels.span, *tile, *memory, *seen, is_partial, start, op.bias)
            coming = scratch.pages  # only the first tile has to prefetch
        first = end
