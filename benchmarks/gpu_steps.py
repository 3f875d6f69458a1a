"""Counts a GPU step's launches, and simulates priority with their cost. It needs no GPU.

The launches are those of the real back end, on a stand-in that runs nothing. The simulation gives
the real scheduler step times that are made up from those counts and from an H100's data sheet.
"""

import logging
import random
import statistics
import sys
from collections import deque
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))

from benchmarks.shapes import SHAPES
from benchmarks.workloads import sized
from camshaft.config import EngineConfig, SpeculativeConfig
from camshaft.engine_core.scheduling.plan import Plan
from camshaft.engine_core.scheduling.policies.step_cost import Work
from camshaft.engine_core.scheduling.scheduler import Scheduler
from camshaft.frontend.model.families import read_shape
from camshaft.protocol.messages import AddRequest, GraphCosts, Ready, Sampling
from camshaft.protocol.model_config import ExpertsConfig, ModelConfig
from camshaft.protocol.sharding import WHOLE_MODEL
from camshaft.protocol.steps import Admission, Step, StepResult
from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.backends.cuda.graphs import choose_buckets
from tests.support.launch_only import launch_only

MODELS = "llama-8b", "qwen3-30b-a3b", "qwen3.5-9b"
BYTES_A_SECOND = 2.8e12
FLOPS = 5.5e14
HOST_SECONDS = 20e-6  # to launch a kernel from Python
GAP_SECONDS = 2e-6  # between two kernels on the device
RECURRENCE_SECONDS = 0.3e-6  # for one token in one layer
SETTINGS = {"max_num_seqs": 256, "max_num_batched_tokens": 8192}


class Launches(NamedTuple):
    decode: int  # by the host, for a step of one decode
    with_prompt: int  # with some prompt tokens of another request
    with_drafts: int
    eager: int  # for a step that no graph holds


def count_launches(name: str, layers: int | None = None) -> Launches:
    config = SHAPES[name] | ({"num_hidden_layers": layers} if layers else {})
    lookup = SpeculativeConfig(num_speculative_tokens=2)
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "speculative_config": lookup}
    task = Sampling(temperature=0.7, top_k=20, top_p=0.8)
    counts = []
    with launch_only(config, max_model_len=2048, **settings) as (gpu, runner):
        runner.tables.apply(Step(0, [Admission(slot, [7], 1, 0, 1, task) for slot in (0, 1)]))
        step = Step(1, slots=[0, 1], source_states=[0, 0], target_states=[1, 1])
        for drafts, prompt in ((0, 0), (0, 0), (0, 5), (2, 0), (0, 1000)):
            batch = BatchBuilder(step)
            batch.add(0, 100, 101, range(101, 102 + drafts), drafts)
            if prompt:
                batch.add(1, 0, prompt, [])
            gpu.launches.clear()
            runner.backend.launch(batch.build())
            counts.append(len(gpu.launches))
    return Launches(*counts[1:])  # the first also sent the admissions


class Device:
    """Makes up a step's time."""

    def __init__(self, shape: ModelConfig, launches: int, has_mixed_graphs: bool) -> None:
        self.shape = shape
        self.launches = launches
        self.has_mixed_graphs = has_mixed_graphs
        self.buckets = choose_buckets(SETTINGS["max_num_batched_tokens"])
        feed_forwards = [layer.feed_forward for layer in shape.layers]
        experts = [each for each in feed_forwards if isinstance(each, ExpertsConfig)]
        self.routed = sum(3 * shape.hidden_size * each.inner_size(WHOLE_MODEL) for each in experts)
        self.head = shape.vocab_size * shape.hidden_size
        self.dense = shape.count_weights(WHOLE_MODEL) - self.routed - 2 * self.head
        attention = shape.attention_layers
        self.kv_bytes = sum(4 * each.num_key_value_heads * each.head_dim for each in attention)
        self.pair_flops = sum(4 * each.num_attention_heads * each.head_dim for each in attention)
        self.recurrent_layers = len(shape.layers) - len(attention)

    def is_graph(self, plan: Plan) -> bool:
        fits = sum(plan.rows) <= self.buckets[-1] and not plan.step.is_eager
        return fits and (self.has_mixed_graphs or max(plan.rows) == 1)

    def seconds(self, plan: Plan) -> float:
        work = Work.of(plan.computed, plan.rows)
        is_graph = self.is_graph(plan)
        rows = next(size for size in self.buckets if size >= work.rows) if is_graph else work.rows
        share = self.shape.expert_share

        def product(read: float, multiplied: float) -> float:
            return max(2 * read / BYTES_A_SECOND, 2 * multiplied / FLOPS)

        seconds = self.launches * GAP_SECONDS
        seconds += product(self.dense, self.dense * rows)
        seconds += product(self.head, self.head * work.outputs)
        seconds += product(
            self.routed * (1 - (1 - share) ** work.rows), self.routed * share * work.rows
        )
        seconds += self.kv_bytes * work.context / BYTES_A_SECOND
        seconds += self.pair_flops * work.products / 2 / (FLOPS / 2)
        state_seconds = 2 * 4 * 32 * 128 * 128 * len(plan.rows) / BYTES_A_SECOND
        seconds += self.recurrent_layers * (state_seconds + RECURRENCE_SECONDS * work.rows)
        return seconds if is_graph else max(seconds, self.launches * HOST_SECONDS)


def simulate(
    device: Device, streams: int, has_bulk: bool, knows_costs: bool
) -> tuple[float, float]:
    """Returns the urgent streams' mean time per token, and the bulk tokens beside them a second."""
    graphs = GraphCosts(device.buckets[-1], device.launches * HOST_SECONDS)
    ready = Ready(60_000, 16_384, steps_in_flight=2, expert_share=device.shape.expert_share)
    scheduler = Scheduler(
        EngineConfig(model="none", **SETTINGS),
        replace(ready, graphs=graphs) if knows_costs else ready,
    )
    rng = random.Random(0)
    numbers = iter(range(1 << 30))
    noise = random.Random(1)
    now, bulk_tokens, gaps = 0.0, 0, []
    urgent: dict[int, float | None] = {}  # when each had its last token
    in_flight: deque[Plan] = deque()

    def add(priority: int, tokens_in: int, tokens_out: int) -> int:
        number = next(numbers)
        task = Sampling(max_tokens=tokens_out)
        scheduler.add(
            AddRequest(number, [number] * tokens_in, task, priority, is_streamed=not priority), now
        )
        return number

    began = 2.0 * has_bulk  # bulk work runs alone at first
    while len(gaps) < streams * sized(2000, 300):
        while has_bulk and len(scheduler.requests) < 300:
            add(10, rng.randint(100, 2000), rng.randint(20, 200))
        if now >= began and not urgent:
            urgent = {add(0, 200, 256): None for _ in range(streams)}
        while len(in_flight) < 2 and (plan := scheduler.plan(now)):
            plan.sampled = [
                [0] * (each.planned >= len(each.request.tokens)) for each in plan.tokens
            ]
            in_flight.append(plan)
        plan = in_flight.popleft()
        now += (took := device.seconds(plan) * noise.uniform(1, 1.03))
        result = StepResult(
            plan.step.id, plan.sampled, num_drafts=plan.step.num_drafts, seconds=took
        )
        if plan.priority == 0:
            bulk_tokens += sum(n for each, n in plan.tokens.items() if each.request.priority)
        for output in scheduler.commit(result):
            if output.id in urgent:
                gaps += [now - last] if (last := urgent.pop(output.id)) else []
                urgent |= {} if output.ending else {output.id: now}
    return statistics.mean(gaps), bulk_tokens / (now - began)


def slowdown(device: Device, streams: int, knows_costs: bool = True) -> tuple[float, float]:
    alone, _ = simulate(device, streams, False, knows_costs)
    loaded, bulk_rate = simulate(device, streams, True, knows_costs)
    return loaded / alone, bulk_rate


def main() -> None:
    logging.disable(logging.WARNING)
    print(
        "| model | launches by the host: a decode | with a prompt | with drafts | eager | a layer |"
    )
    launches = {}
    for name in MODELS:
        launches[name] = count_launches(name, sized(None, 4))
        layer = (count_launches(name, 8).eager - count_launches(name, 4).eager) / 4
        print(f"| {name} | {' | '.join(map(str, launches[name]))} | {layer:g} |")
    print("\nSimulated.\n| model | | graphs only for decodes | as it is | bulk tokens a second |")
    for name in MODELS:
        for streams in sized((1, 16), (1,)):
            model = read_shape(SHAPES[name]), launches[name].eager
            before, _ = slowdown(Device(*model, has_mixed_graphs=False), streams, knows_costs=False)
            after, bulk_rate = slowdown(Device(*model, has_mixed_graphs=True), streams)
            figures = f"{before:.2f} | {after:.2f} | {bulk_rate:,.0f}"
            print(f"| {name} | urgent streams: {streams} | {figures} |")


if __name__ == "__main__":
    main()
