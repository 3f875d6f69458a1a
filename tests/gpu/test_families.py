"""Every family on the CUDA back end, against the reference back end, in this process."""

import numpy as np
import pytest

from camshaft import LLM
from tests.support.models import FAMILIES, quick_or_long
from tests.support.random_checkpoints import (
    pool_in_one_step,
    save_random_model,
    score_in_one_step,
    start_reference,
    start_runner,
)
from tests.support.sentence_models import ENCODER_SHAPE, ENCODERS, vectors

QUICK = "llama", "mistral", "qwen2", "gpt2", "granitemoe"
FEWER_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 2}


@pytest.mark.parametrize("family", quick_or_long(FAMILIES, QUICK))
def test_prompt_logprobs(family, device, tmp_path):
    # The interpreter is slow, most of all where a kernel goes token by token.
    changes, stride = (FEWER_HEADS, 30) if "qwen3_5" in family else ({}, 10)
    model = save_random_model(tmp_path, family, **FAMILIES[family] | changes)
    small = {"max_num_seqs": 1, "max_model_len": 32, "kv_offloading_size": 0}
    cuda = start_runner(model, backend="cuda", device=device, **small)
    ours, expected = (
        [score.logprob for score in score_in_one_step(runner, list(range(3, 240, stride)))]
        for runner in (cuda, start_reference(model))
    )
    assert ours == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("bert", "CLS"),
        ("bert", "MEAN"),
        *(pytest.param(name, "MEAN", marks=pytest.mark.long) for name in ("mpnet", "modernbert")),
    ],
)
def test_an_encoders_vectors(family, mode, device, tmp_path):
    model = save_random_model(tmp_path, family, **ENCODER_SHAPE | ENCODERS.get(family, {}))
    settings = {"pooler_config": {"pooling_type": mode}, "max_num_seqs": 3, "max_model_len": 48}
    cuda = start_runner(model, backend="cuda", device=device, **settings)
    inputs = [list(range(3, 240, stride)) for stride in (6, 300, 14)]
    ours, expected = (
        pool_in_one_step(r, inputs) for r in (cuda, start_reference(model, **settings))
    )
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.long
def test_a_decoders_vectors(device, tmp_path):
    model, prompts = save_random_model(tmp_path, "qwen3"), [[5, 6, 7], list(range(3, 240, 12))]
    settings = {"runner": "pooling", "dtype": "float32", "max_num_seqs": 2, "max_model_len": 32}
    found = []
    for where in ({"backend": "cuda", "device": device}, {"backend": "reference"}):
        with LLM(model, max_num_batched_tokens=16, **settings, **where) as llm:
            found.append(vectors(llm.embed(prompts)))
    np.testing.assert_allclose(*found, atol=1e-4)
