"""Compiles the kernels of real models for GPUs that aren't there, and reports what each one takes.

It fails if a kernel exceeds its GPU's shared memory, or spills registers in a loop. Each launch of
a start-up goes through Triton's own launcher, so it is specialized as on a GPU. Nothing is run.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import product
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.shapes import SHAPES
from camshaft.protocol.gguf_tensors import QUANTIZED_TYPES
from camshaft.workers.backends.cuda import adapters, backend, matrices  # noqa: F401 (it sets Triton up)
from camshaft.workers.backends.cuda.tiles import Tiles
from tests.support.gguf_models import random_matrix
from tests.support.launch_only import launch_only
from tests.support.quantized_checkpoints import SAFETENSORS_TYPES
from tests.support.stand_in_gpu import StandInGpu

# Bytes per thread block, by compute capability, from NVIDIA's CUDA programming guide
SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}
MODELS = ["llama-8b", "llama-1b", "qwen3-30b-a3b", "qwen3.5-35b-a3b", "gemma4-31b", "bert-base"]
LAYERS = {
    "qwen3.5-35b-a3b": 4,
    "gemma4-31b": 6,
    "lfm2-1.2b": 2,
}  # enough for each kind. Otherwise 1


class Usage(NamedTuple):
    registers: int
    stack: int
    shared: int
    loop_instructions: int  # in the longest innermost loop
    loop_spills: int  # loads and stores of the stack, in innermost loops


def inspect(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        resources = subprocess.check_output(command, text=True)
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name]
        loops = innermost_loops(
            subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", resources).groups())
    spills = sum(bool(re.search(r"\b(LDL|STL)\b", line)) for loop in loops for line in loop)
    return Usage(registers, stack, binary.metadata.shared, max(map(len, loops), default=0), spills)


def innermost_loops(assembly):
    """A loop runs from a label to a branch back to it."""
    instructions, labels, loops = [], {}, []
    for line in assembly.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif re.match(r"\s+/\*[0-9a-f]+\*/", line):
            instructions.append(line)
            branch = re.search(r"BRA.*`\((\.L_x_\d+)\)", line)
            if branch and branch[1] in labels:
                loops.append(range(labels[branch[1]], len(instructions)))
    loops = [loop for loop in loops if len(loop) > 8]  # shorter ones only wait
    inner = [a for a in loops if not any(a != b and b[0] in a and b[-1] in a for b in loops)]
    return [instructions[loop.start : loop.stop] for loop in inner]


class AbsentGpu:
    """All of Triton's driver that compiling needs."""

    capability = 0

    def get_current_device(self):
        return self.capability  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class Compiler:
    def __init__(self, capabilities):
        self.capabilities = capabilities
        self.usages = defaultdict(dict)  # by kernel, and then by binary
        self.faults = []
        self.gpu = AbsentGpu()
        triton.runtime.driver.set_active(self.gpu)

    def compile(self, kernel, grid, arguments, keywords):
        usages = self.usages[kernel.__name__]
        for capability in self.capabilities:
            self.gpu.capability = capability
            binary = kernel.run(*arguments, grid=grid, warmup=True, **keywords)
            if binary.hash in usages:
                continue
            usage = usages[binary.hash] = inspect(binary)
            if usage.shared > SHARED_MEMORY[capability] or usage.loop_spills:
                constants = {n: v for n, v in keywords.items() if not torch.is_tensor(v)}
                kinds = {str(each.dtype) for each in arguments if torch.is_tensor(each)}
                self.faults.append(f"{kernel.__name__} sm_{capability} {usage} {kinds} {constants}")

    def start_model(self, name, dtype, batch_invariant):
        config = SHAPES[name] | {"num_hidden_layers": LAYERS.get(name, 1)}
        settings = {"dtype": dtype, "batch_invariant": batch_invariant, "enforce_eager": True}
        with launch_only(config, self.compile, **settings):
            pass

    def multiply_and_look_up(self, type_name, dtype):
        """Launch each shape of tile, split and whole, at the sizes of Llama-3.1-8B's matrices."""
        with StandInGpu(runs=False) as gpu:
            gpu.on_kernel = self.compile
            device = torch.device("cuda")
            stored = random_matrix(type_name, 64, 4096)
            [part] = matrices.load_matrix([stored], None, 1, dtype, device).parts
            for outputs, rows, is_invariant in product((4096, 28672), (1, 64, 512), (False, True)):
                matrix = matrices.DeviceMatrix([part._replace(outputs=outputs)], None)
                x = torch.empty(rows, 4096, dtype=dtype, device=device)
                matrices.multiply(x, matrix, Tiles(is_invariant, 4 * 132))
            matrices.look_up(torch.empty(2, dtype=torch.int32, device=device), matrix, dtype)

    def add_low_rank(self, dtype):
        with StandInGpu(runs=False) as gpu:
            gpu.on_kernel = self.compile
            x, product = (torch.empty(8, n, dtype=dtype, device="cuda") for n in (4096, 28672))
            adapters.add_low_rank(product, x, torch.empty(8, dtype=torch.int64, device="cuda"), 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", nargs="+", type=int, default=list(SHARED_MEMORY))
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"])
    parser.add_argument("--models", nargs="*", choices=SHAPES, default=MODELS)
    parser.add_argument("--types", nargs="*", default=[*QUANTIZED_TYPES, *SAFETENSORS_TYPES])
    given = parser.parse_args()
    compiler = Compiler(given.gpus)
    for dtype, name, is_invariant in product(given.dtypes, given.models, (False, True)):
        compiler.start_model(name, dtype, is_invariant)
    for dtype, type_name in product(given.dtypes, given.types):
        compiler.multiply_and_look_up(type_name, getattr(torch, dtype))
    for dtype in given.dtypes:
        compiler.add_low_rank(getattr(torch, dtype))
    print("The most of any variant:")
    print("| kernel | variants | registers | stack | shared | loop's instructions | its spills |")
    for name, usages in sorted(compiler.usages.items()):
        most = map(max, zip(*usages.values(), strict=True))
        print(f"| {name} | {len(usages)} | {' | '.join(map(str, most))} |")
    sys.exit("\n".join(compiler.faults) or 0)


if __name__ == "__main__":
    main()
