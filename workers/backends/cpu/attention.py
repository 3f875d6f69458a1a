"""Attention that reads the paged KV cache in place.

A layer's cache is [pages][KV heads][keys, values], a page being 16 tokens of a block. Keys are
stored [head_dim][16] and values [16][padded head_dim], so each is a right side for `tile` as it is.

A *query* is one head of one row. The queries that share a KV head are numbered row by row, and a
task takes up to a tile of them from one request. A decode and a prompt run the same sums in the
same order.
"""

import numpy as np

from camshaft.workers.backends.cpu.host import LANES, TILE_ROWS, TILE_WIDTH, padded
from camshaft.workers.backends.cpu.rowwise import inverse_rms
from camshaft.workers.backends.cpu.simd import (
    Pointer,
    Record,
    as_pointers,
    exp,
    floats,
    kernel,
    load,
    max_lane,
    maximum,
    splat,
    store,
    sum_lanes,
)
from camshaft.workers.backends.cpu.threads import divide_up
from camshaft.workers.backends.cpu.tile import multiply_float32
from camshaft.workers.backends.interface import Ints

PAGE_TOKENS = 16
_PAGES_AHEAD = 4
_padded = kernel(padded)


def page_floats(head_dim: int) -> int:
    return PAGE_TOKENS * (head_dim + padded(head_dim))


def scratch_floats(head_dim: int, max_model_len: int) -> int:
    return (TILE_ROWS + 1) * (2 * padded(head_dim) + padded(max_model_len) + 2 * TILE_WIDTH)


@kernel
def _page(op: Record, blocks: Ints, position: int, kv_head: int) -> Pointer:
    place = blocks[position // op.block_size] * op.block_size + position % op.block_size
    size = PAGE_TOKENS * (op.head_dim + _padded(op.head_dim))
    return floats(op.cache) + (place // PAGE_TOKENS * op.kv_heads + kv_head) * size


@kernel
def rotate_and_store(op: Record, row: int, position: int, blocks: Ints) -> None:
    """Rotate a row's queries and keys in place, by the angles in `source`, and cache its KV."""
    dim, half = op.head_dim, op.head_dim // 2
    qkv = floats(op.target) + row * op.target_stride
    cos = floats(op.source) + row * op.source_stride
    sin = cos + half
    for head in range(op.heads + op.kv_heads):
        low, high = qkv + head * dim, qkv + head * dim + half
        if op.query_norm:
            scale = np.float32(inverse_rms(low, dim, op.epsilon))
            weights = floats(op.query_norm if head < op.heads else op.key_norm)
            for i in range(dim):
                low[i] = low[i] * scale * weights[i]
        for i in range(half if op.rotates else 0):
            low[i], high[i] = low[i] * cos[i] - high[i] * sin[i], high[i] * cos[i] + low[i] * sin[i]
    for kv_head in range(op.kv_heads):
        key = qkv + (op.heads + kv_head) * dim
        value = key + op.kv_heads * dim
        page, offset = _page(op, blocks, position, kv_head), position % PAGE_TOKENS
        value_row = page + dim * PAGE_TOKENS + offset * _padded(dim)
        for i in range(dim):
            page[i * PAGE_TOKENS + offset] = key[i]
        for i in range(dim):
            value_row[i] = value[i]


@kernel
def attend(
    op: Record, kv_head: int, first: int, end: int, position: int, blocks: Ints, scratch: Pointer
) -> None:
    """Queries `first` to `end` of one KV head. `position` is that of the first."""
    group, dim, width = op.heads // op.kv_heads, op.head_dim, _padded(op.head_dim)
    count, skipped = end - first, first % group
    # Positions count from the first tile in the window. What is left out would add exact zeros.
    origin = max(position + 1 - op.window, 0) // TILE_WIDTH * TILE_WIDTH if op.window else 0
    position -= origin
    context = position + (skipped + count - 1) // group + 1
    stride = _padded(context) + LANES  # an odd number of cache lines, so that rows don't collide
    queries, sums = scratch, scratch + TILE_ROWS * width
    totals = sums + TILE_ROWS * width
    scores = totals + TILE_WIDTH

    scale = np.float32(op.scale)
    for index in range(count):
        row, head = (first + index) // group, kv_head * group + (first + index) % group
        query, scaled = (
            floats(op.source) + row * op.source_stride + head * dim,
            queries + index * dim,
        )
        for i in range(dim):
            scaled[i] = query[i] * scale

    # Every page in the order of reading, keys and then values, so that prefetching can run ahead.
    pages, num_pages = as_pointers(scores + TILE_ROWS * stride), divide_up(context, PAGE_TOKENS)
    for index in range(num_pages):
        pages[index] = _page(op, blocks, origin + index * PAGE_TOKENS, kv_head)
        pages[num_pages + index] = pages[index] + dim * PAGE_TOKENS
    for index in range(2 * num_pages, 2 * num_pages + _PAGES_AHEAD + 1):
        pages[index] = pages[index - 1]

    for start in range(0, context, TILE_WIDTH):
        middle = start + LANES if start + LANES < context else start
        low = pages[start // PAGE_TOKENS] + start % PAGE_TOKENS
        high = pages[middle // PAGE_TOKENS] + middle % PAGE_TOKENS
        coming = start // PAGE_TOKENS + _PAGES_AHEAD
        ahead = (pages[coming], PAGE_TOKENS), (pages[coming + 1], PAGE_TOKENS)
        keys, target = (low, high, PAGE_TOKENS), (scores + start, stride)
        multiply_float32(count, dim, (queries, dim), keys, target, ahead, False)

    for index in range(count):
        visible = position + (skipped + index) // group + 1
        for hidden in range(visible - op.window if op.window else 0):
            scores[index * stride + hidden] = -np.inf
        totals[index] = _exponentiate(scores + index * stride, visible)

    # Whole pages while every query sees them; then a token at a time, for the queries that do.
    # Multiplying hidden values by zero instead would let a later token's NaN reach back.
    start = 0
    while start < context:
        tokens = max(min(PAGE_TOKENS, position + 1 - start), 1)
        blind = max((start - position) * group - skipped, 0)
        index = num_pages + start // PAGE_TOKENS
        page, following = pages[index], pages[index + _PAGES_AHEAD]
        weights = scores + blind * stride + start, stride
        for column in range(0, width, TILE_WIDTH):
            low = page + start % PAGE_TOKENS * width + column
            values, target = (low, low + LANES, width), (sums + blind * width + column, width)
            ahead = (following + column, width), (following + column + LANES, width)
            multiply_float32(count - blind, tokens, weights, values, target, ahead, start > 0)
        start += tokens

    for index in range(count):
        row, head = (first + index) // group, kv_head * group + (first + index) % group
        result, total = floats(op.target) + row * op.target_stride + head * dim, totals[index]
        summed = sums + index * width
        for i in range(dim):
            result[i] = summed[i] / total


@kernel
def _exponentiate(scores: Pointer, visible: int) -> float:
    """Softmax without the division. Returns the divisor."""
    for index in range(visible, visible + -visible % LANES):
        scores[index] = -np.inf
    peaks = splat(-np.inf)
    for index in range(0, visible, LANES):
        peaks = maximum(peaks, load(scores + index))
    peak, totals = splat(max_lane(peaks)), splat(0)
    for index in range(0, visible, LANES):
        weights = exp(load(scores + index) - peak)
        store(scores + index, weights)
        totals = totals + weights
    total: float = sum_lanes(totals)
    return total
