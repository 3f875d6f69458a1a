"""A simulation: replays two request traces through the real scheduler, with made-up step times.

It reads the Azure LLM inference traces of 2023 (Azure/AzurePublicDataset, CC BY 4.0; Patel et al.,
"Splitwise", ISCA 2024). They hold no priorities: calling one urgent and one bulk is our assumption.
The load grows by laying further stretches of the bulk trace over the same minutes.
"""

import argparse
import csv
import statistics
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from camshaft.config import EngineConfig
from camshaft.engine_core.request import Request
from camshaft.engine_core.scheduling.policies.step_cost import Work
from camshaft.engine_core.scheduling.scheduler import Scheduler
from camshaft.engine_core.scheduling.waiting import FcfsQueue, WaitingQueue
from camshaft.protocol.messages import AddRequest, Ready, Sampling
from camshaft.protocol.steps import StepResult

URGENT, BULK = 0, 10
ORDER_ONLY = "priority as queue order only"
POLICIES = {
    "first come, first served": {"scheduling_policy": "fcfs"},
    ORDER_ONLY: {"scheduling_policy": "fcfs"},
    "Camshaft": {},
    "Camshaft, max_slowdown 2": {"max_slowdown": 2.0},
}
LOADS = 1, 2, 3, 4, 6
SETTINGS = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "max_waiting_requests": 1 << 20}
DEVICE = Ready(num_blocks=25_000, max_model_len=16_384)


class Arrival(NamedTuple):
    time: float
    priority: int
    tokens_in: int
    tokens_out: int


def step_seconds(work: Work) -> float:
    """Roughly an 8B model in 16 bits, at 3 TB/s and 550 TFLOP/s. No step can be interrupted."""
    linear = max(5.3e-3, 29e-6 * work.rows)
    return 1e-3 + linear + 44e-9 * work.context + 1.3e-9 * work.products


class OrderOnlyQueue(WaitingQueue):
    """Urgent requests jump the queue of a scheduler that otherwise treats all alike."""

    def __init__(self) -> None:
        super().__init__()
        self._queues = {URGENT: FcfsQueue(), BULK: FcfsQueue()}

    def first(self) -> Request | None:
        return self._queues[URGENT].first() or self._queues[BULK].first()

    def add(self, request: Request, was_preempted: bool = False) -> None:
        super().add(request)
        self._queues[request.given_priority].add(request, was_preempted)

    def remove(self, request: Request) -> None:
        super().remove(request)
        self._queues[request.given_priority].remove(request)


def read_trace(path: Path, priority: int) -> list[Arrival]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        _, *rows = filter(None, csv.reader(file))
    times = [datetime.fromisoformat(row[0]).timestamp() for row in rows]
    return [
        Arrival(time - times[0], priority, int(row[1]), int(row[2]))
        for time, row in zip(times, rows, strict=True)
    ]


def replay(policy: str, arrivals: list[Arrival], seconds: float) -> tuple[float, float, float]:
    """Bulk tokens a second; and the urgent p99 in ms, to the first token and between tokens."""
    scheduler = Scheduler(EngineConfig(model="none", **POLICIES[policy], **SETTINGS), DEVICE)
    if policy == ORDER_ONLY:
        scheduler.waiting = scheduler.planner.waiting = OrderOnlyQueue()
    coming, now, bulk_tokens = deque(enumerate(arrivals)), 0.0, 0
    last_token, first_tokens, gaps = {}, [], []
    unanswered = sum(arrival.priority == URGENT for arrival in arrivals)
    while now < seconds or len(first_tokens) < unanswered:
        while coming and coming[0][1].time <= now:
            number, (_, priority, tokens_in, tokens_out) = coming.popleft()
            task = Sampling(max_tokens=tokens_out)
            message = AddRequest(number, [number] * tokens_in, task, priority=priority)
            scheduler.add(message, now)
        if not (plan := scheduler.plan(now)):
            now = coming[0][1].time if coming else seconds
            continue
        sampled = [[0] * (lease.planned == len(lease.request.tokens)) for lease in plan.tokens]
        now += (took := step_seconds(Work.of(plan.computed, plan.rows)))
        result = StepResult(plan.step.id, sampled, num_drafts=plan.step.num_drafts, seconds=took)
        for output in scheduler.commit(result):
            arrival, previous = arrivals[output.id], last_token.get(output.id)
            last_token[output.id] = now
            if arrival.priority == URGENT:
                (gaps if previous else first_tokens).append(now - (previous or arrival.time))
            elif now <= seconds:
                bulk_tokens += 1 if previous else 1 + arrival.tokens_in
    first, gap = (1000 * statistics.quantiles(values, n=100)[-1] for values in (first_tokens, gaps))
    return bulk_tokens / seconds, first, gap


def draw(curves: dict[str, list[tuple[float, float, float]]], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for column, what in enumerate(("to the first token", "between tokens"), 1):
        panel = panels[column - 1]
        for policy, points in curves.items():
            panel.plot([p[0] for p in points], [p[column] for p in points], "o-", label=policy)
        panel.set(xlabel="bulk tokens a second", ylabel=f"urgent p99 {what}, ms", yscale="log")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle("SIMULATION: the real scheduler and real traces, with made-up GPU step times")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urgent", type=Path, help="AzureLLMInferenceTrace_conv.csv")
    parser.add_argument("bulk", type=Path, help="AzureLLMInferenceTrace_code.csv")
    parser.add_argument("--seconds", type=float, default=500)
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    seconds, bulk = arguments.seconds, read_trace(arguments.bulk, BULK)
    urgent = [arrival for arrival in read_trace(arguments.urgent, URGENT) if arrival.time < seconds]
    loads = [
        sorted(urgent + [a._replace(time=a.time % seconds) for a in bulk if a.time < n * seconds])
        for n in LOADS
    ]
    with ProcessPoolExecutor() as pool:
        runs = {p: [pool.submit(replay, p, load, seconds) for load in loads] for p in POLICIES}
        curves = {policy: [run.result() for run in its] for policy, its in runs.items()}
    print("Simulated.\n| policy | load | bulk tok/s | p99 first token, ms | p99 gap, ms |")
    for policy, points in curves.items():
        for load, point in zip(LOADS, points, strict=True):
            print(f"| {policy} | {load} | {' | '.join(f'{value:,.0f}' for value in point)} |")
    if arguments.chart:
        draw(curves, arguments.chart)


if __name__ == "__main__":
    main()
