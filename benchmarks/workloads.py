"""The shapes that the benchmarks share.

Prompts are random token ids, new each time, so no prefix cache helps. Every request is greedy,
ignores EOS and must return exactly the tokens asked for.
"""

import platform
import random
import statistics
from pathlib import Path

from camshaft import SamplingParams

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOTS = 32
Shape = tuple[int, int]  # tokens in, tokens out
SINGLE, LONG = (128, 128), (4096, 64)
PROMPT_TOKENS = 512
BATCH = [(128, 64)] * 16


def throughput_shapes() -> list[Shape]:
    """64 requests of 32-224 tokens in and 32-160 out."""
    shapes = random.Random(0)
    return [(shapes.randint(32, 224), shapes.randint(32, 160)) for _ in range(64)]


def random_prompt(length: int) -> list[int]:
    return [random.randrange(1000, 30000) for _ in range(length)]


def exactly(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


def summary(values: list[float], digits: int = 1) -> str:
    """The median, and the range."""
    median, low, high = statistics.median(values), min(values), max(values)
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{len(names)} x {names[0]}" if names else platform.machine()
