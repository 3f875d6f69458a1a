"""`--data-parallel-size` on this machine: priority, the cost of the hop, and cache hits.

The hits are on the Mooncake trace (kvcache-ai/Mooncake, Apache-2.0; Qin et al., FAST 2025), scaled
down as in disk.py.
"""

import argparse
import asyncio
import json
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median
from urllib.request import urlopen

from disk import BLOCK, BULK, TOKENS_PER_ID, count_hits, save_tiny_model
from serving import OwnServer, camshaft_server
from workloads import DEFAULT_MODEL, describe_machine, sized, summary

QUIET = "--disable-log-requests", "--kv-disk-bytes", 0
URGENT, BULK_SHAPE = sized((64, 4), (4, 2)), sized((256, 64), (8, 8))
SLOTS, CALLERS = 16, 6


def by_replica(server: OwnServer, name: str) -> list[float]:
    text = urlopen(f"{server.url}/metrics").read().decode()
    return [float(each) for each in re.findall(rf"^camshaft:replica_{name}{{.*}} (.*)", text, re.M)]


async def first_token_ms(server: OwnServer, *shape: int) -> float:
    times = []
    for _ in range(sized(8, 1)):
        await asyncio.sleep(0.15)  # each arrives after a pause, as a person's request does
        times.append((await server.complete(*shape)).first_token_ms)
    return median(times)


async def urgent_against_idle(server: OwnServer) -> tuple[float, float]:
    async def keep_busy() -> None:
        while True:
            await server.complete(*BULK_SHAPE, priority=BULK)

    idle = await first_token_ms(server, *URGENT)
    bulk = [asyncio.create_task(keep_busy()) for _ in range(4 * SLOTS)]
    while not all(await asyncio.to_thread(by_replica, server, "running")):
        pass
    await asyncio.sleep(sized(2, 0))
    busy = await first_token_ms(server, *URGENT)
    for task in bulk:
        task.cancel()
    await asyncio.wait(bulk)
    while any(await asyncio.to_thread(by_replica, server, "running")):
        pass
    return idle, busy / idle


def measure_priority(model: str, rounds: int) -> None:
    with camshaft_server(model, *QUIET, "-dp", 2, "--max-num-seqs", SLOTS) as server:
        idle, ratios = zip(
            *(asyncio.run(urgent_against_idle(server)) for _ in range(rounds)), strict=True
        )
    print(f"| an urgent first token: idle, ms | {summary(idle)} |")
    print(f"| against that, with bulk work on both replicas | {summary(ratios, 2)} |")


def frontend_us(server: OwnServer, shapes: list[tuple[int, int]]) -> float:
    """The frontend's CPU time for these requests."""
    before = sum(server.processes[0].cpu_times()[:2])
    server.run(shapes)
    return 1e6 * (sum(server.processes[0].cpu_times()[:2]) - before)


def measure_hop(model: str, rounds: int) -> None:
    many = sized(500, 2)
    figures = {
        "first token, ms": lambda server: asyncio.run(first_token_ms(server, 4, 1)),
        "requests a second": lambda server: asyncio.run(server.burst()),
        "the frontend's CPU for a request, µs": lambda s: frontend_us(s, [(4, 1)] * many) / many,
        "for a streamed token, µs": lambda s: frontend_us(s, [(4, many // 2)] * 64) / (32 * many),
    }
    flags = *QUIET, "--num-threads", 1
    with camshaft_server(model, *flags) as lone, camshaft_server(model, *flags, "-dp", 2) as two:
        print("| a tiny model | one engine | two replicas |")
        for name, measure in figures.items():
            pairs = [(measure(lone), measure(two)) for _ in range(rounds)]
            print(f"| {name} | {' | '.join(map(summary, zip(*pairs, strict=True)))} |")


def measure_hits(model: str, trace: Path) -> None:
    requests = [json.loads(line)["hash_ids"] for line in trace.read_text().splitlines()]
    ids = max(len({id for each in requests for id in each}) // 10, max(map(len, requests)) + 1)
    hits = {}
    for replicas in (1, 3):
        blocks = 3 * ids * TOKENS_PER_ID // BLOCK // replicas
        flags = *QUIET, "-dp", replicas, "--num-threads", 1, "--num-gpu-blocks-override", blocks
        with camshaft_server(model, *flags) as server, ThreadPoolExecutor(CALLERS) as pool:
            hits[replicas] = sum(pool.map(lambda each: count_hits(server, [each]), requests))
            shares = [
                by_replica(server, f"{n}_total") for n in ("computed_prompt_tokens", "requests")
            ]
    total = TOKENS_PER_ID * sum(map(len, requests))
    print(f"| hits of one shared cache, % of prompt tokens | {100 * hits[1] / total:.1f} |")
    print(f"| hits of three replicas, % of those | {100 * hits[3] / hits[1]:.1f} |")
    for name, counts in zip(("computed tokens", "requests"), shares, strict=True):
        print(f"| the busiest's {name}, against its share | {max(counts) / mean(counts):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["priority", "hop", "hits"])
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="For priority. The rest use a tiny one."
    )
    parser.add_argument("--mooncake", type=Path, help="The trace, for hits.")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.case == "priority":
            measure_priority(arguments.model, arguments.rounds)
        elif arguments.case == "hop":
            measure_hop(save_tiny_model(Path(scratch)), arguments.rounds)
        else:
            measure_hits(save_tiny_model(Path(scratch)), arguments.mooncake)


if __name__ == "__main__":
    main()
