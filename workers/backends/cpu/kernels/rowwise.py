"""Small kernels that work on one row at a time: norms, rounding, elementwise steps, pooling."""

import math
from typing import NamedTuple

import numpy as np

from camshaft.workers.backends.batch import NOT_GIVEN
from camshaft.workers.backends.cpu.codegen.activation_functions import at_most
from camshaft.workers.backends.cpu.codegen.host import LANES
from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, Vector, kernel
from camshaft.workers.backends.cpu.codegen.simd import (
    as_int32,
    exp,
    floats,
    load,
    max_lane,
    maximum,
    multiply_add,
    splat,
    store,
    store_bfloat16,
    store_int16,
    sum_lanes,
)
from camshaft.workers.backends.cpu.kernels.operation import (
    MULTIPLY_BY_SIGMOID,
    POOL_MAX,
    StepArrays,
    source_row,
    target_row,
)

LARGEST_INT16 = 32767
# A dot product is at most the product of the two L2 norms, and the square of this fits an int32.
_LARGEST_NORM = 46000


@kernel
def copy_vectors(source: Pointer, target: Pointer, count: int) -> None:
    """Copy `count` floats, rounded up to whole vectors as in the next two functions."""
    for index in range(0, count, LANES):
        store(target + index, load(source + index))


@kernel
def fill_vectors(target: Pointer, count: int, value: float) -> None:
    for index in range(0, count, LANES):
        store(target + index, splat(value))


@kernel
def scale_vectors(values: Pointer, count: int, factor: Vector) -> None:
    for index in range(0, count, LANES):
        store(values + index, load(values + index) * factor)


@kernel
def copy_exactly(source: Pointer, target: Pointer, count: int) -> None:
    """Copy `count` floats and no more, for when the target's next ones must be kept."""
    whole_vectors = count - count % LANES  # heads are too short for LLVM's own vectorized loops
    copy_vectors(source, target, whole_vectors)
    for index in range(whole_vectors, count):
        target[index] = source[index]


@kernel
def inverse_rms(values: Pointer, width: int, epsilon: float) -> float:
    # Four sums take turns, so that none waits for its last addition.
    first = second = third = fourth = splat(0)
    whole_vectors = width - width % LANES
    for column in range(0, whole_vectors, LANES):
        vector = load(values + column)
        first, second, third, fourth = second, third, fourth, multiply_add(vector, vector, first)
    total = sum_lanes((first + second) + (third + fourth))
    for column in range(whole_vectors, width):  # the padding may hold anything
        total += values[column] * values[column]
    return 1 / math.sqrt(total / width + epsilon)


@kernel
def _sum(values: Pointer, width: int) -> float:
    sums = splat(0)
    whole_vectors = width - width % LANES
    for column in range(0, whole_vectors, LANES):
        sums = sums + load(values + column)
    total: float = sum_lanes(sums)
    for column in range(whole_vectors, width):
        total += values[column]
    return total


class NormArguments(NamedTuple):
    weights: int
    bias: int  # a layer norm has one, and an RMS norm has 0
    epsilon: float


@kernel
def normalize_row(op: Record, row: int) -> None:
    source = source_row(op, row)
    target = target_row(op, row)
    width = op.source_width
    if op.bias:  # a layer norm
        mean = splat(_sum(source, width) / width)
        for column in range(0, width, LANES):
            store(target + column, load(source + column) - mean)
        source = target
    scale = splat(inverse_rms(source, width, op.epsilon))
    weights = floats(op.weights)
    bias = op.bias
    for column in range(0, width, LANES):
        result = load(source + column) * scale * load(weights + column)
        store(target + column, result + load(floats(bias) + column) if bias else result)


@kernel
def round_to_int16(source: Pointer, width: int, target: Pointer) -> float:
    """Round a row so that its dot product with another such row fits an int32."""
    return round_within(source, width, target, LARGEST_INT16, _LARGEST_NORM)


@kernel
def round_within(
    source: Pointer, width: int, target: Pointer, largest: int, largest_norm: int
) -> float:
    """Round a row to int16 and return its scale. It must be zero-padded to whole vectors."""
    scale = _find_scale(source, width, largest, largest_norm)
    _round_by(scale, source, width, target)
    return scale  # type: ignore[return-value]


@kernel
def round_by_power_of_two(source: Pointer, width: int, target: Pointer, largest: int) -> float:
    """Round like `round_to_int16`, with a scale that leaves the numbers' significant bits alone."""
    least = np.float64(_find_scale(source, width, largest, _LARGEST_NORM))
    scale = np.float32(np.exp2(np.ceil(np.log2(least))))
    _round_by(scale, source, width, target)
    return scale  # type: ignore[return-value]


@kernel
def _find_scale(source: Pointer, width: int, largest: int, largest_norm: int) -> np.float32:
    peaks = splat(1e-30)
    squares = splat(0)
    for column in range(0, width, LANES):
        values = load(source + column)
        peaks = maximum(peaks, maximum(splat(0) - values, values))
    peak = max_lane(peaks)
    for column in range(0, width, LANES):
        values = load(source + column) * splat(1 / peak)  # or the squares could overflow
        squares = multiply_add(values, values, squares)
    # The scale must keep both the peak and the norm in range. A NaN gets into it, and from there
    # into every output.
    for_norm = math.sqrt(sum_lanes(squares)) / largest_norm
    for_peak = 1 / largest
    return np.float32(peak * (for_peak if for_norm < for_peak else for_norm))


@kernel
def _round_by(scale: np.float32, source: Pointer, width: int, target: Pointer) -> None:
    for column in range(0, width, LANES):
        store_int16(target + column // 2, load(source + column) * splat(1 / scale))


@kernel
def round_row_to_int16(op: Record, row: int) -> None:
    """Round a row of activations to int16, with its scale in the target's last word."""
    source = source_row(op, row)
    target = target_row(op, row)
    width = op.source_width
    for column in range(width, width + -width % LANES):
        source[column] = 0
    target[op.target_width - 1] = round_to_int16(source, width, target + op.matrix.amx.split_words)


@kernel
def round_row_to_bfloat16(op: Record, row: int) -> None:
    source = source_row(op, row)
    target = target_row(op, row)
    width = op.source_width
    source[width] = 0  # an odd width leaves half of the last pair empty
    for column in range(0, width, LANES):
        store_bfloat16(target + column // 2, load(source + column))


class ScaleArguments(NamedTuple):
    """The arguments of ADD and SCALE."""

    scale: float


@kernel
def add_row(op: Record, row: int) -> None:
    """Add the scaled source to the target."""
    source = source_row(op, row)
    target = target_row(op, row)
    scale = splat(op.scale)
    for column in range(0, op.source_width, LANES):
        store(target + column, load(target + column) + scale * load(source + column))


@kernel
def scale_row(op: Record, row: int) -> None:
    scale_vectors(target_row(op, row), op.target_width, splat(op.scale))


@kernel
def multiply_row(op: Record, row: int) -> None:
    """Multiply the target by the source or its sigmoid. A source of one column is broadcast."""
    source = source_row(op, row)
    target = target_row(op, row)
    for column in range(0, op.target_width, LANES):
        factors = splat(source[0]) if op.source_width == 1 else load(source + column)
        if op.kind == MULTIPLY_BY_SIGMOID:
            factors = splat(1) / (splat(1) + exp(splat(0) - factors))
        store(target + column, load(target + column) * factors)


@kernel
def copy_row(op: Record, row: int, from_row: int) -> None:
    copy_vectors(source_row(op, from_row), target_row(op, row), op.target_width)


class OverlayArguments(NamedTuple):
    first_column: int
    adds: bool


@kernel
def overlay_row(op: Record, step: StepArrays, row: int) -> None:
    index = as_int32(floats(step.given_rows))[row] if step.given_rows else NOT_GIVEN
    if index == NOT_GIVEN:
        return
    source = floats(step.given) + (index * step.given_stride + op.first_column)
    target = target_row(op, row)
    if op.adds:
        for column in range(op.target_width):
            target[column] += source[column]
    else:
        copy_exactly(source, target, op.target_width)


class ClampArguments(NamedTuple):
    lows: int
    highs: int


@kernel
def clamp_row(op: Record, row: int) -> None:
    target = target_row(op, row)
    zero = splat(0)
    for column in range(0, op.target_width, LANES):
        values = at_most(load(target + column), load(floats(op.highs) + column))
        store(target + column, zero - at_most(zero - values, zero - load(floats(op.lows) + column)))


class PoolArguments(NamedTuple):
    count_power: float  # the result is divided by the count of rows to this power


@kernel
def pool_rows(op: Record, row: int, last: int, count: int) -> None:
    """Reduce the `count` source rows that end with row `last` to one target row."""
    first = source_row(op, last + 1 - count)
    target = target_row(op, row)
    divisor = splat(count**op.count_power)
    for column in range(0, op.target_width, LANES):
        pooled = load(first + column)
        for later in range(1, count):
            values = load(first + later * op.source_stride + column)
            pooled = maximum(pooled, values) if op.kind == POOL_MAX else pooled + values
        store(target + column, pooled / divisor)


class AngleArguments(NamedTuple):
    frequencies: int
    scale: float
    axes: int


@kernel
def write_angles(op: Record, step: StepArrays, row: int) -> None:
    """Write a position's scaled rotary cosines, and then its sines."""
    half = op.target_width // 2
    target = target_row(op, row)
    position = step.positions[row]
    for index in range(half):
        if op.axes and step.coordinates:
            position = as_int32(floats(step.coordinates))[3 * row + int(floats(op.axes)[index])]
        angle = np.float64(np.float32(position) * floats(op.frequencies)[index])
        target[index] = op.scale * math.cos(angle)
        target[half + index] = op.scale * math.sin(angle)
