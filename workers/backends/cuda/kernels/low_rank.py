"""Adds each row's LoRA term to a product. `backends/low_rank.py` explains the terms.

A row's adapter is the address of a table, or 0 for none. The table has five int64 for each
adaptable matrix: the addresses of A, B and the bands' starts, the number of ranks, and the width.
So one CUDA graph serves any adapters, and a row's sums never depend on the other rows.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["index"])
def shrink(
    x: tl.tensor,
    shrunk: tl.tensor,
    adapters: tl.tensor,
    index: tl.int32,
    INPUTS: tl.constexpr,
    MOST_RANKS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Grid: rows, and programs that take tiles of RANKS in turn."""
    row = tl.program_id(0).to(tl.int64)
    address = tl.load(adapters + row)
    if address != 0:
        entry = address.to(tl.pointer_type(tl.int64)) + 5 * index
        a = tl.load(entry).to(tl.pointer_type(x.dtype.element_ty))
        all_ranks = tl.load(entry + 3).to(tl.int32)
        for first in range(tl.program_id(1) * RANKS, all_ranks, tl.num_programs(1) * RANKS):
            ranks = first + tl.arange(0, RANKS)
            sums = tl.zeros([RANKS, COLUMNS], tl.float32)
            for start in range(0, INPUTS, COLUMNS):
                columns = start + tl.arange(0, COLUMNS)
                values = tl.load(x + row * INPUTS + columns, columns < INPUTS, 0.0)
                inside = (ranks < all_ranks)[:, None] & (columns < INPUTS)[None, :]
                weights = tl.load(a + ranks[:, None] * INPUTS + columns[None, :], inside, 0.0)
                sums += weights.to(tl.float32) * values.to(tl.float32)[None, :]
            tl.store(shrunk + row * MOST_RANKS + ranks, tl.sum(sums, 1), ranks < all_ranks)


@triton.jit(do_not_specialize=["index"])
def expand(
    product: tl.tensor,
    shrunk: tl.tensor,
    adapters: tl.tensor,
    index: tl.int32,
    OUTPUTS: tl.constexpr,
    MOST_RANKS: tl.constexpr,
    RANKS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Grid: rows, groups of outputs."""
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1)
    address = tl.load(adapters + row)
    if address != 0:
        entry = address.to(tl.pointer_type(tl.int64)) + 5 * index
        width = tl.load(entry + 4).to(tl.int32)
        if width != 0:
            b = tl.load(entry + 1).to(tl.pointer_type(product.dtype.element_ty))
            start = tl.load(tl.load(entry + 2).to(tl.pointer_type(tl.int32)) + group)
            within = tl.arange(0, GROUP)
            sums = tl.zeros([RANKS, GROUP], tl.float32)
            for first in range(0, width, RANKS):
                ranks = first + tl.arange(0, RANKS)
                values = tl.load(shrunk + row * MOST_RANKS + start + ranks, ranks < width, 0.0)
                places = (group * width + ranks)[:, None] * GROUP + within[None, :]
                weights = tl.load(b + places, (ranks < width)[:, None], 0.0)
                sums += weights.to(tl.float32) * values[:, None]
            columns = group * GROUP + within
            target = product + row * OUTPUTS + columns
            before = tl.load(target, columns < OUTPUTS, 0.0).to(tl.float32)
            tl.store(target, before + tl.sum(sums, 0), columns < OUTPUTS)
