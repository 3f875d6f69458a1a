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
from camshaft.workers.backends.cpu.codegen.simd import (
    Pointer,
    Record,
    Vector,
    as_int32,
    exp,
    floats,
    kernel,
    load,
    multiply_add,
    splat,
    store,
    sum_lanes,
)
from camshaft.workers.backends.cpu.kernels.rowwise import inverse_rms

_LINE = 16  # floats in a cache line. The header takes one, and so do an input's two scalars
_PARTS = 3  # an input's vectors
_QUERY, _KEY, _VALUE = range(_PARTS)
_padded = kernel(padded)


class DeltaRuleArguments(NamedTuple):
    """The fields of a `DeltaRule`, and where its states are."""

    states: int  # this layer's part of the first state
    state_stride: int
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
        return 2 * head_floats(self.key_dim, self.value_dim, self.taps + self.max_drafts + 1)


def head_floats(key_dim: int, value_dim: int, ring_length: int) -> int:
    """Return the floats in one head's part of a state."""
    input_floats = 2 * padded(key_dim) + padded(value_dim) + _LINE
    return _LINE + key_dim * padded(value_dim) + ring_length * input_floats


@kernel
def _sizes(op: Record) -> tuple[int, int, int]:
    """Return the floats in the matrix, in one input, and in the ring."""
    input_floats = 2 * _padded(op.key_dim) + _padded(op.value_dim) + _LINE
    ring_floats = (op.taps + op.max_drafts) * input_floats
    return op.key_dim * _padded(op.value_dim), input_floats, ring_floats


@kernel
def _find_head(op: Record, state: int, head: int) -> Pointer:
    matrix_floats, _, ring_floats = _sizes(op)
    head_stride = _LINE + matrix_floats + ring_floats
    return floats(op.states) + state * op.state_stride + head * head_stride


@kernel
def run_head(
    op: Record, head: int, first: int, end: int, position: int, states: Ints, scratch: Pointer
) -> None:
    """Run one head over a request's rows `first` to `end`, which begin at `position`."""
    matrix_floats, input_floats, ring_floats = _sizes(op)
    ring = scratch
    spare_matrix = scratch + ring_floats
    convolved = spare_matrix + matrix_floats
    outputs = spare_matrix + matrix_floats + input_floats
    target = _find_head(op, states[first, TARGET_STATE], head)
    first_draft = states[first, FIRST_DRAFT]
    matrix = spare_matrix
    accepted = 0
    if position:
        source = _find_head(op, states[first, SOURCE_STATE], head)
        # A draft model's state may be stale, so clamp the count to stay inside the ring.
        accepted = max(min(position - as_int32(source)[0], position, op.max_drafts), 0)
        matrix = source + _LINE
        _copy(matrix + matrix_floats, ring, ring_floats)
    else:
        for place in range(0, ring_floats + matrix_floats, LANES):
            store(scratch + place, splat(0))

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
                _copy(matrix, snapshot + _LINE, matrix_floats)
                _finish_state(op, snapshot, now + 1, ring)
    _finish_state(op, target, first_draft, ring)


@kernel
def _finish_state(op: Record, state: Pointer, tokens: int, ring: Pointer) -> None:
    """Write the header and the ring of a state whose matrix is already written."""
    matrix_floats, _, ring_floats = _sizes(op)
    as_int32(state)[0] = tokens
    _copy(ring, state + _LINE + matrix_floats, ring_floats)


@kernel
def _copy(source: Pointer, target: Pointer, count: int) -> None:
    for place in range(0, count, LANES):
        store(target + place, load(source + place))


@kernel
def _input_at(op: Record, ring: Pointer, position: int) -> Pointer:
    """Find a position's input in the ring. Negative positions find zeros, not yet overwritten."""
    return ring + position % (op.taps + op.max_drafts) * _sizes(op)[1]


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
    source = floats(op.source) + row * op.source_stride
    for part in range(_PARTS):
        channel, place, size = _find_channels(op, head, part)
        whole_vectors = size - size % LANES
        _copy(source + channel, target + place, whole_vectors)
        for index in range(whole_vectors, size):
            target[place + index] = source[channel + index]
    scalars = source + _all_channels(op) + op.value_heads * op.value_dim
    decay = np.float64(scalars[op.value_heads + head] + floats(op.decay_biases)[head])
    softplus = decay if decay > 20 else math.log1p(math.exp(decay))
    stored = target + (_sizes(op)[1] - _LINE)
    stored[0] = 1 / (1 + math.exp(-np.float64(scalars[head])))
    stored[1] = math.exp(floats(op.decay_rates)[head] * softplus)


@kernel
def _silu(x: Vector) -> Vector:
    return x / (splat(1) + exp(splat(0) - x))


@kernel
def _convolve(op: Record, head: int, ring: Pointer, position: int, convolved: Pointer) -> None:
    """Apply the causal convolution and SiLU, then L2-normalize the query and the key."""
    for place in range(0, _sizes(op)[1], LANES):
        store(convolved + place, splat(0))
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
            _divide_by_root(convolved + place, size, (sum_lanes(squares) + 1e-6) * factor)


@kernel
def _divide_by_root(values: Pointer, size: int, square: float) -> None:
    factor = splat(1 / math.sqrt(square))
    for index in range(0, size, LANES):
        store(values + index, load(values + index) * factor)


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
    scalars = raw_input + (_sizes(op)[1] - _LINE)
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
    gates = floats(op.source) + row * op.source_stride + _all_channels(op) + head * dim
    scale = splat(inverse_rms(outputs, dim, op.epsilon))
    for index in range(0, dim, LANES):
        normed = load(outputs + index) * scale * load(floats(op.norm_weights) + index)
        store(outputs + index, normed * _silu(load(gates + index)))
    target = floats(op.target) + row * op.target_stride + head * dim
    whole_vectors = dim - dim % LANES
    _copy(outputs, target, whole_vectors)
    for index in range(whole_vectors, dim):  # the next columns are another task's
        target[index] = outputs[index]
