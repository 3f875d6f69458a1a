"""Tokens and logprobs are the same to the bit, whatever the schedule."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from camshaft import LLM, SamplingParams
from tests.support.models import REAL_MODEL

STYLES = [
    {"temperature": 0},
    {"temperature": 0, "prompt_logprobs": 2},
    {"seed": 1},
    {"seed": 2, "temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.01},
    {"seed": 3, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2},
    {"seed": 4, "n": 2, "logit_bias": {7: 3.0}},
]


def workload(requests):
    rng = random.Random(0)
    stem = [rng.randrange(3, 250) for _ in range(40)]
    prompts = [
        stem[: rng.choice([0, 20, 40])] + [rng.randrange(3, 250) for _ in range(rng.randint(1, 30))]
        for _ in range(requests)
    ]
    common = {"max_tokens": 40, "ignore_eos": True, "logprobs": 3}
    return prompts, [SamplingParams(**common, **STYLES[i % len(STYLES)]) for i in range(requests)]


def answers(results):
    return [(result.outputs, result.prompt_logprobs) for result in results]


@pytest.fixture(
    scope="module",
    params=["tiny", pytest.param("real", marks=[pytest.mark.real_model, pytest.mark.long])],
)
def case(request, tiny_model):
    """A model, a workload, and its answers when each sequence runs alone and nothing is cached."""
    model, requests = (tiny_model, 30) if request.param == "tiny" else (REAL_MODEL, 6)
    prompts, params = workload(requests)
    with LLM(model, max_num_seqs=1, enable_prefix_caching=False, spec_tokens=0) as llm:
        return model, prompts, params, answers(llm.generate(prompts, params))


def test_batched_and_then_from_the_prefix_cache(case):
    model, prompts, params, alone = case
    with LLM(model) as llm:
        assert answers(llm.generate(prompts, params)) == alone
        again = llm.generate(prompts, params)
    assert sum(result.num_cached_tokens for result in again) >= 64
    assert answers(again) == alone


def test_short_prompts_that_pass_long_ones_and_choices_that_share_their_prompt(tiny_model, llm):
    rng = random.Random(0)
    prompts = [[rng.randrange(3, 250) for _ in range(length)] for length in (900, 500, 20, 300, 7)]
    common = {"max_tokens": 10, "ignore_eos": True, "logprobs": 2}
    together = llm.generate(prompts, SamplingParams(n=3, seed=0, **common))
    opening = [rng.randrange(3, 250) for _ in range(1000)]
    shared = llm.generate([[*opening, last] for last in range(8)], SamplingParams(seed=0, **common))
    assert sorted(result.num_cached_tokens for result in shared) == [0] + [992] * 7
    with LLM(tiny_model, max_num_seqs=1, enable_prefix_caching=False) as alone:
        for results, n in ((together, 3), (shared, 1)):
            same = [result.prompt_token_ids for result in results]
            assert answers(alone.generate(same, SamplingParams(n=n, seed=0, **common))) == answers(
                results
            )


def test_chunked_on_three_threads_with_larger_blocks(case):
    model, prompts, params, alone = case
    settings = {"max_num_batched_tokens": 13, "long_prefill_token_threshold": 5}
    with LLM(model, **settings, num_threads=3, block_size=48) as llm:
        assert answers(llm.generate(prompts, params)) == alone


@pytest.mark.parametrize("caching", [True, False])
def test_preempted(case, caching):
    model, prompts, params, alone = case
    with LLM(model, num_gpu_blocks_override=12, enable_prefix_caching=caching) as llm:
        results = llm.generate(prompts, params)
    assert sum(result.metrics.preemptions for result in results) > 0
    assert answers(results) == alone


@pytest.mark.parametrize("scarce", [{"max_num_seqs": 2}, {"num_gpu_blocks_override": 12}])
def test_displaced_interrupted_and_paced(case, scarce):
    model, prompts, params, alone = case
    if model == REAL_MODEL and "max_num_seqs" not in scarce:
        pytest.skip("one is enough on the real model")
    with LLM(model, **scarce) as llm, ThreadPoolExecutor() as threads:
        bulk = threads.submit(llm.generate, prompts, params, priority=10)
        urgent = [llm.generate(prompts[index], params[index])[0] for index in (0, 3, 4, 5)]
        assert answers(bulk.result()) == alone
    assert answers(urgent) == [alone[index] for index in (0, 3, 4, 5)]
    assert sum(result.metrics.preemptions for result in bulk.result()) > 0


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.usefixtures("steady_clock")
def test_with_speculation_and_overlap_under_preemption(case, rough_copy, method, depth):
    model, prompts, params, alone = case
    if model == REAL_MODEL and (method, depth) != ("ngram", 2):
        pytest.skip("one is enough on the real model")
    drafter = {"model": rough_copy} if method == "draft_model" else {"prompt_lookup_min": 1}
    speculation = {"method": method, "num_speculative_tokens": 4, **drafter}
    settings = {
        "steps_in_flight": depth,
        "num_gpu_blocks_override": 12,
        "max_num_batched_tokens": 32,
    }
    with LLM(model, speculative_config=speculation, **settings) as llm:
        results = llm.generate(prompts, params)
    assert answers(results) == alone
    metrics = [result.metrics for result in results]
    assert sum(m.draft_tokens for m in metrics) > sum(m.accepted_draft_tokens for m in metrics) > 0
    assert sum(m.preemptions for m in metrics) > 0


@pytest.mark.parametrize(
    "narrow", [{"quantization": "int8", "kv_cache_dtype": "int8"}, {"dtype": "bfloat16"}]
)
def test_with_smaller_numbers(tiny_model, narrow):
    prompts, params = workload(30)
    with LLM(tiny_model, **narrow, max_num_seqs=1, enable_prefix_caching=False) as llm:
        alone = answers(llm.generate(prompts, params))
    crowded = {"num_gpu_blocks_override": 12, "max_num_batched_tokens": 29, "num_threads": 3}
    speculation = {"method": "ngram", "prompt_lookup_min": 1}
    with LLM(tiny_model, **narrow, **crowded, speculative_config=speculation) as llm:
        results = llm.generate(prompts, params)
    assert answers(results) == alone
    assert sum(result.metrics.preemptions for result in results) > 0
