"""A LoRA adapter's term for one matrix, in the form that every back end multiplies.

A fused matrix has several parts, each with factors of its own: y += x @ A.T @ B.T. Their As are
stacked, so one product *shrinks* a row to a few values. Each group of neighbouring outputs then
needs only a *band* of those values, which is that of its own part.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Factors(NamedTuple):
    """One part's, on this rank and with the scale in `b`. The rank is 0 if it isn't adapted."""

    a: NDArray[np.float32]  # [rank, inputs]
    b: NDArray[np.float32]  # [outputs, rank]


class Banded(NamedTuple):
    a: Any  # [all ranks, inputs]
    b: Any  # [groups, the band's width, outputs in a group]
    starts: Any  # [groups]: where each one's band begins


def to_bands(parts: Sequence[Factors], columns: NDArray[np.int64]) -> Banded:
    """`columns` is [groups, outputs in a group]: the output in each place, or -1 for padding."""
    ranks = np.array([len(part.a) for part in parts])
    outputs = [len(part.b) for part in parts]
    ends = ranks.cumsum()
    total = int(ends[-1])
    whole = np.zeros((sum(outputs) + 1, total), np.float32)  # the last row is for padding
    first = 0
    for part, end in zip(parts, ends, strict=True):
        whole[first : first + len(part.b), end - len(part.a) : end] = part.b
        first += len(part.b)
    lows = np.append(np.where(ranks, ends - ranks, total).repeat(outputs), total)[columns].min(1)
    highs = np.append(np.where(ranks, ends, 0).repeat(outputs), 0)[columns].max(1)
    width = int((highs - lows).max())
    starts = np.minimum(lows, total - width)
    bands = np.lib.stride_tricks.sliding_window_view(whole, width, axis=1)[columns, starts[:, None]]
    a = np.concatenate([part.a for part in parts])
    return Banded(a, np.ascontiguousarray(bands.swapaxes(1, 2)), starts.astype(np.int32))


def in_order(parts: Sequence[Factors], group: int) -> NDArray[np.int64]:
    """The `columns` of a matrix whose outputs are stored in their own order."""
    outputs = sum(len(part.b) for part in parts)
    columns = np.arange(outputs + -outputs % group)
    return np.where(columns < outputs, columns, -1).reshape(-1, group)
