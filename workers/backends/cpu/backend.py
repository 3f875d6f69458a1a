"""Records the model once, then runs each step: the recorded table, and the sampler."""

from dataclasses import replace

import numpy as np

from camshaft.protocol.sharding import threads_for
from camshaft.workers.backends.batch import Batch, Finished, Samples, Vectors
from camshaft.workers.backends.cpu import products
from camshaft.workers.backends.cpu.codegen.host import padded
from camshaft.workers.backends.cpu.kernels import kv_cache, operation, sampler
from camshaft.workers.backends.cpu.kernels.linear import Epilogue, LinearArguments
from camshaft.workers.backends.cpu.kernels.threads import Threads
from camshaft.workers.backends.cpu.program import Executor, StepArrays
from camshaft.workers.backends.cpu.recorder import Recorder
from camshaft.workers.backends.cpu.table import Buffer, Floats
from camshaft.workers.backends.interface import Backend
from camshaft.workers.capacity import CacheSize
from camshaft.workers.memory import lazy_zeros
from camshaft.workers.slots import SlotTables

_LOGIT_ROWS = 96  # logits are made this many rows at a time: a row is as long as the vocabulary


class CpuBackend(Recorder, Backend):
    is_interruptible = True

    def prepare(self, tables: SlotTables, size: CacheSize) -> None:
        config, shape, layout = self.config, self.shape, self.layout
        pages = size.blocks * config.block_size // kv_cache.PAGE_TOKENS
        cache_shape = pages, kv_cache.PAGE_TOKENS * layout.token_size
        self.cache = lazy_zeros(cache_shape, np.float32, huge_pages=True)
        states_shape = size.groups.num_states, layout.state_size
        self.states = lazy_zeros(states_shape, np.float32, huge_pages=True)

        hidden = self.model.forward()
        self._outputs = hidden if shape.pooler else self._record_head(hidden)
        self._program = self.table.finish()
        scratch_floats = max(sampler.scratch_floats(shape.vocab_size), self.table.scratch_floats())
        threads = Threads(threads_for(config), scratch_floats)
        self._executor = Executor(threads, tables, stops_by_itself=self.communicator.size == 1)
        if not shape.pooler:
            self._sampler = sampler.Sampler(threads, tables, shape.vocab_size)

    def launch(self, batch: Batch) -> Finished[Samples]:
        arrays = StepArrays.of(batch, self.query_groups)
        self._run_program(batch, arrays)
        samples = Samples.allocate(len(batch.output_rows), self.config.max_logprobs)
        for first in range(0, len(batch.output_rows), _LOGIT_ROWS):
            part = replace(batch, output_rows=batch.output_rows[first : first + _LOGIT_ROWS])
            if first:  # the table's last operation has made the first rows' logits
                head = self._program[-1:].copy()
                head["source"] += 4 * first * head["source_stride"]
                self._executor.run(head, part, arrays._replace(output_rows=part.output_rows))
            if batch.is_interrupted():
                break
            self._sampler.sample(self._whole_logits(len(part.output_rows)), part, samples, first)
        return Finished(None if batch.is_interrupted() else samples)

    def launch_pooling(self, batch: Batch) -> Finished[Vectors]:
        self._run_program(batch, StepArrays.of(batch, self.query_groups))
        vectors = self._outputs.memory[: len(batch.output_rows), : self._outputs.width]
        return Finished(None if batch.is_interrupted() else vectors.copy())

    def describe_numbers(self) -> str:
        formats = {
            arguments.matrix.weight_format
            for _, arguments in self.table.operations
            if isinstance(arguments, LinearArguments)
        }
        names = {
            operation.INT16_PAIRS: "int16",
            operation.BFLOAT16_PAIRS: "bfloat16",
            operation.QUANTIZED: "int8",
        }
        products = " and ".join(sorted({names.get(each, "float32") for each in formats}))
        return f"{products} arithmetic and a {self.arithmetic.cache_name} KV cache"

    def _record_head(self, hidden: Buffer) -> Buffer:
        cap, head = self.shape.final_logit_softcapping, self.model.head
        kind = operation.CAPPED_LINEAR if cap else operation.LINEAR
        logits = self.table.buffer(head.outputs, only_output_rows=True, max_rows=_LOGIT_ROWS)
        return products.multiply(self.table, kind, hidden, head, logits, Epilogue(cap=cap or 0.0))

    def _run_program(self, batch: Batch, arrays: StepArrays) -> None:
        done = 0
        for end, memory, only_output_rows in self.sums:
            self._executor.run(self._program[done:end], batch, arrays)
            self.communicator.all_reduce(
                memory[: len(batch.output_rows if only_output_rows else batch.slots)]
            )
            done = end
            if batch.is_interrupted():  # several ranks stop only here, all together
                return
        self._executor.run(self._program[done:], batch, arrays)

    def _whole_logits(self, rows: int) -> Floats:
        if self.communicator.size == 1:
            return self._outputs.memory
        size = self.shape.vocab_size
        whole = np.zeros((rows, padded(size)), np.float32)
        whole[:, :size] = self.communicator.all_gather_columns(
            self._outputs.memory[:rows], self.vocabulary_widths
        )
        return whole
