"""Every kind of layer and cache gives the same bits, whatever the schedule."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from camshaft import LLM, SamplingParams
from tests.support.models import FAMILIES, quick_or_long, save_tiny_model
from tests.support.processes import engine_processes
from tests.test_one_answer import answers

# The rest differ from Llama only in options that no schedule can touch.
TESTED = [
    name
    for name in FAMILIES
    if name not in ("llama", "qwen2", "qwen3", "gpt2", "phi3", "gemma4_unified_text")
]
QUICK = "granitemoe", "qwen3_5_moe_text", "gemma4_text"
COMMON = {"max_tokens": 50, "ignore_eos": True, "logprobs": 2}
PARAMS = [SamplingParams(seed=n, temperature=n % 2, **COMMON) for n in range(8)]


def make_prompts():
    """Several are longer than a window and its margin, and some begin alike."""
    rng = random.Random(0)
    stem = [rng.randrange(3, 250) for _ in range(150)]
    lengths = zip((150, 150, 150, 40, 0, 0, 150, 0), (9, 30, 60, 20, 1, 130, 2, 17), strict=True)
    return [stem[:shared] + [rng.randrange(3, 250) for _ in range(own)] for shared, own in lengths]


PROMPTS = make_prompts()


@pytest.fixture(scope="module", params=quick_or_long(TESTED, QUICK))
def case(request, tmp_path_factory):
    """A model, a rough copy of it, and its answers when each sequence runs alone."""

    def blur(model):
        weight = [*model.model.parameters()][-1]  # the last norm's
        weight.mul_(weight.clone().uniform_(0.5, 1.5))

    family = {"family": request.param, **FAMILIES[request.param]}
    model = save_tiny_model(tmp_path_factory.mktemp("model"), **family)
    draft = save_tiny_model(tmp_path_factory.mktemp("draft"), edit=blur, **family)
    with LLM(model, max_num_seqs=1, enable_prefix_caching=False, spec_tokens=0) as llm:
        return model, draft, answers(llm.generate(PROMPTS, PARAMS))


def test_crowded_cached_paused_and_after_a_kill(case):
    (model, _, alone), known = case, psutil.Process().children()
    with LLM(model, max_num_seqs=4) as llm, ThreadPoolExecutor() as threads:
        assert answers(llm.generate(PROMPTS, PARAMS)) == alone
        again = llm.generate(PROMPTS, PARAMS)
        assert answers(again) == alone and again[2].num_cached_tokens >= 192

        bulk = threads.submit(llm.generate, PROMPTS * 3, PARAMS * 3, priority=10)
        urgent = [llm.generate([PROMPTS[n]], PARAMS[n])[0] for n in range(8)]
        assert answers(urgent) == alone and answers(bulk.result()) == alone * 3
        assert sum(result.metrics.preemptions for result in bulk.result()) > 0

        long = SamplingParams(seed=1, **COMMON | {"max_tokens": 400})
        [expected], stream = llm.generate([PROMPTS[1]], long), llm.stream(PROMPTS[1], long)
        deltas = [next(stream)]
        engine_processes(os.getpid(), known)[-1].kill()
        logprobs = [each for delta in [*deltas, *stream] for each in delta.outputs[0].logprobs]
        assert logprobs == expected.outputs[0].logprobs


@pytest.mark.usefixtures("steady_clock")
def test_chunked_and_evicted_with_drafts_and_two_steps_in_flight(case):
    model, draft, alone = case
    settings = {"max_num_batched_tokens": 29, "num_gpu_blocks_override": 17, "num_threads": 3}
    speculation = {"model": draft, "num_speculative_tokens": 4}
    with LLM(model, speculative_config=speculation, steps_in_flight=2, **settings) as llm:
        results = llm.generate(PROMPTS, PARAMS)
    assert answers(results) == alone
    metrics = [result.metrics for result in results]
    assert sum(m.draft_tokens for m in metrics) > sum(m.accepted_draft_tokens for m in metrics) > 50
    assert sum(m.preemptions for m in metrics) > 0


def test_a_hybrids_second_turn_resumes_near_the_end_of_its_first(tmp_path):
    model = save_tiny_model(tmp_path, family="qwen3_5_text", **FAMILIES["qwen3_5_text"])
    params, prompt = SamplingParams(seed=0, **COMMON | {"max_tokens": 300}), PROMPTS[2] * 4
    with LLM(model) as llm, LLM(model, enable_prefix_caching=False) as uncached:
        [first] = llm.generate([prompt], params)
        for history in (prompt + first.outputs[0].token_ids[:-1], prompt[:-5]):
            [second], [expected] = (
                e.generate([history + PROMPTS[7]], params) for e in (llm, uncached)
            )
            assert len(history) - second.num_cached_tokens <= 64
            assert second.outputs == expected.outputs
