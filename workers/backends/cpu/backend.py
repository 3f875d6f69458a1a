"""Records the model once, then runs each step: the recorded table, and the sampler."""

from dataclasses import replace

import numpy as np

from camshaft.config import EngineConfig
from camshaft.model_config import ModelConfig
from camshaft.workers.backends.cpu import attention, sampler
from camshaft.workers.backends.cpu.program import Executor
from camshaft.workers.backends.cpu.recorder import Recorder
from camshaft.workers.backends.cpu.threads import Threads
from camshaft.workers.backends.interface import Batch, Model, Samples
from camshaft.workers.capacity import usable_cores
from camshaft.workers.memory import lazy_zeros
from camshaft.workers.slots import SlotTables

_LOGIT_ROWS = 96  # logits are made this many rows at a time: a row is as long as the vocabulary


class CpuBackend(Recorder):
    steps_in_flight = 1

    def __init__(self, config: EngineConfig, shape: ModelConfig) -> None:
        super().__init__(config, shape)
        self._layer_floats_per_token = shape.num_key_value_heads * (
            attention.page_floats(shape.head_dim) // attention.PAGE_TOKENS
        )
        self.kv_bytes_per_token = 4 * shape.num_hidden_layers * self._layer_floats_per_token

    def prepare(self, model: Model, tables: SlotTables, num_blocks: int) -> None:
        config, shape = self._config, self._shape
        layer_floats = num_blocks * config.block_size * self._layer_floats_per_token
        self.cache = lazy_zeros(
            (shape.num_hidden_layers, layer_floats), np.float32, huge_pages=True
        )

        self._model = model
        self._hidden = model.forward()
        self._logits = self.linear(self._hidden, model.head, max_rows=_LOGIT_ROWS)
        self._program = self.recorded()

        scratch_floats = max(
            attention.scratch_floats(shape.head_dim, tables.tokens.shape[1]),
            sampler.scratch_floats(shape.vocab_size),
        )
        threads = Threads(config.num_threads or usable_cores(), scratch_floats)
        self._executor = Executor(threads, tables)
        self._sampler = sampler.Sampler(threads, tables, shape.vocab_size)

    def run(self, batch: Batch) -> Samples | None:
        group = self._shape.num_attention_heads // self._shape.num_key_value_heads
        query_bounds = attention.split_queries(batch.request_starts, group)
        self._executor.run(self._program, batch, query_bounds)

        samples = Samples.allocate(len(batch.output_rows), self._config.max_logprobs)
        for first in range(0, len(batch.output_rows), _LOGIT_ROWS):
            part = replace(batch, output_rows=batch.output_rows[first : first + _LOGIT_ROWS])
            if first:  # the table's last operation has made the first rows' logits
                head = self._program[-1:].copy()
                head["source"] = self._hidden.memory[first:].ctypes.data
                self._executor.run(head, part, query_bounds)
            if batch.is_interrupted():
                break
            self._sampler.sample(self._logits.memory, part, samples, first)
        return None if batch.is_interrupted() else samples
