import random

import pytest

from camshaft import LLM, SamplingParams
from tests.support.models import (
    CHECKPOINTS,
    FAMILIES,
    REAL_MODEL,
    assert_matches_reference,
    edit_json,
    load_reference,
    save_tiny_model,
)

GREEDY = SamplingParams(
    temperature=0, max_tokens=24, ignore_eos=True, logprobs=3, prompt_logprobs=2
)


def check_tiny_model(folder, **settings):
    rng = random.Random(0)
    prompts = [[rng.randrange(261) for _ in range(length)] for length in (1, 7, 33, 300)]
    with LLM(folder, dtype="float32", **settings) as llm:
        results = llm.generate(prompts, GREEDY)
    reference = load_reference(folder)
    for result in results:
        assert_matches_reference(result, reference, tolerance=2e-4)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_cpu_back_end(name, tmp_path):
    check_tiny_model(save_tiny_model(tmp_path, **CHECKPOINTS[name]))


@pytest.mark.parametrize("stored", ["another head", "the same head", "only the head"])
def test_a_tied_config_over_weights_that_hold_a_head(model_copy, stored):
    from safetensors.torch import load_file, save_file

    edit_json(model_copy / "config.json", tie_word_embeddings=True)
    tensors = load_file(model_copy / "model.safetensors")
    if stored == "the same head":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    elif stored == "only the head":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, model_copy / "model.safetensors")
    check_tiny_model(model_copy)


def test_reference_back_end(tmp_path):
    folder = save_tiny_model(tmp_path, **CHECKPOINTS["float16, tied, biases, one KV head"])
    check_tiny_model(folder, backend="reference")


@pytest.mark.long
def test_kernels_compiled_for_avx2(tmp_path, monkeypatch):
    from camshaft.workers.backends.cpu.codegen.host import FEATURES

    if "+avx512f" not in FEATURES:
        pytest.skip("the other tests use the narrow tile already")
    monkeypatch.setenv("NUMBA_CPU_NAME", "haswell")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx,+avx2,+fma,+f16c")
    family = "qwen3_5_moe_text"  # it has every kind of layer
    check_tiny_model(save_tiny_model(tmp_path, family, **FAMILIES[family]))


@pytest.mark.real_model
@pytest.mark.long
def test_real_model():
    from transformers import AutoTokenizer

    conversations = [
        [{"role": "user", "content": "What is the capital of France?"}],
        [{"role": "user", "content": "Write a Python function that reverses a string. 你好 🙂"}],
        [
            {"role": "system", "content": "You summarize."},
            {
                "role": "user",
                "content": " ".join(f"Day {n}: {n * 7 % 11} ships." for n in range(70)),
            },
        ],
    ]
    params = SamplingParams(temperature=0, max_tokens=48, logprobs=5, prompt_logprobs=1)
    with LLM(REAL_MODEL, dtype="float32") as llm:
        results = llm.chat(conversations, params)
    reference, tokenizer = load_reference(REAL_MODEL), AutoTokenizer.from_pretrained(REAL_MODEL)
    for conversation, result in zip(conversations, results, strict=True):
        inputs = tokenizer.apply_chat_template(
            conversation, add_generation_prompt=True, return_tensors="pt"
        )
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        generated = reference.generate(**inputs, do_sample=False, max_new_tokens=48)
        expected = generated[0, len(result.prompt_token_ids) :].tolist()
        assert result.outputs[0].token_ids == expected
        assert result.outputs[0].text == tokenizer.decode(expected, skip_special_tokens=True)
        assert_matches_reference(result, reference, tolerance=1e-3)
