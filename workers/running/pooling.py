"""Steps that end in vectors: embeddings, or a reranker's logits."""

import numpy as np
from msgspec.structs import replace

from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.messages import Pooling, Start
from camshaft.protocol.steps import NOT_FINITE, Step, StepResult
from camshaft.workers.backends.batch import Batch, Launched, Vectors
from camshaft.workers.backends.batch_builder import BatchBuilder, find_state_uses
from camshaft.workers.capacity import CacheSize
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.running.runner import Runner, RunningStep
from camshaft.workers.slots import SlotState

_SHORTEST_VECTOR = 1e-12  # as in torch, so that a vector of zeros stays one
# The core ends a request when it gets a token, and drops the token, since `max_tokens` is 0.
_PLACEHOLDER_TOKEN = 0


class PoolingRunner(Runner[Vectors]):
    """For a decoder. Its inputs are prompts like any other, in chunks and from the prefix cache."""

    def _build_batch(
        self, step: Step, states: list[SlotState], num_drafts: list[int]
    ) -> tuple[Batch, list[list[int]]]:
        batch, targets = BatchBuilder(step.id, self.interruptions), []
        rows = zip(step.slots, states, step.num_tokens, find_state_uses(step), strict=True)
        for slot, state, count, state_use in rows:
            end = state.computed + count
            targets.append([end] if end == state.length else [])
            batch.add(slot, state.computed, end, targets[-1])
            if state_use:
                batch.add_states(state_use, first_draft=end)
        return batch.build(), targets

    def _launch(self, batch: Batch) -> Launched[Vectors]:
        return self.backend.launch_pooling(batch)

    def _record(self, running: RunningStep[Vectors], vectors: Vectors) -> StepResult:
        result = StepResult(running.step.id, [[] for _ in running.states])
        finished = [row for row, targets in enumerate(running.targets) if targets]
        for row, vector in zip(finished, vectors, strict=True):
            if not np.isfinite(vector).all():
                result.token_ids[row] = [NOT_FINITE]
                continue
            pooling = running.states[row].sampling.pooling or Pooling()
            vector = vector[: pooling.dimensions].astype(np.float64)
            if pooling.normalizes:
                vector /= max(np.square(vector).sum() ** 0.5, _SHORTEST_VECTOR)
            result.token_ids[row] = [_PLACEHOLDER_TOKEN]
            result.vectors[row] = vector.astype(np.float32).tobytes()
        return result


class EncoderRunner(PoolingRunner):
    """The core hands out no blocks, and sends each input whole.

    The attention kernels still read KV through a block table. So every step deals out the same few
    blocks again, which hold one layer's KV at a time.
    """

    def __init__(self, start: Start, signals: memoryview, group: Communicator) -> None:
        super().__init__(start, signals, group)
        self.ready = replace(self.ready, num_blocks=0, groups=CacheGroups(full=0))

    def launch(self, step: Step) -> RunningStep[Vectors]:
        for slot, tokens in zip(step.slots, step.num_tokens, strict=True):
            blocks = -(-tokens // self._start.config.block_size)
            step.block_slots += [slot] * blocks
            step.block_indexes += range(blocks)
        step.block_ids = list(range(len(step.block_slots)))
        return super().launch(step)

    def _size_caches(self, group: Communicator, depth: int) -> CacheSize:
        config = self._start.config
        assert config.max_model_len
        blocks = config.token_budget // config.block_size + config.max_num_seqs
        return CacheSize(blocks, config.max_model_len, self.backend.cache_groups)

    def _build_batch(
        self, step: Step, states: list[SlotState], num_drafts: list[int]
    ) -> tuple[Batch, list[list[int]]]:
        batch, pooler = BatchBuilder(step.id, self.interruptions), self._start.model.shape.pooler
        for slot, state in zip(step.slots, states, strict=True):
            output = 0 if pooler and pooler.mode == "cls" else state.length - 1
            pooling = state.sampling.pooling or Pooling()
            batch.add_encoded(slot, state.length, output, pooling.second_segment)
        return batch.build(), [[state.length] for state in states]
