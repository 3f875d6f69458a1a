"""The layout of the paged KV cache, and the operation that fills it.

The cache is [pages][layers][KV heads]. A *page* is 16 tokens of a block, and its layers are those
of the block's KV cache group. `PageLayout` describes one head's part. In an integer cache every key
and every value has a scale of its own, so no token's numbers depend on another's.

Pages come before layers because memory is committed on first use, 2 MB at a time. With layers
first, a new block would sometimes commit 2 MB for every layer, and double the time of its step.
"""

from typing import NamedTuple

import numpy as np

from camshaft.workers.backends.batch import Ints
from camshaft.workers.backends.cpu.codegen.attention_span import PAGE_TOKENS
from camshaft.workers.backends.cpu.codegen.host import LANES, padded
from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, kernel
from camshaft.workers.backends.cpu.codegen.simd import (
    LINE_WORDS,
    as_int8,
    as_int16,
    as_int32,
    float16_storer,
    floats,
    hadamard_within_lanes,
    load,
    splat,
    store,
    touch,
)
from camshaft.workers.backends.cpu.kernels.operation import source_row, target_row
from camshaft.workers.backends.cpu.kernels.rowwise import (
    LARGEST_INT16,
    copy_exactly,
    inverse_rms,
    round_to_int16,
    round_within,
    scale_vectors,
)

_LARGEST_INT8 = 127
_ANY_NORM = 1 << 40
_padded = kernel(padded)
_store_one = float16_storer(1, 1)
_store_along_a_row = float16_storer(LANES, 1)
_store_down_a_column = float16_storer(LANES, PAGE_TOKENS)


class LayerCache(NamedTuple):
    """One layer's part of the KV cache."""

    start: int  # its address in the first page
    page_stride: int
    head_stride: int
    # These four are from its `PageLayout`, with distances in words.
    item_bytes: int
    is_integer: bool
    keys_start: int
    values_start: int
    block_size: int
    group: int  # its KV cache group
    groups: int


class StoreArguments(NamedTuple):
    cache: LayerCache
    heads: int
    kv_heads: int  # 0 if the layer reads another layer's KV, and so only rotates its queries
    head_dim: int
    rotating_pairs: int
    query_norm: int  # the weights of the RMS norms of each head
    key_norm: int
    normalizes_values: bool
    epsilon: float

    @property
    def scratch_floats(self) -> int:
        return 2 * padded(self.head_dim)


@kernel
def find_page(cache: Record, blocks: Ints, position: int, kv_head: int) -> Pointer:
    """Return a KV head's part of the page that holds `position`. `blocks` is the block table."""
    block = blocks[position // cache.block_size * cache.groups + cache.group]
    token = block * cache.block_size + position % cache.block_size
    page = floats(cache.start) + token // PAGE_TOKENS * cache.page_stride
    return page + kv_head * cache.head_stride


@kernel
def count_heads(op: Record) -> int:
    """Count a row's queries, keys and values together."""
    return int(op.heads + 2 * op.kv_heads)


@kernel
def rotate_and_store(
    op: Record, row: int, heads: tuple[int, int], position: int, blocks: Ints, scratch: Pointer
) -> None:
    """Apply per-head norms and RoPE in place, and write keys and values to the cache.

    The target holds the row's queries, keys and values, of which `heads` is a range. The source
    holds its rotary angles.
    """
    token = position % PAGE_TOKENS
    for index in range(heads[0], heads[1]):
        head = target_row(op, row) + index * op.head_dim
        if index < op.heads:
            _normalize_and_rotate(op, head, op.query_norm, source_row(op, row))
            continue
        is_value, kv_head = divmod(index - op.heads, op.kv_heads)
        page = find_page(op.cache, blocks, position, kv_head)
        if is_value:
            _store_value(op, head, page, token, scratch)
            continue
        # A key is a column, with a number in every line. Stores alone would wait for each in turn.
        for word in range(0, op.cache.values_start, LINE_WORDS):
            touch(page + word)
        _normalize_and_rotate(op, head, op.key_norm, source_row(op, row))
        _store_key(op, head, page, token, scratch)


@kernel
def _normalize_and_rotate(op: Record, head: Pointer, norm: int, cos: Pointer) -> None:
    dim = op.head_dim
    half = op.rotating_pairs
    if norm:
        scale = np.float32(inverse_rms(head, dim, op.epsilon))
        weights = floats(norm)
        for i in range(dim):
            head[i] = head[i] * scale * weights[i]
    high = head + half
    sin = cos + half
    for i in range(half):
        x, y = head[i], high[i]
        head[i] = x * cos[i] - y * sin[i]
        high[i] = y * cos[i] + x * sin[i]


@kernel
def _store_key(op: Record, key: Pointer, page: Pointer, token: int, scratch: Pointer) -> None:
    dim = op.head_dim
    keys = page + op.cache.keys_start
    if op.cache.is_integer:
        rounded = scratch + _padded(dim)
        page[token] = round_for_scores(op.cache, key, dim, scratch, rounded, True)
        shorts = as_int16(rounded)
        is_narrow = op.cache.item_bytes == 1
        for pair in range(dim // 2):
            place = pair * PAGE_TOKENS + token
            if is_narrow:
                as_int16(keys)[place] = shorts[2 * pair] & 255 | shorts[2 * pair + 1] << 8
            else:
                as_int32(keys)[place] = as_int32(rounded)[pair]
    elif op.cache.item_bytes == 2:
        whole_vectors = dim - dim % LANES
        for i in range(0, whole_vectors, LANES):
            _store_down_a_column(keys, i * PAGE_TOKENS + token, load(key + i))
        for i in range(whole_vectors, dim):
            _store_one(keys, i * PAGE_TOKENS + token, splat(key[i]))
    else:
        for i in range(dim):
            keys[i * PAGE_TOKENS + token] = key[i]


@kernel
def _store_value(op: Record, value: Pointer, page: Pointer, token: int, scratch: Pointer) -> None:
    dim = op.head_dim
    values = page + op.cache.values_start
    if op.normalizes_values:
        scale = np.float32(inverse_rms(value, dim, op.epsilon))
        for i in range(dim):
            value[i] *= scale
    row = token * _padded(dim)
    if op.cache.is_integer:
        rounded = scratch + _padded(dim)
        shorts = as_int16(rounded)
        is_narrow = op.cache.item_bytes == 1
        _copy_padded(value, scratch, dim)
        largest = _LARGEST_INT8 if is_narrow else LARGEST_INT16
        page[PAGE_TOKENS + token] = round_within(scratch, dim, rounded, largest, _ANY_NORM)
        first = (token >> 1) * 2 * _padded(dim) + (token & 1)
        if is_narrow:
            for i in range(dim):
                as_int8(values)[first + 2 * i] = shorts[i]
        else:
            for i in range(dim):
                as_int16(values)[first + 2 * i] = shorts[i]
    elif op.cache.item_bytes == 2:
        whole_vectors = dim - dim % LANES
        for i in range(0, whole_vectors, LANES):
            _store_along_a_row(values, row + i, load(value + i))
        for i in range(whole_vectors, dim):
            _store_one(values, row + i, splat(value[i]))
    else:
        for i in range(dim):
            values[row + i] = value[i]


@kernel
def round_for_scores(
    cache: Record, head: Pointer, dim: int, spare: Pointer, target: Pointer, is_key: bool
) -> float:
    """Round a query or a key to int16 values for an integer cache, and return their scale."""
    _copy_padded(head, spare, dim)
    if cache.item_bytes == 1:
        _spread_outliers(spare, dim)
        if is_key:
            return round_within(spare, dim, target, _LARGEST_INT8, _ANY_NORM)
    return round_to_int16(spare, dim, target)


@kernel
def _copy_padded(head: Pointer, target: Pointer, dim: int) -> None:
    store(target + (dim - 1) // LANES * LANES, splat(0))
    copy_exactly(head, target, dim)


@kernel
def _spread_outliers(head: Pointer, dim: int) -> None:
    """Rotate by a Hadamard matrix, which changes no product of a query and a key.

    A few of a key's dimensions are often far larger than the rest, and would take all of 8 bits.
    """
    size = dim & -dim  # the largest power of two that divides it
    for i in range(0, dim, LANES):
        store(head + i, hadamard_within_lanes(load(head + i), size))
    half = LANES
    while half < size:
        for start in range(0, dim, 2 * half):
            low = head + start
            high = low + half
            for i in range(0, half, LANES):
                first, second = load(low + i), load(high + i)
                store(low + i, first + second)
                store(high + i, first - second)
        half *= 2
    scale_vectors(head, dim, splat(1 / np.sqrt(np.float32(size))))
