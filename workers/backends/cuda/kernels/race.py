"""Samples by the exponential race of `workers/sampling/noise.py`: a Gumbel-max with hashed noise.

The hash works on 32-bit integers, and scores are compared as logarithms.
"""

import triton
import triton.language as tl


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
