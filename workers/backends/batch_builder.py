"""Lays requests' tokens out as the rows of a batch."""

from collections.abc import Iterable, Sequence

import numpy as np

from camshaft.protocol.cache_groups import NO_BLOCK
from camshaft.protocol.steps import Step
from camshaft.workers.backends.batch import Batch
from camshaft.workers.interruptions import Interruptions
from camshaft.workers.sampling.constraint import Mask


class BatchBuilder:
    """`step` says which recurrent states each slot reads and writes. Warm-up needs none."""

    def __init__(
        self, step: Step | None = None, interruptions: Interruptions | None = None
    ) -> None:
        step = step or Step(1)
        self._step_id = step.id
        self._is_eager = step.is_eager
        pairs = zip(step.source_states, step.target_states, strict=True)
        self._source_and_target = dict(zip(step.slots, pairs, strict=False))  # or there are none
        self._snapshots = {(step.slots[s.request], s.tokens): s.state for s in step.snapshots}
        self._interruptions = interruptions or Interruptions()
        self._slots: list[int] = []
        self._positions: list[int] = []
        self._horizons: list[int] = []
        self._segments: list[int] = []
        self._output_rows: list[int] = []
        self._states: list[tuple[int, int, int, int]] = []
        self._request_starts = [0]
        self._masks: dict[int, Mask] = {}

    def add(
        self,
        slot: int,
        first: int,
        end: int,
        targets: Iterable[int],
        drafts: int = 0,
        masks: Sequence[Mask] = (),
    ) -> None:
        """Add a request's rows for the positions from `first` up to `end`, and then its drafts'.

        `targets` are the positions to sample or score, and `masks` apply to the last of those.
        """
        offset = len(self._slots) - first - 1  # the row at position p predicts the token at p + 1
        self._output_rows += [target + offset for target in targets]
        if masks:
            self._masks.update(enumerate(masks, len(self._output_rows) - len(masks)))
        positions = range(first, end + drafts)
        self._slots += [slot] * len(positions)
        self._positions += positions
        if pair := self._source_and_target.get(slot):
            self._states += [
                (*pair, end, self._snapshots.get((slot, position + 1), NO_BLOCK))
                for position in positions
            ]
        self._request_starts.append(len(self._slots))

    def add_encoded(self, slot: int, length: int, output: int, second_segment: int | None) -> None:
        """Add an encoder's whole input, in place of `add`. `output` is the position to pool."""
        self.add(slot, 0, length, [output + 1])
        self._horizons += [length - 1] * length
        in_first = length if second_segment is None else min(second_segment, length)
        self._segments += [0] * in_first + [1] * (length - in_first)

    def is_interrupted(self) -> bool:
        return self._interruptions.drops(self._step_id)

    def build(self) -> Batch:
        positions = np.array(self._positions, np.int32)
        return Batch(
            slots=np.array(self._slots, np.int32),
            positions=positions,
            horizons=np.array(self._horizons, np.int32) if self._horizons else positions,
            segments=np.array(self._segments, np.int32),
            request_starts=self._request_starts,
            output_rows=np.array(self._output_rows, np.int32),
            states=np.array(self._states, np.int32).reshape(-1, 4),
            step_id=self._step_id,
            interruptions=self._interruptions,
            masks=self._masks,
            is_eager=self._is_eager,
        )
