"""What priorities cost bulk work, free of the machine's drift: two servers take turns.

With the loads of contention.py, one is given priorities and one isn't. An urgent request arrives in
the middle of each turn. In `one-priority` both run the throughput workload, and the second has
`--scheduling-policy fcfs`, or is the other version of Camshaft that --against names.
"""

import argparse
import asyncio
from itertools import count

from contention import CASES, URGENT, start_bulk_callers
from serving import OwnServer, Timing, camshaft_server
from workloads import (
    DEFAULT_MODEL,
    SLOTS,
    Shape,
    describe_machine,
    sized,
    summary,
    throughput_shapes,
)

TURNS, TURN_SECONDS = sized(13, 2), sized(5.0, 0.5)
ONE_PRIORITY, SHORT_TURN_SECONDS = "one-priority", 0.25


class Contender:
    def __init__(self, server: OwnServer, bulk_shape: Shape, priority: int) -> None:
        self._server, self._prompt_tokens = server, bulk_shape[0]
        self._bulk: list[Timing] = []
        self.tasks = start_bulk_callers(server, bulk_shape, priority, self._bulk)

    async def take_turn(self) -> None:
        with self._server.turn():
            await asyncio.sleep(TURN_SECONDS / 2)
            self.tasks.append(asyncio.create_task(self._server.complete(*URGENT)))
            await asyncio.sleep(TURN_SECONDS / 2)

    @property
    def has_a_rate(self) -> bool:
        return any(timing.chunks for timing in self._bulk)

    def rate(self) -> float:
        """Up to the end of the last whole prompt, so that no half-read one goes uncounted."""
        begun = [timing.chunks for timing in self._bulk if timing.chunks]
        last = max(chunks[0] for chunks in begun)
        tokens = sum(self._prompt_tokens + sum(when <= last for when in each) for each in begun)
        return tokens / self._server.seconds_in_turns(last)


async def beside_urgent_work(first: OwnServer, second: OwnServer, bulk_shape: Shape) -> float:
    both = Contender(first, bulk_shape, 10), Contender(second, bulk_shape, 0)
    for turn in count():
        if turn >= TURNS and all(contender.has_a_rate for contender in both):
            break
        for contender in both:
            await contender.take_turn()
    return both[0].rate() / both[1].rate()


async def with_one_priority(first: OwnServer, second: OwnServer) -> float:
    work = {s: asyncio.create_task(s.all_at_once(throughput_shapes())) for s in (first, second)}
    while unfinished := [server for server in work if not work[server].done()]:
        for server in unfinished:
            with server.turn():
                await asyncio.wait([work[server]], timeout=SHORT_TURN_SECONDS)
    await asyncio.gather(*work.values())
    return second.seconds_in_turns() / first.seconds_in_turns()


def measure(model: str, case: str, against: str | None) -> float:
    bulk_shape, flags = CASES.get(case, (None, []))
    command = model, "--max-num-seqs", SLOTS, *flags
    plain = [] if bulk_shape or against else ["--scheduling-policy", "fcfs"]
    plain += ["--max-slowdown", 1000] if bulk_shape else []  # or its streams would pace its prompts
    with (
        camshaft_server(*command) as first,
        camshaft_server(*command, *plain, checkout=against) as second,
    ):
        for server in (first, second):
            server.run([URGENT])
            server.suspend()
        if bulk_shape:
            return asyncio.run(beside_urgent_work(first, second, bulk_shape))
        return asyncio.run(with_one_priority(first, second))


def main() -> None:
    parser, cases = argparse.ArgumentParser(description=__doc__), [*CASES, ONE_PRIORITY]
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", metavar="CHECKOUT", help="what the second server runs")
    arguments = parser.parse_args()
    print(f"{arguments.model} on {describe_machine()}: median (range) of {arguments.rounds} rounds")
    for case in arguments.cases:
        rounds = [
            measure(arguments.model, case, arguments.against) for _ in range(arguments.rounds)
        ]
        print(f"| {case} | {summary(rounds, 2)} |", flush=True)


if __name__ == "__main__":
    main()
