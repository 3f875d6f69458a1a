"""Attention over contexts of several segments: in each type of cache, however the work is cut."""

import math
import random

import numpy as np
import pytest

from camshaft import LLM, GenerationError
from camshaft.protocol.messages import Sampling
from camshaft.protocol.steps import Admission, Step
from camshaft.workers.backends.cpu.kernels import operation
from tests.support.models import SLIDES, save_tiny_model
from tests.support.random_checkpoints import (
    save_random_model,
    score_in_one_step,
    start_reference,
    start_runner,
)
from tests.workers.backends.cpu.test_arithmetic import scores

PROMPT = random.Random(0).choices(range(261), k=900)
SIZES = {"max_model_len": 1024, "max_num_batched_tokens": 1024, "max_num_seqs": 2, "spec_tokens": 0}
# The settings for each cache, and the mean error of a logprob that it may cause
CACHES = {
    "float32": ({}, 1e-5),
    "float16": ({"kv_cache_dtype": "float16"}, 3e-3),
    "int16": ({"dtype": "auto"}, 3e-3),
    "int8": ({"kv_cache_dtype": "int8"}, 5e-2),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its first layer's window begins inside a segment, and its second layer sees everything."""
    window = SLIDES | {"sliding_window": 300, "use_sliding_window": True}
    return save_random_model(tmp_path_factory.mktemp("windowed"), "qwen2", **window)


def score_in_chunks(runner, ends):
    """Return the prompt's logprobs, and whether any step merged the parts of a context."""
    admission = Admission(0, PROMPT, len(PROMPT), 0, 1, Sampling(prompt_logprobs=0))
    blocks = list(range(-(-len(PROMPT) // 16) * runner.ready.groups.count))
    runner.tables.apply(Step(0, [admission], [0] * len(blocks), blocks, blocks))
    found, has_merged = [], False
    for count in np.diff([0, *ends]).tolist():
        result = runner.collect(runner.launch(Step(1, [], [], [], [], [0], [count], [0])))
        found += [score.logprob for score in result.prompt_scores.get(0, ())]
        program = runner.backend._program
        has_merged |= program["tasks"][program["kind"] == operation.MERGE_SEGMENTS].any()
    return found, has_merged


@pytest.mark.parametrize("cache", CACHES)
def test_any_number_of_threads_and_any_chunks_give_the_same_right_bits(model, cache):
    settings, tolerance = CACHES[cache]
    whole, _ = score_in_chunks(start_runner(model, num_threads=1, **SIZES, **settings), [900])
    expected = score_in_one_step(start_reference(model, **SIZES), PROMPT)
    assert np.abs(np.array(whole) - [each.logprob for each in expected]).mean() < tolerance
    ends = [1, 63, 255, 256, 257, 258, 500, 511, 514, 555, 556, 557, 770, 771, 899, 900]
    for threads in (2, 7):
        runner = start_runner(model, num_threads=threads, **SIZES, **settings)
        assert score_in_chunks(runner, ends) == (whole, True)


def test_threads_that_share_a_lone_row_give_the_same_bits(tmp_path):
    wide = {"head_dim": 256, "hidden_size": 64, "intermediate_size": 2400}
    model = save_random_model(tmp_path, "qwen3", **wide)
    settings = SIZES | {"dtype": "auto", "quantization": "int8"}
    whole, _ = score_in_chunks(start_runner(model, num_threads=1, **settings), [300])
    runner = start_runner(model, num_threads=7, **settings)
    assert score_in_chunks(runner, [1, 3, 127, 128, 129, 296, 299, 300]) == (whole, True)
    program = runner.backend._program
    assert {*program["kind"][program["pieces"] > 1]} == {operation.STORE_KV, operation.ROUND}


@pytest.mark.parametrize("cache", CACHES)
def test_a_nan_left_beside_a_token_never_reaches_it(tmp_path, cache):
    def poison(model):
        model.model.embed_tokens.weight[7] = math.nan

    clean = [token for token in PROMPT if token != 7][:31]
    settings = {"dtype": "float32"} | CACHES[cache][0]
    small = {"num_gpu_blocks_override": 3, "enable_prefix_caching": False}
    with LLM(save_tiny_model(tmp_path, edit=poison), **settings, **small) as llm:
        before = scores(llm, clean)
        with pytest.raises(GenerationError, match="NaN"):
            scores(llm, [7] * 40)
        assert scores(llm, clean) == before


def test_an_int8_cache_takes_about_half_of_the_memory(tmp_path):
    model = save_random_model(tmp_path, head_dim=128)
    narrow, wide = (
        start_runner(model, dtype="auto", kv_cache_dtype=kind).ready.block_bytes
        for kind in ("int8", "float16")
    )
    assert narrow / wide == (128 + 4) / 256
