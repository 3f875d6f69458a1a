"""Launches a step without waiting for the device: an upload, the model, the sampler, downloads.

Sampled tokens stay in a table on the device, so the next step can be launched before they arrive.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from camshaft.workers.backends.batch import Batch, Finished, Launched, Samples, Vectors
from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.backends.cuda.adapters import DeviceAdapter
from camshaft.workers.backends.cuda.graphs import Graphs
from camshaft.workers.backends.cuda.layer_gate import Interrupted, LayerGate
from camshaft.workers.backends.cuda.ops import CudaOps
from camshaft.workers.backends.cuda.sampler import SamplingPlan, sample
from camshaft.workers.backends.cuda.step_inputs import lay_out
from camshaft.workers.backends.cuda.tables import DeviceTables
from camshaft.workers.backends.cuda.transfers import (
    Arrays,
    Download,
    Event,
    Tensors,
    record_event,
    upload,
)
from camshaft.workers.backends.interface import Backend, Stage
from camshaft.workers.backends.low_rank import Factors
from camshaft.workers.backends.reference import LOGIT_ROWS, LogitsOf
from camshaft.workers.capacity import CacheSize
from camshaft.workers.slots import SlotTables

SAMPLER = "sampler"  # its name among the failures


class CudaSteps(CudaOps, Backend):
    is_asynchronous = is_interruptible = True
    steps_in_flight = 2
    _gate: LayerGate | None = None  # set only while a step that can be interrupted is launched
    # Follows work that may still use a block although its step has returned, as an interrupted one.
    unreported: Event | None = None

    def allocate(self, tables: SlotTables, size: CacheSize) -> None:
        """Allocate the tables and caches, with a spare block for padding rows."""
        spare_place = size.blocks * self.config.block_size
        self.tables = DeviceTables(tables, spare_place, self.layout.state_size > 0, self.device)
        self.block_table = self.tables.blocks
        cache = size.blocks + 1, self.config.block_size, self.layout.token_size
        states = size.groups.num_states, self.layout.state_size
        self.cache = self.plain.cache = torch.zeros(cache, dtype=self.dtype, device=self.device)
        self.states = self.plain.states = torch.zeros(states, device=self.device)
        self.plain.tables = tables
        self.capture([])

    def capture(self, buckets: Iterable[int]) -> None:
        """Steps with adapters have graphs of their own, if `enable_lora` asks for them."""
        buckets = list(buckets)
        no_rows = BatchBuilder().build()
        self.captured = Graphs(buckets, partial(self.lay_out, no_rows), self.forward, self.device)
        self.captured_with_adapters = Graphs(
            buckets if self.config.enable_lora else [],
            partial(self.lay_out, replace(no_rows, adapters=[])),
            self.forward,
            self.device,
        )

    def load_adapter(self, factors: Iterable[list[Factors]]) -> DeviceAdapter:
        return DeviceAdapter(factors, self.dtype, self.device)

    @torch.inference_mode()
    def launch(self, batch: Batch) -> Launched[Samples]:
        if (hidden := self.run_model(batch)) is None:
            return Finished(None)
        return self.sample(batch, lambda rows: self.logits(hidden[rows]))

    @torch.inference_mode()
    def launch_pooling(self, batch: Batch) -> Launched[Vectors]:
        if (hidden := self.run_model(batch)) is None:
            return Finished(None)
        vectors = np.empty(hidden.shape, np.float32)
        return Download(vectors, [(vectors, slice(None), hidden.float())], self.device)

    def new_rows(self, count: int, width: int) -> Tensor:
        return self.plain.new_rows(count, width)

    @torch.inference_mode()
    def run_stage(self, stage: Stage, batch: Batch) -> Tensor:
        self.tables.update()
        self.plain.batch = batch
        self.inputs = self.upload_inputs(batch)
        result: Tensor = stage()
        record_event(self.device).synchronize()
        return result

    def to_host(self, rows: Tensor) -> Vectors:
        return rows.cpu().numpy()

    def run_model(self, batch: Batch) -> Tensor | None:
        """Return the output rows' hidden states or vectors, or None if the step is interrupted."""
        self.tables.update()
        self.plain.batch = batch
        graphs = self.captured_with_adapters if batch.adapters else self.captured
        if not batch.is_eager and (bucket := graphs.bucket_for(len(batch.slots))):
            # A graph can't stop half-way, but such a step is short.
            return graphs.run(bucket, self.lay_out(batch, bucket))[: len(batch.output_rows)]
        self._gate = LayerGate(batch, partial(record_event, self.device), self.while_waiting)
        try:
            return self.forward(self.upload_inputs(batch))
        except Interrupted:
            self.unreported = record_event(self.device)
            return None
        finally:
            self._gate = None

    def lay_out(self, batch: Batch, graph_rows: int) -> Arrays:
        return lay_out(batch, self.tables, self.planners, graph_rows)

    def upload_inputs(self, batch: Batch, graph_rows: int = 0) -> Tensors:
        _, [inputs] = upload([self.lay_out(batch, graph_rows)], self.device)
        return inputs

    def forward(self, inputs: Tensors) -> Tensor:
        """Run the model. A graph replays this, so only `inputs` may tell it about the step."""
        tokens = self.tables.resolve_tokens(inputs["slots"], inputs["positions"], inputs["tokens"])
        self.inputs = inputs | {"tokens": tokens}
        hidden: Tensor = self.model.forward()
        return hidden

    def end_layer(self) -> None:
        if self._gate:
            self._gate.end_layer()

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.linear(hidden, self.model.head)
        if cap := self.shape.final_logit_softcapping:
            logits = logits.float().div_(cap).tanh_().mul_(cap)
        whole: Tensor = self.communicator.all_gather_columns(logits, self.vocabulary_widths)
        return whole

    def sample(self, batch: Batch, logits_of: LogitsOf) -> Launched[Samples]:
        if SAMPLER in self.failures:
            return self.plain.sample(batch, logits_of)
        samples = Samples.allocate(len(batch.output_rows), self.config.max_logprobs)
        parts: list[tuple[Any, Any, Tensor]] = []
        for first in range(0, len(batch.output_rows), LOGIT_ROWS):
            chunk = slice(first, first + LOGIT_ROWS)
            logits = logits_of(chunk)
            rows = batch.output_rows[chunk]
            masks = {n - first: mask for n, mask in batch.masks.items() if first <= n < chunk.stop}
            positions = batch.positions[rows] + 1
            plan = SamplingPlan(self.tables.host, batch.slots[rows], positions, masks)
            _, [inputs] = upload([plan.arrays], self.device)
            tokens, scores = sample(logits, plan, inputs, self.tables)
            parts.append((samples.tokens, chunk, tokens))
            scored = first + plan.scored_rows
            parts += [(getattr(samples, name), scored, values) for name, values in scores.items()]
        return Download(samples, parts, self.device)
