"""Camshaft over HTTP and its peers, in alternation. docs/performance.md says how to set them up."""

import argparse
import asyncio
import contextlib
import shlex
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

import limits
from in_process_peers import OpenVino, Transformers
from serving import Client, Timing, camshaft_server
from workloads import (
    DEFAULT_MODEL,
    LONG,
    SINGLE,
    SLOTS,
    Shape,
    describe_machine,
    summary,
    throughput_shapes,
)

from camshaft.config import build_config
from camshaft.frontend.model.loading import find_model
from camshaft.protocol.sharding import shard_model

DECODE, FIRST_TOKEN, THROUGHPUT = "one stream, tok/s", "first token, ms", "throughput, tok/s"


class Engine(Protocol):
    def run(self, shapes: list[Shape]) -> list[Timing]:
        """All these requests at once."""


def run_checked(engine: Engine, *shapes: Shape) -> list[Timing]:
    timings = engine.run(list(shapes))
    assert [timing.tokens for timing in timings] == [tokens for _, tokens in shapes]
    return timings


def batch_shapes(shorten: int) -> list[Shape]:
    shapes = throughput_shapes()
    return [(length, max(tokens // shorten, 2)) for length, tokens in shapes[::shorten]]


def single(engine: Engine, shorten: int) -> dict[str, float]:
    runs = [run_checked(engine, (SINGLE[0], max(SINGLE[1] // shorten, 2)))[0] for _ in range(3)]
    return {
        DECODE: 1000 / statistics.median(run.per_token_ms for run in runs),
        FIRST_TOKEN: statistics.median(run.first_token_ms for run in runs),
    }


def throughput(engine: Engine, shorten: int) -> dict[str, float]:
    start, timings = time.perf_counter(), run_checked(engine, *batch_shapes(shorten))
    return {THROUGHPUT: sum(timing.tokens for timing in timings) / (time.perf_counter() - start)}


def long(engine: Engine, shorten: int) -> dict[str, float]:
    [run] = run_checked(engine, (LONG[0], max(LONG[1] // shorten, 2)))
    return {
        f"prompt of {LONG[0]:,}, tok/s": 1000 * LONG[0] / run.first_token_ms,
        "decode after it, tok/s": 1000 / run.per_token_ms,
    }


def burst(engine: Engine, shorten: int) -> dict[str, float]:
    return {"burst, requests/s": asyncio.run(engine.burst())} if isinstance(engine, Client) else {}


WORKLOADS: dict[str, Callable[[Engine, int], dict[str, float]]] = {
    workload.__name__: workload for workload in (single, throughput, long, burst)
}


def best_possible(model: str, shorten: int) -> dict[str, float]:
    """From the linear layers alone, with 16-bit weights and float32 arithmetic."""
    shape = find_model(build_config({"model": model}), with_weights=False).settings.shape
    head = shape.vocab_size * shape.hidden_size
    tables = 1 if shape.tie_word_embeddings else 2
    body = shard_model(shape, 1)[0].count_weights(shape) - tables * head
    bandwidth, compute = limits.bytes_a_second(), limits.flops_a_second()

    def seconds(shapes: list[Shape]) -> float:
        return 2 * sum(body * (n + tokens - 1) + head * tokens for n, tokens in shapes) / compute

    batch = batch_shapes(shorten)
    return {
        "GB/s": bandwidth / 1e9,
        "GFLOP/s": compute / 1e9,
        DECODE: bandwidth / (2 * (body + head)),
        FIRST_TOKEN: 1000 * seconds([(SINGLE[0], 1)]),
        THROUGHPUT: sum(tokens for _, tokens in batch) / seconds(batch),
    }


def print_table(
    figures: dict[str, dict[str, list[float]]], ours: list[str], peers: list[str]
) -> None:
    """Every ratio is of speeds, so above 1 is better, and is taken within a round."""
    print("| | engine | median (range) | against the best peer | share of the limit |")
    print("|---|---|---|---|---|")
    for measure, rounds in figures.items():
        power = -1 if measure == FIRST_TOKEN else 1
        speeds = {name: [value**power for value in values] for name, values in rounds.items()}
        rivals = (speeds[name] for name in peers if name in speeds)
        best = max(rivals, key=statistics.median, default=None)
        for name, values in rounds.items():
            limit = None if "--quantization" in name else speeds.get("limit")  # it is for 16 bits
            cells = [
                summary([a / b for a, b in zip(speeds[name], other, strict=True)], 2)
                if other
                else ""
                for other in (best if name in ours else None, limit)
            ]
            print(f"| {measure} | {name} | {summary(values)} | {' | '.join(cells)} |")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--rounds", type=int, default=3)
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--shorten", type=int, default=1, help="Divides the requests and the output tokens.")
    add("--camshaft", action="append", metavar="FLAGS", help="A server to start. May be repeated.")
    add("--server", nargs=2, action="append", default=[], metavar=("NAME", "URL"), help="A peer.")
    add("--openvino", metavar="FOLDER", help="The model, exported for OpenVINO GenAI.")
    add("--transformers", action="store_true")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    model, shorten = arguments.model, arguments.shorten
    peers: dict[str, Engine] = {name: Client(url) for name, url in arguments.server}
    if arguments.openvino:
        peers["OpenVINO GenAI"] = OpenVino(arguments.openvino)
    if arguments.transformers:
        peers["transformers"] = Transformers(model)
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def record(name: str, measured: dict[str, float]) -> None:
        for measure, value in measured.items():
            figures[measure][name].append(value)
            print(f"{name}: {measure}: {value:.1f}", file=sys.stderr, flush=True)

    with contextlib.ExitStack() as servers:
        ours = {
            f"Camshaft {flags}".strip(): servers.enter_context(
                camshaft_server(model, "--max-num-seqs", SLOTS, *shlex.split(flags))
            )
            for flags in arguments.camshaft or [""]
        }
        for engine in (ours | peers).values():
            run_checked(engine, (32, 8))
        for _ in range(arguments.rounds):
            best = best_possible(model, shorten)
            for workload in arguments.workloads:
                for name, engine in (ours | peers).items():
                    record(name, WORKLOADS[workload](engine, shorten))
            record("limit", {m: best[m] for m in best if m in figures or m.startswith("G")})

    machine = ", ".join(f"{summary(figures.pop(u)['limit'])} {u}" for u in ("GB/s", "GFLOP/s"))
    print(f"{model} on {describe_machine()} ({machine}), {arguments.rounds} rounds")
    print_table(figures, list(ours), list(peers))


if __name__ == "__main__":
    main()
