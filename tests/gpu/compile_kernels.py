"""Compiles every kernel for GPUs that aren't there, and holds each to its GPU's shared memory.

The back end runs on CPU tensors, and each launch goes through Triton's own launcher, so it is
specialized as on a GPU. Nothing is run. `make gpu-compile` does every combination.
"""

import argparse
from collections import defaultdict
from itertools import product

import torch
import triton
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from camshaft.config import EngineConfig
from camshaft.frontend.model.families import read_shape
from camshaft.protocol.messages import ModelSource, Start
from camshaft.protocol.model_config import PoolerConfig
from camshaft.workers.backends.cuda import matrices
from camshaft.workers.backends.cuda.tiles import FEW_ROWS, MANY_ROWS
from camshaft.workers.loading import load_backend
from camshaft.workers.ranks.communicator import Communicator
from tests.support.gguf_models import PACKED_ON_GPU, random_matrix

# Bytes per thread block, by compute capability, from NVIDIA's CUDA programming guide
SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}
HEAD_SIZES = 16, 32, 64, 128, 256, 512  # any other is padded to one of these
SIZES = {
    **{"vocab_size": 500, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size_per_layer_input": 0},
    **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
    **{"shared_expert_intermediate_size": 256, "full_attention_interval": 2},
}
most_shared = defaultdict(int)  # by kernel and capability


class AbsentGpu:
    """All of Triton's driver that compiling needs."""

    capability = 0

    def get_current_device(self):
        return self.capability  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compile_instead_of_running(capabilities):
    triton.runtime.driver.set_active(gpu := AbsentGpu())
    run = JITFunction.run

    def compile_launch(kernel, *arguments, grid, warmup, **options):
        given = [*arguments, *options.values()]
        for value in filter(torch.is_tensor, given):
            assert value.data_ptr() % 16 == 0 and value.is_contiguous(), kernel
            if value.dtype == torch.int32 and kernel.__name__ == "race" and value.dim() == 2:
                value.zero_()  # its winners are used as indexes
        for gpu.capability in capabilities:
            binary = run(kernel, *arguments, grid=grid, warmup=True, **options)
            key, shared = (kernel.__name__, gpu.capability), binary.metadata.shared
            constants = [value for value in given if not torch.is_tensor(value)]
            assert binary.asm["cubin"], key
            assert shared <= SHARED_MEMORY[gpu.capability], (key, shared, constants)
            most_shared[key] = max(most_shared[key], shared)

    JITFunction.run = compile_launch


def run_largest_steps(family, dtype, batch_invariant=False, **sizes):
    shape = read_shape({"model_type": family, **SIZES, **sizes})
    if shape.is_encoder:
        shape = replace(shape, pooler=PoolerConfig(mode="mean"))
    settings = {"backend": "cuda", "device": "cpu", "load_format": "dummy", "dtype": dtype}
    config = EngineConfig(model="none", batch_invariant=batch_invariant, **settings)
    source = ModelSource(shape, [])
    load_backend(Start(config, source), source, Communicator()).run_largest_steps()


def multiply_and_look_up(type_name, dtype):
    """Launch every shape of tile. The widest are for matrices as large as a vocabulary."""
    for outputs in (64, 16384):
        stored = random_matrix(type_name, outputs, 512)
        matrix = matrices.load_matrix([stored], None, 1, dtype, torch.device("cpu"))
        for tile_rows in (FEW_ROWS, MANY_ROWS):
            matrices.multiply(torch.zeros(2, 512, dtype=dtype), matrix, tile_rows)
    matrices.look_up(torch.zeros(2, dtype=torch.int32), matrix, dtype)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", nargs="+", type=int, default=list(SHARED_MEMORY))
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--head-sizes", nargs="*", type=int, default=HEAD_SIZES)
    parser.add_argument("--types", nargs="*", default=["F32", *PACKED_ON_GPU])
    parser.add_argument(
        "--families", nargs="*", default=["qwen3_5_moe_text", "gemma4_text", "bert"]
    )
    given = parser.parse_args()
    compile_instead_of_running(given.gpus)
    for dtype, head_dim in product(given.dtypes, given.head_sizes):
        run_largest_steps("qwen3", dtype, head_dim=head_dim)
    for dtype, family in product(given.dtypes, given.families):
        run_largest_steps(family, dtype, batch_invariant=True)
    for dtype, type_name in product(given.dtypes, given.types):
        multiply_and_look_up(type_name, getattr(torch, dtype))
    for (name, capability), shared in sorted(most_shared.items()):
        print(f"{name} sm_{capability}: {shared} of {SHARED_MEMORY[capability]} bytes")
