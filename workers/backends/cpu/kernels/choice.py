"""Picks one token from a row of logits: temperature, the three cut-offs, and the race.

Nothing is sorted. A token's *gap* is how far its logit lies below the greatest, and min-p, top-k
and top-p each come down to a largest gap allowed.
"""

import math

import numpy as np

from camshaft.workers.backends.cpu.codegen.host import LANES
from camshaft.workers.backends.cpu.codegen.simd import (
    Pointer,
    Record,
    any_greater,
    exp,
    kernel,
    load,
    max_lane,
    maximum,
    splat,
    store,
    sum_lanes,
    where_at_most,
)
from camshaft.workers.sampling.noise import random_bits

_random_bits = kernel(random_bits)
_LARGEST = float(np.finfo(np.float32).max)


@kernel
def find_peak(logits: Pointer, width: int) -> float:
    peaks = splat(-np.inf)
    for token in range(0, width, LANES):
        peaks = maximum(load(logits + token), peaks)
    peak: float = max_lane(peaks)
    return peak


@kernel
def choose(logits: Pointer, width: int, settings: Record, position: int, spare: Pointer) -> int:
    """Overwrites `logits`, and two rows at `spare`."""
    peak = find_peak(logits, width)
    likeliest = 0
    while logits[likeliest] < peak:
        likeliest += 1
    if settings.temperature == 0 or math.isinf(peak):  # an extreme penalty can overflow
        return likeliest

    gaps, weights, uniforms = logits, spare, spare + width
    minus_coldness = splat(-1 / settings.temperature)
    for token in range(0, width, LANES):
        gap = splat(peak) - load(logits + token)
        store(gaps + token, gap)
        store(weights + token, exp(gap * minus_coldness))

    limit = np.float32(_LARGEST)
    if settings.min_p > 0:
        limit = np.float32(min(abs(settings.temperature * math.log(settings.min_p)), _LARGEST))
    if settings.top_k > 0:
        for token in range(0, width, LANES):
            store(uniforms + token, splat(1))  # so that a token's mass is its count
        limit = _smallest_gap(gaps, uniforms, width, limit, float(settings.top_k))
    if settings.top_p < 1:
        wanted = settings.top_p * _mass_within(gaps, weights, width, limit)
        limit = _smallest_gap(gaps, weights, width, limit, wanted)

    seed = settings.seed
    for token in range(width):
        bits = np.float32(np.uint32(_random_bits(seed, position, token)))
        uniforms[token] = (bits + np.float32(0.5)) * np.float32(2.0**-32)
    winner, best = likeliest, 0.0
    for start in range(0, width, LANES):
        # A token's time is at least its uniform, so few need their logarithm taken.
        allowed = where_at_most(load(gaps + start), splat(limit), load(weights + start))
        if any_greater(allowed, load(uniforms + start) * splat(best * 0.999)):
            for token in range(start, start + LANES):
                score = weights[token] / -math.log1p(-np.float64(uniforms[token]))
                if gaps[token] <= limit and score > best:
                    winner, best = token, score
    return winner


@kernel
def _mass_within(gaps: Pointer, masses: Pointer, width: int, limit: np.float32) -> float:
    low = high = splat(0)  # two sums, to hide the latency of adding
    for token in range(0, width, 2 * LANES):
        low = low + where_at_most(load(gaps + token), splat(limit), load(masses + token))
        other = token + LANES
        high = high + where_at_most(load(gaps + other), splat(limit), load(masses + other))
    total: float = sum_lanes(low + high)
    return total


@kernel
def _smallest_gap(
    gaps: Pointer, masses: Pointer, width: int, limit: np.float32, wanted: float
) -> np.float32:
    """Bisect on the bits, since floats of one sign are ordered as their bits are."""
    low, high = 0, int(np.float32(limit).view(np.int32))
    while low < high:
        middle = (low + high) // 2
        if _mass_within(gaps, masses, width, np.int32(middle).view(np.float32)) >= wanted:
            high = middle
        else:
            low = middle + 1
    return np.int32(high).view(np.float32)
