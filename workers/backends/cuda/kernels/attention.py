"""Attention over the paged cache, for prompt chunks, decodes and drafts alike.

A *query* is one head of one row, and a program takes a tile of the queries of one request that
share a KV head. When there are too few tiles to fill the GPU, each context is split among several
programs, and `merge_splits` joins their results. All lengths are read on the device.

The context is cut into runs of TOKENS at fixed positions, which go to the splits in turn. A run
that a query can't see adds exact zeros. So with a given shape of tile and number of splits, a
query's sums have one order, whichever queries share its tile.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["blocks_per_slot", "cache_group", "window", "splits"])
def attend(
    qkv: tl.tensor,
    cache: tl.tensor,  # starting at this layer's keys
    block_table: tl.tensor,
    blocks_per_slot: tl.int32,
    cache_group: tl.int32,
    slots: tl.tensor,
    horizons: tl.tensor,  # the last position that each row sees
    query_bounds: tl.tensor,  # each tile's first query, and then the number of queries
    target: tl.tensor,  # [rows, heads, splits, DIM]
    log_totals: tl.tensor,  # [rows, heads, splits], or None if there is one split
    scale: tl.float32,
    window: tl.int32,
    splits: tl.int32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QKV_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CACHE_GROUPS: tl.constexpr,
    TOKEN_SIZE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Attend over one split of the context, by online softmax. Grid: tiles, KV heads, splits."""
    QUERIES_PER_KV_HEAD: tl.constexpr = HEADS // KV_HEADS
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    first = tl.load(query_bounds + tile)
    end = tl.load(query_bounds + tile + 1)
    indexes = first + tl.arange(0, QUERIES)
    is_real = indexes < end
    indexes = tl.minimum(indexes, end - 1)
    rows = (indexes // QUERIES_PER_KV_HEAD).to(tl.int64)
    heads = kv_head * QUERIES_PER_KV_HEAD + indexes % QUERIES_PER_KV_HEAD
    dims = tl.arange(0, PADDED_DIM)[None, :]
    starts = rows * QKV_WIDTH + heads * DIM
    queries = tl.load(qkv + starts[:, None] + dims, dims < DIM, 0.0)
    own_horizons = tl.load(horizons + rows)[:, None]

    first_row = first // QUERIES_PER_KV_HEAD
    blocks = block_table + tl.load(slots + first_row).to(tl.int64) * blocks_per_slot
    context_length = tl.load(horizons + (end - 1) // QUERIES_PER_KV_HEAD) + 1
    first_visible = tl.maximum(tl.load(horizons + first_row) + 1 - window, 0)
    stride = splits * TOKENS

    # The peak starts finite, so that a query that sees nothing here gets zeros and not NaN.
    peaks = tl.full([QUERIES], -1e30, tl.float32)
    totals = tl.zeros([QUERIES], tl.float32)
    sums = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
    first_start = first_visible // stride * stride + split * TOKENS
    for start in range(first_start, context_length, stride):
        tokens = start + tl.arange(0, TOKENS)
        table_columns = tokens // BLOCK_SIZE * CACHE_GROUPS + cache_group
        is_held = (tokens >= first_visible) & (tokens < context_length)  # the rest may hold NaN
        block = tl.load(blocks + table_columns, is_held, 0).to(tl.int64)
        places = (block * BLOCK_SIZE + tokens % BLOCK_SIZE) * TOKEN_SIZE + kv_head * DIM
        is_written = is_held[:, None] & (dims < DIM)
        keys = tl.load(cache + places[:, None] + dims, is_written, 0.0)
        values = tl.load(cache + KV_HEADS * DIM + places[:, None] + dims, is_written, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        distances = own_horizons - tokens[None, :]
        scores = tl.where((distances >= 0) & (distances < window), scores, -float("inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        weights = tl.exp(scores - new_peaks[:, None])
        rescale = tl.exp(peaks - new_peaks)
        peaks = new_peaks
        totals = totals * rescale + tl.sum(weights, 1)
        weights = weights.to(values.dtype)
        sums = tl.dot(weights, values, sums * rescale[:, None], input_precision="ieee")

    totals = tl.maximum(totals, 1e-30)
    results = (rows * HEADS + heads) * splits + split
    inside = is_real[:, None] & (dims < DIM)
    tl.store(target + results[:, None] * DIM + dims, sums / totals[:, None], inside)
    if log_totals is not None:
        tl.store(log_totals + results, peaks + tl.log(totals), is_real)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    target: tl.tensor,
    splits: tl.int32,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    """Average the splits' results, weighted by their softmax totals. Grid: rows times heads."""
    query = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, PADDED_DIM)
    is_used = tl.arange(0, MOST_SPLITS) < splits
    places = query * splits + tl.arange(0, MOST_SPLITS)
    logs = tl.load(log_totals + places, is_used, -float("inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    inside = is_used[:, None] & (dims < DIM)[None, :]
    results = tl.load(parts + places[:, None] * DIM + dims[None, :], inside, 0.0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(target + query * DIM + dims, merged, dims < DIM)
