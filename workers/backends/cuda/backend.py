"""Launches each step without waiting for the device: an upload, the model, the sampler, downloads.

Sampled tokens stay in a table on the device, so the next step can be launched before they arrive.
"""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from camshaft.protocol.cache_groups import NO_BLOCK
from camshaft.protocol.messages import Sampling
from camshaft.protocol.steps import Admission, BlockCopy, Step
from camshaft.workers.backends.batch import Batch, Finished, Launched, Samples, Vectors
from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.backends.cuda.graphs import Graphs
from camshaft.workers.backends.cuda.interpreter import patch_interpreter
from camshaft.workers.backends.cuda.layer_gate import Interrupted, LayerGate
from camshaft.workers.backends.cuda.ops import CudaOps, StepInputs
from camshaft.workers.backends.cuda.sampler import SamplingPlan, sample
from camshaft.workers.backends.cuda.tables import DeviceTables
from camshaft.workers.backends.cuda.transfers import (
    Arrays,
    Download,
    Event,
    Tensors,
    allocate_host_tier,
    record_event,
    upload,
)
from camshaft.workers.backends.interface import Backend, Bytes
from camshaft.workers.capacity import CacheSize, Memory
from camshaft.workers.ranks.gpu import making_room_for
from camshaft.workers.slots import SlotTables

patch_interpreter()
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # the default, until Triton 3.10

_LOGIT_ROWS = 256  # sampled at a time, which bounds the memory that logits take
_COLUMNS = 7  # for each row: its token, slot and position, and the four of `Batch.states`
_DEFAULT_MEMORY_SHARE = 0.9
_GRAPH_BYTES = 512 << 20  # set aside for graphs, which are captured once the cache is there


class CudaBackend(CudaOps, Backend):
    is_asynchronous = is_interruptible = True
    steps_in_flight = 2
    _gate: LayerGate | None = None  # set only while a step that can be interrupted is launched
    # Follows work that may still use a block although its step has returned, as an interrupted one.
    _unreported: Event | None = None

    def describe_numbers(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} arithmetic"

    def measure_memory(self) -> Memory:
        """Profile the largest steps, as vLLM does, and return the memory that they leave free.

        Running them also compiles the kernels.
        """
        if not self.on_gpu:
            return super().measure_memory()
        torch.cuda.reset_peak_memory_stats()
        with making_room_for("a step beside the weights", "lower max_num_batched_tokens"):
            self.run_largest_steps()
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_reserved()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        longest = self.config.max_model_len or self.shape.max_position_embeddings
        logical_blocks = (self.config.max_num_seqs + 1) * longest // self.config.block_size
        table_bytes = 4 * logical_blocks * (self.config.block_size + self.cache_groups.count)
        free -= peak - torch.cuda.memory_reserved() + _GRAPH_BYTES + table_bytes
        share = self.config.gpu_memory_utilization or _DEFAULT_MEMORY_SHARE
        return Memory(free, free - int((1 - share) * total))

    def run_largest_steps(self) -> None:
        """Run the costliest kinds of step, with every request's KV in one block."""
        rows = self.config.max_num_batched_tokens
        slots = self.config.max_num_seqs
        length = min(rows, self.shape.max_position_embeddings)
        tables = SlotTables(slots, length, self.config.block_size, self.cache_groups.count)
        self._allocate(tables, CacheSize(1, length, self.cache_groups))
        costly = Sampling(temperature=1.0, top_p=0.9, repetition_penalty=1.1, logprobs=1)
        admissions = [Admission(slot, [0], 1, 0, 1, costly) for slot in range(slots)]
        tables.apply(Step(0, admissions))
        launch = self.launch_pooling if self.shape.pooler else self.launch
        long_prompts = [length] * min(rows // length, slots)
        short_prompt = [min(length, 64)]
        many_decodes = [1] * min(slots, rows)
        for counts in (long_prompts, short_prompt, many_decodes, [1]):
            batch = BatchBuilder()
            for slot, count in enumerate(counts):
                if self.shape.is_encoder:
                    batch.add_encoded(slot, count, 0, None)
                else:
                    batch.add(slot, 0, count, range(1, min(count, _LOGIT_ROWS) + 1))
            launch(batch.build()).wait()

    @torch.inference_mode()
    def prepare(self, tables: SlotTables, size: CacheSize) -> None:
        with making_room_for("the KV cache and the graphs", "lower gpu_memory_utilization"):
            self._allocate(tables, size)
            self._unreported = record_event(self.device)  # the caches are still being zeroed
            if self.on_gpu:
                self._disk_stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
            if not self.config.enforce_eager and not self.shape.pooler:
                most_rows = min(self.config.max_num_seqs, self.config.token_budget)
                self._graphs = Graphs(most_rows, self._make_graph)

    @torch.inference_mode()
    def copy_blocks(self, copies: list[BlockCopy]) -> None:
        for copy in copies:
            on_device = self.cache[copy.block]
            on_host = self._host_cache[copy.host_block]
            if copy.to_host:
                on_host.copy_(on_device, non_blocking=True)
            else:
                on_device.copy_(on_host, non_blocking=True)
        if copies:
            self._unreported = record_event(self.device)

    def describe_device(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.on_gpu else "interpreter"
        return f"{name} {self.dtype} {torch.__version__} {triton.__version__}"

    def export_block(self, block: int, is_state: bool, target: Bytes) -> None:
        self._copy_beside_steps(torch.from_numpy(target), self._bytes_of(block, is_state))

    def import_block(self, block: int, is_state: bool, source: Bytes) -> None:
        if self._unreported:
            self._unreported.synchronize()
        self._copy_beside_steps(self._bytes_of(block, is_state), torch.from_numpy(source))

    def _bytes_of(self, block: int, is_state: bool) -> Tensor:
        return (self.states if is_state else self.cache)[block].view(-1).view(torch.uint8)

    @torch.inference_mode()
    def _copy_beside_steps(self, target: Tensor, source: Tensor) -> None:
        """Copy and wait, on a stream of its own, where it doesn't queue behind the steps."""
        with torch.cuda.stream(self._disk_stream) if self.on_gpu else contextlib.nullcontext():
            target.copy_(source)

    @torch.inference_mode()
    def launch(self, batch: Batch) -> Launched[Samples]:
        rows = len(batch.slots)
        outputs = len(batch.output_rows)
        all_decode = rows == outputs == len(batch.request_starts) - 1
        bucket = self._graphs.bucket_for(rows) if all_decode else None
        chunks = [slice(first, first + _LOGIT_ROWS) for first in range(0, outputs, _LOGIT_ROWS)]
        plans = [self._plan_sampling(batch, chunk) for chunk in chunks]
        inputs, *sampler_inputs = self._upload(batch, bucket or rows, plans)

        if bucket:  # a graph can't stop half-way, but such a step is short
            hidden = self._graphs.run(bucket, inputs["columns"])[:rows]
        elif (finished := self._forward_unless_interrupted(batch, inputs)) is not None:
            hidden = finished
        else:
            return Finished(None)

        samples = Samples.allocate(outputs, self.config.max_logprobs)
        parts: list[tuple[Any, Any, Tensor]] = []
        for chunk, plan, uploaded in zip(chunks, plans, sampler_inputs, strict=True):
            tokens, scores = sample(self._logits(hidden[chunk]), plan, uploaded, self._tables)
            parts.append((samples.tokens, chunk, tokens))
            scored = chunk.start + plan.scored_rows
            parts += [(getattr(samples, name), scored, values) for name, values in scores.items()]
        return Download(samples, parts, self.device)

    @torch.inference_mode()
    def launch_pooling(self, batch: Batch) -> Launched[Vectors]:
        [inputs] = self._upload(batch, len(batch.slots), [])
        if (hidden := self._forward_unless_interrupted(batch, inputs)) is None:
            return Finished(None)
        vectors = np.empty(hidden.shape, np.float32)
        return Download(vectors, [(vectors, slice(None), hidden.float())], self.device)

    def end_layer(self) -> None:
        if self._gate:
            self._gate.end_layer()

    def _allocate(self, tables: SlotTables, size: CacheSize) -> None:
        """Allocate the tables and caches, with a spare block and a spare state for padding rows."""
        self._tables = DeviceTables(tables, size.blocks, self.device)
        self._graphs = Graphs(0, self._make_graph)
        self.block_table = self._tables.blocks
        block = self.config.block_size, self.layout.token_size
        self.cache = torch.zeros(size.blocks + 1, *block, dtype=self.dtype, device=self.device)
        self._host_cache = allocate_host_tier((size.host_blocks, *block), self.dtype, self.on_gpu)
        states = size.groups.num_states + 1, self.layout.state_size
        self.states = torch.zeros(states, dtype=torch.float32, device=self.device)

    def _plan_sampling(self, batch: Batch, chunk: slice) -> SamplingPlan:
        rows = batch.output_rows[chunk]
        first = chunk.start
        masks = {n - first: mask for n, mask in batch.masks.items() if first <= n < chunk.stop}
        return SamplingPlan(self._tables.host, batch.slots[rows], batch.positions[rows] + 1, masks)

    def _upload(self, batch: Batch, rows: int, plans: list[SamplingPlan]) -> list[Tensors]:
        """Update the device's tables. Return the model's inputs there, and then each plan's."""
        bundles = [self._tables.take_patches(), self._model_inputs(batch, rows)]
        patches, *inputs = upload(bundles + [plan.arrays for plan in plans], self.device)
        self._tables.apply(patches)
        return inputs

    def _model_inputs(self, batch: Batch, rows: int) -> Arrays:
        """Lay the batch out, padded to `rows`. Padding rows use the spare slot and state."""
        columns = np.zeros((_COLUMNS, -(-rows // 4) * 4), np.int32)  # each starts on 16 bytes
        columns[1] = self._tables.spare_slot
        columns[3:] = np.array([NO_BLOCK, len(self.states) - 1, 1, NO_BLOCK])[:, None]
        tokens = self._tables.host.tokens[batch.slots, batch.positions]
        columns[:3, : len(tokens)] = tokens, batch.slots, batch.positions
        columns[3:, : len(batch.states)] = batch.states.T
        tile = self._queries_per_tile(batch)
        return {
            "columns": columns.ravel(),
            "horizons": batch.horizons,
            "segments": batch.segments,
            "output_rows": batch.output_rows,
            "request_starts": np.array(batch.request_starts, np.int32),
            **{f"bounds_{n}": batch.split_queries(n, tile) for n in self.queries_per_kv_head},
        }

    def _queries_per_tile(self, batch: Batch) -> int:
        queries = len(batch.slots) * max(self.queries_per_kv_head, default=1)
        return self.tiles.queries(queries, len(batch.request_starts) - 1)

    def _make_graph(self, rows: int) -> tuple[Tensor, Callable[[], Tensor]]:
        """Return the static input for a graph of `rows` decodes, and the function to capture."""
        builder = BatchBuilder()
        for _ in range(rows):
            builder.add(0, 0, 1, [1])
        batch = builder.build()
        [inputs] = upload([self._model_inputs(batch, rows)], self.device)
        inputs["columns"].view(_COLUMNS, -1)[1] = self._tables.spare_slot
        return inputs["columns"], partial(self._forward, batch, inputs)

    def _forward_unless_interrupted(self, batch: Batch, inputs: Tensors) -> Tensor | None:
        self._gate = LayerGate(batch, partial(record_event, self.device), self.while_waiting)
        try:
            return self._forward(batch, inputs)
        except Interrupted:
            self._unreported = record_event(self.device)
            return None
        finally:
            self._gate = None

    def _forward(self, batch: Batch, inputs: Tensors) -> Tensor:
        """Run the model on `inputs`. `batch` gives only sizes, since a graph replays this."""
        columns = inputs["columns"].view(_COLUMNS, -1)[:, : len(batch.slots)]
        known_tokens, slots, positions, *states = columns
        block_size = self.config.block_size
        groups = self.cache_groups.count
        logical_starts = positions // block_size * groups  # a logical block has one per group
        offsets = positions % block_size
        self.inputs = StepInputs(
            tokens=self._tables.resolve_tokens(slots, positions, known_tokens),
            slots=slots,
            positions=positions,
            horizons=inputs["horizons"] if self.shape.is_encoder else positions,
            segments=inputs["segments"],
            kv_places=[
                self.block_table[slots, logical_starts + group] * block_size + offsets
                for group in range(groups)
            ],
            output_rows=inputs["output_rows"],
            query_bounds={n: inputs[f"bounds_{n}"] for n in self.queries_per_kv_head},
            queries_per_tile=self._queries_per_tile(batch),
            request_starts=inputs["request_starts"],
            states=states,
        )
        hidden: Tensor = self.model.forward()
        return hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self.linear(hidden, self.model.head)
        if cap := self.shape.final_logit_softcapping:
            logits = logits.float().div_(cap).tanh_().mul_(cap)
        whole: Tensor = self.communicator.all_gather_columns(logits, self.vocabulary_widths)
        return whole
