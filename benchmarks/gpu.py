"""Camshaft on a GPU, with made-up weights, so that nothing is downloaded."""

import argparse
import importlib.util
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # Camshaft need not be installed

from workloads import Shape, exactly, random_prompt

from camshaft import LLM
from camshaft.frontend.model.families import read_shape
from camshaft.protocol.sharding import WHOLE_MODEL
from camshaft.system.gpus import find_gpus

BASELINE_SECONDS = 120  # after this long, transformers begins no further batch
_SIZES = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads head_dim"""
COMMON = {"max_position_embeddings": 4096, "dtype": "bfloat16"}


def shape(model_type: str, tied: bool, *sizes: int) -> dict[str, object]:
    fields = dict(zip(_SIZES.split(), sizes, strict=True))
    return COMMON | fields | {"model_type": model_type, "tie_word_embeddings": tied}


class Setup(NamedTuple):
    device: str
    config: dict[str, object]
    shapes: list[Shape]  # of the requests that measure throughput
    stream: Shape
    urgent: Shape


MODELS = {
    "llama-8b": shape("llama", False, 128256, 4096, 14336, 32, 32, 8, 128),
    "qwen3-0.6b": shape("qwen3", True, 151936, 1024, 3072, 28, 16, 8, 128),
}


def start(setup: Setup, folder: str, **settings: object) -> LLM:
    Path(folder, "config.json").write_text(json.dumps(setup.config))
    llm = LLM(folder, load_format="dummy", backend="cuda", device=setup.device, **settings)
    throughput(llm, [(n, 2) for n, _ in setup.shapes[:8]])
    return llm


def throughput(llm: LLM, shapes: list[Shape], priority: int = 0) -> float:
    """In output tokens a second."""
    prompts, params = [random_prompt(n) for n, _ in shapes], [exactly(n) for _, n in shapes]
    began = time.perf_counter()
    llm.generate(prompts, params, priority=priority, use_tqdm=False)
    return sum(n for _, n in shapes) / (time.perf_counter() - began)


def latency(llm: LLM, request: Shape) -> tuple[float, float]:
    """Seconds to the first token, and for each further one."""
    times = llm.generate(random_prompt(request[0]), exactly(request[1]), use_tqdm=False)[0].metrics
    rest = times.total_seconds - times.first_token_seconds
    return times.first_token_seconds, rest / (request[1] - 1)


def one_stream(llm: LLM, setup: Setup) -> float:
    return 1 / statistics.median(latency(llm, setup.stream)[1] for _ in range(3))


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


def priority(llm: LLM, setup: Setup, rate_alone: float) -> str:
    """Urgent requests take a twentieth of the time, beside the requests that measure throughput."""
    idle, loaded = [latency(llm, setup.urgent) for _ in range(5)], []
    first, further = map(statistics.median, zip(*idle, strict=True))
    with ThreadPoolExecutor() as threads:
        bulk = threads.submit(throughput, llm, setup.shapes, 10)
        while not loaded or not bulk.done():
            time.sleep(min(19 * (first + further * setup.urgent[1]), 5))
            loaded.append(latency(llm, setup.urgent))
    firsts, furthers = zip(*(loaded[:-1] or loaded), strict=True)  # the last came after the end
    return (
        f"first token {statistics.median(firsts) / first:.2f} (worst {max(firsts) / first:.2f}), "
        f"per token {statistics.median(furthers) / further:.2f}, "
        f"bulk rate {bulk.result() / rate_alone:.2f}, from {len(firsts)} urgent requests"
    )


def pause_after_a_kill(llm: LLM, setup: Setup) -> float:
    next(stream := llm.stream(random_prompt(setup.stream[0]), exactly(setup.stream[1])))
    [core] = psutil.Process().children()
    core.children()[0].kill()
    times = [time.perf_counter(), *(time.perf_counter() for _ in stream)]
    return max(later - earlier for earlier, later in pairwise(times))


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

    def generate(shapes: list[Shape]) -> None:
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
    parser.add_argument("--shape", choices=MODELS, default="llama-8b")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes under Triton's interpreter, with no GPU"
    )
    given, rng = parser.parse_args(), random.Random(0)
    if given.rehearse:
        os.environ.update(TRITON_INTERPRET="1", REHEARSE="1")
        tiny = shape("qwen3", False, 256, 64, 64, 1, 2, 1, 16)
        return Setup("cpu", tiny, [(4, 2), (6, 3)], (4, 3), (2, 2))
    shapes = [(rng.randint(100, 1024), rng.randint(100, 1024)) for _ in range(256)]
    return Setup("cuda", MODELS[given.shape], shapes, (128, 256), (64, 16))


def report(name: str, figure: str) -> None:
    print(f"| {name} | {figure} |", flush=True)


def main(setup: Setup, folder: str) -> None:
    print(find_gpus(1)[0].name if setup.device == "cuda" else "A rehearsal: these mean nothing.")
    with start(setup, folder, batch_invariant=False) as llm:
        stream, (rate, idle) = one_stream(llm, setup), watched_throughput(llm, setup)
        report(f"{len(setup.shapes)} requests", f"{rate:,.0f} tok/s; the GPU idle: {idle}")
        report("priority, against idle", priority(llm, setup, rate))
        report("a stream's pause after a kill", f"{pause_after_a_kill(llm, setup):.1f} s")
    with start(setup, folder, batch_invariant=True) as llm:
        kept = one_stream(llm, setup) / stream, throughput(llm, setup.shapes) / rate
    report("batch_invariant", "{:.0%} of one stream's rate, {:.0%} of the throughput".format(*kept))
    # Only now does this process take memory on the GPU.
    report("one stream", f"{stream:.0f} tok/s, {stream / bandwidth_limit(setup):.0%} of the limit")
    if importlib.util.find_spec("transformers"):
        baseline, requests = transformers_throughput(setup)
        report("throughput against transformers", f"{rate / baseline:.1f}x, on {requests} requests")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(read_setup(), temporary)
