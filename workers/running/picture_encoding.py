"""Runs a vision tower in slices of time, so that a picture is paced and interrupted like a prompt.

A picture goes through the tower's stages in order, and through each stage in chunks of rows. A
chunk that has finished is kept, even if its step is dropped. No row's result depends on its chunk.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace

from camshaft.protocol.messages import Picture, Start
from camshaft.workers.backends.batch import Batch, Ints, Vectors
from camshaft.workers.capacity import CacheSize
from camshaft.workers.interruptions import Interruptions
from camshaft.workers.loading import open_model
from camshaft.workers.models.tower import Tower, TowerStage
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.slots import SlotTables

_FEWEST_ROWS = 48  # in a chunk. With fewer, the time would go on reading the weights
_MOST_ROWS = 1024  # unless the language model's steps are larger still
_NO_ROWS = np.empty(0, np.int32)


@dataclass(eq=False)
class Encoding:
    """One picture on its way through the tower."""

    picture: Picture
    pixels: bytearray = field(default_factory=bytearray)  # those that have arrived
    stage: int = 0
    rows_done: int = 0  # of that stage
    rows_stored: int = 0  # of the last "store" stage, if no other picture has run since
    coordinates: Ints | None = None
    hidden: Any = None  # the stage's input
    updated: Any = None  # its output. The input is kept, since its KV may have to be stored again
    features: Any = None


class PictureEncoder:
    def __init__(self, start: Start, communicator: Communicator) -> None:
        assert start.tower
        self._most_rows = max(start.config.max_num_batched_tokens, _MOST_ROWS)
        config = replace(
            start.config,
            max_num_batched_tokens=self._most_rows,
            max_num_seqs=1,
            enforce_eager=True,
            kv_cache_dtype="auto",
        )
        self.backend, load = open_model(config, start.tower, [start.tower.shape], communicator)
        self._tower = tower = Tower(load)
        self._patches_in_token = tower.config.merge_size**2
        patches = tower.config.max_tokens * self._patches_in_token
        tables = SlotTables(1, patches, config.block_size)
        size = CacheSize(tables.blocks.shape[1], patches, self.backend.cache_groups)
        self.backend.prepare_stages(tables, size, [each.run for each in tower.stages])
        tables.assign_scratch_blocks([0], [patches])
        self._kv_owner: Encoding | None = None
        self._rows_per_second: dict[str, float] = {}  # by the kind of stage, as last measured

    def advance(
        self,
        encoding: Encoding,
        seconds: float,
        step_id: int,
        interruptions: Interruptions,
        between_chunks: Callable[[], None] | None,
    ) -> Vectors | None:
        """Work for about so long. Returns the features, [tokens, mergers x width], once done."""
        picture = encoding.picture
        config = self._tower.config
        tokens = picture.end - picture.start
        if len(encoding.pixels) < 3 * tokens * config.token_pixels**2:
            return None
        if encoding.coordinates is None:
            self._begin(encoding, tokens)
        if self._kv_owner is not encoding:
            self._kv_owner = encoding
            encoding.rows_stored = 0
        deadline = time.perf_counter() + seconds
        fewest = _FEWEST_ROWS  # every step gets somewhere
        while encoding.stage < len(self._tower.stages):
            stage, first, end = self._next_rows(encoding)
            began = time.perf_counter()
            fitting = int((deadline - began) * self._rows_per_second.get(stage.kind, 0.0))
            if stage.kind not in self._rows_per_second and began < deadline:
                fitting = _FEWEST_ROWS
            fitting = self.backend.communicator.broadcast(
                min(max(fitting, fewest), self._most_rows)
            )
            if fitting < min(_FEWEST_ROWS, end - first) or interruptions.drops(step_id):
                return None
            # Equal chunks, or the last could have just a row or two.
            chunks = -(-(end - first) // fitting)
            rows = range(first, first + -(-(end - first) // chunks))
            batch = self._make_batch(encoding, stage, rows, step_id, interruptions)
            result = self.backend.run_stage(stage.run, batch)
            if batch.is_interrupted():
                return None
            self._keep(encoding, stage, rows, result, is_last=rows.stop == end)
            self._rows_per_second[stage.kind] = len(rows) / (time.perf_counter() - began)
            fewest = 0
            if between_chunks:
                between_chunks()
        self._kv_owner = None
        return self.backend.to_host(encoding.features)

    def _begin(self, encoding: Encoding, tokens: int) -> None:
        backend = self.backend
        config = self._tower.config
        size = tokens * self._patches_in_token, backend.shape.hidden_size
        encoding.coordinates = self._tower.patches.coordinates(encoding.picture)
        encoding.hidden = backend.new_rows(*size)
        encoding.updated = backend.new_rows(*size)
        encoding.features = backend.new_rows(tokens, len(config.mergers) * config.outputs)

    def _next_rows(self, encoding: Encoding) -> tuple[TowerStage, int, int]:
        """The stage to run, and the bounds of the rows that it has left."""
        stages = self._tower.stages
        stage = stages[encoding.stage]
        patches = len(encoding.hidden)
        if stages[encoding.stage - 1].kind == "store" and encoding.rows_stored < patches:
            stage = stages[encoding.stage - 1]
        if stage.kind == "store":
            return stage, encoding.rows_stored, patches
        return (
            stage,
            encoding.rows_done,
            len(encoding.features) if stage.kind == "merge" else patches,
        )

    def _make_batch(
        self,
        encoding: Encoding,
        stage: TowerStage,
        rows: range,
        step_id: int,
        interruptions: Interruptions,
    ) -> Batch:
        assert encoding.coordinates is not None
        coordinates = encoding.coordinates[rows.start : rows.stop]
        if stage.kind == "embed":
            given = self._tower.patches.lay_out(encoding.picture, encoding.pixels, coordinates)
        elif stage.kind == "merge":
            each = self._patches_in_token
            given = self._tower.merge(encoding.hidden[rows.start * each : rows.stop * each])
        else:
            given = encoding.hidden[rows.start : rows.stop]
        indexes = np.arange(len(rows), dtype=np.int32)
        return Batch(
            slots=np.zeros_like(indexes),
            positions=indexes + rows.start,
            horizons=np.full_like(indexes, len(encoding.hidden) - 1),
            segments=_NO_ROWS,
            request_starts=[0, len(rows)],
            output_rows=_NO_ROWS,
            states=_NO_ROWS.reshape(0, 4),
            step_id=step_id,
            interruptions=interruptions,
            coordinates=coordinates,
            given=given,
            given_rows=indexes,
        )

    def _keep(
        self, encoding: Encoding, stage: TowerStage, rows: range, result: Any, is_last: bool
    ) -> None:
        if stage.kind == "store":
            encoding.rows_stored = rows.stop
            if is_last and stage is self._tower.stages[encoding.stage]:
                encoding.stage += 1
            return
        if stage.kind == "merge":
            width = self._tower.config.outputs
            columns = slice(stage.merger * width, (stage.merger + 1) * width)
            encoding.features[rows.start : rows.stop, columns] = result
        else:
            encoding.updated[rows.start : rows.stop] = result
        encoding.rows_done = rows.stop
        if is_last:
            encoding.stage += 1
            encoding.rows_done = encoding.rows_stored = 0
            if stage.kind != "merge":
                encoding.hidden, encoding.updated = encoding.updated, encoding.hidden
