"""A simulation: the real router and 64 real schedulers, with made-up GPU step times.

It replays the Mooncake trace (kvcache-ai/Mooncake, Apache-2.0; Qin et al., "Mooncake", FAST 2025)
at its full lengths, sped up to load the cluster. All of its requests count as urgent.
"""

import argparse
import heapq
import json
import statistics
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path

from trace_replay import step_seconds
from workloads import sized

from camshaft.config import EngineConfig
from camshaft.engine_core.scheduling.policies.step_cost import Work
from camshaft.engine_core.scheduling.scheduler import Scheduler
from camshaft.frontend.engine.replicas.router import Router, Ticket
from camshaft.protocol.messages import AddRequest, Ready, Sampling, Tenant
from camshaft.protocol.steps import StepResult

TOKENS_PER_ID = 512
CONFIG = EngineConfig(
    model="none", max_num_seqs=256, max_num_batched_tokens=8192, block_size=TOKENS_PER_ID
)
CACHE_TOKENS = 400_000
DEVICE = Ready(num_blocks=CACHE_TOKENS // TOKENS_PER_ID, max_model_len=1 << 18)


class RoundRobin(Router):
    turns = count()

    def choose(self, ticket, chunks, candidates):
        return candidates[next(self.turns) % len(candidates)]


class PrefixOnly(RoundRobin):
    """Takes the longest match, and turns among replicas that match equally."""

    def choose(self, ticket, chunks, candidates):
        matches = {replica: replica.count_cached(chunks) for replica in candidates}
        longest = max(matches.values())
        best = [replica for replica, match in matches.items() if match == longest]
        return super().choose(ticket, chunks, best)


ROUTERS = {"round-robin": RoundRobin, "prefix only": PrefixOnly, "Camshaft": Router}


class Simulation:
    def __init__(self, router: Router) -> None:
        self.router = router
        self.schedulers = [Scheduler(CONFIG, DEVICE) for _ in router.replicas]
        self.steps = []  # a heap of those in flight: their end, replica and result
        self.tickets = {}
        self.first_tokens = []
        self.cached_tokens = 0
        self.busy_seconds = [0.0] * len(router.replicas)
        self.routing_seconds = 0.0
        for number in range(len(router.replicas)):
            router.reset_cache(number, CACHE_TOKENS)
            router.set_open(number, True)

    def arrive(self, id: int, request: dict, now: float) -> None:
        tokens = [token for each in request["hash_ids"] for token in [each] * TOKENS_PER_ID]
        tokens = tokens[: request["input_length"]]
        self.tickets[id] = ticket = Ticket(id, 0, Tenant(), 1, tokens, b"", now)
        began = time.process_time()
        self.router.add(ticket)
        [_] = self.router.place(now)
        self.routing_seconds += time.process_time() - began
        task = Sampling(max_tokens=request["output_length"])
        self.schedulers[ticket.replica.number].add(AddRequest(id, tokens, task), now)
        self.begin_step(ticket.replica.number, now)

    def begin_step(self, number: int, now: float) -> None:
        scheduler = self.schedulers[number]
        if not scheduler.in_flight and (plan := scheduler.plan(now)):
            sampled = [[0] * (lease.planned == len(lease.request.tokens)) for lease in plan.tokens]
            took = step_seconds(Work.of(plan.computed, plan.rows))
            self.busy_seconds[number] += took
            result = StepResult(
                plan.step.id, sampled, num_drafts=plan.step.num_drafts, seconds=took
            )
            heapq.heappush(self.steps, (now + took, number, result))

    def end_step(self) -> None:
        now, number, result = heapq.heappop(self.steps)
        for output in self.schedulers[number].commit(result):
            ticket = self.tickets[output.id]
            if ticket.queued_tokens:
                self.router.note_output(ticket)
                self.first_tokens.append(now - ticket.arrived_at)
                self.cached_tokens += output.stats.cached_tokens
            if output.ending:
                self.router.remove(self.tickets.pop(output.id))
        self.begin_step(number, now)


def replay(name: str, requests: list[dict], replicas: int, rate: float) -> str:
    """Return a row of the table. `rate` is in requests a second."""
    simulation = Simulation(ROUTERS[name](CONFIG, replicas))
    scale = len(requests) / rate / requests[-1]["timestamp"]
    coming = deque(enumerate(requests))
    while coming or simulation.steps:
        next_arrival = scale * coming[0][1]["timestamp"] if coming else float("inf")
        if simulation.steps and simulation.steps[0][0] < next_arrival:
            simulation.end_step()
        else:
            simulation.arrive(*coming.popleft(), next_arrival)
    assert not simulation.tickets
    hits = simulation.cached_tokens / sum(each["input_length"] for each in requests)
    waits = statistics.quantiles(simulation.first_tokens, n=100, method="inclusive")
    busiest = max(simulation.busy_seconds) / statistics.mean(simulation.busy_seconds)
    routing_ms = 1000 * simulation.routing_seconds / len(requests)
    return (
        f"| {rate:g} | {name} | {hits:.1%} | {waits[49]:.2f} | {waits[89]:.2f} | {waits[98]:.2f} "
        f"| {busiest:.2f} | {routing_ms:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's synthetic_trace.jsonl")
    parser.add_argument("--replicas", type=int, default=sized(64, 2))
    parser.add_argument("--rates", type=float, nargs="+", default=[40, 80, 160])
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    arguments = parser.parse_args()
    requests = [json.loads(line) for line in arguments.trace.read_text().splitlines()]
    print(
        "Simulated.\n| requests a second | routing | hits | first token: median, s | p90 | p99 "
        "| the busiest replica's share | routing one request, real ms |"
    )
    with ProcessPoolExecutor() as pool:
        runs = [
            pool.submit(replay, name, requests, arguments.replicas, rate)
            for rate in arguments.rates
            for name in arguments.routers
        ]
        for run in runs:
            print(run.result(), flush=True)


if __name__ == "__main__":
    main()
