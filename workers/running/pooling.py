"""Runs steps that produce vectors: embeddings, or a reranker's logits."""

import numpy as np
from msgspec.structs import replace

from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.messages import Pooling, Start
from camshaft.protocol.steps import NOT_FINITE, Step, StepResult
from camshaft.workers.backends.batch import Vectors
from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.capacity import CacheSize
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.running.runner import Runner, RunningStep

_MIN_NORM = 1e-12  # as in torch, so that a vector of zeros stays zero


class PoolingRunner(Runner):
    """Runs a decoder with a pooler. Its inputs are chunked and prefix-cached like any prompt."""

    def _add_rows(self, batch: BatchBuilder, step: Step) -> list[list[int]]:
        targets = []
        for slot, count in zip(step.slots, step.num_tokens, strict=True):
            state = self.tables.states[slot]
            end = state.computed + count
            targets.append([end] if end == state.length else [])
            batch.add(slot, state.computed, end, targets[-1])
        return targets

    def _record(self, running: RunningStep, vectors: Vectors) -> StepResult:
        result = StepResult(running.step.id, [[] for _ in running.states])
        finished = [row for row, targets in enumerate(running.targets) if targets]
        for row, vector in zip(finished, vectors, strict=True):
            if not np.isfinite(vector).all():
                result.token_ids[row] = [NOT_FINITE]
                continue
            pooling: Pooling = running.states[row].task
            vector = vector[: pooling.dimensions].astype(np.float64)
            if pooling.normalizes:
                vector /= max(np.square(vector).sum() ** 0.5, _MIN_NORM)
            result.vectors[row] = vector.astype(np.float32).tobytes()
        return result


class EncoderRunner(PoolingRunner):
    """Runs an encoder. The core sends each input whole, and has no KV cache to manage.

    The attention kernels still read keys and values through a block table. So the worker keeps
    *scratch blocks* of its own: enough for one layer of one step, and reused by every step.
    """

    def __init__(self, start: Start, signals: memoryview, communicator: Communicator) -> None:
        super().__init__(start, signals, communicator)
        self.ready = replace(self.ready, num_blocks=0, groups=CacheGroups(full=0))

    def _size_caches(self, steps_in_flight: int) -> CacheSize:
        config = self._start.config
        assert config.max_model_len
        # Each input's last block may be partly empty.
        scratch_blocks = config.token_budget // config.block_size + config.max_num_seqs
        return CacheSize(scratch_blocks, config.max_model_len, self.backend.cache_groups)

    def _add_rows(self, batch: BatchBuilder, step: Step) -> list[list[int]]:
        self.tables.assign_scratch_blocks(step.slots, step.num_tokens)
        pooler = self._start.model.shape.pooler
        for slot in step.slots:
            state = self.tables.states[slot]
            output = 0 if pooler and pooler.mode == "cls" else state.length - 1
            batch.add_encoded(slot, state.length, output, state.task.second_segment)
        return [[length] for length in step.num_tokens]
