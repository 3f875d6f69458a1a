"""The small operations that treat each row alone."""

import math

import numpy as np

from camshaft.workers.backends.cpu.host import LANES
from camshaft.workers.backends.cpu.simd import (
    Pointer,
    Record,
    floats,
    kernel,
    load,
    multiply_add,
    splat,
    store,
    sum_lanes,
)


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
