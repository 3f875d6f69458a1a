"""int8 weights and the float16 KV cache, against transformers with the same rounding."""

import random

import pytest

from camshaft import LLM, SamplingParams
from tests.support.models import REAL_MODEL, load_reference, reference_logprobs, save_tiny_model

SCORED = SamplingParams(max_tokens=1, prompt_logprobs=0)
PROMPT = random.Random(0).choices(range(261), k=150)


def scores(llm, prompt):
    [result] = llm.generate([prompt], SCORED)
    pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    return [entries[token].logprob for token, entries in pairs]


def largest_error(found, reference, prompt):
    rows = zip(found, reference_logprobs(reference, prompt), prompt[1:], strict=False)
    return max(abs(logprob - row[token]) for logprob, row, token in rows)


def round_to_int8(model):
    for parameter in model.parameters():
        if parameter.dim() == 2:
            step = parameter.data.abs().amax(1, keepdim=True) / 127
            parameter.data = (parameter.data / step).round() * step
    return model


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": "float32", "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ],
)
def test_int8_is_the_model_with_rounded_weights(tmp_path, changes):
    folder = save_tiny_model(tmp_path, **changes)
    with LLM(folder, quantization="int8") as llm:
        found = scores(llm, PROMPT)
    assert largest_error(found, round_to_int8(load_reference(folder)), PROMPT) < 0.005
    assert largest_error(found, load_reference(folder), PROMPT) > 0.05


def test_the_largest_int8_sums_do_not_overflow(tmp_path):
    def make_all_alike(model):
        for layer in model.model.layers:
            layer.mlp.gate_proj.weight[:] = layer.mlp.up_proj.weight[:] = 0.1
            layer.mlp.down_proj.weight[:] = layer.mlp.down_proj.weight[:, :1] / 1000

    folder = save_tiny_model(tmp_path, edit=make_all_alike, intermediate_size=5001)
    with LLM(folder, quantization="int8") as llm:
        found = scores(llm, PROMPT)
    assert largest_error(found, round_to_int8(load_reference(folder)), PROMPT) < 0.01


def test_a_float16_cache_holds_twice_as_much_and_changes_little(tiny_model):
    found, lengths = {}, {}
    for kind in ("auto", "float16"):
        with LLM(tiny_model, kv_cache_dtype=kind, kv_cache_memory_bytes=16 * 416 * 42) as llm:
            found[kind], lengths[kind] = scores(llm, PROMPT), llm.max_model_len
    assert lengths["float16"] // 2 // 16 == lengths["auto"] // 16
    assert 1e-4 < max(abs(a - b) for a, b in zip(*found.values(), strict=True)) < 0.03


def test_values_beyond_float16_stay_finite(tmp_path):
    def enlarge(model):
        model.model.layers[0].self_attn.v_proj.weight.mul_(1e6)

    with LLM(save_tiny_model(tmp_path, edit=enlarge), kv_cache_dtype="float16") as llm:
        assert all(score <= 0 for score in scores(llm, PROMPT))


@pytest.mark.real_model
def test_both_together_cost_the_real_model_under_two_percent_of_perplexity():
    from pydoc_data.topics import topics

    with LLM(REAL_MODEL, quantization="int8", kv_cache_dtype="float16") as llm:
        prompt = llm.generate(topics["objects"], SamplingParams(max_tokens=1))[0].prompt_token_ids
        found = scores(llm, prompt)
    exact = reference_logprobs(load_reference(REAL_MODEL), prompt)[range(len(found)), prompt[1:]]
    assert abs(sum(found) - exact.sum()) / len(found) < 0.02
