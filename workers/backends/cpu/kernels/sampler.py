"""Samples a batch, a row to a task. `reference_sampler` says what the result must be."""

import math
from typing import Any

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from camshaft.protocol.messages import NO_LOGPROBS
from camshaft.protocol.steps import NOT_FINITE
from camshaft.workers.backends.batch import Batch, Ints, Samples
from camshaft.workers.backends.cpu.codegen.host import LANES, padded
from camshaft.workers.backends.cpu.codegen.kernel_cache import compile_entry
from camshaft.workers.backends.cpu.codegen.simd import (
    Pointer,
    Record,
    any_greater,
    as_int32,
    exp,
    floats,
    kernel,
    load,
    splat,
    store,
    sum_lanes,
    where_at_most,
)
from camshaft.workers.backends.cpu.kernels import choice
from camshaft.workers.backends.cpu.kernels.threads import (
    JOB_TYPES,
    Threads,
    finish_task,
    take_ticket,
    wait_until_finished,
)
from camshaft.workers.slots import SlotTables

_padded = kernel(padded)


def scratch_floats(vocab_size: int) -> int:
    return 3 * padded(vocab_size)


class Sampler:
    def __init__(self, threads: Threads, tables: SlotTables, vocab_size: int) -> None:
        self._threads, self._vocab_size = threads, vocab_size
        self._tables = (
            tables.settings,
            tables.tokens,
            tables.bias_tokens,
            tables.bias_values,
            tables.stop_tokens,
        )
        column, outputs = types.int32[::1], Samples.allocate(1, 1)
        self._sample_rows = compile_entry(
            _sample_rows,
            *JOB_TYPES,
            *(types.float32[:, ::1], types.int64, column, column, column, types.int64),
            types.int64[::1],
            *map(numba.typeof, (*self._tables, *outputs)),
        )

    def sample(self, logits: NDArray[Any], batch: Batch, samples: Samples, first: int) -> None:
        """Fill `samples` from index `first` on. `logits` has a padded row for each output row."""
        masks = np.zeros(len(batch.output_rows), np.int64)  # by address
        for index, mask in batch.masks.items():
            if 0 <= index - first < len(masks):
                masks[index - first] = mask.ctypes.data
        self._threads.run(
            self._sample_rows,
            len(batch.output_rows),
            *(logits, self._vocab_size, batch.slots, batch.positions, batch.output_rows, first),
            masks,
            *self._tables,
            *samples,
        )


def _sample_rows(
    scratch_array: Record,
    counters: Record,
    tasks: int,
    is_caller: bool,
    all_logits: Record,
    vocab_size: int,
    slots: Ints,
    positions: Ints,
    output_rows: Ints,
    first: int,
    masks: Record,
    all_settings: Record,
    tokens: Ints,
    bias_tokens: Ints,
    bias_values: Record,
    stop_tokens: Ints,
    chosen: Ints,
    logprobs: Record,
    ranks: Ints,
    top_tokens: Ints,
    top_logprobs: Record,
) -> None:
    width = _padded(vocab_size)
    adjusted = floats(scratch_array.ctypes.data)
    spare = adjusted + width
    task = take_ticket(counters)
    while task < tasks:
        row, index = output_rows[task], first + task
        slot, position = slots[row], positions[row] + 1
        logits, settings = floats(all_logits[task].ctypes.data), all_settings[slot]

        if not _copy_if_finite(logits, adjusted, vocab_size):
            token, alternatives = NOT_FINITE, NO_LOGPROBS
        elif position < settings.prompt_length:
            token, alternatives = tokens[slot, position], settings.prompt_logprobs
        else:
            for entry in range(settings.num_biases):
                adjusted[bias_tokens[slot, entry]] += bias_values[slot, entry]
            if position - settings.prompt_length < settings.min_tokens:
                for entry in range(settings.num_stop_tokens):
                    adjusted[stop_tokens[slot, entry]] = -np.inf
            _penalize(adjusted, settings, tokens[slot, :position], spare)
            if masks[task]:
                _apply_mask(adjusted, vocab_size, masks[task])
            token = choice.choose(adjusted, width, settings, position, spare)
            alternatives = settings.logprobs

        chosen[index] = token
        if alternatives != NO_LOGPROBS:
            normalizer = _log_sum_exp(logits, width)
            logprobs[index] = logits[token] - normalizer
            ranks[index] = _rank(logits, width, token)
            top = top_tokens[index, :alternatives]
            _find_top(logits, width, top)
            for entry in range(alternatives):
                top_logprobs[index, entry] = logits[top[entry]] - normalizer
        finish_task(counters)
        task = take_ticket(counters)
    if is_caller:
        wait_until_finished(counters, tasks)


@kernel
def _copy_if_finite(logits: Pointer, copy: Pointer, vocab_size: int) -> bool:
    """Also sets the padding of both to minus infinity, so that later loops can ignore it."""
    width, zeros = _padded(vocab_size), splat(0)
    for token in range(0, width, LANES):
        values = load(logits + token)
        store(copy + token, values)
        zeros = zeros + (values - values)  # NaN if any value is NaN or infinite
    for token in range(vocab_size, width):
        logits[token] = copy[token] = -np.inf
    return bool(sum_lanes(zeros) == 0)


@kernel
def _apply_mask(logits: Pointer, vocab_size: int, address: int) -> None:
    for start in range(0, vocab_size, 32):
        word = as_int32(floats(address))[start // 32]
        if word == 0 and start + 32 <= vocab_size:
            for token in range(start, start + 32, LANES):
                store(logits + token, splat(-np.inf))
        elif word != -1:
            for token in range(start, min(start + 32, vocab_size)):
                if not word >> (token - start) & 1:
                    logits[token] = -np.inf


@kernel
def _penalize(logits: Pointer, settings: Record, history: Ints, counts: Pointer) -> None:
    penalty = settings.repetition_penalty
    if penalty == 1 and settings.frequency_penalty == 0 and settings.presence_penalty == 0:
        return
    for token in history:
        counts[token] = 0
    for token in history[settings.prompt_length :]:
        counts[token] += 1
    for token in history:
        count, value = counts[token], logits[token]
        if count >= 0:
            value = value / penalty if value > 0 else value * penalty
            value -= settings.frequency_penalty * count + settings.presence_penalty * (count > 0)
            logits[token], counts[token] = value, -1  # once for each distinct token


@kernel
def _log_sum_exp(logits: Pointer, width: int) -> float:
    peak, totals = choice.find_peak(logits, width), splat(0)
    for token in range(0, width, LANES):
        totals = totals + exp(load(logits + token) - splat(peak))
    return peak + math.log(np.float64(sum_lanes(totals)))


@kernel
def _rank(logits: Pointer, width: int, token: int) -> int:
    no_likelier = splat(0)
    for other in range(0, width, LANES):
        no_likelier = no_likelier + where_at_most(
            load(logits + other), splat(logits[token]), splat(1)
        )
    return 1 + width - int(sum_lanes(no_likelier))


@kernel
def _find_top(logits: Pointer, width: int, top: Ints) -> None:
    """An insertion sort that skips whole vectors. Of equal tokens, the lower id comes first."""
    found, to_beat = 0, np.float32(-np.inf if len(top) else np.inf)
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
