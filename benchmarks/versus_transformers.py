"""Camshaft and transformers' `generate` (float32) in alternation, on one stream and on a batch."""

import argparse
import statistics
import time
from collections import defaultdict

import torch
from transformers import AutoModelForCausalLM
from workloads import (
    DEFAULT_MODEL,
    SINGLE,
    SLOTS,
    describe_machine,
    exactly,
    random_prompt,
    summary,
    throughput_shapes,
)

from camshaft import LLM


class Camshaft:
    def __init__(self, model: str) -> None:
        self.llm = LLM(model, max_num_seqs=SLOTS)

    def token_times(self, prompt: list[int], tokens: int) -> list[float]:
        deltas = self.llm.stream(prompt, exactly(tokens))
        return [time.perf_counter() for delta in deltas for _ in delta.outputs[0].token_ids]

    def run_all(self, shapes: list[tuple[int, int]]) -> None:
        prompts = [random_prompt(length) for length, _ in shapes]
        results = self.llm.generate(prompts, [exactly(n) for _, n in shapes], use_tqdm=False)
        assert [len(result.outputs[0].token_ids) for result in results] == [n for _, n in shapes]


class Clock(list[float]):
    """A transformers streamer that notes when each piece comes."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


class Transformers:
    def __init__(self, model: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.model.generation_config.eos_token_id = None

    def token_times(self, prompt: list[int], tokens: int) -> list[float]:
        clock = Clock()
        self._generate([prompt], tokens, clock)
        return clock[1:]  # the first piece is the prompt

    def run_all(self, shapes: list[tuple[int, int]]) -> None:
        for first in range(0, len(shapes), SLOTS):
            batch = shapes[first : first + SLOTS]
            self._generate([random_prompt(length) for length, _ in batch], max(n for _, n in batch))

    def _generate(self, prompts: list[list[int]], tokens: int, clock: Clock | None = None) -> None:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        output = self.model.generate(
            ids, attention_mask=ids != 0, max_new_tokens=tokens, do_sample=False, streamer=clock
        )
        assert output.shape[1] == width + tokens


def measure(engine: Camshaft | Transformers) -> dict[str, float]:
    first_tokens, rates = [], []
    for _ in range(3):
        start = time.perf_counter()
        times = engine.token_times(random_prompt(SINGLE[0]), SINGLE[1])
        assert len(times) == SINGLE[1]
        first_tokens.append(1000 * (times[0] - start))
        rates.append((len(times) - 1) / (times[-1] - times[0]))
    shapes, start = throughput_shapes(), time.perf_counter()
    engine.run_all(shapes)
    return {
        "one stream, tok/s": statistics.median(rates),
        "first token, ms": statistics.median(first_tokens),
        "throughput, tok/s": sum(n for _, n in shapes) / (time.perf_counter() - start),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    engines = Camshaft(arguments.model), Transformers(arguments.model)
    figures: defaultdict[str, tuple[list[float], ...]] = defaultdict(lambda: ([], []))
    for engine in engines:
        engine.token_times(random_prompt(32), 8)
    for _ in range(arguments.rounds):
        for side, engine in enumerate(engines):
            for name, value in measure(engine).items():
                figures[name][side].append(value)

    print(f"{arguments.model} on {describe_machine()}: median (range) of {arguments.rounds} rounds")
    print("| | Camshaft | transformers | ratio |\n|---|---|---|---|")
    for name, (ours, theirs) in figures.items():
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        print(f"| {name} | {summary(ours)} | {summary(theirs)} | {summary(ratios, 2)} |")


if __name__ == "__main__":
    main()
