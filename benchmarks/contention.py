"""Urgent requests beside bulk work that never lets up, against the same server idle.

48 bulk callers keep every slot full for 65 s. Twelve urgent requests (64 tokens in, 16 out) arrive
5 s apart. Each case runs on a fresh server, once with priorities and once without.
"""

import argparse
import asyncio
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from serving import Client, Timing, camshaft_server
from workloads import DEFAULT_MODEL, SLOTS, Shape, describe_machine, sized, summary

URGENT, SECONDS, CALLERS = sized((64, 16), (4, 8)), sized(65, 1), sized(48, 6)
URGENT_REQUESTS, IDLE_REQUESTS = sized(12, 2), sized(5, 1)
# The bulk requests' tokens in and out, and the server's further flags
CASES = {
    "slots": (sized((256, 128), (8, 8)), []),
    "blocks": ((256, 128), ["--num-gpu-blocks-override", 300]),
    "long-prompts": ((4000, 16), []),
}


class Run(NamedTuple):
    idle: list[Timing]
    loaded: list[Timing]
    bulk_tokens_per_second: float

    def against_idle(self, figure: str, pick=statistics.median) -> float:
        idle, loaded = ([getattr(t, figure) for t in runs] for runs in (self.idle, self.loaded))
        return pick(loaded) / statistics.median(idle)


def start_bulk_callers(
    client: Client, shape: Shape, priority: int, timings: list[Timing]
) -> list[asyncio.Task]:
    async def bulk_caller() -> None:
        while True:
            timings.append(timing := Timing())
            await client.complete(*shape, timing, priority=priority)

    return [asyncio.create_task(bulk_caller()) for _ in range(CALLERS)]


async def measure(client: Client, bulk_shape: Shape, priorities: bool) -> Run:
    await client.complete(32, 8)
    idle = [await client.complete(*URGENT) for _ in range(IDLE_REQUESTS)]
    bulk: list[Timing] = []

    async def urgent_caller(delay: float) -> Timing:
        await asyncio.sleep(delay)
        return await client.complete(*URGENT)

    start = time.perf_counter()
    callers = start_bulk_callers(client, bulk_shape, 10 if priorities else 0, bulk)
    gap = SECONDS / (URGENT_REQUESTS + 1)
    urgent = asyncio.gather(*(urgent_caller(gap * (n + 1)) for n in range(URGENT_REQUESTS)))
    await asyncio.sleep(SECONDS)
    if not any(timing.chunks for timing in bulk):  # on a slow machine, there is no rate yet
        await client.complete(*bulk_shape, priority=10 if priorities else 0)
    # Up to the last token seen, counting a prompt when its first token comes.
    tokens = sum(bulk_shape[0] + len(timing.chunks) for timing in bulk if timing.chunks)
    rate = tokens / (max(timing.chunks[-1] for timing in bulk if timing.chunks) - start)
    if priorities or bulk_shape[0] < 1000:  # behind the long prompts they would wait ten minutes
        await urgent
    for task in [*callers, urgent]:
        task.cancel()
    loaded, *_ = await asyncio.gather(urgent, *callers, return_exceptions=True)
    if not isinstance(loaded, list):
        return Run(idle, [], rate)
    return Run(idle + [await client.complete(*URGENT) for _ in range(IDLE_REQUESTS)], loaded, rate)


def compare(run: Run, without_priorities: Run) -> list[float]:
    return [
        run.against_idle("first_token_ms"),
        run.against_idle("first_token_ms", max),
        run.against_idle("per_token_ms"),
        run.bulk_tokens_per_second / without_priorities.bulk_tokens_per_second,
    ]


def draw(runs: dict[bool, Run], path: Path, title: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(1, 2, figsize=(8, 2.2), sharey=True, layout="constrained")
    bars = {
        "bulk work, no priorities": runs[False].loaded,
        "bulk work at priority 10": runs[True].loaded,
        "idle": runs[True].idle,
    }
    labels = {"first_token_ms": "first token, ms", "per_token_ms": "each further token, ms"}
    for panel, (name, label) in zip(panels, labels.items(), strict=True):
        values = [statistics.median(getattr(t, name) for t in timings) for timings in bars.values()]
        drawn = panel.barh(list(bars), values, color=["#c0392b", "#2471a3", "#909497"])
        panel.bar_label(drawn, [f"{value:,.0f}" for value in values], padding=3)
        panel.set(xlabel=label, xticks=[], xlim=(0, 1.2 * max(values)))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--chart", type=Path, help="where to draw the case `slots`")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{arguments.model} on {describe_machine()}: median (range) of {arguments.rounds} rounds")
    print("| | first token, median | first token, worst | per token | bulk rate |")
    for case in arguments.cases:
        (bulk_shape, flags), runs, rounds = CASES[case], {}, []
        for _ in range(arguments.rounds):
            for priorities in (True, False):
                with camshaft_server(arguments.model, "--max-num-seqs", SLOTS, *flags) as client:
                    runs[priorities] = asyncio.run(measure(client, bulk_shape, priorities))
            rounds.append(compare(runs[True], runs[False]))
        cells = [summary(list(values), 2) for values in zip(*rounds, strict=True)]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)
        if case == "slots" and arguments.chart:
            name = arguments.model.rpartition("/")[2]
            title = f"An urgent request, median. Measured: {name} on {describe_machine()}"
            draw(runs, arguments.chart, title)


if __name__ == "__main__":
    main()
