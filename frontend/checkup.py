"""Trials of an engine on made-up weights: its answers, its speed and its three promises."""

import contextlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from camshaft.frontend.llm import LLM
from camshaft.frontend.sampling_params import SamplingParams

Lengths = tuple[int, int]  # of a request's prompt and of its output

_LOWEST_TOKEN = 3
_TOKENS_IN_ANY_VOCABULARY = 256
_IDLE_SHARE = 0.9  # of the time, no urgent request runs
_MOST_URGENT_REQUESTS = 20


class Workload(NamedTuple):
    model: dict[str, Any]  # its config.json
    stream: Lengths
    urgent: Lengths
    bulk: list[Lengths]


class Priority(NamedTuple):
    """Urgent requests beside bulk work, and that work's rate, each as a multiple of it alone."""

    first_token: float
    worst_first_token: float
    per_token: float
    bulk_rate: float
    requests: int

    def __str__(self) -> str:
        return (
            f"first token {self.first_token:.2f}x (worst {self.worst_first_token:.2f}x), per token "
            f"{self.per_token:.2f}x, bulk rate {self.bulk_rate:.2f}, of {self.requests} requests"
        )


@contextlib.contextmanager
def start(model: dict[str, Any], **settings: Any) -> Iterator[LLM]:
    # Greedy answers to random prompts repeat themselves, so prompt lookup would flatter them.
    settings = {"speculative_config": {"num_speculative_tokens": 0}} | settings
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        with LLM(folder, load_format="dummy", **settings) as llm:
            yield llm


def random_prompt(length: int) -> list[int]:
    return random.choices(range(_LOWEST_TOKEN, _TOKENS_IN_ANY_VOCABULARY), k=length)


def error_against_reference(model: dict[str, Any], tokens: int, **settings: Any) -> float:
    """The error that nine in ten of a prompt's logprobs stay within, as a share of their range.

    Rounding sends a few tokens to other experts, and those can be much further off.
    """
    prompt = random_prompt(tokens)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    found = []
    for where in (settings, {"backend": "reference"}):
        with start(model, **where) as llm:
            [result] = llm.generate(prompt, params, use_tqdm=False)
        scored = zip(prompt, result.prompt_logprobs or (), strict=True)
        found.append([scores[token].logprob for token, scores in scored if scores])
    ours, expected = found
    errors = [abs(a - b) for a, b in zip(ours, expected, strict=True)]
    return statistics.quantiles(errors, n=10)[-1] / (max(expected) - min(expected))


def throughput(llm: LLM, requests: list[Lengths], priority: int = 0) -> float:
    """In output tokens a second."""
    prompts = [random_prompt(length) for length, _ in requests]
    params = [_exactly(tokens) for _, tokens in requests]
    began = time.perf_counter()
    llm.generate(prompts, params, priority=priority, use_tqdm=False)
    return sum(tokens for _, tokens in requests) / (time.perf_counter() - began)


def latency(llm: LLM, request: Lengths) -> tuple[float, float]:
    """Seconds to the first token, and for each further one."""
    length, tokens = request
    times = llm.generate(random_prompt(length), _exactly(tokens), use_tqdm=False)[0].metrics
    assert times and times.first_token_seconds and times.total_seconds
    return times.first_token_seconds, (times.total_seconds - times.first_token_seconds) / (
        tokens - 1
    )


def one_stream(llm: LLM, request: Lengths) -> float:
    """In tokens a second."""
    return 1 / statistics.median(latency(llm, request)[1] for _ in range(3))


def priority(llm: LLM, workload: Workload, rate_alone: float) -> Priority:
    idle = [latency(llm, workload.urgent) for _ in range(5)]
    first, further = map(statistics.median, zip(*idle, strict=True))
    request_seconds = first + further * workload.urgent[1]
    bulk_seconds = sum(tokens for _, tokens in workload.bulk) / rate_alone
    pause = max(
        request_seconds * _IDLE_SHARE / (1 - _IDLE_SHARE), bulk_seconds / _MOST_URGENT_REQUESTS
    )
    loaded: list[tuple[float, float]] = []
    with ThreadPoolExecutor() as threads:
        bulk = threads.submit(throughput, llm, workload.bulk, 10)
        while not loaded or not bulk.done():
            time.sleep(pause if loaded else min(pause, bulk_seconds / 4))
            loaded.append(latency(llm, workload.urgent))
    firsts, furthers = zip(*(loaded[:-1] or loaded), strict=True)  # the last came after the end
    return Priority(
        statistics.median(firsts) / first,
        max(firsts) / first,
        statistics.median(furthers) / further,
        bulk.result() / rate_alone,
        len(firsts),
    )


def is_one_answer(llm: LLM, workload: Workload) -> bool:
    """Whether tokens and logprobs are the same alone, in a crowd, and from the cache."""
    prompt = random_prompt(workload.stream[0])
    params = _sampled(workload.urgent[1])
    crowd = [random_prompt(length) for length, _ in workload.bulk[:8]]
    crowded = llm.generate([*crowd, prompt], params, use_tqdm=False)[-1]
    [cached] = llm.generate(prompt, params, use_tqdm=False)
    scoring = _sampled(workload.urgent[1], prompt_logprobs=0)  # which passes the cache by
    [alone] = llm.generate(prompt, scoring, use_tqdm=False)
    return crowded.outputs == cached.outputs == alone.outputs


def survives_a_kill(llm: LLM, request: Lengths) -> tuple[bool, float]:
    """Kill a worker in mid-stream. Returns whether the answer is unchanged, and the pause."""
    prompt = random_prompt(request[0])
    params = _sampled(request[1])
    [expected] = llm.generate(prompt, params, use_tqdm=False)[0].outputs
    [worker, *_] = (each for core in psutil.Process().children() for each in core.children())
    tokens: list[int] = []
    times: list[float] = []
    for delta in llm.stream(prompt, params):
        if not times:
            worker.kill()
        tokens += delta.outputs[0].token_ids
        times.append(time.perf_counter())
    pause = max((later - earlier for earlier, later in pairwise(times)), default=0.0)
    return tokens == expected.token_ids, pause


def _exactly(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


def _sampled(tokens: int, **others: Any) -> SamplingParams:
    return SamplingParams(
        max_tokens=tokens, seed=1, top_p=0.9, logprobs=2, ignore_eos=True, **others
    )
