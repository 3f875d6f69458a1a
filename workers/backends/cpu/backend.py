"""Records the model once, then runs each step: the recorded table, and the sampler."""

from dataclasses import replace

import numpy as np

from camshaft.config import EngineConfig
from camshaft.protocol.model_config import ModelConfig
from camshaft.protocol.sharding import threads_for
from camshaft.workers.backends.cpu.codegen.host import padded
from camshaft.workers.backends.cpu.kernels import (
    attention,
    kv_cache,
    operation,
    quantized_linear,
    sampler,
)
from camshaft.workers.backends.cpu.kernels.threads import Threads
from camshaft.workers.backends.cpu.program import Executor
from camshaft.workers.backends.cpu.recorder import Floats, Recorder
from camshaft.workers.backends.interface import Backend, Batch, Finished, Ints, Samples
from camshaft.workers.memory import lazy_zeros
from camshaft.workers.ranks.group import Group
from camshaft.workers.slots import SlotTables

_LOGIT_ROWS = 96  # logits are made this many rows at a time: a row is as long as the vocabulary


class CpuBackend(Recorder, Backend):
    def __init__(self, config: EngineConfig, shape: ModelConfig, group: Group) -> None:
        super().__init__(config, shape, group)
        self.is_interruptible = group.size == 1  # several ranks wouldn't stop at the same point
        page_words = kv_cache.page_words(shape.head_dim, self.cache_format)
        self._layer_floats_per_token = self.kv_heads * page_words // kv_cache.PAGE_TOKENS
        self.kv_bytes_per_token = 4 * shape.num_hidden_layers * self._layer_floats_per_token

    def prepare(self, tables: SlotTables, num_blocks: int, num_host_blocks: int) -> None:
        config, shape = self.config, self.shape
        pages = num_blocks * config.block_size // kv_cache.PAGE_TOKENS
        layer_floats = kv_cache.PAGE_TOKENS * self._layer_floats_per_token
        self.cache = lazy_zeros(
            (pages, shape.num_hidden_layers, layer_floats), np.float32, huge_pages=True
        )

        self._logits = self.linear(self.model.forward(), self.model.head, max_rows=_LOGIT_ROWS)
        self._program = self.recorded()

        scratch_floats = max(
            attention.scratch_floats(shape.head_dim),
            sampler.scratch_floats(shape.vocab_size),
            quantized_linear.PRODUCT_FLOATS + int(self._program["unpacked_strip_bytes"].max()) // 2,
        )
        threads = Threads(threads_for(config), scratch_floats)
        self._executor = Executor(threads, tables)
        self._sampler = sampler.Sampler(threads, tables, shape.vocab_size)

    def launch(self, batch: Batch) -> Finished:
        query_bounds = batch.split_queries(self.heads // self.kv_heads, attention.QUERIES_IN_TASK)
        self._run_program(batch, query_bounds)
        samples = Samples.allocate(len(batch.output_rows), self.config.max_logprobs)
        for first in range(0, len(batch.output_rows), _LOGIT_ROWS):
            part = replace(batch, output_rows=batch.output_rows[first : first + _LOGIT_ROWS])
            if first:  # the table's last operation has made the first rows' logits
                head = self._program[-1:].copy()
                head["source"] += 4 * first * head["source_stride"]
                self._executor.run(head, part, query_bounds)
            if batch.is_interrupted():
                break
            self._sampler.sample(self._whole_logits(len(part.output_rows)), part, samples, first)
        return Finished(None if batch.is_interrupted() else samples)

    def describe_numbers(self) -> str:
        formats = self._program["weight_format"][self._program["kind"] >= operation.LINEAR]
        names = {
            operation.INT16_PAIRS: "int16",
            operation.BFLOAT16_PAIRS: "bfloat16",
            operation.QUANTIZED: "int8",
        }
        products = " and ".join(sorted({names.get(each, "float32") for each in formats}))
        return f"{products} arithmetic and a {self.arithmetic.cache_name} KV cache"

    def _run_program(self, batch: Batch, query_bounds: Ints) -> None:
        done = 0
        for end, memory, only_output_rows in self.sums:
            self._executor.run(self._program[done:end], batch, query_bounds)
            self.group.add_up(memory[: len(batch.output_rows if only_output_rows else batch.slots)])
            done = end
        self._executor.run(self._program[done:], batch, query_bounds)

    def _whole_logits(self, rows: int) -> Floats:
        if self.group.size == 1:
            return self._logits.memory
        size = self.shape.vocab_size
        whole = np.zeros((rows, padded(size)), np.float32)
        whole[:, :size] = self.group.join_columns(
            self._logits.memory[:rows], self.vocabulary_widths
        )
        return whole
