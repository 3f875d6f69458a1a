"""The pictures of running requests: has them encoded, and puts their features into batches.

A slot holds the features of one picture at a time, which is the one that its prompt has reached.
Features are also kept by digest, for a prompt that has a known picture after different text.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from camshaft.protocol.messages import Picture, Start
from camshaft.protocol.steps import Step
from camshaft.system.sized_cache import SizedCache
from camshaft.workers.backends.batch import NOT_GIVEN, Batch, Ints, Vectors
from camshaft.workers.interruptions import Interruptions
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.running.picture_encoding import Encoding, PictureEncoder
from camshaft.workers.slots import SlotTables


@dataclass
class _SlotPictures:
    pictures: list[Picture]
    coordinates: Ints | None  # up to the token after the last picture, if the rotary has axes
    encoding: Encoding | None = None
    digest: bytes = b""  # of the picture whose features these are
    features: Vectors | None = None


class Pictures:
    def __init__(self, start: Start, communicator: Communicator) -> None:
        shape = start.model.shape
        assert shape.pictures
        self._config = shape.pictures
        self._has_axes = any(each.rotary and each.rotary.axes for each in shape.attention_layers)
        self.encoder = PictureEncoder(start, communicator)
        self._cache = SizedCache[bytes, Vectors](start.config.image_cache_bytes)
        self._slots: dict[int, _SlotPictures] = {}

    def admit(self, step: Step, tables: SlotTables) -> None:
        for admission in step.admissions:
            self._slots.pop(admission.slot, None)
            if not (pictures := admission.pictures):
                continue
            coordinates = _lay_out_coordinates(pictures) if self._has_axes else None
            self._slots[admission.slot] = _SlotPictures(pictures, coordinates)
            for each in pictures if self._config.stand_in_token is not None else ():
                tables.tokens[admission.slot, each.start : each.end] = self._config.stand_in_token

    def encode(
        self, step: Step, interruptions: Interruptions, between_chunks: Callable[[], None] | None
    ) -> bool:
        """Do the step's `tower_work`, and return whether its slot now has the features."""
        if not (work := step.tower_work):
            return False
        slot = self._slots[work.slot]
        if slot.digest == work.digest:
            return True
        if not slot.encoding or slot.encoding.picture.digest != work.digest:
            slot.encoding = Encoding(next(p for p in slot.pictures if p.digest == work.digest))
        slot.encoding.pixels += work.pixels
        if interruptions.drops(step.id):  # an earlier step may need the present features again
            return False
        if (features := self._cache.get(work.digest)) is None:
            features = self.encoder.advance(
                slot.encoding, work.seconds, step.id, interruptions, between_chunks
            )
        if features is None:
            return False
        self._cache.put(work.digest, features, features.nbytes)
        slot.digest = work.digest
        slot.features = features
        slot.encoding = None
        return True

    def add_to(self, batch: Batch) -> None:
        """Give the batch's rows their features, their coordinates and their horizons."""
        given: list[Vectors] = []
        given_rows = np.full(len(batch.slots), NOT_GIVEN, np.int32)
        for first, end in pairwise(batch.request_starts if self._slots else ()):
            if not (slot := self._slots.get(int(batch.slots[first]))):
                continue
            positions = batch.positions[first:end]
            if slot.coordinates is not None:
                if batch.coordinates is None:
                    batch.coordinates = batch.positions[:, None].repeat(3, axis=1)
                known = np.minimum(positions, len(slot.coordinates) - 1)
                batch.coordinates[first:end] = (
                    slot.coordinates[known] + (positions - known)[:, None]
                )
            position = int(positions[0])
            # The core ends a chunk where a picture begins, so only a chunk's start is in one.
            picture = next((p for p in slot.pictures if p.start <= position < p.end), None)
            if not picture:
                continue
            assert slot.features is not None and slot.digest == picture.digest
            features = slot.features[position - picture.start :][: end - first]
            rows = slice(first, first + len(features))
            given_rows[rows] = np.arange(len(features)) + sum(map(len, given))
            given.append(features)
            if picture.is_indivisible:
                batch.horizons = batch.horizons.copy()  # it may be the array of positions
                batch.horizons[rows] = picture.end - 1
        if given:
            batch.given = np.concatenate(given)
            batch.given_rows = given_rows
            batch.is_eager = True


def _lay_out_coordinates(pictures: list[Picture]) -> Ints:
    """Qwen's rule: a picture's tokens share one time, and text goes on after its longer side."""
    parts = []
    position = time = 0
    for picture in pictures:
        parts.append(np.arange(time, time := time + picture.start - position).repeat(3))
        parts.append(time + np.indices((1, picture.rows, picture.columns)).reshape(3, -1).T.ravel())
        time += max(picture.rows, picture.columns)
        position = picture.end
    return np.concatenate([*parts, [time] * 3]).astype(np.int32).reshape(-1, 3)
