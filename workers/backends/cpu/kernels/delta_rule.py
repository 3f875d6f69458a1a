"""The gated delta rule, token by token. A task is one value head of one request.

`DeltaRule` has the formulas. One head's part of a recurrent state is:

    header   the number of tokens that the matrix has seen
    matrix   [value_dim / TILE_WIDTH][key_dim][TILE_WIDTH], so that each run of columns stays in
             the L1 cache for both of `_update`'s passes
    ring     the latest *inputs*, by position modulo the ring's length. An input is a token's
             query, key and value before the convolution, and then its strength and decay

The stored matrix stops before a step's drafts, whose inputs are kept in the ring. The next step
first replays the drafts that were accepted.
"""

import math
from typing import NamedTuple

import numpy as np

from camshaft.protocol.cache_groups import NO_BLOCK
from camshaft.workers.backends.batch import FIRST_DRAFT, SNAPSHOT, SOURCE_STATE, TARGET_STATE, Ints
from camshaft.workers.backends.cpu.codegen.host import LANES, TILE_WIDTH, padded
from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, Vector, kernel
from camshaft.workers.backends.cpu.codegen.simd import (
    as_int32,
    exp,
    floats,
    load,
    multiply_add,
    splat,
    store,
    sum_lanes,
)
from camshaft.workers.backends.cpu.kernels.operation import source_row, target_row
from camshaft.workers.backends.cpu.kernels.rowwise import (
    copy_exactly,
    copy_vectors,
    fill_vectors,
    inverse_rms,
    scale_vectors,
)

_LINE = 16  # floats in a cache line. The header takes one, and so do an input's two scalars
_PARTS = 3  # an input's vectors
_QUERY, _KEY, _VALUE = range(_PARTS)
_padded = kernel(padded)


class HeadSizes(NamedTuple):
    """The floats in one head's part of a state, and in its pieces."""

    whole: int
    matrix: int
    ring: int
    input: int


def head_sizes(key_dim: int, value_dim: int, ring_length: int) -> HeadSizes:
    matrix = key_dim * padded(value_dim)
    one_input = 2 * padded(key_dim) + padded(value_dim) + _LINE
    ring = ring_length * one_input
    return HeadSizes(_LINE + matrix + ring, matrix, ring, one_input)


class DeltaRuleArguments(NamedTuple):
    """The fields of a `DeltaRule`, and where its states are."""

    states: int  # this layer's part of the first state
    state_stride: int
    sizes: HeadSizes
    max_drafts: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    key_head_of: int
    convolution: int
    decay_rates: int
    decay_biases: int
    norm_weights: int
    epsilon: float

    @property
    def scratch_floats(self) -> int:
        return 2 * (self.sizes.whole + self.sizes.input)


@kernel
def _find_head(op: Record, state: int, head: int) -> Pointer:
    return floats(op.states) + state * op.state_stride + head * op.sizes.whole


@kernel
def run_head(
    op: Record, head: int, first: int, end: int, position: int, states: Ints, scratch: Pointer
) -> None:
    """Run one head over a request's rows `first` to `end`, which begin at `position`."""
    ring = scratch
    spare_matrix = scratch + op.sizes.ring
    convolved = spare_matrix + op.sizes.matrix
    outputs = convolved + op.sizes.input
    target = _find_head(op, states[first, TARGET_STATE], head)
    first_draft = states[first, FIRST_DRAFT]
    matrix = spare_matrix
    accepted = 0
    if position:
        source = _find_head(op, states[first, SOURCE_STATE], head)
        # A draft model's state may be stale, so clamp the count to stay inside the ring.
        accepted = max(min(position - as_int32(source)[0], position, op.max_drafts), 0)
        matrix = source + _LINE
        copy_vectors(matrix + op.sizes.matrix, ring, op.sizes.ring)
    else:
        fill_vectors(scratch, op.sizes.ring + op.sizes.matrix, 0.0)

    for row in range(first - accepted, end):
        now = position + row - first
        if row >= first:
            _read_input(op, head, row, _input_at(op, ring, now))
        _convolve(op, head, ring, now, convolved)
        updated = target + _LINE if now < first_draft else spare_matrix
        _update(op, _input_at(op, ring, now), convolved, matrix, updated, outputs)
        matrix = updated
        if row >= first:
            _write_output(op, head, row, outputs)
            if states[row, SNAPSHOT] != NO_BLOCK:
                snapshot = _find_head(op, states[row, SNAPSHOT], head)
                copy_vectors(matrix, snapshot + _LINE, op.sizes.matrix)
                _finish_state(op, snapshot, now + 1, ring)
    _finish_state(op, target, first_draft, ring)


@kernel
def _finish_state(op: Record, state: Pointer, tokens: int, ring: Pointer) -> None:
    """Write the header and the ring of a state whose matrix is already written."""
    as_int32(state)[0] = tokens
    copy_vectors(ring, state + _LINE + op.sizes.matrix, op.sizes.ring)


@kernel
def _input_at(op: Record, ring: Pointer, position: int) -> Pointer:
    """Find a position's input in the ring. Negative positions find zeros, not yet overwritten."""
    return ring + position % (op.taps + op.max_drafts) * op.sizes.input


@kernel
def _find_channels(op: Record, head: int, part: int) -> tuple[int, int, int]:
    """Return a part's first channel in the source, its offset in an input, and its size."""
    key_head = int(floats(op.key_head_of)[head])
    keys = op.key_heads * op.key_dim
    if part == _VALUE:
        return 2 * keys + head * op.value_dim, 2 * _padded(op.key_dim), op.value_dim
    return part * keys + key_head * op.key_dim, part * _padded(op.key_dim), op.key_dim


@kernel
def _all_channels(op: Record) -> int:
    return int(2 * op.key_heads * op.key_dim + op.value_heads * op.value_dim)


@kernel
def _read_input(op: Record, head: int, row: int, target: Pointer) -> None:
    """Copy a row's input into the ring. Padding stays zero, as does all computed from it."""
    source = source_row(op, row)
    for part in range(_PARTS):
        channel, place, size = _find_channels(op, head, part)
        copy_exactly(source + channel, target + place, size)
    scalars = source + _all_channels(op) + op.value_heads * op.value_dim
    decay = np.float64(scalars[op.value_heads + head] + floats(op.decay_biases)[head])
    softplus = decay if decay > 20 else math.log1p(math.exp(decay))
    stored = target + (op.sizes.input - _LINE)
    stored[0] = 1 / (1 + math.exp(-np.float64(scalars[head])))
    stored[1] = math.exp(floats(op.decay_rates)[head] * softplus)


@kernel
def _silu(x: Vector) -> Vector:
    return x / (splat(1) + exp(splat(0) - x))


@kernel
def _convolve(op: Record, head: int, ring: Pointer, position: int, convolved: Pointer) -> None:
    """Apply the causal convolution and SiLU, then L2-normalize the query and the key."""
    fill_vectors(convolved, op.sizes.input, 0.0)
    for tap in range(op.taps):
        earlier = _input_at(op, ring, position + tap + 1 - op.taps)
        for part in range(_PARTS):
            channel, place, size = _find_channels(op, head, part)
            weights = floats(op.convolution) + tap * _all_channels(op) + channel
            for index in range(place, place + size, LANES):
                weight = load(weights + (index - place))
                total = multiply_add(weight, load(earlier + index), load(convolved + index))
                store(convolved + index, total)
    for part in range(_PARTS):
        _, place, size = _find_channels(op, head, part)
        squares = splat(0)
        for index in range(place, place + size, LANES):
            values = _silu(load(convolved + index))
            store(convolved + index, values)
            squares = multiply_add(values, values, squares)
        if part != _VALUE:
            factor = size if part == _QUERY else 1  # the query is also divided by sqrt(key_dim)
            norm = math.sqrt((sum_lanes(squares) + 1e-6) * factor)
            scale_vectors(convolved + place, size, splat(1 / norm))


@kernel
def _update(
    op: Record,
    raw_input: Pointer,
    convolved: Pointer,
    matrix: Pointer,
    updated: Pointer,
    outputs: Pointer,
) -> None:
    """Apply one token to `matrix`, giving `updated`, and write query @ updated to `outputs`.

    The first pass computes both key @ matrix and query @ matrix, and the output follows from those.
    So the second pass, which writes the new matrix, has no sums to wait for.
    """
    dim = op.key_dim
    scalars = raw_input + (op.sizes.input - _LINE)
    query = convolved
    key = convolved + _padded(dim)
    value = convolved + 2 * _padded(dim)
    strength = splat(scalars[0])
    kept = splat(scalars[1])
    products = splat(0)
    for index in range(0, dim, LANES):
        products = multiply_add(load(query + index), load(key + index), products)
    overlap = splat(sum_lanes(products))
    for column in range(0, op.value_dim, TILE_WIDTH):
        old = matrix + column * dim
        new = updated + column * dim
        recalled_low = recalled_high = output_low = output_high = splat(0)
        for index in range(dim):
            low = load(old + index * TILE_WIDTH)
            high = load(old + index * TILE_WIDTH + LANES)
            recalled_low = multiply_add(splat(key[index]), low, recalled_low)
            recalled_high = multiply_add(splat(key[index]), high, recalled_high)
            output_low = multiply_add(splat(query[index]), low, output_low)
            output_high = multiply_add(splat(query[index]), high, output_high)
        change_low = strength * (load(value + column) - kept * recalled_low)
        change_high = strength * (load(value + column + LANES) - kept * recalled_high)
        store(outputs + column, multiply_add(overlap, change_low, kept * output_low))
        store(outputs + column + LANES, multiply_add(overlap, change_high, kept * output_high))
        for index in range(dim):
            place = index * TILE_WIDTH
            factor = splat(key[index])
            store(new + place, multiply_add(factor, change_low, kept * load(old + place)))
            place += LANES
            store(new + place, multiply_add(factor, change_high, kept * load(old + place)))


@kernel
def _write_output(op: Record, head: int, row: int, outputs: Pointer) -> None:
    """Normalize and gate a head's output, and copy it to the target."""
    dim = op.value_dim
    gates = source_row(op, row) + _all_channels(op) + head * dim
    scale = splat(inverse_rms(outputs, dim, op.epsilon))
    for index in range(0, dim, LANES):
        normed = load(outputs + index) * scale * load(floats(op.norm_weights) + index)
        store(outputs + index, normed * _silu(load(gates + index)))
    copy_exactly(outputs, target_row(op, row) + head * dim, dim)
