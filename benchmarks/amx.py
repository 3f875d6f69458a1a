"""The time of a worker's step of prompt tokens, with AMX and with VNNI alone, taking turns."""

import argparse
import statistics
import time
from collections import defaultdict
from unittest import mock

from workloads import DEFAULT_MODEL, describe_machine, random_prompt

from camshaft.config import build_config
from camshaft.frontend.model.loading import find_model
from camshaft.protocol.messages import Sampling
from camshaft.protocol.steps import Admission, Step
from camshaft.workers.backends.cpu import products
from camshaft.workers.backends.cpu.codegen.host import HAS_AMX
from camshaft.workers.loop import create_runner
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.running.runner import Runner

BLOCK_SIZE = 16
MIN_ROWS = {"AMX": products.AMX_MIN_ROWS, "VNNI": 1 << 30}


def time_prompt(runner: Runner, rows: int) -> float:
    admission = Admission(0, random_prompt(rows), rows, 0, 1, Sampling(temperature=0))
    blocks = list(range(-(-rows // BLOCK_SIZE) * runner.ready.groups.count))
    step = Step(1, [admission], [0] * len(blocks), blocks, blocks, [0], [rows], [0])
    began = time.perf_counter()
    runner.collect(runner.launch(step))
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantization")
    parser.add_argument("--rows", type=int, nargs="+", default=[48, 256])
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    settings = {"model": arguments.model, "quantization": arguments.quantization, "device": "cpu"}
    start = find_model(build_config(settings)).start
    runners = {}
    for name, min_rows in MIN_ROWS.items():
        with mock.patch.object(products, "AMX_MIN_ROWS", min_rows):
            runners[name] = create_runner(start, memoryview(bytearray(128)), Communicator())
    print(f"{arguments.model} on {describe_machine()}, which {'has' if HAS_AMX else 'lacks'} AMX")
    for rows in arguments.rows:
        times = defaultdict(list)
        for _ in range(arguments.rounds + 1):
            for name, runner in runners.items():
                times[name].append(time_prompt(runner, rows))
        amx, vnni = (rows / statistics.median(seconds[1:]) for seconds in times.values())
        print(f"| {rows} rows | AMX {amx:.0f} tok/s | VNNI {vnni:.0f} tok/s | {amx / vnni:.2f} |")


if __name__ == "__main__":
    main()
