"""Brings a GPU into service: checks it, sizes and allocates the caches, and captures the graphs.

It also moves blocks between the caches and the host. `steps.py` runs the steps.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import triton
from torch import Tensor

from camshaft.protocol.messages import GraphCosts
from camshaft.protocol.self_checks import records_folder
from camshaft.protocol.steps import BlockCopy
from camshaft.system.gpus import describe_driver
from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.backends.cuda import self_check
from camshaft.workers.backends.cuda.graphs import choose_buckets
from camshaft.workers.backends.cuda.interpreter import patch_interpreter
from camshaft.workers.backends.cuda.rehearsal import largest_steps
from camshaft.workers.backends.cuda.steps import SAMPLER, CudaSteps
from camshaft.workers.backends.cuda.transfers import allocate_host_tier, record_event
from camshaft.workers.backends.interface import Backend, Bytes
from camshaft.workers.capacity import CacheSize, Memory
from camshaft.workers.ranks.gpu import making_room_for
from camshaft.workers.slots import SlotTables

patch_interpreter()
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # the default, until Triton 3.10

_DEFAULT_MEMORY_SHARE = 0.9
_GRAPH_BYTES = 512 << 20  # set aside for graphs, which are captured once the cache is there
_CONTEXT_BYTES = 768 << 20  # an estimate of what the driver and the libraries hold outside torch
_UNTOUCHED_BYTES = 256 << 20  # of the free memory, for what they may still load


class CudaBackend(CudaSteps):
    _step_bytes = 0  # the most that a step takes beside the weights and the caches

    def describe_numbers(self) -> str:
        numbers = f"{str(self.dtype).removeprefix('torch.')} arithmetic"
        return f"{numbers}, without {', '.join(self.failures)}" if self.failures else numbers

    def describe_device(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.on_gpu else "interpreter"
        return f"{name} {self.dtype} {torch.__version__} {triton.__version__} {[*self.failures]}"

    @torch.inference_mode()
    def warm_up(self, identity: Callable[[], str]) -> None:
        """Check the kernels, and then compile and profile the largest steps, as vLLM does."""
        if not self.on_gpu:
            return
        with making_room_for("a step beside the weights", "lower max_num_batched_tokens"):
            self_check.check_or_recall(self, self._record_of_check(identity()))
            # Plain torch needs every token on the host.
            self.is_asynchronous = SAMPLER not in self.failures
            steps = largest_steps(self)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            for batch in steps:
                (self.launch_pooling if self.shape.pooler else self.launch)(batch).wait()
        torch.cuda.empty_cache()
        self._step_bytes = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()

    def adopt_checks(self, checked: Backend) -> None:
        assert isinstance(checked, CudaBackend)
        self.failures = checked.failures

    def _record_of_check(self, identity: str) -> Path | None:
        config = self.config
        facts = identity, describe_driver(), config.enforce_eager, config.max_drafts
        folder = records_folder()
        return folder and folder / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.json"

    def measure_memory(self) -> Memory:
        """As in vLLM, `gpu_memory_utilization` is this worker's share, whatever else runs there."""
        if not self.on_gpu:
            return super().measure_memory()
        free, total = torch.cuda.mem_get_info()
        longest = self.config.max_model_len or self.shape.max_position_embeddings
        logical_blocks = (self.config.max_num_seqs + 1) * longest // self.config.block_size
        table_bytes = 4 * logical_blocks * (self.config.block_size + self.cache_groups.count)
        to_come = self._step_bytes + _GRAPH_BYTES * (1 + self.config.enable_lora) + table_bytes
        share = int(total * (self.config.gpu_memory_utilization or _DEFAULT_MEMORY_SHARE))
        allowed = share - torch.cuda.memory_reserved() - _CONTEXT_BYTES - to_come
        return Memory(free - to_come, min(allowed, free - to_come - _UNTOUCHED_BYTES))

    @torch.inference_mode()
    def prepare(self, tables: SlotTables, size: CacheSize) -> None:
        with making_room_for("the KV cache and the graphs", "lower gpu_memory_utilization"):
            self.allocate(tables, size)
            host_blocks = size.host_blocks, *self.cache.shape[1:]
            self._host_cache = allocate_host_tier(host_blocks, self.dtype, self.on_gpu)
            if self.on_gpu:
                self._disk_stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
            if self_check.can_use_graphs(self):
                self.capture(choose_buckets(self.config.token_budget))
                launch_seconds = self._time_launching() if self.on_gpu else 0.0
                self.graphs = GraphCosts(self.captured.buckets[-1], launch_seconds)
            self.unreported = record_event(self.device)  # the caches are still being zeroed

    def _time_launching(self) -> float:
        inputs = self.upload_inputs(BatchBuilder().build(), graph_rows=1)
        times = []
        for _ in range(3):
            began = time.perf_counter()
            self.forward(inputs)
            times.append(time.perf_counter() - began)
            torch.cuda.synchronize()
        return min(times)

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
            self.unreported = record_event(self.device)

    def export_block(self, block: int, is_state: bool, target: Bytes) -> None:
        self._copy_beside_steps(torch.from_numpy(target), self.plain.bytes_of(block, is_state))

    def import_block(self, block: int, is_state: bool, source: Bytes) -> None:
        if self.unreported:
            self.unreported.synchronize()
        self._copy_beside_steps(self.plain.bytes_of(block, is_state), torch.from_numpy(source))

    @torch.inference_mode()
    def _copy_beside_steps(self, target: Tensor, source: Tensor) -> None:
        """Copy and wait, on a stream of its own, where it doesn't queue behind the steps."""
        with torch.cuda.stream(self._disk_stream) if self.on_gpu else contextlib.nullcontext():
            target.copy_(source)
