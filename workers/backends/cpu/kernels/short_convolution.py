"""The gated short convolution, which `interface.Convolution` defines.

A step's source state is never its target, so the rows can be computed in any order.
"""

from typing import NamedTuple

from camshaft.protocol.cache_groups import NO_BLOCK
from camshaft.workers.backends.batch import SNAPSHOT, SOURCE_STATE, TARGET_STATE
from camshaft.workers.backends.cpu.codegen.host import LANES, padded
from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, Vector, kernel
from camshaft.workers.backends.cpu.codegen.simd import floats, load, multiply_add, splat, store
from camshaft.workers.backends.cpu.kernels.operation import StepArrays, source_row, target_row

_padded = kernel(padded)


class ConvolutionArguments(NamedTuple):
    states: int  # this layer's part of the first state
    state_stride: int
    ring_length: int
    taps: int
    weights: int


@kernel
def convolve_row(op: Record, step: StepArrays, row: int) -> None:
    """Write a row's output, and the states that end with this row."""
    channels = op.target_width
    for column in range(0, channels, LANES):
        total = splat(0)
        for tap in range(op.taps):
            weights = load(floats(op.weights) + tap * channels + column)
            total = multiply_add(weights, _input(op, step, row, op.taps - 1 - tap, column), total)
        store(target_row(op, row) + column, total * load(source_row(op, row) + channels + column))
    if row + 1 == op.rows or step.slots[row + 1] != step.slots[row]:
        _save(op, step, row, step.states[row, TARGET_STATE])
    if step.states[row, SNAPSHOT] != NO_BLOCK:
        _save(op, step, row, step.states[row, SNAPSHOT])


@kernel
def _input(op: Record, step: StepArrays, row: int, back: int, column: int) -> Vector:
    """Return B * x of the token that came `back` before a row's."""
    position = step.positions[row] - back
    if position < 0:
        return splat(0)
    if row >= back and step.slots[row - back] == step.slots[row]:
        source = source_row(op, row - back) + column
        return load(source) * load(source + 2 * op.target_width)
    return load(_in_ring(op, step.states[row, SOURCE_STATE], position) + column)


@kernel
def _in_ring(op: Record, state: int, position: int) -> Pointer:
    start = floats(op.states) + state * op.state_stride
    return start + position % op.ring_length * _padded(op.target_width)


@kernel
def _save(op: Record, step: StepArrays, row: int, state: int) -> None:
    for back in range(op.ring_length):
        target = _in_ring(op, state, step.positions[row] - back)
        for column in range(0, op.target_width, LANES):
            store(target + column, _input(op, step, row, back, column))
