"""The steps around a mixture's expert matrices: routing, sorting rows by expert, and summing.

Each token's row is copied once for each expert that it chose, to a *place* among that expert's
rows. The linear kernels then treat every expert as a matrix with its own range of rows, so the
weights of unused experts are never read. A row's products don't depend on its neighbours, and its
experts are summed from the likeliest down, so its bits don't depend on the batch.
"""

import math
from typing import NamedTuple

import numpy as np

from camshaft.workers.backends.cpu.codegen.host import LANES
from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, kernel
from camshaft.workers.backends.cpu.codegen.simd import (
    as_int32,
    floats,
    load,
    multiply_add,
    splat,
    store,
)
from camshaft.workers.backends.cpu.kernels.operation import source_row, target_row
from camshaft.workers.backends.cpu.kernels.rowwise import copy_vectors

ROUTE_WORDS = 3  # for each of a token's choices: the expert, the place and the weight
RANGE_WORDS = 3  # for each expert in use: its number, its first place and its count of rows


class Routing(NamedTuple):
    """Where a layer's routing decisions are kept. All is zero for a dense layer."""

    experts: int = 0
    top_k: int = 0  # the experts that each token chooses
    routes: int = 0  # a row for each token: `top_k` experts, then their places, then their weights
    routes_stride: int = 0
    ranges: int = 0  # the ranges of the experts in use, followed by empty ones


class RouteArguments(NamedTuple):
    routing: Routing
    renormalize: bool  # take the softmax over the chosen experts, not over all
    expert_scales: int  # a factor for each expert's weight


class ExpertArguments(NamedTuple):
    """The arguments of SORT_BY_EXPERT, SCATTER and COMBINE."""

    routing: Routing

    @property
    def scratch_floats(self) -> int:
        return self.routing.experts


@kernel
def _find_route(routing: Record, row: int) -> tuple[Pointer, Pointer, Pointer]:
    """Return pointers to a token's experts, places and weights."""
    route = floats(routing.routes) + row * routing.routes_stride
    return as_int32(route), as_int32(route + routing.top_k), route + 2 * routing.top_k


@kernel
def route_row(op: Record, row: int) -> None:
    """Choose and weigh a token's experts. Even NaN logits give valid, distinct experts."""
    logits = source_row(op, row)
    experts, _, weights = _find_route(op.routing, row)
    top_k = op.routing.top_k
    for expert in range(op.source_width):  # an insertion sort that keeps the best `top_k`
        k = min(expert, top_k)
        while k > 0 and logits[expert] > logits[experts[k - 1]]:
            if k < top_k:
                experts[k] = experts[k - 1]
            k -= 1
        if k < top_k:
            experts[k] = expert
    peak = logits[experts[0]]
    total = np.float32(0)
    for index in range(top_k if op.renormalize else op.source_width):
        total += math.exp(logits[experts[index] if op.renormalize else index] - peak)
    for k in range(top_k):
        weight = math.exp(logits[experts[k]] - peak) / total
        weights[k] = weight * floats(op.expert_scales)[experts[k]]


@kernel
def sort_rows(op: Record, scratch: Pointer) -> None:
    """Give every choice a place and every expert a range of places, by a counting sort."""
    routing = op.routing
    counts = as_int32(scratch)
    ranges = as_int32(floats(routing.ranges))
    for expert in range(routing.experts):
        counts[expert] = ranges[RANGE_WORDS * expert + 2] = 0
    for row in range(op.rows):
        experts, _, _ = _find_route(routing, row)
        for k in range(routing.top_k):
            counts[experts[k]] += 1
    word = place = 0
    for expert in range(routing.experts):
        rows = counts[expert]
        if rows:
            ranges[word] = expert
            ranges[word + 1] = place
            ranges[word + 2] = rows
            counts[expert] = place  # from here on, the expert's next free place
            word += RANGE_WORDS
            place += rows
    for row in range(op.rows):
        experts, places, _ = _find_route(routing, row)
        for k in range(routing.top_k):
            places[k] = counts[experts[k]]
            counts[experts[k]] += 1


@kernel
def find_range(routing: Record, index: int) -> tuple[int, int, int]:
    """Return the number, first place and count of rows of the `index`th expert in use."""
    words = as_int32(floats(routing.ranges) + RANGE_WORDS * index)
    return np.int64(words[0]), np.int64(words[1]), np.int64(words[2])  # type: ignore[return-value]


@kernel
def scatter_row(op: Record, row: int) -> None:
    """Copy a token's row to each of its places."""
    _, places, _ = _find_route(op.routing, row)
    for k in range(op.routing.top_k):
        copy_vectors(source_row(op, row), target_row(op, places[k]), op.source_width)


@kernel
def combine_row(op: Record, row: int) -> None:
    """Write the weighted sum of a token's experts' results."""
    target = target_row(op, row)
    _, places, weights = _find_route(op.routing, row)
    for column in range(0, op.target_width, LANES):
        total = splat(0)
        for k in range(op.routing.top_k):
            result = load(source_row(op, places[k]) + column)
            total = multiply_add(splat(weights[k]), result, total)
        store(target + column, total)
