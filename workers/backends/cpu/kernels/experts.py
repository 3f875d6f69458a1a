"""What surrounds the experts' matrices: routing, grouping rows by expert, and the weighted sum.

Each token's row is copied once for each expert that it has chosen, to a *place* among that expert's
rows. The linear kernels then treat every expert as a matrix with rows of its own, so the weights of
the others are never read. A row's products don't depend on its neighbours, and its experts are
summed from the likeliest down, so its bits don't depend on the batch.

A row of `routes` holds its experts, then their places, then their weights. `expert_groups` holds
(expert, first place, rows) for the experts in use, and then entries with no rows.
"""

import math

import numpy as np

from camshaft.workers.backends.cpu.codegen.host import LANES
from camshaft.workers.backends.cpu.codegen.simd import (
    Pointer,
    Record,
    as_int32,
    floats,
    kernel,
    load,
    multiply_add,
    splat,
    store,
)

ROUTE_WORDS = GROUP_WORDS = 3


@kernel
def _route_of(op: Record, row: int) -> tuple[Pointer, Pointer, Pointer]:
    route = floats(op.routes) + row * op.routes_stride
    return as_int32(route), as_int32(route + op.chosen), route + 2 * op.chosen


@kernel
def route_row(op: Record, row: int) -> None:
    """An insertion sort that keeps the best. Even NaN logits give valid and different experts."""
    logits, (experts, _, weights) = floats(op.source) + row * op.source_stride, _route_of(op, row)
    for expert in range(op.source_width):
        rank = min(expert, op.chosen)
        while rank > 0 and logits[expert] > logits[experts[rank - 1]]:
            if rank < op.chosen:
                experts[rank] = experts[rank - 1]
            rank -= 1
        if rank < op.chosen:
            experts[rank] = expert
    peak, total = logits[experts[0]], np.float32(0)
    for index in range(op.chosen if op.normalizes else op.source_width):
        total += math.exp(logits[experts[index] if op.normalizes else index] - peak)
    for rank in range(op.chosen):
        weight = math.exp(logits[experts[rank]] - peak) / total
        weights[rank] = weight * floats(op.weights)[experts[rank]]


@kernel
def group_rows(op: Record, scratch: Pointer) -> None:
    """A counting sort of all rows' choices."""
    counts, groups = as_int32(scratch), as_int32(floats(op.expert_groups))
    for expert in range(op.experts):
        counts[expert] = groups[GROUP_WORDS * expert + 2] = 0
    for row in range(op.rows):
        for rank in range(op.chosen):
            counts[_route_of(op, row)[0][rank]] += 1
    entry = place = 0
    for expert in range(op.experts):
        rows = counts[expert]
        if rows:
            groups[entry], groups[entry + 1], groups[entry + 2] = expert, place, rows
            counts[expert] = place  # from here on, its next free place
            entry, place = entry + GROUP_WORDS, place + rows
    for row in range(op.rows):
        experts, places, _ = _route_of(op, row)
        for rank in range(op.chosen):
            places[rank] = counts[experts[rank]]
            counts[experts[rank]] += 1


@kernel
def find_group(op: Record, index: int) -> tuple[int, int, int]:
    entry = as_int32(floats(op.expert_groups) + GROUP_WORDS * index)
    return np.int64(entry[0]), np.int64(entry[1]), np.int64(entry[2])  # type: ignore[return-value]


@kernel
def scatter_row(op: Record, row: int) -> None:
    source, places = floats(op.source) + row * op.source_stride, _route_of(op, row)[1]
    for rank in range(op.chosen):
        target = floats(op.target) + places[rank] * op.target_stride
        for column in range(0, op.source_width, LANES):
            store(target + column, load(source + column))


@kernel
def combine_row(op: Record, row: int) -> None:
    target, (_, places, weights) = floats(op.target) + row * op.target_stride, _route_of(op, row)
    for column in range(0, op.target_width, LANES):
        total = splat(0)
        for rank in range(op.chosen):
            result = load(floats(op.source) + places[rank] * op.source_stride + column)
            total = multiply_add(splat(weights[rank]), result, total)
        store(target + column, total)
