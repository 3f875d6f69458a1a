"""Every family on the CUDA back end, against the reference back end, in this process."""

import pytest

from tests.support.models import FAMILIES, quick_or_long
from tests.support.random_checkpoints import (
    save_random_model,
    score_in_one_step,
    start_reference,
    start_runner,
)

QUICK = "llama", "mistral", "qwen2", "gpt2", "granitemoe", "qwen3_5_moe_text", "gemma4_text"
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
