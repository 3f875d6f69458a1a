"""The layout of the paged KV cache, and the operation that fills it.

The cache is [pages][layers][KV heads][keys, values]. A *page* is 16 tokens of a block, and its
layers are those of the block's KV cache group. Keys are stored as [head_dim][16] and values as
[16][padded head_dim], so `tile` can multiply by either in place. In the BFLOAT16_PAIRS format every
two rows are interleaved: two dimensions of the keys, and two tokens of the values.

Pages come before layers because memory is committed on first use, 2 MB at a time. With layers
first, a new block would sometimes commit 2 MB for every layer, and double the time of its step.
"""

from typing import NamedTuple

import numpy as np

from camshaft.workers.backends.batch import Ints
from camshaft.workers.backends.cpu.codegen.host import LANES, MULTIPLIES_BFLOAT16, padded
from camshaft.workers.backends.cpu.codegen.simd import (
    Pointer,
    Record,
    float16_storer,
    floats,
    kernel,
    load,
    splat,
    store_one_bfloat16,
)
from camshaft.workers.backends.cpu.kernels.operation import (
    BFLOAT16_PAIRS,
    FLOAT16,
    FLOAT32,
    source_row,
    target_row,
)
from camshaft.workers.backends.cpu.kernels.rowwise import inverse_rms

PAGE_TOKENS = 16
_padded = kernel(padded)
_store_one = float16_storer(1, 1)
_store_along_a_row = float16_storer(LANES, 1)
_store_down_a_column = float16_storer(LANES, PAGE_TOKENS)


def page_words(head_dim: int, cache_format: int) -> int:
    """Return the 4-byte words that one KV head of one layer takes in a page."""
    return PAGE_TOKENS * (head_dim + padded(head_dim)) // (1 if cache_format == FLOAT32 else 2)


class LayerCache(NamedTuple):
    """One layer's part of the KV cache."""

    start: int  # its address in the first page
    page_stride: int
    head_stride: int  # see `page_words`
    format: int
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


@kernel
def words(cache: Record, values: int) -> int:
    """Return the 4-byte words that this many values take in the cache."""
    return values if cache.format == FLOAT32 else values >> 1


@kernel
def find_page(cache: Record, blocks: Ints, position: int, kv_head: int) -> Pointer:
    """Return a KV head's part of the page that holds `position`. `blocks` is the block table."""
    block = blocks[position // cache.block_size * cache.groups + cache.group]
    token = block * cache.block_size + position % cache.block_size
    page = floats(cache.start) + token // PAGE_TOKENS * cache.page_stride
    return page + kv_head * cache.head_stride


@kernel
def rotate_and_store(op: Record, row: int, position: int, blocks: Ints) -> None:
    """Apply a row's per-head norms and RoPE in place, and write its keys and values to the cache.

    The target holds the row's queries, keys and values, and the source its rotary angles.
    """
    dim = op.head_dim
    half = op.rotating_pairs
    qkv = target_row(op, row)
    cos = source_row(op, row)
    sin = cos + half
    for head in range(op.heads + op.kv_heads):
        low = qkv + head * dim
        high = low + half
        if op.query_norm:
            scale = np.float32(inverse_rms(low, dim, op.epsilon))
            weights = floats(op.query_norm if head < op.heads else op.key_norm)
            for i in range(dim):
                low[i] = low[i] * scale * weights[i]
        for i in range(half):
            x, y = low[i], high[i]
            low[i] = x * cos[i] - y * sin[i]
            high[i] = y * cos[i] + x * sin[i]
    for kv_head in range(op.kv_heads):
        key = qkv + (op.heads + kv_head) * dim
        page = find_page(op.cache, blocks, position, kv_head)
        token = position % PAGE_TOKENS
        value = key + op.kv_heads * dim
        values = page + words(op.cache, dim * PAGE_TOKENS)
        if op.normalizes_values:
            scale = np.float32(inverse_rms(value, dim, op.epsilon))
            for i in range(dim):
                value[i] *= scale
        if MULTIPLIES_BFLOAT16 and op.cache.format == BFLOAT16_PAIRS:
            for i in range(dim):
                store_one_bfloat16(page + i // 2 * PAGE_TOKENS + token, i % 2, key[i])
                store_one_bfloat16(values + token // 2 * _padded(dim) + i, token % 2, value[i])
        elif op.cache.format == FLOAT16:
            _store_in_float16(key, value, dim, page, values, token)
        else:
            for i in range(dim):
                page[i * PAGE_TOKENS + token] = key[i]
            for i in range(dim):
                values[token * _padded(dim) + i] = value[i]


@kernel
def _store_in_float16(
    key: Pointer, value: Pointer, dim: int, keys: Pointer, values: Pointer, token: int
) -> None:
    whole_vectors = dim - dim % LANES
    row = token * _padded(dim)
    for i in range(0, whole_vectors, LANES):
        _store_down_a_column(keys, i * PAGE_TOKENS + token, load(key + i))
        _store_along_a_row(values, row + i, load(value + i))
    for i in range(whole_vectors, dim):
        _store_one(keys, i * PAGE_TOKENS + token, splat(key[i]))
        _store_one(values, row + i, splat(value[i]))
