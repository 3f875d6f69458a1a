"""Camshaft and transformers on a GPU, with made-up weights, so that nothing is downloaded."""

import argparse
import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # Camshaft need not be installed

from workloads import exactly, random_prompt

from camshaft import LLM
from camshaft.frontend.model.families import read_shape
from camshaft.protocol.sharding import shard_model

BASELINE_SECONDS = 120  # the longest that transformers may take
_SIZES = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads head_dim"""
COMMON = {"max_position_embeddings": 4096, "dtype": "bfloat16"}


def shape(model_type: str, tied: bool, *sizes: int) -> dict[str, object]:
    fields = dict(zip(_SIZES.split(), sizes, strict=True))
    return COMMON | fields | {"model_type": model_type, "tie_word_embeddings": tied}


QWEN3_0_6B = shape("qwen3", True, 151936, 1024, 3072, 28, 16, 8, 128)
LLAMA3_8B = shape("llama", False, 128256, 4096, 14336, 32, 32, 8, 128)


def start(config: dict[str, object], device: str) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return LLM(folder, load_format="dummy", backend="cuda", device=device)


def ours(
    config: dict[str, object], shapes: list[tuple[int, int]], device: str
) -> tuple[float, str]:
    """Tokens a second, and the GPU's own figure for how much of the time it was idle."""
    with start(config, device) as llm:
        llm.generate([random_prompt(n) for n, _ in shapes[:8]], exactly(8), use_tqdm=False)
        prompts, params = [random_prompt(n) for n, _ in shapes], [exactly(n) for _, n in shapes]
        query = [
            "nvidia-smi",
            "-i",
            "0",
            "--query-gpu=utilization.gpu",
            "--format=csv,noheader,nounits",
            "-lms",
            "100",
        ]
        watcher = subprocess.Popen(query, stdout=subprocess.PIPE) if device == "cuda" else None
        began = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        rate = sum(n for _, n in shapes) / (time.perf_counter() - began)
    if not watcher:
        return rate, "no GPU"
    watcher.terminate()
    samples = [int(line) for line in watcher.communicate()[0].split() if line.isdigit()]
    during = samples[2 : int(10 * sum(n for _, n in shapes) / rate)]
    return rate, f"{100 - sum(during) / len(during):.1f}%" if during else "not reported"


def theirs(config: dict[str, object], shapes: list[tuple[int, int]], device: str) -> float | None:
    """One padded batch, which runs until its longest answer is done. None if it takes too long."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**config), dtype=torch.bfloat16
        )
    model.generation_config.eos_token_id, width = None, max(n for n, _ in shapes)
    ids = torch.tensor([[0] * (width - n) + random_prompt(n) for n, _ in shapes], device=device)
    for tokens in (2, max(n for _, n in shapes)):  # a warm-up first
        began = time.perf_counter()
        limits = {"max_new_tokens": tokens, "max_time": BASELINE_SECONDS}
        output = model.generate(ids, attention_mask=ids != 0, do_sample=False, **limits).cpu()
    if output.shape[1] < width + tokens:
        return None
    return sum(n for _, n in shapes) / (time.perf_counter() - began)


def one_stream(config: dict[str, object], tokens: int, device: str) -> float:
    with start(config, device) as llm:
        for _ in range(2):
            times = llm.generate(random_prompt(128), exactly(tokens), use_tqdm=False)[0].metrics
    return (tokens - 1) / (times.total_seconds - times.first_token_seconds)


def bytes_per_second(device: str) -> float:
    data = torch.ones(1 << 28, device=device)
    data.sum().item()
    began = time.perf_counter()
    [data.sum() for _ in range(20)][-1].item()
    return 20 * data.nbytes / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes under Triton's interpreter, with no GPU"
    )
    device, small, large, requests, lengths = "cuda", QWEN3_0_6B, LLAMA3_8B, 256, (100, 1024)
    if parser.parse_args().rehearse:
        small = large = shape("qwen3", False, 30000, 64, 64, 2, 4, 2, 16)
        device, requests, lengths = "cpu", 4, (4, 16)
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU. --rehearse tries this script without one.")
    rng = random.Random(0)
    shapes = [(rng.randint(*lengths), rng.randint(*lengths)) for _ in range(requests)]

    (rate, idle), stream = ours(small, shapes, device), one_stream(large, lengths[1] // 4, device)
    big = read_shape(large)
    weights = shard_model(big, 1)[0].count_weights(big) - big.vocab_size * big.hidden_size
    limit = bytes_per_second(device) / (2 * weights)  # a token reads all but the embedding
    print(torch.cuda.get_device_name() if device == "cuda" else "A rehearsal: these mean nothing.")
    print(
        f"| Qwen3-0.6B's shape, {requests} requests, tok/s | {rate:,.0f} |\n| GPU idle | {idle} |"
    )
    print(
        f"| 8B shape, one stream, tok/s | {stream:.0f}, {stream / limit:.0%} of the limit |",
        flush=True,
    )
    if not importlib.util.find_spec("transformers"):
        ratio = "not measured: it isn't installed"
    elif baseline := theirs(small, shapes, device):
        ratio = f"{rate / baseline:.1f}x"
    else:
        ratio = f"not measured: it needs more than {BASELINE_SECONDS} s"
    print(f"| throughput against transformers | {ratio} |")


if __name__ == "__main__":
    main()
