"""Each benchmark still runs. `REHEARSE=1` makes it tiny, and nothing here looks at its timings."""

import json
import os
import re
import shlex
import sys
from datetime import datetime, timedelta

import pytest

from tests.support.browser import find_chromium
from tests.support.models import REAL_MODEL
from tests.support.processes import CHECKOUT, run

BENCHMARKS = CHECKOUT / "benchmarks"
# Each command, and a pattern for a line near the end of what it prints
RUNS = {
    "adapters.py --rounds 1 --cases priority speed": r"8 adapters \| \d",
    "amx.py --rounds 1": r"256 rows \| AMX \d",
    "attention.py --rounds 1": r"global layers \| int8 \| 300 \| \d",
    "bulk_rate.py --rounds 1 --cases slots one-priority": r"one-priority \| \d",
    "chaos.py": r"after each wave",
    "cluster_chaos.py": r"bit-identical.* \| 60 of 60 \| 20 of 20",
    "cluster_replay.py trace.jsonl --rates 1": r"Camshaft \| \d",
    "contention.py --rounds 1 --cases slots --chart chart.svg": r"slots \| \d",
    "costly_requests.py --model {tiny} --samples 1": r"\| `echo`.*400",
    "disk.py --rounds 1 --computations 1": r"token while KV is written.* \| \d",
    "disk.py --mooncake trace.jsonl": r"with the disk \| [1-9]",
    "embeddings.py throughput --rounds 1 --peers sentence-transformers": r"cosine >= (0.99|1)",
    "embeddings.py queries --rounds 1": r"indexing: \d",
    "everyday.py --rounds 1": r"1,000-token opening \| \d",
    "footprint.py": r"when idle.* \| \d",
    "gpu.py --rehearse": r"against transformers \| \d",
    "gpu_steps.py": r"qwen3.5-9b \| urgent streams: 1 \| \d",
    "http_overhead.py --rounds 1": r"connect.* \| \d",
    "images.py --rounds 1": r"A 400 for noise: \d",
    "limits.py": r"\d GB/s",
    "model_chaos.py": r"bit-identical.* \| 24 of 24",
    "overlap.py": r"\| 3 \| \d",
    "page_cost.py --rounds 1": r"with Chromium \| \d",
    "perplexity.py --pieces 1 --settings default": r"default \| \d",
    f"rank_memory.py --model {REAL_MODEL}": r"\| 2 \| \[\d",
    "replicas.py hits --mooncake trace.jsonl": r"requests, against its share \| \d",
    "replicas.py hop --rounds 1": r"streamed token, µs \| \d",
    "replicas.py priority --rounds 1 --model {tiny}": r"both replicas \| \d",
    "request_paths.py": r"embedding \| \d",
    "scaling.py": r"gemma3-1b \| 300 \| decode \| \d",
    "scheduler_cost.py": r"1,024 \| 0 \| 1 \| \d",
    "several_models.py --rounds 1": r"generating, generating \| \d",
    "side_by_side.py --rounds 1 --transformers --save figures.json "
    "--workloads single prompt batch throughput long burst": r"burst.* \| \d",
    f"speculation.py ngram --rounds 1 --model {REAL_MODEL}": r"CSV file.* \| \d",
    "start_up.py --rounds 1": r"Camshaft \| \d",
    "step_cost.py --rounds 1": r"16x1 \| \d",
    "step_cost.py --rounds 1 --bandwidth": r"share of that: \d",
    "steps_in_flight.py": r"\| 4 \| \d",
    "stored_batches.py --tiny --count 1 --rounds 1": r"Speed-up: \d",
    "streams.py --rounds 1": r"64 short streamed requests \| \d",
    "structured.py": r"streams: 4 \| \d",
    "trace_replay.py trace.csv trace.csv --seconds 2 --chart chart.svg": r"slowdown 2 \| 6 \| \d",
    "window_memory.py --tokens 40": r"given back: \d",
}


def can_make_networks():
    links = "ip link add name bridge0 type bridge && ip link add name node type veth"
    return run("sh", "-c", f"unshare -rnpf --mount-proc sh -c '{links}'").returncode == 0


def test_no_benchmark_is_left_out():
    programs = {path.name for path in BENCHMARKS.glob("*.py") if "__main__" in path.read_text()}
    assert programs == {command.split()[0] for command in RUNS}


@pytest.mark.long
@pytest.mark.real_model
@pytest.mark.parametrize("command", RUNS, ids=lambda command: command.split(" --")[0])
def test_a_tiny_run(command, tiny_model, tmp_path):
    if command == "cluster_chaos.py" and not can_make_networks():
        pytest.skip("This machine doesn't allow network namespaces.")
    if command.startswith("page_cost.py") and not find_chromium():
        pytest.skip("There is no chromium on the PATH.")
    times = (datetime(2023, 11, 16) + timedelta(seconds=n / 2) for n in range(24))
    rows = "".join(f"{time},300,20\n" for time in times)
    (tmp_path / "trace.csv").write_text(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}")
    conversations = (list(range(first, first + 20)) for first in (0, 20, 40, 0, 20))
    lengths = {"input_length": 10_000, "output_length": 2}
    requests = ({"timestamp": n, "hash_ids": ids} | lengths for n, ids in enumerate(conversations))
    lines = "".join(f"{json.dumps(each)}\n" for each in requests)
    (tmp_path / "trace.jsonl").write_text(lines)
    program, *arguments = shlex.split(command.format(tiny=tiny_model))
    environment = os.environ | {"REHEARSE": "1"}
    done = run(sys.executable, BENCHMARKS / program, *arguments, cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stderr
    assert re.search(RUNS[command], done.stdout), done.stdout
