"""Runs each step ahead of the device: one upload, the model, the sampler, and a download."""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from camshaft.config import EngineConfig
from camshaft.protocol.cache_groups import NO_BLOCK, CacheGroups
from camshaft.protocol.messages import Sampling
from camshaft.protocol.model_config import ModelConfig
from camshaft.protocol.steps import Admission, BlockCopy, Step
from camshaft.workers.backends.batch import Batch, Finished, Launched, Samples, Vectors
from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.backends.cuda.graphs import Graphs
from camshaft.workers.backends.cuda.host_tier import allocate_host_tier
from camshaft.workers.backends.cuda.interpreter import mend_interpreter
from camshaft.workers.backends.cuda.layer_gate import Interrupted, LayerGate
from camshaft.workers.backends.cuda.ops import CudaOps, StepInputs
from camshaft.workers.backends.cuda.sampler import SamplingPlan, sample
from camshaft.workers.backends.cuda.tables import DeviceTables
from camshaft.workers.backends.cuda.transfers import Arrays, Download, record_event, upload
from camshaft.workers.backends.interface import Backend
from camshaft.workers.capacity import CacheSize, Memory
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.ranks.gpu import making_room_for
from camshaft.workers.slots import SlotTables

logger = logging.getLogger(__name__)
mend_interpreter()
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # the default, until Triton 3.10

_LOGIT_ROWS = 256
_COLUMNS = 7  # for each row: its token, slot and position, and the four of `Batch.states`
_DEFAULT_MEMORY_SHARE = 0.9
_GRAPH_BYTES = 512 << 20  # set aside for graphs, which are captured once the cache is there


class CudaBackend(CudaOps, Backend):
    is_asynchronous = is_interruptible = True
    steps_in_flight = 2

    def __init__(
        self,
        config: EngineConfig,
        shape: ModelConfig,
        communicator: Communicator,
        cache_groups: CacheGroups,
    ) -> None:
        super().__init__(config, shape, communicator, cache_groups)
        self.kv_unit_bytes = self.dtype.itemsize
        self._gate: LayerGate | None = None
        if self.on_gpu and communicator.rank == 0:
            logger.warning(
                "The CUDA back end%s has never run on real hardware: only under Triton's "
                'interpreter. `make gpu-check` tests it; device="cpu" avoids it.',
                ", like NCCL across GPUs," if communicator.size > 1 else "",
            )

    def describe_numbers(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} arithmetic"

    def measure_memory(self) -> Memory:
        """Profile the largest steps, as vLLM does, and return what their peak leaves free.

        Running them also compiles the kernels.
        """
        if not self.on_gpu:
            return super().measure_memory()
        torch.cuda.reset_peak_memory_stats()
        with making_room_for("a step beside the weights", "lower max_num_batched_tokens"):
            self.rehearse()
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_reserved()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        longest = self.config.max_model_len or self.shape.max_position_embeddings
        entry_bytes = 4 * (self.config.block_size + self.cache_groups.count)
        table_bytes = (
            (self.config.max_num_seqs + 1) * longest // self.config.block_size * entry_bytes
        )
        free -= peak - torch.cuda.memory_reserved() + _GRAPH_BYTES + table_bytes
        share = self.config.gpu_memory_utilization or _DEFAULT_MEMORY_SHARE
        return Memory(free, free - int((1 - share) * total))

    def rehearse(self) -> None:
        """Run the costliest kinds of step, with every request's KV in one block."""
        rows, slots = self.config.max_num_batched_tokens, self.config.max_num_seqs
        length = min(rows, self.shape.max_position_embeddings)
        tables = SlotTables(slots, length, self.config.block_size, self.cache_groups.count)
        self._allocate(tables, CacheSize(1, length, self.cache_groups))
        costly = Sampling(temperature=1.0, top_p=0.9, repetition_penalty=1.1, logprobs=1)
        admissions = [Admission(slot, [0], 1, 0, 1, costly) for slot in range(slots)]
        tables.apply(Step(0, admissions))
        decodes = min(slots, rows)
        for counts in (
            [length] * min(rows // length, slots),
            [min(length, 64)],
            [1] * decodes,
            [1],
        ):
            batch = BatchBuilder()
            for slot, count in enumerate(counts):
                if self.shape.is_encoder:
                    batch.add_encoded(slot, count, 0, None)
                else:
                    batch.add(slot, 0, count, range(1, min(count, _LOGIT_ROWS) + 1))
            (self.launch_pooling if self.shape.pooler else self.launch)(batch.build()).wait()

    @torch.inference_mode()
    def prepare(self, tables: SlotTables, size: CacheSize) -> None:
        with making_room_for("the KV cache and the graphs", "lower gpu_memory_utilization"):
            self._allocate(tables, size)
            if not self.config.enforce_eager and not self.shape.pooler:
                self._graphs = Graphs(min(self.config.max_num_seqs, self.config.token_budget))
                self._graphs.capture(self._make_graph)

    @torch.inference_mode()
    def copy_blocks(self, copies: list[BlockCopy]) -> None:
        for copy in copies:
            ours, hosts = self.cache[copy.block], self._host_cache[copy.host_block]
            target, source = (hosts, ours) if copy.to_host else (ours, hosts)
            target.copy_(source, non_blocking=True)

    @torch.inference_mode()
    def launch(self, batch: Batch) -> Launched[Samples]:
        rows, outputs = len(batch.slots), batch.output_rows
        requests = len(batch.request_starts) - 1
        bucket = self._graphs.bucket_for(rows) if rows == len(outputs) == requests else None
        tile = self._choose_tile(batch)
        chunks = [
            slice(first, first + _LOGIT_ROWS) for first in range(0, len(outputs), _LOGIT_ROWS)
        ]
        plans = [self._plan_sampling(batch, chunk) for chunk in chunks]
        arrays = [self._tables.take_patches(), self._lay_out(batch, bucket or rows, tile)]
        patches, layout, *givens = upload(arrays + [plan.arrays for plan in plans], self.device)

        self._tables.apply(patches)
        if bucket:  # a graph can't stop half-way, but such a step is short
            hidden = self._graphs.run(bucket, layout["columns"])[:rows]
        elif (finished := self._forward_unless_interrupted(batch, layout, tile)) is not None:
            hidden = finished
        else:
            return Finished(None)
        parts: list[tuple[Any, dict[str, Tensor]]] = []
        for chunk, plan, given in zip(chunks, plans, givens, strict=True):
            logits = self.linear(hidden[chunk], self.model.head)
            if cap := self.shape.final_logit_softcapping:
                logits = logits.float().div_(cap).tanh_().mul_(cap)
            logits = self.communicator.all_gather_columns(logits, self.vocabulary_widths)
            tokens, scores = sample(logits, plan, given, self._tables)
            parts += [(chunk, {"tokens": tokens}), (chunk.start + plan.scored_rows, scores)]
        samples = Samples.allocate(len(outputs), self.config.max_logprobs)
        return Download(samples, samples._asdict(), parts, self.device)

    @torch.inference_mode()
    def launch_pooling(self, batch: Batch) -> Launched[Vectors]:
        rows, tile = len(batch.slots), self._choose_tile(batch)
        arrays = [self._tables.take_patches(), self._lay_out(batch, rows, tile)]
        patches, layout = upload(arrays, self.device)
        self._tables.apply(patches)
        if (hidden := self._forward_unless_interrupted(batch, layout, tile)) is None:
            return Finished(None)
        pooled = {"vectors": hidden.float()}
        vectors = np.empty(pooled["vectors"].shape, np.float32)
        return Download(vectors, {"vectors": vectors}, [(slice(None), pooled)], self.device)

    def end_layer(self) -> None:
        if self._gate:
            self._gate.end_layer()

    def _forward_unless_interrupted(
        self, batch: Batch, layout: dict[str, Tensor], tile: int
    ) -> Tensor | None:
        self._gate = LayerGate(batch, partial(record_event, self.device), self.while_waiting)
        try:
            return self._forward(layout, tile, len(batch.slots))
        except Interrupted:
            return None
        finally:
            self._gate = None

    def _choose_tile(self, batch: Batch) -> int:
        queries = len(batch.slots) * max(self.query_groups, default=1)
        return self.tiles.queries(queries, len(batch.request_starts) - 1)

    def _plan_sampling(self, batch: Batch, chunk: slice) -> SamplingPlan:
        rows, first = batch.output_rows[chunk], chunk.start
        masks = {n - first: mask for n, mask in batch.masks.items() if first <= n < chunk.stop}
        return SamplingPlan(self._tables.host, batch.slots[rows], batch.positions[rows] + 1, masks)

    def _allocate(self, tables: SlotTables, size: CacheSize) -> None:
        """There is a spare block and a spare state, for rows that only pad a batch."""
        self._tables, self._graphs = DeviceTables(tables, size.blocks, self.device), Graphs(0)
        self.block_table = self._tables.blocks
        block = self.config.block_size, self.layout.token_size
        self.cache = torch.zeros(size.blocks + 1, *block, dtype=self.dtype, device=self.device)
        self._host_cache = allocate_host_tier((size.host_blocks, *block), self.dtype, self.on_gpu)
        states = size.groups.num_states + 1, self.layout.state_size
        self.states = torch.zeros(states, dtype=torch.float32, device=self.device)

    def _lay_out(self, batch: Batch, rows: int, tile: int) -> Arrays:
        """The step's inputs, padded to `rows`. Padding rows write their KV to the spare slot."""
        columns = np.zeros((_COLUMNS, -(-rows // 4) * 4), np.int32)  # each starts on 16 bytes
        columns[1] = self._tables.spare_slot
        columns[3:] = np.array([NO_BLOCK, len(self.states) - 1, 1, NO_BLOCK])[:, None]
        tokens = self._tables.host.tokens[batch.slots, batch.positions]
        columns[:3, : len(tokens)] = tokens, batch.slots, batch.positions
        columns[3:, : len(batch.states)] = batch.states.T
        return {
            "columns": columns.ravel(),
            "horizons": batch.horizons,
            "segments": batch.segments,
            "output_rows": batch.output_rows,
            "request_starts": np.array(batch.request_starts, np.int32),
            **{f"bounds_{n}": batch.split_queries(n, tile) for n in self.query_groups},
        }

    def _make_graph(self, rows: int) -> tuple[Tensor, Callable[[], Tensor]]:
        builder = BatchBuilder()
        for _ in range(rows):
            builder.add(0, 0, 1, [1])
        tile = self._choose_tile(batch := builder.build())
        [layout] = upload([self._lay_out(batch, rows, tile)], self.device)
        layout["columns"].view(_COLUMNS, -1)[1] = self._tables.spare_slot
        return layout["columns"], partial(self._forward, layout, tile, rows)

    def _forward(self, layout: dict[str, Tensor], tile: int, rows: int) -> Tensor:
        given, slots, positions, *states = layout["columns"].view(_COLUMNS, -1)[:, :rows]
        size, groups = self.config.block_size, self.cache_groups.count
        entries, offsets = positions // size * groups, positions % size
        self.inputs = StepInputs(
            tokens=self._tables.settle_tokens(slots, positions, given),
            slots=slots,
            positions=positions,
            horizons=layout["horizons"] if self.shape.is_encoder else positions,
            segments=layout["segments"],
            places=[self.block_table[slots, entries + n] * size + offsets for n in range(groups)],
            output_rows=layout["output_rows"],
            query_bounds={n: layout[f"bounds_{n}"] for n in self.query_groups},
            queries_in_tile=tile,
            request_starts=layout["request_starts"],
            states=states,
        )
        hidden: Tensor = self.model.forward()
        return hidden
