"""The small operations that treat each row alone."""

import math

import numpy as np

from camshaft.workers.backends.cpu.host import LANES
from camshaft.workers.backends.cpu.simd import (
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
def normalize_row(op: Record, row: int) -> None:
    source = floats(op.source) + row * op.source_stride
    target = floats(op.target) + row * op.target_stride
    squares = splat(0)
    whole_vectors = op.source_width - op.source_width % LANES
    for column in range(0, whole_vectors, LANES):
        values = load(source + column)
        squares = multiply_add(values, values, squares)
    total = sum_lanes(squares)
    for column in range(whole_vectors, op.source_width):  # padding may hold anything
        total += source[column] * source[column]
    scale = splat(1 / math.sqrt(total / op.source_width + op.epsilon))
    weights = floats(op.weights)
    for column in range(0, op.source_width, LANES):
        store(target + column, load(source + column) * scale * load(weights + column))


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
