"""Sends rows to their experts, and adds up the results. A *choice* is a row's pick of one expert.

Each expert has a list of its choices. Their order varies from run to run, and changes no result,
since a multiplication treats each row alone.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["list_length"])
def route(
    router_logits: tl.tensor,
    expert_scales: tl.tensor,
    real_rows: tl.tensor,  # a graph's padding rows choose nothing, so no weights are read for them
    weights: tl.tensor,  # [rows, CHOSEN]
    counts: tl.tensor,  # the length of each expert's list. All are 0 before this kernel
    lists: tl.tensor,
    list_length: tl.int32,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALIZES: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
) -> None:
    """Choose and weigh a row's experts. Grid: rows."""
    row = tl.program_id(0)
    if row < tl.load(real_rows):
        experts = tl.arange(0, PADDED_EXPERTS)
        inside = experts < EXPERTS
        logits = tl.load(router_logits + row.to(tl.int64) * EXPERTS + experts, inside, 0.0)
        logits = tl.where(inside, logits.to(tl.float32), -float("inf"))
        # Even a row of NaN must choose different experts, or it could overfill a list.
        unchosen = tl.where(inside, tl.where(logits > -3e38, logits, -3e38), -float("inf"))
        ranks = tl.full([PADDED_EXPERTS], CHOSEN, tl.int32)
        for rank in range(CHOSEN):
            is_best = experts == tl.argmax(unchosen, 0)
            ranks = tl.where(is_best, rank, ranks)
            unchosen = tl.where(is_best, -float("inf"), unchosen)
        is_chosen = ranks < CHOSEN
        shares = tl.exp(logits - tl.max(logits, 0))
        shares /= tl.sum(tl.where(is_chosen, shares, 0.0) if NORMALIZES else shares, 0)
        choices = row * CHOSEN + ranks
        tl.store(weights + choices, shares * tl.load(expert_scales + experts, inside), is_chosen)
        places = tl.atomic_add(counts + experts, 1, is_chosen, sem="relaxed")
        tl.store(lists + experts * list_length + places, choices, is_chosen)


@triton.jit
def find_tile(
    counts: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, PADDED_EXPERTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's expert, its first place in that expert's list, and the list's length.

    There are as many tiles as any routing could need. The spare ones get an empty list.
    """
    experts = tl.arange(0, PADDED_EXPERTS)
    lengths = tl.load(counts + experts)
    tiles = tl.cdiv(lengths, ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    first = (tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * ROWS
    return expert, first, tl.sum(tl.where(experts == expert, lengths, 0), 0)


@triton.jit
def add_choices(
    results: tl.tensor,  # [rows, CHOSEN, WIDTH]
    weights: tl.tensor,
    residual: tl.tensor,
    scale: tl.float32,
    counts: tl.tensor,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add a row's weighted experts, the likeliest first. Grid: rows, tiles of columns.

    It also empties the lists, which saves the next layer a launch.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    total = tl.zeros([COLUMNS], tl.float32)
    for nth in tl.static_range(CHOSEN):
        choice = row * CHOSEN + nth
        result = tl.load(results + choice * WIDTH + columns, inside, 0.0).to(tl.float32)
        total += result * tl.load(weights + choice)
    residual += row * WIDTH + columns
    tl.store(residual, tl.load(residual, inside, 0.0).to(tl.float32) + scale * total, inside)
    if row + tl.program_id(1) == 0:
        tl.store(counts + tl.arange(0, PADDED_EXPERTS), 0)
