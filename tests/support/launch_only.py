"""Starts a model of any size on a stand-in GPU that runs nothing, to see what it launches."""

import contextlib
from unittest import mock

import ml_dtypes
import numpy as np
from msgspec.structs import replace

from camshaft.config import EngineConfig
from camshaft.frontend.model.families import read_shape
from camshaft.protocol.messages import ModelSource, Start
from camshaft.protocol.model_config import PoolerConfig
from camshaft.workers import loading
from camshaft.workers.backends.cuda import self_check
from camshaft.workers.loop import create_runner
from camshaft.workers.memory import lazy_zeros
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.weights.checkpoint import Checkpoint
from tests.support.stand_in_gpu import StandInGpu


class _Zeros(Checkpoint):
    """Its tensors take no memory."""

    def __contains__(self, name):
        return "gate_up_proj" in name  # experts in one tensor, which needs no copy

    def _read(self, name, shape, part, axis):
        sizes = [len(part) if n == axis else size for n, size in enumerate(shape)]
        return lazy_zeros(tuple(sizes), ml_dtypes.bfloat16 if len(shape) > 1 else np.float32)


@contextlib.contextmanager
def launch_only(config_json, on_kernel=None, **settings):
    """Yields the stand-in, with an H100's size, and a worker's runner."""
    shape = read_shape(config_json)
    if shape.is_encoder:
        shape = replace(shape, pooler=PoolerConfig(mode="mean"))
    defaults = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "kv_offloading_size": 0}
    defaults |= {"max_model_len": shape.max_position_embeddings, "kv_cache_memory_bytes": 12 << 30}
    config = EngineConfig(model="none", device="cuda", backend="cuda", **defaults | settings)
    with (
        StandInGpu(runs=False, multiprocessors=132, total_bytes=80 << 30) as gpu,
        mock.patch.object(loading, "_open_checkpoint", lambda *_: _Zeros()),
        mock.patch.object(self_check, "check_or_recall"),
    ):
        gpu.on_kernel = on_kernel or gpu.on_kernel
        start = Start(config, ModelSource(shape, []))
        yield gpu, create_runner(start, memoryview(bytearray(128)), Communicator())
