"""What the scheduler's `plan` plus `commit` cost in a step in which every request decodes."""

import statistics
import time

from workloads import describe_machine, random_prompt, sized

from camshaft.config import EngineConfig
from camshaft.engine_core.engine import tune_garbage_collector
from camshaft.engine_core.scheduling.scheduler import Scheduler
from camshaft.protocol.messages import AddRequest, Ready, Sampling, Tenant
from camshaft.protocol.steps import StepResult

STEPS, ROUNDS = sized(160, 4), sized(15, 1)


def milliseconds_per_step(running: int, waiting: int, tenants: int) -> float:
    """The mean, so that steps that take a block or index one count too."""
    limits = {"max_num_batched_tokens": 1 << 20, "max_waiting_requests": 1 << 20}
    config = EngineConfig(model="none", max_num_seqs=running, **limits)
    scheduler = Scheduler(config, Ready(num_blocks=64 * running, max_model_len=1024))
    for number in range(running + waiting):
        prompt = random_prompt(100 + number % 16) if number < running or tenants > 1 else [1]
        scheduler.add(
            AddRequest(
                number, prompt, Sampling(max_tokens=900), tenant=Tenant(str(number % tenants))
            ),
            now=0.0,
        )
    spent = []
    for _ in range(1 + STEPS):
        sampled = [[7] for _ in range(running)]
        start = time.perf_counter()
        plan = scheduler.plan(now=0.0)
        outputs = scheduler.commit(
            StepResult(plan.step.id, sampled, num_drafts=plan.step.num_drafts, seconds=0.01)
        )
        spent.append(time.perf_counter() - start)
        assert len(outputs) == running
    return 1000 * statistics.mean(spent[1:])  # the first step held the prompts


def main() -> None:
    tune_garbage_collector()  # as the engine core does
    cases = [
        (32, 0, 1),
        (256, 0, 1),
        (256, sized(100_000, 100), 1),
        (256, 4000, 1000),
        (1024, 0, 1),
    ]
    rounds = [[milliseconds_per_step(*case) for case in cases] for _ in range(ROUNDS)]
    print(f"{describe_machine()}: ms a step, {ROUNDS} rounds")
    print("| running | waiting | tenants | best | median |")
    for (running, waiting, tenants), values in zip(cases, zip(*rounds, strict=True), strict=True):
        print(
            f"| {running:,} | {waiting:,} | {tenants:,} "
            f"| {min(values):.2f} | {statistics.median(values):.2f} |"
        )


if __name__ == "__main__":
    main()
