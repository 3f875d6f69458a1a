"""Attention over the paged cache, for prompt chunks, decodes and drafts alike.

`cuda/attention_plan.py` explains the terms. The context is cut into runs of TOKENS at fixed
positions, which go to the splits in turn. A run that a query can't see adds exact zeros. So with a
given shape of tile and number of splits, a query's sums have one order, whichever queries share its
tile.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["blocks_per_slot", "cache_group", "window"])
def attend(
    qkv: tl.tensor,
    cache: tl.tensor,  # starting at this layer's keys
    block_table: tl.tensor,
    blocks_per_slot: tl.int32,
    cache_group: tl.int32,
    slots: tl.tensor,
    positions: tl.tensor,
    horizons: tl.tensor,  # the last position that each row sees
    items: tl.tensor,  # for each: its first query, the end of its queries, and its split
    row_splits: tl.tensor,
    first_parts: tl.tensor,
    target: tl.tensor,  # [rows, HEADS, DIM], for rows that have one split
    parts: tl.tensor,  # [parts, HEADS, DIM], for the others
    log_totals: tl.tensor,  # [parts, HEADS]
    scale: tl.float32,  # from here to SCORE_CAP, as in `Attention`
    window: tl.int32,
    sinks: tl.tensor,
    bias: tl.tensor,
    BIAS_ORIGIN: tl.constexpr,
    LOOKAHEAD: tl.constexpr,
    QUERY_GROWTH: tl.constexpr,
    GROWTH_PERIOD: tl.constexpr,
    SCORE_CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QKV_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CACHE_GROUPS: tl.constexpr,
    TOKEN_SIZE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    FEWEST_QUERIES: tl.constexpr,  # a decode gets a tile of this height, even beside a prompt
    MOST_QUERIES: tl.constexpr,
) -> None:
    """Run one item for one KV head. Grid: items times KV heads."""
    item = items + tl.program_id(0) // KV_HEADS * 3
    first = tl.load(item)
    end = tl.load(item + 1)
    if first < end:
        first_row = first // (HEADS // KV_HEADS)
        blocks = block_table + tl.load(slots + first_row).to(tl.int64) * blocks_per_slot
        split = tl.load(item + 2)
        splits = tl.load(row_splits + first_row)
        if FEWEST_QUERIES < MOST_QUERIES and end - first <= FEWEST_QUERIES:
            _attend_tile(
                qkv, cache, blocks + cache_group, positions, horizons, first_parts, target, parts,
                log_totals, first, end, split, splits, scale, window, sinks, bias, BIAS_ORIGIN,
                LOOKAHEAD, QUERY_GROWTH, GROWTH_PERIOD, SCORE_CAP, HEADS, KV_HEADS, DIM, QKV_WIDTH,
                BLOCK_SIZE, CACHE_GROUPS, TOKEN_SIZE, PADDED_DIM, TOKENS, FEWEST_QUERIES,
            )  # fmt: skip
        else:
            _attend_tile(
                qkv, cache, blocks + cache_group, positions, horizons, first_parts, target, parts,
                log_totals, first, end, split, splits, scale, window, sinks, bias, BIAS_ORIGIN,
                LOOKAHEAD, QUERY_GROWTH, GROWTH_PERIOD, SCORE_CAP, HEADS, KV_HEADS, DIM, QKV_WIDTH,
                BLOCK_SIZE, CACHE_GROUPS, TOKEN_SIZE, PADDED_DIM, TOKENS, MOST_QUERIES,
            )  # fmt: skip


@triton.jit
def _attend_tile(
    qkv: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,  # the request's first block in this layer's cache group
    positions: tl.tensor,
    horizons: tl.tensor,
    first_parts: tl.tensor,
    target: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    sinks: tl.tensor,
    bias: tl.tensor,
    BIAS_ORIGIN: tl.constexpr,
    LOOKAHEAD: tl.constexpr,
    QUERY_GROWTH: tl.constexpr,
    GROWTH_PERIOD: tl.constexpr,
    SCORE_CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QKV_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CACHE_GROUPS: tl.constexpr,
    TOKEN_SIZE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Attend over one split of the context, by online softmax."""
    QUERIES_PER_KV_HEAD: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    indexes = first + tl.arange(0, QUERIES)
    is_real = indexes < end
    indexes = tl.minimum(indexes, end - 1)
    rows = (indexes // QUERIES_PER_KV_HEAD).to(tl.int64)
    heads = kv_head * QUERIES_PER_KV_HEAD + indexes % QUERIES_PER_KV_HEAD
    dims = tl.arange(0, PADDED_DIM)[None, :]
    starts = rows * QKV_WIDTH + heads * DIM
    queries = tl.load(qkv + starts[:, None] + dims, dims < DIM, 0.0)
    own_positions = tl.load(positions + rows)[:, None]
    lasts = tl.minimum(tl.load(horizons + rows)[:, None], own_positions + LOOKAHEAD)
    if QUERY_GROWTH != 0:
        scale = scale * (1 + QUERY_GROWTH * tl.log(1.0 + own_positions // GROWTH_PERIOD))

    last_row = (end - 1) // QUERIES_PER_KV_HEAD
    context_length = 1 + tl.minimum(
        tl.load(horizons + last_row), tl.load(positions + last_row) + LOOKAHEAD
    )
    first_visible = tl.maximum(tl.load(positions + first // QUERIES_PER_KV_HEAD) + 1 - window, 0)
    stride = splits * TOKENS

    # The peak starts finite, so that a query that sees nothing here gets zeros and not NaN.
    peaks = tl.full([QUERIES], -1e30, tl.float32)
    totals = tl.zeros([QUERIES], tl.float32)
    if sinks is not None:  # the first split has them
        peaks = tl.where(split == 0, tl.load(sinks + heads), peaks)
        totals += (split == 0).to(tl.float32)
    sums = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
    first_start = first_visible // stride * stride + split * TOKENS
    for start in range(first_start, context_length, stride):
        tokens = start + tl.arange(0, TOKENS)
        is_held = (tokens >= first_visible) & (tokens < context_length)  # the rest may hold NaN
        block = tl.load(blocks + tokens // BLOCK_SIZE * CACHE_GROUPS, is_held, 0).to(tl.int64)
        places = (block * BLOCK_SIZE + tokens % BLOCK_SIZE) * TOKEN_SIZE + kv_head * DIM
        is_written = is_held[:, None] & (dims < DIM)
        keys = tl.load(cache + places[:, None] + dims, is_written, 0.0)
        values = tl.load(cache + KV_HEADS * DIM + places[:, None] + dims, is_written, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="tf32x3") * scale
        distances = tokens[None, :] - own_positions
        is_visible = (tokens[None, :] <= lasts) & (distances > -window)
        if SCORE_CAP != 0:
            scores = SCORE_CAP * (2 * tl.sigmoid(scores * (2 / SCORE_CAP)) - 1)
        if bias is not None:
            origins = (2 * heads[:, None] + 1) * BIAS_ORIGIN
            scores += tl.load(bias + origins + distances, is_visible, 0.0)
        scores = tl.where(is_visible, scores, -float("inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        weights = tl.exp(scores - new_peaks[:, None])
        rescale = tl.exp(peaks - new_peaks)
        peaks = new_peaks
        totals = totals * rescale + tl.sum(weights, 1)
        weights = weights.to(values.dtype)
        sums = tl.dot(weights, values, sums * rescale[:, None], input_precision="tf32x3")

    totals = tl.maximum(totals, 1e-30)
    sums /= totals[:, None]
    inside = is_real[:, None] & (dims < DIM)
    if splits == 1:
        tl.store(target + (rows * HEADS + heads)[:, None] * DIM + dims, sums, inside)
    else:
        results = (tl.load(first_parts + rows).to(tl.int64) + split) * HEADS + heads
        tl.store(parts + results[:, None] * DIM + dims, sums, inside)
        tl.store(log_totals + results, peaks + tl.log(totals), is_real)


@triton.jit
def merge_splits(
    split_rows: tl.tensor,
    row_splits: tl.tensor,
    first_parts: tl.tensor,
    target: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Average a query's parts by their softmax totals. Grid: split rows, heads, tiles of a head."""
    row = tl.load(split_rows + tl.program_id(0)).to(tl.int64)
    if row >= 0:
        head = tl.program_id(1)
        dims = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        splits = tl.arange(0, MOST_SPLITS)
        is_used = splits < tl.load(row_splits + row)
        places = (tl.load(first_parts + row).to(tl.int64) + splits) * HEADS + head
        logs = tl.load(log_totals + places, is_used, -float("inf"))
        weights = tl.exp(logs - tl.max(logs, 0))
        inside = is_used[:, None] & (dims < DIM)[None, :]
        results = tl.load(parts + places[:, None] * DIM + dims[None, :], inside, 0.0)
        merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
        tl.store(target + (row * HEADS + head) * DIM + dims, merged, dims < DIM)
