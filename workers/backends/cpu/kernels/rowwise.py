"""The small operations that treat each row alone."""

import math

import numpy as np

from camshaft.workers.backends.cpu.codegen.host import LANES
from camshaft.workers.backends.cpu.codegen.simd import (
    Pointer,
    Record,
    floats,
    kernel,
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

_LARGEST_INT16 = 32767
_LARGEST_TOTAL = 16e6  # times a weight of 127, with room for rounding, it fits an int32 sum


@kernel
def inverse_rms(values: Pointer, width: int, epsilon: float) -> float:
    squares, whole_vectors = splat(0), width - width % LANES
    for column in range(0, whole_vectors, LANES):
        vector = load(values + column)
        squares = multiply_add(vector, vector, squares)
    total = sum_lanes(squares)
    for column in range(whole_vectors, width):  # what follows may hold anything
        total += values[column] * values[column]
    return 1 / math.sqrt(total / width + epsilon)


@kernel
def normalize_row(op: Record, row: int) -> None:
    source = floats(op.source) + row * op.source_stride
    target, width = floats(op.target) + row * op.target_stride, op.source_width
    if op.bias:  # a layer norm
        total = 0.0
        for column in range(width):
            total += source[column]
        for column in range(0, width, LANES):
            store(target + column, load(source + column) - splat(total / width))
        source = target
    scale, weights = splat(inverse_rms(source, width, op.epsilon)), floats(op.weights)
    for column in range(0, width, LANES):
        result = load(source + column) * scale * load(weights + column)
        store(target + column, result + load(floats(op.bias) + column) if op.bias else result)


@kernel
def quantize_row(op: Record, row: int) -> None:
    """Quantize activations to int16, for int8 weights. The row's last word gets their scale."""
    source = floats(op.source) + row * op.source_stride
    target, width = floats(op.target) + row * op.target_stride, op.source_width
    for column in range(width, width + -width % LANES):
        source[column] = 0
    peaks, totals = splat(1e-30), splat(0)
    for column in range(0, width, LANES):
        values = load(source + column)
        sizes = maximum(splat(0) - values, values)
        peaks, totals = maximum(peaks, sizes), totals + sizes
    scale = sum_lanes(totals) / _LARGEST_TOTAL  # a NaN stays, and reaches every output
    if max_lane(peaks) / _LARGEST_INT16 > scale:
        scale = max_lane(peaks) / _LARGEST_INT16
    for column in range(0, width, LANES):
        store_int16(target + column // 2, load(source + column) * splat(1 / scale))
    target[op.target_width - 1] = scale


@kernel
def round_row(op: Record, row: int) -> None:
    """To bfloat16, for weights in bfloat16 pairs."""
    source = floats(op.source) + row * op.source_stride
    target, width = floats(op.target) + row * op.target_stride, op.source_width
    source[width] = 0  # the partner of an odd last input
    for column in range(0, width, LANES):
        store_bfloat16(target + column // 2, load(source + column))


@kernel
def add_row(op: Record, row: int) -> None:
    source = floats(op.source) + row * op.source_stride
    target = floats(op.target) + row * op.target_stride
    for column in range(0, op.source_width, LANES):
        store(target + column, load(target + column) + load(source + column))


@kernel
def copy_row(op: Record, row: int, source_row: int) -> None:
    source = floats(op.source) + source_row * op.source_stride
    target = floats(op.target) + row * op.target_stride
    for column in range(0, op.source_width, LANES):
        store(target + column, load(source + column))


@kernel
def write_angles(op: Record, row: int, position: int) -> None:
    half, target = op.target_width // 2, floats(op.target) + row * op.target_stride
    for index in range(half):
        angle = np.float64(np.float32(position) * floats(op.weights)[index])
        target[index], target[half + index] = math.cos(angle), math.sin(angle)
