"""Rehearses a model on CPU tensors, compiling each kernel launch for GPUs and running none."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from camshaft.config import EngineConfig
from camshaft.frontend.model.families import read_shape
from camshaft.protocol.messages import ModelSource, Start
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
    sizes = {"vocab_size": 500, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size_per_layer_input": 0}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    experts |= {"shared_expert_intermediate_size": 64, "full_attention_interval": 2}
    settings = {"backend": "cuda", "device": "cpu", "dtype": "bfloat16", "load_format": "dummy"}
    # Their heads have the real models' sizes: 128, 256 and 512.
    for family in ("qwen3", "qwen3_5_moe_text", "gemma4_text"):
        source = ModelSource(read_shape({"model_type": family, **sizes, **experts}), [])
        load_backend(
            Start(EngineConfig(model="none", **settings), source), source, Group()
        ).rehearse()
