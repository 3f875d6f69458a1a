"""The default arithmetic, int8 weights and the float16 KV cache, against transformers."""

import random
import re

import numpy as np
import pytest

from camshaft import LLM, SamplingParams
from camshaft.workers.backends.cpu.codegen.host import MULTIPLIES_INT16
from tests.support.models import REAL_MODEL, load_reference, reference_logprobs, save_tiny_model
from tests.support.random_checkpoints import score_in_one_step, start_runner

SCORED = SamplingParams(max_tokens=1, prompt_logprobs=0)
PROMPT = random.Random(0).choices(range(261), k=150)


def scores(llm, prompt):
    [result] = llm.generate([prompt], SCORED)
    pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    return [entries[token].logprob for token, entries in pairs]


def largest_error(found, reference, prompt):
    rows = zip(found, reference_logprobs(reference, prompt), prompt[1:], strict=False)
    return max(abs(logprob - row[token]) for logprob, row, token in rows)


def mean_error(found, reference, prompt):
    expected = reference_logprobs(reference, prompt)[range(len(found)), prompt[1:]]
    return np.abs(found - expected).mean()


BIASED = {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}


@pytest.mark.parametrize("changes", [{}, BIASED | {"dtype": "float32"}, {"dtype": "float16"}])
def test_the_default_and_int8_err_as_little_as_their_bits_allow(tmp_path, changes):
    folder = save_tiny_model(tmp_path, **changes)
    errors = []
    for settings in ({}, {"quantization": "int8"}):
        runner = start_runner(str(folder), dtype="auto", kv_cache_dtype="float16", **settings)
        found = [score.logprob for score in score_in_one_step(runner, PROMPT)]
        errors.append(mean_error(found, load_reference(folder), PROMPT))
    assert errors[0] < 0.002 < errors[1] < 0.1


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e15])
def test_the_largest_int16_sums_do_not_overflow(tmp_path, size):
    """A row of weights that is parallel to the activations has the largest product."""

    def make_all_alike(model):
        for layer in model.model.layers:
            layer.mlp.gate_proj.weight[:], layer.mlp.up_proj.weight[:] = 0.1, 0.1 * size
            layer.mlp.down_proj.weight[:] = layer.mlp.down_proj.weight[:, :1] / 1000 / size

    folder = save_tiny_model(tmp_path, edit=make_all_alike, intermediate_size=5001)
    with LLM(folder, kv_cache_dtype="float16") as llm:
        assert largest_error(scores(llm, PROMPT), load_reference(folder), PROMPT) < 0.05


def test_the_log_says_which_arithmetic_was_chosen(tiny_model, caplog):
    caplog.set_level("INFO")
    for dtype, expected in (
        ("auto", "int16" if MULTIPLIES_INT16 else "float32"),
        ("float", "float32"),
    ):
        LLM(tiny_model, dtype=dtype).close()
        assert re.search(rf"Computing with {expected} arithmetic .*dtype={dtype}", caplog.text)


def test_a_float16_cache_holds_twice_as_much_and_changes_little(tiny_model):
    found, lengths = {}, {}
    for kind in ("auto", "float16"):
        with LLM(
            tiny_model, dtype="float32", kv_cache_dtype=kind, kv_cache_memory_bytes=16 * 416 * 42
        ) as llm:
            found[kind], lengths[kind] = scores(llm, PROMPT), llm.max_model_len
    assert lengths["float16"] // 2 // 16 == lengths["auto"] // 16
    assert 1e-4 < max(abs(a - b) for a, b in zip(*found.values(), strict=True)) < 0.03


def test_values_beyond_float16_stay_finite(tmp_path):
    def enlarge(model):
        model.model.layers[0].self_attn.v_proj.weight.mul_(1e6)

    with LLM(save_tiny_model(tmp_path, edit=enlarge), kv_cache_dtype="float16") as llm:
        assert all(score <= 0 for score in scores(llm, PROMPT))


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("settings", "most"),
    [({}, 0.001), ({"quantization": "int8"}, 0.02), ({"kv_cache_dtype": "int8"}, 0.005)],
)
@pytest.mark.long
def test_the_cost_to_the_real_models_perplexity(settings, most):
    from pydoc_data.topics import topics

    with LLM(REAL_MODEL, **settings) as llm:
        prompt = llm.generate(topics["objects"], SamplingParams(max_tokens=1))[0].prompt_token_ids
        found = scores(llm, prompt)
    exact = reference_logprobs(load_reference(REAL_MODEL), prompt)[range(len(found)), prompt[1:]]
    assert abs(sum(found) - exact.sum()) / len(found) < most
