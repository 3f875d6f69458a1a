"""Camshaft on a GPU, with made-up weights, so that nothing is downloaded."""

import argparse
import importlib.util
import os
import random
import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # Camshaft need not be installed

from shapes import SHAPES, shape

from camshaft import LLM
from camshaft.frontend import checkup
from camshaft.frontend.checkup import Lengths, Workload, random_prompt, throughput
from camshaft.frontend.model.families import read_shape
from camshaft.protocol.gguf_tensors import GGUF_SCHEMES
from camshaft.protocol.sharding import WHOLE_MODEL
from camshaft.system.gpus import find_gpus

BASELINE_SECONDS = 120  # after this long, transformers begins no further batch


class Setup(NamedTuple):
    device: str
    workload: Workload

    @property
    def config(self) -> dict[str, Any]:
        return self.workload.model

    @property
    def shapes(self) -> list[Lengths]:
        return self.workload.bulk


def watched_throughput(llm: LLM, setup: Setup) -> tuple[float, str]:
    """With the GPU's own figure for how much of the time it was idle."""
    if setup.device != "cuda":
        return throughput(llm, setup.shapes), "no GPU"
    # By UUID: nvidia-smi's numbers ignore CUDA_VISIBLE_DEVICES.
    query = f"nvidia-smi --id=GPU-{find_gpus(1)[0].uuid} --query-gpu=utilization.gpu -lms 100"
    command = [*query.split(), "--format=csv,noheader,nounits"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        try:
            rate = throughput(llm, setup.shapes)
        finally:
            watcher.terminate()
        busy = [int(word) for word in watcher.communicate()[0].split() if word.isdigit()][2:]
    return rate, f"{100 - statistics.mean(busy):.1f}%" if busy else "not reported"


def q4_k_speed_up(setup: Setup) -> float:
    """One row through an MLP's matrices as Q4_K, against bfloat16. No cache holds the weights."""
    import triton.testing

    from camshaft.workers.backends.cuda import backend, matrices, tiles  # noqa: F401
    from camshaft.workers.weights.gguf_blocks import DECODERS
    from camshaft.workers.weights.matrices import Quantized

    device = torch.device(setup.device)
    on_gpu = setup.device == "cuda"
    processors = torch.cuda.get_device_properties().multi_processor_count if on_gpu else 1
    hidden, inner = setup.config["hidden_size"], setup.config["intermediate_size"]
    packed, plain = [], []
    for outputs, inputs in [(2 * inner, hidden), (hidden, inner)] * (8 if on_gpu else 1):
        records = np.ones((outputs, inputs // 256, 144), np.uint8)
        stored = Quantized(GGUF_SCHEMES["Q4_K"], records, DECODERS["Q4_K"], range(inputs))
        x = torch.ones(1, inputs, dtype=torch.bfloat16, device=device)
        matrix = matrices.load_matrix([stored], None, 1, x.dtype, device)
        packed.append((matrices.multiply, x, matrix, tiles.Tiles(False, 4 * processors)))
        plain.append((torch.nn.functional.linear, x, x.repeat(outputs, 1)))

    def seconds(calls: list[tuple[Any, ...]]) -> float:
        def run() -> None:
            for function, *arguments in calls:
                function(*arguments)

        if on_gpu:
            return triton.testing.do_bench_cudagraph(run)
        return timeit.timeit(run, number=1)

    return seconds(plain) / seconds(packed)


def bandwidth_limit(setup: Setup) -> float:
    """The tokens a second at which reading the weights would take all of the time."""
    data = torch.ones(1 << 28 if setup.device == "cuda" else 1 << 20, device=setup.device)
    data.sum().item()
    began = time.perf_counter()
    [data.sum() for _ in range(20)][-1].item()
    bytes_per_second = 20 * data.nbytes / (time.perf_counter() - began)
    model = read_shape(setup.config)
    unread = 0 if model.tie_word_embeddings else model.vocab_size * model.hidden_size
    return bytes_per_second / (2 * (model.count_weights(WHOLE_MODEL) - unread))


def transformers_throughput(setup: Setup) -> tuple[float, int]:
    """Of as many padded batches as there is time for, and their number of requests."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**setup.config)
    with torch.device(setup.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None

    def generate(shapes: list[Lengths]) -> None:
        width, tokens = map(max, zip(*shapes, strict=True))
        rows = [[0] * (width - n) + random_prompt(n) for n, _ in shapes]
        ids = torch.tensor(rows, device=setup.device)
        model.generate(ids, attention_mask=ids != 0, do_sample=False, max_new_tokens=tokens).cpu()

    # Its cache grows by copying, and its prompts go in one pass, so KV gets a third of the room.
    free = torch.cuda.mem_get_info()[0] if setup.device == "cuda" else 1 << 30
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    longest = sum(map(max, zip(*setup.shapes, strict=True)))
    size = max(free // 3 // (token_bytes * longest), 1)
    in_order = sorted(setup.shapes, key=lambda each: each[1])  # so that a batch ends together
    batches = [in_order[first : first + size] for first in range(0, len(in_order), size)]
    generate([(8, 2)])
    done, began = [], time.perf_counter()
    for batch in random.sample(batches, len(batches)):
        if time.perf_counter() - began < BASELINE_SECONDS:
            generate(batch)
            done += batch
    return sum(n for _, n in done) / (time.perf_counter() - began), len(done)


def read_setup() -> Setup:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes under Triton's interpreter, with no GPU"
    )
    given, rng = parser.parse_args(), random.Random(0)
    if given.rehearse:
        os.environ.update(TRITON_INTERPRET="1", REHEARSE="1")
        tiny = shape("qwen3", 256, 256, 256, 1, 2, 1, 16, max_position_embeddings=64)
        return Setup("cpu", Workload(tiny, (4, 3), (2, 2), [(4, 2), (6, 3)]))
    bulk = [(rng.randint(100, 1024), rng.randint(100, 1024)) for _ in range(256)]
    model = SHAPES[given.shape] | {"max_position_embeddings": 4096}
    return Setup("cuda", Workload(model, (128, 256), (64, 16), bulk))


def report(name: str, figure: str) -> None:
    print(f"| {name} | {figure} |", flush=True)


def main(setup: Setup) -> None:
    print(find_gpus(1)[0].name if setup.device == "cuda" else "A rehearsal: these mean nothing.")
    workload = setup.workload
    where = {"backend": "cuda", "device": setup.device}
    warm_up = [(length, 2) for length, _ in setup.shapes[:8]]
    with checkup.start(setup.config, batch_invariant=False, **where) as llm:
        throughput(llm, warm_up)
        stream = checkup.one_stream(llm, workload.stream)
        rate, idle = watched_throughput(llm, setup)
        report(f"{len(setup.shapes)} requests", f"{rate:,.0f} tok/s; the GPU idle: {idle}")
        report("priority, against idle", str(checkup.priority(llm, workload, rate)))
        _, pause = checkup.survives_a_kill(llm, workload.stream)
        report("a stream's pause after a kill", f"{pause:.1f} s")
    with checkup.start(setup.config, batch_invariant=True, **where) as llm:
        throughput(llm, warm_up)
        kept = (
            checkup.one_stream(llm, workload.stream) / stream,
            throughput(llm, setup.shapes) / rate,
        )
    report("batch_invariant", "{:.0%} of one stream's rate, {:.0%} of the throughput".format(*kept))
    # Only now does this process take memory on the GPU.
    report("one stream", f"{stream:.0f} tok/s, {stream / bandwidth_limit(setup):.0%} of the limit")
    report("one row as Q4_K, against bfloat16", f"{q4_k_speed_up(setup):.2f}x")
    if importlib.util.find_spec("transformers"):
        baseline, requests = transformers_throughput(setup)
        report("throughput against transformers", f"{rate / baseline:.1f}x, on {requests} requests")


if __name__ == "__main__":
    main(read_setup())
