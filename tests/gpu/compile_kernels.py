"""Rehearses a model on CPU tensors, compiling each kernel launch for GPUs and running none."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from camshaft.config import EngineConfig
from camshaft.frontend.model.families import read_shape
from camshaft.protocol.messages import ModelSource
from camshaft.workers.loading import load_backend
from camshaft.workers.ranks.group import Group

SHARED_MEMORY = 99 << 10  # the least that any GPU since Ampere gives a block
compiled = set()


def compile_launch(kernel, *arguments, grid, warmup, **options):
    pairs = list(zip(kernel.params, arguments, strict=True))
    constants = {p.name: value for p, value in pairs if p.is_constexpr or value is None}
    signature = {p.name: "constexpr" if p.name in constants else mangle_type(v) for p, v in pairs}
    aligned = {(p.num,): [["tt.divisibility", 16]] for p, v in pairs if torch.is_tensor(v)}
    for value in filter(torch.is_tensor, arguments):
        assert value.data_ptr() % 16 == 0 and value.is_contiguous(), kernel
        if value.dtype == torch.int32 and kernel.__name__ == "race" and value.dim() == 2:
            value.zero_()  # its winners are used as indexes
    if (key := str([kernel.__name__, signature, constants])) not in compiled:
        compiled.add(key)
        for capability in (80, 90):
            source, target = (
                ASTSource(kernel, signature, constants, aligned),
                GPUTarget("cuda", capability, 32),
            )
            binary = triton.compile(source, target, options)
            assert binary.asm["cubin"] and binary.metadata.shared <= SHARED_MEMORY, key
            print(f"{kernel.__name__}:{capability}")


if __name__ == "__main__":
    JITFunction.run = compile_launch
    sizes = {"vocab_size": 500, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    shape = read_shape(
        {"model_type": "qwen3", "num_attention_heads": 4, "num_key_value_heads": 2, **sizes}
    )
    settings = {"backend": "cuda", "device": "cpu", "dtype": "bfloat16", "load_format": "dummy"}
    backend = load_backend(EngineConfig(model="none", **settings), ModelSource(shape, []), Group())
    backend.rehearse()
