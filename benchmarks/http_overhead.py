"""Throughput over HTTP and in process, the cost of storing a response, and a client's imports."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from urllib.request import urlopen

from serving import camshaft_server
from side_by_side import output_rate
from workloads import (
    DEFAULT_MODEL,
    NO_LOOKUP,
    SLOTS,
    describe_machine,
    exactly,
    random_prompt,
    sized,
    summary,
    throughput_shapes,
)

from camshaft import LLM

IMPORT = """
import time
start = time.perf_counter()
from camshaft import connect
import camshaft.frontend.remote.remote_engine, uvloop  # what calling it imports
print(time.perf_counter() - start)
"""


def in_process(llm: LLM) -> float:
    shapes, start = throughput_shapes(), time.perf_counter()
    prompts = [random_prompt(length) for length, _ in shapes]
    llm.generate(prompts, [exactly(tokens) for _, tokens in shapes], use_tqdm=False)
    return sum(tokens for _, tokens in shapes) / (time.perf_counter() - start)


def storing_seconds(url: str) -> float:
    """Time short responses with and without `store`, in alternation, and subtract the medians."""
    seconds = {True: [], False: []}
    for store in [True, False] * sized(100, 2):
        body = {"input": "Say something. " * 100, "max_output_tokens": 1, "store": store}
        start = time.perf_counter()
        with urlopen(f"{url}/v1/responses", json.dumps(body).encode()) as reply:
            reply.read()
        seconds[store].append(time.perf_counter() - start)
    return statistics.median(seconds[True]) - statistics.median(seconds[False])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model, rounds = arguments.model, range(arguments.rounds)
    with (
        camshaft_server(model, "--max-num-seqs", SLOTS) as client,
        LLM(model, max_num_seqs=SLOTS, speculative_config=NO_LOOKUP) as llm,
    ):
        pairs = [(output_rate(client, throughput_shapes(), 1), in_process(llm)) for _ in rounds]
        storing = [1000 * storing_seconds(client.url) for _ in rounds]
    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in rounds]

    print(f"{model} on {describe_machine()}: median (range) of {arguments.rounds} rounds")
    print(f"| over HTTP, against in process | {summary([a / b for a, b in pairs], 3)} |")
    print(f"| storing a response, ms | {summary(storing, 2)} |")
    print(f"| imports for `connect()`, s | {summary(imports, 2)} |")


if __name__ == "__main__":
    main()
