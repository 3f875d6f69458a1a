"""The CPU's `Backend`. It records the model once, and then replays it and samples each step."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from camshaft.workers.backends.batch import Batch, Finished, Samples, Vectors
from camshaft.workers.backends.cpu import products
from camshaft.workers.backends.cpu.adapters import PackedAdapter, pack_adapter
from camshaft.workers.backends.cpu.codegen.attention_span import PAGE_TOKENS
from camshaft.workers.backends.cpu.codegen.host import padded
from camshaft.workers.backends.cpu.codegen.kernel_cache import describe_compiler
from camshaft.workers.backends.cpu.kernels import operation, sampler
from camshaft.workers.backends.cpu.kernels.linear import Epilogue, LinearArguments
from camshaft.workers.backends.cpu.kernels.threads import Threads
from camshaft.workers.backends.cpu.program import Interpreter
from camshaft.workers.backends.cpu.recorder import Recorder
from camshaft.workers.backends.cpu.table import Buffer, Floats
from camshaft.workers.backends.interface import Backend, Bytes, Stage
from camshaft.workers.backends.low_rank import Factors
from camshaft.workers.capacity import CacheSize
from camshaft.workers.memory import give_back, lazy_zeros
from camshaft.workers.slots import SlotTables

# A row of logits is as long as the vocabulary, so only this many are computed at a time.
_LOGIT_ROWS = 96


class _Recording(NamedTuple):
    """One forward pass or stage among the program's operations. Another may reuse its memory."""

    first: int
    end: int
    result: Floats
    width: int


class CpuBackend(Recorder, Backend):
    is_interruptible = True

    def prepare(self, tables: SlotTables, size: CacheSize) -> None:
        self._allocate_caches(size)
        self._plain = self._record(self._forward)
        self._adapted: _Recording | None = None  # made when the first adapter is loaded
        threads = self._finish_program(tables)
        if not self.shape.pooler:
            self._sampler = sampler.Sampler(threads, tables, self.shape.vocab_size)

    def prepare_stages(self, tables: SlotTables, size: CacheSize, stages: list[Stage]) -> None:
        self._allocate_caches(size)
        self._stages = {stage: self._record(stage) for stage in stages}
        self._finish_program(tables)

    def load_adapter(self, factors: Iterable[list[Factors]]) -> PackedAdapter:
        if not self._adapted:
            self.table.adaptable_indexes = self.adaptable_indexes
            adapted = self._record(self._forward)
            self._program = self.table.finish()  # a step that is running keeps the old one
            self._adapted = adapted
        return pack_adapter(self.adaptables, factors, self.config.dtype in ("float32", "float"))

    def _forward(self) -> Buffer:
        hidden: Buffer = self.model.forward()
        return hidden if self.shape.pooler else self._record_head(hidden)

    def _record(self, forward: Stage) -> _Recording:
        first = len(self.table.operations)
        self.planned_shapes.clear()
        result = forward()
        return _Recording(first, len(self.table.operations), result.memory, result.width)

    def _recording_for(self, batch: Batch) -> _Recording:
        return self._adapted if batch.adapters and self._adapted else self._plain

    def _allocate_caches(self, size: CacheSize) -> None:
        pages = size.blocks * self.config.block_size // PAGE_TOKENS
        cache_shape = pages, PAGE_TOKENS * self.layout.token_size
        self.cache = lazy_zeros(cache_shape, np.float32, huge_pages=True)
        states_shape = size.groups.num_states, self.layout.state_size
        self.states = lazy_zeros(states_shape, np.float32, huge_pages=True)

    def _finish_program(self, tables: SlotTables) -> Threads:
        self._program = self.table.finish()
        for_sampler = sampler.scratch_floats(self.shape.vocab_size)
        threads = Threads(self.thread_count, max(for_sampler, self.table.scratch_floats()))
        is_only_rank = self.communicator.size == 1
        self._interpreter = Interpreter(threads, tables, polls_interrupts=is_only_rank)
        return threads

    def new_rows(self, count: int, width: int) -> Floats:
        return np.empty((count, width), np.float32)

    def run_stage(self, stage: Stage, batch: Batch) -> Floats:
        self._run_program(batch, recording := self._stages[stage])
        return recording.result[: len(batch.slots), : recording.width]

    def launch(self, batch: Batch) -> Finished[Samples]:
        self._run_program(batch, recording := self._recording_for(batch))
        samples = Samples.allocate(len(batch.output_rows), self.config.max_logprobs)
        for first in range(0, len(batch.output_rows), _LOGIT_ROWS):
            part = replace(batch, output_rows=batch.output_rows[first : first + _LOGIT_ROWS])
            if first:  # the program ends with the LM head, so it has made the first part's logits
                head = self._program[recording.end - 1 : recording.end].copy()
                head["source"] += 4 * first * head["source_stride"]
                self._interpreter.run(head, part)
            if batch.is_interrupted():
                break
            logits = self._gather_logits(recording.result, len(part.output_rows))
            self._sampler.sample(logits, part, samples, first)
        return Finished(None if batch.is_interrupted() else samples)

    def launch_pooling(self, batch: Batch) -> Finished[Vectors]:
        self._run_program(batch, recording := self._recording_for(batch))
        vectors = recording.result[: len(batch.output_rows), : recording.width]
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
        used = " and ".join(sorted({names.get(each, "float32") for each in formats}))
        return f"{used} arithmetic and KV in {self.arithmetic.cache}"

    def retire_blocks(self, blocks: list[int]) -> None:
        give_back(self.cache, blocks, self.block_bytes(is_state=False))

    def describe_device(self) -> str:
        return f"{describe_compiler()} {np.__version__}"

    def export_block(self, block: int, is_state: bool, target: Bytes) -> None:
        target[:] = self._bytes_of(block, is_state)

    def import_block(self, block: int, is_state: bool, source: Bytes) -> None:
        self._bytes_of(block, is_state)[:] = source

    def _bytes_of(self, block: int, is_state: bool) -> Bytes:
        memory = self.states if is_state else self.cache
        return memory.view(np.uint8).reshape(-1, self.block_bytes(is_state))[block, :]

    def _record_head(self, hidden: Buffer) -> Buffer:
        cap = self.shape.final_logit_softcapping
        head = self.model.head
        kind = operation.CAPPED_LINEAR if cap else operation.LINEAR
        logits = self.table.buffer(head.outputs, only_output_rows=True, max_rows=_LOGIT_ROWS)
        return products.multiply(self.table, kind, hidden, head, logits, Epilogue(cap=cap or 0.0))

    def _run_program(self, batch: Batch, recording: _Recording) -> None:
        """Run a recording's operations, pausing at each all-reduce."""
        done = recording.first
        for end, memory, only_output_rows in self.all_reduces:
            if not recording.first < end <= recording.end:
                continue
            self._interpreter.run(self._program[done:end], batch)
            rows = len(batch.output_rows if only_output_rows else batch.slots)
            self.communicator.all_reduce(memory[:rows])
            done = end
            if batch.is_interrupted():  # with several ranks, all stop here together
                return
        self._interpreter.run(self._program[done : recording.end], batch)

    def _gather_logits(self, own: Floats, rows: int) -> Floats:
        """Return padded rows of logits for the whole vocabulary, from all ranks."""
        if self.communicator.size == 1:
            return own
        size = self.shape.vocab_size
        whole = np.zeros((rows, padded(size)), np.float32)
        whole[:, :size] = self.communicator.all_gather_columns(own[:rows], self.vocabulary_widths)
        return whole
