"""Camshaft over HTTP and its peers, in alternation. docs/performance.md says how to set them up."""

import argparse
import asyncio
import contextlib
import json
import os
import random
import shlex
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Protocol

import limits
from in_process_peers import OpenVino, Transformers
from serving import Client, Timing, camshaft_server
from workloads import (
    BATCH,
    DEFAULT_MODEL,
    LONG,
    PROMPT_TOKENS,
    SINGLE,
    SLOTS,
    Shape,
    describe_machine,
    sized,
    summary,
    throughput_shapes,
)

DECODE, FIRST_TOKEN = "one stream, tok/s", "first token, ms"
BANDWIDTH = "memory, GB/s"
STREAM_TURNS = sized(5, 1)
Figures = dict[str, dict[str, list[float]]]  # by measure and engine, a value for each round


class Engine(Protocol):
    def run(self, shapes: list[Shape]) -> list[Timing]:
        """All these requests at once."""


def run_checked(engine: Engine, *shapes: Shape) -> list[Timing]:
    timings = engine.run(list(shapes))
    assert [timing.tokens for timing in timings] == [tokens for _, tokens in shapes]
    return timings


def single(engine: Engine, shorten: int) -> dict[str, float]:
    [run] = run_checked(engine, (SINGLE[0], max(SINGLE[1] // shorten, 2)))
    return {DECODE: 1000 / run.per_token_ms, FIRST_TOKEN: run.first_token_ms}


def prompt(engine: Engine, shorten: int) -> dict[str, float]:
    [run] = run_checked(engine, (PROMPT_TOKENS, 1))
    return {f"prompt of {PROMPT_TOKENS}, tok/s": 1000 * PROMPT_TOKENS / run.first_token_ms}


def output_rate(engine: Engine, shapes: list[Shape], shorten: int) -> float:
    shapes = [(length, max(tokens // shorten, 2)) for length, tokens in shapes[::shorten]]
    start, timings = time.perf_counter(), run_checked(engine, *shapes)
    return sum(timing.tokens for timing in timings) / (time.perf_counter() - start)


def batch(engine: Engine, shorten: int) -> dict[str, float]:
    return {"batch, tok/s": output_rate(engine, BATCH, shorten)}


def throughput(engine: Engine, shorten: int) -> dict[str, float]:
    return {"throughput, tok/s": output_rate(engine, throughput_shapes(), shorten)}


def long(engine: Engine, shorten: int) -> dict[str, float]:
    [run] = run_checked(engine, (LONG[0], 1))
    return {f"prompt of {LONG[0]:,}, tok/s": 1000 * LONG[0] / run.first_token_ms}


def stream_after_long(engine: Engine, shorten: int) -> dict[str, float]:
    [run] = run_checked(engine, (LONG[0], max(LONG[1] // shorten, 2)))
    return {"decode after it, tok/s": 1000 / run.per_token_ms}


def burst(engine: Engine, shorten: int) -> dict[str, float]:
    return {"burst, requests/s": asyncio.run(engine.burst())} if isinstance(engine, Client) else {}


WORKLOADS: dict[str, Callable[[Engine, int], dict[str, float]]] = {
    workload.__name__: workload for workload in (single, prompt, batch, throughput, long, burst)
}


def print_table(figures: Figures, ours: list[str]) -> None:
    """A ratio is of the medians' speeds, so above 1 is better."""
    print("| | engine | median (range) | against each peer |")
    print("|---|---|---|---|")
    for measure, rounds in figures.items():
        power = -1 if measure == FIRST_TOKEN else 1
        speeds = {name: statistics.median(values) ** power for name, values in rounds.items()}
        for name, values in rounds.items():
            peers = [peer for peer in speeds if name in ours and peer not in ours]
            ratios = ", ".join(f"{speeds[name] / speeds[peer]:.2f}" for peer in peers)
            print(f"| {measure} | {name} | {summary(values)} | {ratios} |")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--rounds", type=int, default=3)
    add("--workloads", nargs="+", choices=WORKLOADS, default=["single", "prompt", "batch"])
    add("--shorten", type=int, default=1, help="Divides the requests and the output tokens.")
    add("--camshaft", action="append", metavar="FLAGS", help="A server to start. May be repeated.")
    add("--server", nargs=2, action="append", default=[], metavar=("NAME", "URL"), help="A peer.")
    add(
        "--openvino",
        nargs="+",
        action="append",
        default=[],
        metavar=("FOLDER", "PROPERTY=VALUE"),
        help="The model, exported for OpenVINO GenAI.",
    )
    add("--transformers", action="store_true")
    add("--save", type=Path, metavar="FILE", help="For every round's figures, as JSON.")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    model, shorten = arguments.model, arguments.shorten
    peers: dict[str, Engine] = {name: Client(url) for name, url in arguments.server}
    for folder, *properties in arguments.openvino:
        name = " ".join(["OpenVINO GenAI", Path(folder).name, *properties])
        given = dict(each.split("=") for each in properties)
        peers[name] = OpenVino(folder, given, caches_prefixes="long" in arguments.workloads)
    if arguments.transformers:
        peers["transformers"] = Transformers(model)
    figures: Figures = defaultdict(lambda: defaultdict(list))

    def record(name: str, measured: dict[str, float]) -> None:
        for measure, value in measured.items():
            figures[measure][name].append(round(value, 2))
            print(f"{name}: {measure}: {value:.1f}", file=sys.stderr, flush=True)

    with contextlib.ExitStack() as servers:
        ours = {
            f"Camshaft {flags}".strip(): servers.enter_context(
                camshaft_server(
                    model, "--max-num-seqs", SLOTS, "--kv-disk-bytes", 0, *shlex.split(flags)
                )
            )
            for flags in arguments.camshaft or [""]
        }
        for engine in (ours | peers).values():
            run_checked(engine, (32, 8))
        for _ in range(arguments.rounds):
            record("this machine", {BANDWIDTH: limits.Reader().bytes_a_second() / 1e9})
            for workload in arguments.workloads:
                turns = [WORKLOADS[workload]]
                # Long prompts take minutes, in which the machine's speed drifts. Once each engine
                # has its prompt cached, their streams can follow each other within seconds.
                turns += [stream_after_long] * STREAM_TURNS if workload == "long" else []
                seed = os.urandom(8)
                for turn, (name, engine) in product(turns, (ours | peers).items()):
                    random.seed(seed)  # for the same prompts
                    record(name, turn(engine, shorten))

    run = {"model": Path(model).name, "machine": describe_machine(), "shorten": shorten}
    print(run)
    print_table(figures, list(ours))
    if arguments.save:
        arguments.save.write_text(json.dumps(run | {"figures": figures}) + "\n")


if __name__ == "__main__":
    main()
