"""Kernels that treat each row alone. Arithmetic is in float32, whatever the tensors hold."""

import triton
import triton.language as tl


@triton.jit
def normalize(
    source: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """Apply a layer norm if there is a bias, else an RMS norm. Grid: rows."""
    columns = tl.arange(0, PADDED_WIDTH)
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    x = tl.load(source + places, inside, 0.0).to(tl.float32)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, 0) / WIDTH, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + epsilon) * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0)
    tl.store(target + places, x, inside)


@triton.jit
def apply_activation(
    x: tl.tensor, slope: tl.tensor, cubic: tl.tensor, IS_EXACT_GELU: tl.constexpr
) -> tl.tensor:
    if IS_EXACT_GELU:
        x *= (1 + tl.erf(x * 0.5**0.5)) / 2
    else:
        x *= tl.sigmoid(x * (slope + cubic * x * x))
    return x


@triton.jit
def apply_gate(
    gates: tl.tensor,
    ups: tl.tensor,
    slope: tl.tensor,
    cubic: tl.tensor,
    IS_EXACT_GELU: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    if LIMIT != 0:  # `where` lets a NaN through
        gates = tl.where(gates > LIMIT, LIMIT, gates)
        ups = tl.where(ups > LIMIT, LIMIT, tl.where(ups < -LIMIT, -LIMIT, ups)) + 1
    return apply_activation(gates, slope, cubic, IS_EXACT_GELU) * ups


@triton.jit
def activate(
    source: tl.tensor,
    target: tl.tensor,
    slope: tl.float32,
    cubic: tl.float32,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,  # 1 if the source holds the gates and then the ups, else 0
    IS_EXACT_GELU: tl.constexpr,
    LIMIT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Apply an `Activation`. Grid: rows, tiles of columns."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    source = source + row * WIDTH * (1 + GATED) + columns
    x = tl.load(source, inside, 0.0).to(tl.float32)
    if GATED:
        ups = tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
        x = apply_gate(x, ups, slope, cubic, IS_EXACT_GELU, LIMIT)
    else:
        x = apply_activation(x, slope, cubic, IS_EXACT_GELU)
    tl.store(target + row * WIDTH + columns, x, inside)


@triton.jit
def multiply_by_sigmoid(
    x: tl.tensor, gates: tl.tensor, WIDTH: tl.constexpr, GATES: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Gate `x` in place. A row has WIDTH gates, or one. Grid: rows, tiles of columns."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    x = x + row * WIDTH + columns
    gate = tl.load(gates + row * GATES + columns % GATES).to(tl.float32)
    tl.store(x, tl.load(x, inside, 0.0).to(tl.float32) * tl.sigmoid(gate), inside)


@triton.jit
def pool(
    source: tl.tensor,
    target: tl.tensor,
    request_starts: tl.tensor,
    MODE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Reduce each request's rows to one. Grid: requests, tiles of columns."""
    index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    end = tl.load(request_starts + index + 1)
    first = tl.maximum(tl.minimum(tl.load(request_starts + index), end - 1), 0)  # if it is padding
    inside = columns < WIDTH
    source = source + first.to(tl.int64) * WIDTH + columns
    pooled = tl.load(source, inside, 0.0).to(tl.float32)
    for _ in range(first + 1, end):
        source += WIDTH
        values = tl.load(source, inside, 0.0).to(tl.float32)
        pooled = tl.maximum(pooled, values) if MODE == "max" else pooled + values
    if MODE == "mean":
        pooled /= (end - first).to(tl.float32)
    elif MODE == "mean_sqrt_len":
        pooled /= tl.sqrt((end - first).to(tl.float32))
    tl.store(target + index * WIDTH + columns, pooled, inside)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    angles: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.float32,
    places: tl.tensor,  # each row's block times the block size, plus its offset in the block
    cache: tl.tensor,  # starting at this layer's keys
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,  # 0 if the layer stores none
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,  # the number of pairs of dimensions that rotate
    NORMALIZES_VALUES: tl.constexpr,
    TOKEN_SIZE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Normalize and rotate one head. A query changes in place, and KV goes into the cache.

    Grid: rows, query heads and then KV heads.
    """
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    columns = tl.arange(0, PADDED_DIM)
    inside = columns < DIM
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    is_low = columns < PAIRS
    rotates = columns < 2 * PAIRS
    partners = tl.where(is_low, columns + PAIRS, columns - PAIRS)
    x = tl.load(source + columns, inside, 0.0).to(tl.float32)
    others = tl.load(source + partners, rotates, 0.0).to(tl.float32)
    if query_norm is not None:
        weight = query_norm if head < HEADS else key_norm
        scale = tl.rsqrt(tl.sum(x * x, 0) / DIM + epsilon)
        x *= scale * tl.load(weight + columns, inside, 0.0)
        others *= scale * tl.load(weight + partners, rotates, 0.0)
    if angles is not None:
        cosines = angles + row * 2 * PAIRS + tl.where(is_low, columns, partners)
        cos = tl.load(cosines, rotates, 1.0)
        sin = tl.load(cosines + PAIRS, rotates, 0.0)
        x = x * cos + tl.where(is_low, -others, others) * sin
    if head < HEADS:
        tl.debug_barrier()  # another thread may not have read its partner yet
        tl.store(source + columns, x, inside)
    else:
        key = cache + tl.load(places + row).to(tl.int64) * TOKEN_SIZE + (head - HEADS) * DIM
        tl.store(key + columns, x, inside)
        value = tl.load(source + KV_HEADS * DIM + columns, inside, 0.0).to(tl.float32)
        if NORMALIZES_VALUES:
            value *= tl.rsqrt(tl.sum(value * value, 0) / DIM + epsilon)
        tl.store(key + KV_HEADS * DIM + columns, value, inside)
