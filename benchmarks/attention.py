"""The CPU's attention far into the context, against the limits of its memory and its arithmetic.

Each model has a real one's heads and layers' worth of KV, and matrices too small to take any time.
A decode is limited by reading the KV, and a prompt by multiplying. Each step is followed by a
measure of its limit, because a virtual machine's speed changes within seconds.
"""

import argparse
import statistics
import time
from itertools import product

import limits
from shapes import shape
from step_cost import BLOCK_SIZE, start_with_made_up_weights, time_step
from workloads import describe_machine, sized

from camshaft.workers.running.runner import Runner

HEADS = {  # query heads, KV heads, and their width
    "SmolLM2-135M": (9, 3, 64),
    "SmolLM2-1.7B": (32, 32, 64),
    "Llama-3.1-8B": (32, 8, 128),
    "Gemma 3 1B, global layers": (4, 1, 256),
}
CONTEXTS = sized((8_000, 32_000), (300,))
PROMPT_ROWS = sized(256, 8)
KV_WIDTH = sized(8192, 1)  # over all layers: at 8,000 tokens, more than any CPU cache holds


def start(heads: int, kv_heads: int, width: int, kv_cache_dtype: str) -> Runner:
    layers = -(-KV_WIDTH // (kv_heads * width))
    sizes = shape("llama", 256, heads * 2, 32, layers, heads, kv_heads, width)
    runner = start_with_made_up_weights(sizes, kv_cache_dtype=kv_cache_dtype, max_num_seqs=1)
    runner.backend.cache[:] = 0  # or it would all be one page of zeros, and cached
    return runner


def time_program(runner: Runner, rows: int, context: int) -> float:
    """Leaves out admitting the request, which takes as long as a short decode."""
    interpreter, seconds = runner.backend._interpreter, []
    run = interpreter.run

    def timed(*arguments: object) -> None:
        began = time.perf_counter()
        run(*arguments)
        seconds.append(time.perf_counter() - began)

    interpreter.run = timed
    time_step(runner, 1, rows, context, scores_all=False)
    del interpreter.run
    return seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kv-cache-dtypes", nargs="+", default=["auto", "int8"])
    given = parser.parse_args()
    memory = limits.Reader()
    print(
        f"{describe_machine()}\n| heads as in | KV | context | decode, GB/s | of the limit ", end=""
    )
    print("| prompt, billion products a second | of the limit |")
    for (name, (heads, kv_heads, width)), cache in product(HEADS.items(), given.kv_cache_dtypes):
        runner = start(heads, kv_heads, width, cache)
        layers = len(runner.backend.shape.layers)
        for context in CONTEXTS:
            kv_bytes = runner.ready.block_bytes * context / BLOCK_SIZE
            products = 2 * layers * heads * width * PROMPT_ROWS * (context + PROMPT_ROWS / 2)
            rounds = []
            for _ in range(given.rounds):
                decode = statistics.median(time_program(runner, 1, context) for _ in range(5))
                read = kv_bytes / decode
                rounds.append([read / 1e9, read / memory.bytes_a_second(tries=1)])
                rate = products / time_program(runner, PROMPT_ROWS, context)
                rounds[-1] += [rate / 1e9, rate / limits.int16_products_a_second()]
            figures = map(statistics.median, zip(*rounds, strict=True))
            row = "{:.0f} | {:.2f} | {:.0f} | {:.2f}".format(*figures)
            print(
                f"| {name} | {runner.backend.arithmetic.cache} | {context:,} | {row} |", flush=True
            )


if __name__ == "__main__":
    main()
