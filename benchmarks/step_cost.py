"""The time of a worker's step by its number of rows, without the processes around it.

A step of a few rows reads the same weights as a step of one, so it should cost little more. That
sets what speculation gains, and how much bulk work can ride along with an urgent request.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import limits
from workloads import DEFAULT_MODEL, describe_machine, random_prompt, summary

from camshaft.config import build_config
from camshaft.frontend.model.loading import find_model
from camshaft.protocol.messages import Sampling
from camshaft.protocol.steps import Admission, Step
from camshaft.workers.backends.cpu.codegen.host import STREAMS
from camshaft.workers.backends.cpu.kernels.linear import LinearArguments
from camshaft.workers.backends.cpu.kernels.operation import QUANTIZED
from camshaft.workers.loop import create_runner
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.running.runner import Runner

BLOCK_SIZE = 16


def start_runner(**settings: object) -> Runner:
    """A worker's runner on the CPU, in this process."""
    config = build_config(settings | {"device": "cpu"})
    return create_runner(find_model(config).start, memoryview(bytearray(128)), Communicator())


def start_with_made_up_weights(shape: dict[str, object], **settings: object) -> Runner:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        return start_runner(model=folder, load_format="dummy", **settings)


def time_step(
    runner: Runner, requests: int, rows: int, context: int, scores_all: bool = True
) -> float:
    """Each request computes `rows` tokens after `context` others, with logits for all or one."""
    vocabulary = runner.backend.shape.vocab_size
    scored = 1 if scores_all else context + rows
    length, slots = context + rows, list(range(requests))
    blocks = -(-length // BLOCK_SIZE) * runner.ready.groups.count
    admissions = [
        Admission(
            slot,
            [token % vocabulary for token in random_prompt(length)],
            length,
            context,
            scored,
            Sampling(temperature=0),
        )
        for slot in slots
    ]
    owners = [slot for slot in slots for _ in range(blocks)]
    places, ids = list(range(blocks)) * requests, list(range(blocks * requests))
    step = Step(1, admissions, owners, places, ids, slots, [rows] * requests, [0] * requests)
    if runner.ready.groups.num_states:
        step.source_states, step.target_states = slots, [requests + slot for slot in slots]
    began = time.perf_counter()
    runner.collect(runner.launch(step))
    return time.perf_counter() - began


def count_weight_bytes(runner: Runner) -> int:
    """The bytes that a dense model's matrices take as they are packed."""
    layers = [each for _, each in runner.backend.table.operations]
    matrices = [each.matrix for each in layers if isinstance(each, LinearArguments)]
    return sum(
        4 * each.panels * each.panel_words * (2 if each.weight_format == QUANTIZED else STREAMS)
        for each in matrices
    )


def compare_with_memory(runner: Runner, context: int, rounds: int) -> None:
    """A virtual machine's bandwidth changes within seconds, so each step has its own measure."""
    limit = limits.Reader()
    rates, shares = [], []
    for _ in range(rounds):
        best = limit.bytes_a_second(tries=1)
        seconds = statistics.median(time_step(runner, 1, 1, context) for _ in range(3))
        rates.append(best / 1e9)
        shares.append(count_weight_bytes(runner) / seconds / best)
    print(f"| memory, GB/s: {summary(rates)} | the weights' share of that: {summary(shares, 2)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization")
    parser.add_argument("--kv-cache-dtype")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--steps", nargs="+", default=["1x1", "1x6", "6x1", "16x1"], metavar="REQUESTSxROWS"
    )
    parser.add_argument(
        "--bandwidth", action="store_true", help="Compare one row's step with reading memory."
    )
    arguments = parser.parse_args()
    settings = {
        name: getattr(arguments, name)
        for name in ("model", "dtype", "quantization", "kv_cache_dtype")
    }
    runner = start_runner(**settings, max_num_batched_tokens=512)
    if arguments.bandwidth:
        compare_with_memory(runner, arguments.context, arguments.rounds)
        return
    times = defaultdict(list)
    for _ in range(arguments.rounds + 1):
        for step in arguments.steps:
            times[step].append(time_step(runner, *map(int, step.split("x")), arguments.context))
    print(f"{arguments.model} with {runner.ready.numbers}, on {describe_machine()}")
    medians = {step: statistics.median(seconds[1:]) for step, seconds in times.items()}
    for step, seconds in medians.items():
        print(f"| {step} | {1000 * seconds:.1f} ms | {seconds / medians[arguments.steps[0]]:.2f} |")


if __name__ == "__main__":
    main()
