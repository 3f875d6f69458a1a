"""The shapes that the benchmarks share.

Prompts are random token ids, new each time, so no prefix cache helps. Every request is greedy,
ignores EOS and must return exactly the tokens asked for.

With REHEARSE=1 in the environment, every benchmark runs at a tiny size. Its figures then mean
nothing, but CI can see that it still works.
"""

import os
import random
import statistics
from typing import TypeVar

from camshaft import SamplingParams
from camshaft.system.machine import describe_cpu

Size = TypeVar("Size")


def sized(measuring: Size, rehearsing: Size) -> Size:
    return rehearsing if os.environ.get("REHEARSE") == "1" else measuring


DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOTS = sized(32, 4)
# Greedy answers to random prompts repeat themselves, so prompt lookup would flatter them.
NO_LOOKUP = {"num_speculative_tokens": 0}
Shape = tuple[int, int]  # tokens in, tokens out
SINGLE, LONG = sized((128, 128), (8, 8)), sized((7800, 64), (32, 8))
PROMPT_TOKENS = sized(512, 16)
BATCH = sized([(128, 64)] * 16, [(8, 4)] * 2)


def throughput_shapes() -> list[Shape]:
    """64 requests of 32-224 tokens in and 32-160 out."""
    shapes = random.Random(0)
    full = [(shapes.randint(32, 224), shapes.randint(32, 160)) for _ in range(64)]
    return sized(full, [(8, 4)] * 6)


def random_prompt(length: int) -> list[int]:
    vocabulary = sized(range(1000, 30000), range(3, 256))  # a rehearsal's model may be tiny
    return random.choices(vocabulary, k=length)


def exactly(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


def summary(values: list[float], digits: int = 1) -> str:
    """The median, and the range."""
    median, low, high = statistics.median(values), min(values), max(values)
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def describe_machine() -> str:
    machine = f"{os.cpu_count()} x {describe_cpu()}"
    return sized(machine, f"{machine}, in a rehearsal whose figures mean nothing")
