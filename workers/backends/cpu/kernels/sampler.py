"""Samples a batch's output rows, one row for each task. `reference_sampler` defines the result.

Nothing is sorted. A token's *gap* is how far its logit lies below the greatest, and min-p, top-k
and top-p each come down to a largest gap allowed. The tokens within it then run the race that
`workers/sampling/noise.py` describes.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np

from camshaft.protocol.messages import NO_LOGPROBS
from camshaft.protocol.steps import NOT_FINITE
from camshaft.workers.backends.batch import Batch, Ints, Samples
from camshaft.workers.backends.cpu.codegen.entries import Array, Entry
from camshaft.workers.backends.cpu.codegen.host import LANES, padded
from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, kernel
from camshaft.workers.backends.cpu.codegen.simd import (
    any_at_least,
    any_greater,
    as_int32,
    exp,
    floats,
    load,
    max_lane,
    maximum,
    splat,
    store,
    sum_lanes,
    where_at_most,
)
from camshaft.workers.backends.cpu.kernels.operation import Column, Grid
from camshaft.workers.backends.cpu.kernels.rowwise import fill_vectors
from camshaft.workers.backends.cpu.kernels.threads import (
    Threads,
    finish_task,
)
from camshaft.workers.sampling.noise import random_bits
from camshaft.workers.slots import SETTINGS, SlotTables

_padded = kernel(padded)
_random_bits = kernel(random_bits)
_LARGEST = float(np.finfo(np.float32).max)


def scratch_floats(vocab_size: int) -> int:
    return 3 * padded(vocab_size)


class _Job(NamedTuple):
    logits: Annotated[Array, np.float32, 2]
    vocab_size: int
    slots: Column
    positions: Column
    output_rows: Column
    first: int  # the first row's index in the samples
    masks: Annotated[Array, np.int64, 1]  # each row's mask's address, or 0
    # The slots' tables
    settings: Annotated[Array, SETTINGS, 1]
    tokens: Grid
    bias_tokens: Grid
    bias_values: Annotated[Array, np.float32, 2]
    stop_tokens: Grid
    # The fields of `Samples`
    chosen: Column
    logprobs: Annotated[Array, np.float32, 1]
    ranks: Column
    top_tokens: Grid
    top_logprobs: Annotated[Array, np.float32, 2]


class Sampler:
    def __init__(self, threads: Threads, tables: SlotTables, vocab_size: int) -> None:
        self._threads = threads
        self._tables = tables
        self._vocab_size = vocab_size
        assert _sample_row.address  # so that no request waits for it to load

    def sample(self, logits: Array, batch: Batch, samples: Samples, first: int) -> None:
        """Fill `samples` from index `first` on. `logits` has a padded row for each output row."""
        tables = self._tables
        masks = np.zeros(len(batch.output_rows), np.int64)
        for index, mask in batch.masks.items():
            if 0 <= index - first < len(masks):
                masks[index - first] = mask.ctypes.data
        job = _Job(
            logits,
            self._vocab_size,
            batch.slots,
            batch.positions,
            batch.output_rows,
            first,
            masks,
            tables.settings,
            tables.tokens,
            tables.bias_tokens,
            tables.bias_values,
            tables.stop_tokens,
            *samples,
        )
        self._threads.run(_sample_row, job, len(batch.output_rows))


@Entry
def _sample_row(job: _Job, task: int, pool: int, scratch: int) -> None:
    width = _padded(job.vocab_size)
    adjusted = floats(scratch)
    spare = adjusted + width
    row = job.output_rows[task]
    index = job.first + task
    slot = job.slots[row]
    position = job.positions[row] + 1
    logits = floats(job.logits[task].ctypes.data)
    settings = job.settings[slot]

    if not _copy_if_finite(logits, adjusted, job.vocab_size):
        token = NOT_FINITE
        num_logprobs = NO_LOGPROBS
    elif position < settings.prompt_length:  # score the prompt's next token
        token = job.tokens[slot, position]
        num_logprobs = settings.prompt_logprobs
    else:
        for i in range(settings.num_biases):
            adjusted[job.bias_tokens[slot, i]] += job.bias_values[slot, i]
        if position - settings.prompt_length < settings.min_tokens:
            for i in range(settings.num_stop_tokens):
                adjusted[job.stop_tokens[slot, i]] = -np.inf
        _penalize(adjusted, settings, job.tokens[slot, :position], spare)
        if job.masks[task]:
            _apply_mask(adjusted, job.vocab_size, job.masks[task])
        token = _choose(adjusted, width, settings, position, spare)
        num_logprobs = settings.logprobs

    job.chosen[index] = token
    if num_logprobs != NO_LOGPROBS:
        normalizer = _log_sum_exp(logits, width)
        job.logprobs[index] = logits[token] - normalizer
        job.ranks[index] = _rank(logits, width, token)
        top = job.top_tokens[index, :num_logprobs]
        _find_top(logits, width, top)
        for i in range(num_logprobs):
            job.top_logprobs[index, i] = logits[top[i]] - normalizer
    finish_task(pool, len(job.output_rows))


@kernel
def _copy_if_finite(logits: Pointer, copy: Pointer, vocab_size: int) -> bool:
    """Copy the logits, and return whether all are finite.

    The padding of both rows becomes minus infinity, so that later loops needn't treat it apart.
    """
    width = _padded(vocab_size)
    zeros = splat(0)
    for token in range(0, width, LANES):
        values = load(logits + token)
        store(copy + token, values)
        zeros = zeros + (values - values)  # NaN if any value is NaN or infinite
    for token in range(vocab_size, width):
        logits[token] = copy[token] = -np.inf
    return bool(sum_lanes(zeros) == 0)


@kernel
def _apply_mask(logits: Pointer, vocab_size: int, address: int) -> None:
    """Ban the tokens whose bit is clear in the bitmask at `address`."""
    for start in range(0, vocab_size, 32):
        word = as_int32(floats(address))[start // 32]
        if word == 0 and start + 32 <= vocab_size:
            fill_vectors(logits + start, 32, -np.inf)
        elif word != -1:
            for token in range(start, min(start + 32, vocab_size)):
                if not word >> (token - start) & 1:
                    logits[token] = -np.inf


@kernel
def _penalize(logits: Pointer, settings: Record, history: Ints, counts: Pointer) -> None:
    """Apply the repetition, frequency and presence penalties. `counts` is scratch memory."""
    penalty = settings.repetition_penalty
    if penalty == 1 and settings.frequency_penalty == 0 and settings.presence_penalty == 0:
        return
    for token in history:
        counts[token] = 0
    for token in history[settings.prompt_length :]:
        counts[token] += 1
    for token in history:
        count = counts[token]
        value = logits[token]
        if count >= 0:
            value = value / penalty if value > 0 else value * penalty
            value -= settings.frequency_penalty * count + settings.presence_penalty * (count > 0)
            logits[token] = value
            counts[token] = -1  # so that each distinct token is penalized once


@kernel
def _find_peak(logits: Pointer, width: int) -> float:
    peaks = splat(-np.inf)
    for token in range(0, width, 2 * LANES):
        peaks = maximum(maximum(load(logits + token), load(logits + token + LANES)), peaks)
    peak: float = max_lane(peaks)
    return peak


@kernel
def _choose(logits: Pointer, width: int, settings: Record, position: int, spare: Pointer) -> int:
    """Pick a token. This overwrites `logits`, and two rows of scratch memory at `spare`."""
    peak = _find_peak(logits, width)
    likeliest = 0
    while not any_at_least(load(logits + likeliest), splat(peak)):
        likeliest += LANES
    while logits[likeliest] < peak:
        likeliest += 1
    if settings.temperature == 0 or math.isinf(peak):  # an extreme penalty can overflow
        return likeliest

    gaps = logits
    weights = spare
    uniforms = spare + width
    exponent_per_gap = splat(-1 / settings.temperature)
    for token in range(0, width, LANES):
        gap = splat(peak) - load(logits + token)
        store(gaps + token, gap)
        store(weights + token, exp(gap * exponent_per_gap))

    limit = np.float32(_LARGEST)
    if settings.min_p > 0:
        limit = np.float32(min(abs(settings.temperature * math.log(settings.min_p)), _LARGEST))
    if settings.top_k > 0:
        fill_vectors(uniforms, width, 1.0)  # so that a token's mass is its count
        limit = _smallest_gap(gaps, uniforms, width, limit, float(settings.top_k))
    if settings.top_p < 1:
        wanted = settings.top_p * _mass_within(gaps, weights, width, limit)
        limit = _smallest_gap(gaps, weights, width, limit, wanted)

    seed = settings.seed
    for token in range(width):
        bits = np.float32(np.uint32(_random_bits(seed, position, token)))
        uniforms[token] = (bits + np.float32(0.5)) * np.float32(2.0**-32)
    winner = likeliest
    best = 0.0
    for start in range(0, width, LANES):
        # A token's time, -log(1 - u), is at least u. So most vectors lose without a logarithm.
        allowed = where_at_most(load(gaps + start), splat(limit), load(weights + start))
        if any_greater(allowed, load(uniforms + start) * splat(best * 0.999)):
            for token in range(start, start + LANES):
                score = weights[token] / -math.log1p(-np.float64(uniforms[token]))
                if gaps[token] <= limit and score > best:
                    winner = token
                    best = score
    return winner


@kernel
def _mass_within(gaps: Pointer, masses: Pointer, width: int, limit: np.float32) -> float:
    """Sum the masses of the tokens whose gap is at most `limit`."""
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
    """Find the smallest gap, up to `limit`, within which the mass reaches `wanted`.

    It bisects on the gap's bits, since floats of one sign are ordered as their bits are.
    """
    low = 0
    high = int(np.float32(limit).view(np.int32))
    while low < high:
        middle = (low + high) // 2
        if _mass_within(gaps, masses, width, np.int32(middle).view(np.float32)) >= wanted:
            high = middle
        else:
            low = middle + 1
    return np.int32(high).view(np.float32)


@kernel
def _log_sum_exp(logits: Pointer, width: int) -> float:
    peak = _find_peak(logits, width)
    totals = splat(0)
    for token in range(0, width, LANES):
        totals = totals + exp(load(logits + token) - splat(peak))
    return peak + math.log(np.float64(sum_lanes(totals)))


@kernel
def _rank(logits: Pointer, width: int, token: int) -> int:
    """Return the rank that logprobs report: 1 plus the number of likelier tokens."""
    no_likelier = splat(0)
    for other in range(0, width, LANES):
        counted = where_at_most(load(logits + other), splat(logits[token]), splat(1))
        no_likelier = no_likelier + counted
    return 1 + width - int(sum_lanes(no_likelier))


@kernel
def _find_top(logits: Pointer, width: int, top: Ints) -> None:
    """Fill `top` with the likeliest tokens. Of equal tokens, the lower id comes first.

    It is an insertion sort that skips each vector in which no token can enter.
    """
    found = 0
    to_beat = np.float32(-np.inf if len(top) else np.inf)
    for start in range(0, width, LANES):
        if not any_greater(load(logits + start), splat(to_beat)):
            continue
        for token in range(start, start + LANES):
            if logits[token] > to_beat:
                found = min(found + 1, len(top))
                place = found - 1
                while place and logits[top[place - 1]] < logits[token]:
                    top[place] = top[place - 1]
                    place -= 1
                top[place] = token
                if found == len(top):
                    to_beat = logits[top[found - 1]]
