"""Truncates each row's distribution, and samples from it.

Sampling is the exponential race of `workers/sampling/noise.py`: a Gumbel-max with hashed noise. The
hash works on 32-bit integers, and scores are compared as logarithms.
"""

import triton
import triton.language as tl


@triton.jit
def _divide_at(
    row: tl.tensor,
    pivot: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    VOCABULARY: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the mass of the logits from `pivot` up, the least of them, and the greatest other.

    `sharpness` is 1 / temperature. At 0 every token weighs 1, so the mass is their number.
    """
    mass = tl.zeros([TOKENS], tl.float32)
    least_above = tl.full([TOKENS], float("inf"), tl.float32)
    most_below = tl.full([TOKENS], -float("inf"), tl.float32)
    for start in range(0, VOCABULARY, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        logits = tl.load(row + tokens, tokens < VOCABULARY, -float("inf"))
        is_above = logits >= pivot
        mass += tl.where(is_above, tl.exp(tl.maximum(logits - peak, -3e38) * sharpness), 0.0)
        least_above = tl.where(is_above & (logits < least_above), logits, least_above)
        most_below = tl.where((logits < pivot) & (logits > most_below), logits, most_below)
    return tl.sum(mass, 0), tl.min(least_above, 0), tl.max(most_below, 0)


@triton.jit
def find_floors(
    logits: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    VOCABULARY: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Write a row's highest logit, and the lowest that min-p, top-k and top-p allow. Grid: rows.

    Nothing is sorted. It bisects between two of the row's logits, which takes about ten passes.
    """
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCABULARY
    temperature = tl.load(temperatures + index)
    top_k = tl.load(top_ks + index).to(tl.float32)
    top_p = tl.load(top_ps + index)
    highest = tl.full([TOKENS], -float("inf"), tl.float32)
    for start in range(0, VOCABULARY, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        highest = tl.maximum(highest, tl.load(row + tokens, tokens < VOCABULARY, -float("inf")))
    peak = tl.max(highest, 0)
    floor = peak
    if temperature > 0:
        floor = tl.maximum(peak + temperature * tl.log(tl.load(min_ps + index)), -3.4e38)
        for by_mass in tl.static_range(2):  # top-k, and then top-p
            if top_p < 1 if by_mass else top_k > 0:
                sharpness = tl.minimum(1 / temperature, 3e38) * by_mass
                total, low, _ = _divide_at(row, floor, peak, sharpness, VOCABULARY, TOKENS)
                wanted = top_p * total if by_mass else top_k
                high = peak
                while low < high:
                    pivot = low / 2 + high / 2
                    pivot = tl.where(pivot > low, pivot, high)
                    mass, above, below = _divide_at(row, pivot, peak, sharpness, VOCABULARY, TOKENS)
                    low = tl.where(mass >= wanted, above, low)
                    high = tl.where(mass >= wanted, high, below)
                floor = low
    tl.store(peaks + index, peak)
    tl.store(floors + index, floor)


@triton.jit
def _absorb(state: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Mix a 32-bit word into the hash."""
    x = state ^ word.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def race(
    logits: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,  # each row's lowest logit that may be chosen
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Write the best token of each tile, and its score. Grid: rows, tiles of tokens."""
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    row_logits = tl.load(logits + row * VOCABULARY + tokens, tokens < VOCABULARY, -float("inf"))
    scores = row_logits
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        seed = tl.load(seeds + row)
        position = tl.load(positions + row)
        first_key = _absorb(
            _absorb(_absorb(tl.full([1], 0x243F6A88, tl.uint32), seed), seed >> 32), position
        )
        second_key = _absorb(
            _absorb(_absorb(tl.full([1], 0x13198A2E, tl.uint32), position), seed >> 32), seed
        )
        bits = _absorb(_absorb(first_key, tokens), second_key)
        uniform = (bits.to(tl.float32) + 0.5) * 2.0**-32
        # -log(1 - u), without the rounding of 1 - u where the winners are: near u = 0.
        series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
        times = tl.where(uniform < 0.03, series, -tl.log(tl.maximum(1 - uniform, 2.0**-33)))
        scores = (row_logits - tl.load(peaks + row)) / temperature - tl.log(times)
        scores = tl.where(row_logits >= tl.load(floors + row), scores, -float("inf"))
    place = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(best_scores + place, tl.max(scores, 0))
    tl.store(best_tokens + place, tl.program_id(1) * TOKENS + tl.argmax(scores, 0))
