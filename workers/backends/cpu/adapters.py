"""Packs a LoRA adapter for `kernels/low_rank.py`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from camshaft.workers.backends.cpu.codegen.host import LANES, TILE_WIDTH
from camshaft.workers.backends.cpu.kernels.low_rank import ENTRY, RANKS_AT_ONCE
from camshaft.workers.backends.interface import Adaptable
from camshaft.workers.backends.low_rank import Factors, to_bands
from camshaft.workers.memory import lazy_zeros

_ALIGNMENT = 64


class PackedAdapter(NamedTuple):
    entries: NDArray[Any]
    memory: NDArray[np.uint8]  # what they point into. It is one mapping, so dropping it frees all


def pack_adapter(
    adaptables: list[Adaptable], factors: Iterable[list[Factors]], is_exact: bool
) -> PackedAdapter:
    """Weights are rounded to bfloat16 unless `is_exact`, which halves the time to read them."""
    entries = np.zeros(len(adaptables), ENTRY)
    arrays = []  # each with its entry's index and field
    for index, (target, parts) in enumerate(zip(adaptables, factors, strict=True)):
        if not parts:
            continue
        columns = np.concatenate([panels.columns for panels in target.matrix.parts])
        a, b, starts = to_bands(parts, columns.reshape(-1, LANES))
        a = np.pad(a, [(0, -len(a) % RANKS_AT_ONCE), (0, -a.shape[1] % TILE_WIDTH)])
        by_panel = b.reshape(len(columns), 2, -1, LANES).swapaxes(1, 2)
        for field, runs in (("a", a.reshape(-1, 2, LANES)), ("b", by_panel)):
            if not is_exact:
                runs = runs.swapaxes(-1, -2).astype(ml_dtypes.bfloat16, order="C")
            arrays.append((index, field, np.ascontiguousarray(runs)))
        arrays.append((index, "starts", starts))
        entries[index] = 0, 0, 0, len(a), b.shape[1], TILE_WIDTH if is_exact else LANES
    sizes = [array.nbytes + -array.nbytes % _ALIGNMENT for *_, array in arrays]
    memory = lazy_zeros((sum(sizes) + _ALIGNMENT,), np.uint8, huge_pages=True)
    rest = memory
    for (index, field, array), size in zip(arrays, sizes, strict=True):
        rest[: array.nbytes] = array.reshape(-1).view(np.uint8)
        entries[field][index] = rest.ctypes.data
        rest = rest[size:]
    return PackedAdapter(entries, memory)
