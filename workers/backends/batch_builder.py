"""Lays requests' tokens out as the rows of a batch."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from camshaft.protocol.signals import INTERRUPTED
from camshaft.workers.backends.interface import Batch
from camshaft.workers.sampling.constraint import Mask


class BatchBuilder:
    def __init__(self, step_id: int, signals: NDArray[np.int64]) -> None:
        self._step_id, self._signals = step_id, signals
        self._slots: list[int] = []
        self._positions: list[int] = []
        self._output_rows: list[int] = []
        self._request_starts = [0]
        self._masks: dict[int, Mask] = {}

    def add(
        self, slot: int, first: int, end: int, targets: Iterable[int], masks: Sequence[Mask] = ()
    ) -> None:
        """Rows for the positions `first` to `end`. `targets` are positions to sample or score,
        and `masks` are for the last of them.
        """
        offset = len(self._slots) - first - 1  # the row at position p predicts the token at p + 1
        self._output_rows += [target + offset for target in targets]
        if masks:
            self._masks.update(enumerate(masks, len(self._output_rows) - len(masks)))
        self._slots += [slot] * (end - first)
        self._positions += range(first, end)
        self._request_starts.append(len(self._slots))

    def is_interrupted(self) -> bool:
        return bool(self._signals[INTERRUPTED] >= self._step_id)

    def build(self) -> Batch:
        columns = self._slots, self._positions, self._output_rows
        slots, positions, outputs = (np.array(column, np.int32) for column in columns)
        starts = self._request_starts
        return Batch(slots, positions, starts, outputs, self._step_id, self._signals, self._masks)
