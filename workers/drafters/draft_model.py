"""A smaller model drafts, in a KV cache of its own under the same block numbers.

It samples with the request's own settings and noise, so it tends to draw the target's token at any
temperature. It runs every token that the target runs, so that cached prefixes serve it too.
"""

import time

import numpy as np
from numpy.typing import NDArray

from camshaft.config import EngineConfig
from camshaft.messages import ModelSource
from camshaft.steps import Step
from camshaft.workers.backends import create_backend
from camshaft.workers.batches import BatchBuilder
from camshaft.workers.checkpoint import Checkpoint
from camshaft.workers.drafters.interface import Proposal
from camshaft.workers.models import load_model
from camshaft.workers.slots import SlotTables


class DraftModel:
    # It never reads its own last draft, so if all are accepted it is one token behind. Should the
    # lease end just then, that token's KV stays unwritten, which can only spoil guesses.
    extra_rows = 1

    def __init__(self, config: EngineConfig, source: ModelSource) -> None:
        self._backend = create_backend(config, source.shape)
        checkpoint = Checkpoint(source.weight_files, config.dtype)
        self._model = load_model(source.shape, checkpoint, self._backend)
        self.kv_bytes_per_token = self._backend.kv_bytes_per_token
        self._computed: dict[int, int] = {}

    def prepare(self, tables: SlotTables, num_blocks: int) -> None:
        self._tables = tables
        self._backend.prepare(self._model, tables, num_blocks)

    def admit(self, slot: int) -> None:
        self._computed[slot] = self._tables.progress[slot].computed

    def propose(self, step: Step, interrupts: NDArray[np.int64]) -> Proposal:
        requests = []  # the slot, the end of its known tokens, and its drafts
        for slot, count, drafts in zip(step.slots, step.num_tokens, step.num_drafts, strict=True):
            computed = self._tables.progress[slot].computed
            self._computed[slot] = min(self._computed[slot], computed)  # forget rejected drafts
            requests.append((slot, computed + count, drafts))

        went_on = self._run(requests, 0, BatchBuilder(step.id, interrupts))
        started = time.perf_counter()
        for turn in range(1, max(step.num_drafts)):
            requests = [request for request in requests if request[2] > turn]
            went_on = went_on and self._run(requests, turn, BatchBuilder(step.id, interrupts))
        return Proposal(step.num_drafts, time.perf_counter() - started)

    def _run(self, requests: list[tuple[int, int, int]], turn: int, batch: BatchBuilder) -> bool:
        """Make each request's draft number `turn`. False if the step was interrupted."""
        for slot, end, drafts in requests:
            batch.add(slot, self._computed[slot], end + turn, [end + turn] if drafts else [])
        samples = self._backend.run(batch.build())
        if samples is None:
            return False
        tokens = iter(samples.tokens.tolist())
        for slot, end, drafts in requests:
            self._computed[slot] = end + turn
            if drafts:
                self._tables.tokens[slot, end + turn] = max(next(tokens), 0)  # not NOT_FINITE
        return True
