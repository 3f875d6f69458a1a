"""What priorities cost bulk work, free of the machine's drift.

The load is that of contention.py. Two servers, one given priorities and one not, take turns of 5 s:
the other is suspended meanwhile. An urgent request arrives in the middle of each turn.
"""

import argparse
import asyncio
import time

import psutil
from contention import CALLERS, CASES, URGENT
from serving import Client, Timing, camshaft_server
from workloads import DEFAULT_MODEL, SLOTS, describe_machine

TURNS, TURN_SECONDS = 13, 5.0


class Contender:
    def __init__(self, client: Client, server: psutil.Process, priority: int) -> None:
        self.client, self._priority = client, priority
        self._processes = [server, *server.children(recursive=True)]
        self._bulk: list[Timing] = []
        self._turns: list[tuple[float, float]] = []
        self.tasks: list[asyncio.Task] = []

    def run(self, is_running: bool) -> None:
        for process in self._processes:
            process.resume() if is_running else process.suspend()

    async def take_turn(self, bulk_shape: tuple[int, int]) -> None:
        async def bulk_caller() -> None:
            while True:
                self._bulk.append(timing := Timing())
                await self.client.complete(*bulk_shape, timing, priority=self._priority)

        start = time.perf_counter()
        self.run(True)
        self.tasks = self.tasks or [asyncio.create_task(bulk_caller()) for _ in range(CALLERS)]
        await asyncio.sleep(TURN_SECONDS / 2)
        self.tasks.append(asyncio.create_task(self.client.complete(*URGENT)))
        await asyncio.sleep(TURN_SECONDS / 2)
        self.run(False)
        self._turns.append((start, time.perf_counter()))

    def rate(self, prompt_tokens: int) -> float:
        """Up to the end of the last whole prompt, so that no half-read one goes uncounted."""
        begun = [timing.chunks for timing in self._bulk if timing.chunks]
        last = max(chunks[0] for chunks in begun)
        tokens = sum(prompt_tokens + sum(when <= last for when in chunks) for chunks in begun)
        return tokens / sum(min(end, last) - start for start, end in self._turns if start < last)


async def measure(both: list[Contender], bulk_shape: tuple[int, int]) -> float:
    for contender in both:
        await contender.client.complete(*URGENT)
        contender.run(False)
    try:
        for _ in range(TURNS):
            for contender in both:
                await contender.take_turn(bulk_shape)
    finally:
        for contender in both:
            for task in contender.tasks:
                task.cancel()
            contender.run(True)
    return both[0].rate(bulk_shape[0]) / both[1].rate(bulk_shape[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    print(f"{arguments.model} on {describe_machine()}")
    for case in arguments.cases:
        bulk_shape, flags = CASES[case]
        command = arguments.model, "--max-num-seqs", SLOTS, *flags
        with camshaft_server(*command) as first, camshaft_server(*command) as second:
            servers = sorted(psutil.Process().children(), key=psutil.Process.create_time)
            both = list(map(Contender, (first, second), servers, (10, 0)))
            print(f"| {case} | {asyncio.run(measure(both, bulk_shape)):.0%} |", flush=True)


if __name__ == "__main__":
    main()
