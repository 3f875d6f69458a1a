"""Lays a batch out as the arrays that the model's kernels read.

For a CUDA graph each array is padded to the length that any step of its size could need. All that
differs between two steps is in these arrays or in the device's tables, so one graph serves any mix
of prompts, decodes and drafts.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from camshaft.protocol.cache_groups import NO_BLOCK
from camshaft.workers.backends.batch import Batch
from camshaft.workers.backends.cuda.attention_plan import AttentionPlanner
from camshaft.workers.backends.cuda.tables import DeviceTables
from camshaft.workers.backends.cuda.transfers import Arrays

NOTHING = -1  # pads a list of rows, requests or items


def lay_out(
    batch: Batch, tables: DeviceTables, planners: Sequence[AttentionPlanner], graph_rows: int = 0
) -> Arrays:
    """Padding rows write to a spare slot and block. Attention, states and experts skip them."""
    host = tables.host
    real_rows = len(batch.slots)
    starts = np.array(batch.request_starts)
    rows = graph_rows or real_rows
    requests = min(graph_rows, len(host.tokens)) or len(starts) - 1
    arrays = {
        "real_rows": np.array([real_rows], np.int32),
        "tokens": _pad(host.tokens[batch.slots, batch.positions], rows, 0),
        "slots": _pad(batch.slots, rows, tables.spare_slot),
        "positions": _pad(batch.positions, rows, 0),
        "horizons": _pad(batch.horizons, rows, 0),
        "segments": _pad(batch.segments, rows, 0),
        "output_rows": _pad(batch.output_rows, graph_rows, 0),
        "request_starts": _pad(starts, requests + 1, real_rows),
    }
    coordinates = batch.positions.repeat(3) if batch.coordinates is None else batch.coordinates
    arrays["coordinates"] = _pad(coordinates.ravel(), 3 * rows, 0)
    if batch.given_rows is not None:
        arrays["given_rows"] = batch.given_rows
    if batch.adapters is not None:
        addresses = [each.table.data_ptr() if each else 0 for each in batch.adapters]
        by_row = np.array(addresses, np.int64).repeat(np.diff(starts))
        arrays["adapters"] = _pad(by_row, rows, 0, np.int64)
        arrays["output_adapters"] = _pad(by_row[batch.output_rows], graph_rows, 0, np.int64)
    for group in range(host.groups):
        places = host.kv_places(batch.slots, batch.positions, group)
        arrays[f"kv_places {group}"] = _pad(places, rows, tables.spare_place)
    if tables.has_states:
        arrays["requests"] = _pad(np.arange(len(starts) - 1).repeat(np.diff(starts)), rows, NOTHING)
        arrays["states"] = _pad(batch.states.ravel(), 4 * rows, NO_BLOCK)
    for index, planner in enumerate(planners):
        sizes = planner.sizes(rows, requests) if graph_rows else {}
        for name, array in planner.plan(batch).items():
            # No list is empty, so that every step launches the same kernels.
            arrays[f"{name} {index}"] = _pad(array, sizes.get(name, 1), NOTHING)
    return arrays


def _pad(array: NDArray[Any], length: int, filler: int, dtype: type = np.int32) -> NDArray[Any]:
    padded: NDArray[Any] = np.full(max(length, len(array)), filler, dtype)
    padded[: len(array)] = array
    return padded
