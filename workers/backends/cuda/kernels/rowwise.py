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
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows. A layer norm if there is a bias, else an RMS norm."""
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(source + places, inside, 0.0).to(tl.float32)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, 0) / WIDTH, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + epsilon) * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0)
    tl.store(target + places, x, inside)


@triton.jit
def activate(
    source: tl.tensor,
    target: tl.tensor,
    slope: tl.float32,
    cubic: tl.float32,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows, blocks of columns. A gated source holds the gates and then the ups."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, source = columns < WIDTH, source + row * WIDTH * (1 + GATED) + columns
    x = tl.load(source, inside, 0.0).to(tl.float32)
    x *= tl.sigmoid(x * (slope + cubic * x * x))
    if GATED:
        x *= tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(target + row * WIDTH + columns, x, inside)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    angles: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.float32,
    places: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows, query heads and then KV heads. Queries change in place; KV goes to `places`."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    HALF: tl.constexpr = DIM // 2
    columns = tl.arange(0, BLOCK)
    inside, source = columns < HALF, qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + columns
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    if query_norm is not None:
        weight = query_norm if head < HEADS else key_norm
        scale = tl.rsqrt(tl.sum(low * low + high * high, 0) / DIM + epsilon)
        low *= scale * tl.load(weight + columns, inside, 0.0)
        high *= scale * tl.load(weight + HALF + columns, inside, 0.0)
    if angles is not None:
        cos = tl.load(angles + row * DIM + columns, inside, 0.0)
        sin = tl.load(angles + row * DIM + HALF + columns, inside, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    if head < HEADS:
        tl.store(source, low, inside)
        tl.store(source + HALF, high, inside)
    else:
        place = (tl.load(places + row).to(tl.int64) * KV_HEADS + head - HEADS) * DIM + columns
        tl.store(keys + place, low, inside)
        tl.store(keys + place + HALF, high, inside)
        for half in tl.static_range(2):
            value = tl.load(source + KV_HEADS * DIM + half * HALF, inside)
            tl.store(values + place + half * HALF, value, inside)
