"""Every family on the CUDA back end, against the reference back end, in this process."""

import pytest

from tests.support.models import FAMILIES
from tests.support.random_checkpoints import (
    save_random_model,
    score_in_one_step,
    start_reference,
    start_runner,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_prompt_logprobs(family, device, tmp_path):
    model = save_random_model(tmp_path, family, **FAMILIES[family])
    small = {"max_num_seqs": 1, "max_model_len": 32, "kv_offloading_size": 0}
    cuda = start_runner(model, backend="cuda", device=device, **small)
    ours, expected = (
        [score.logprob for score in score_in_one_step(runner, list(range(3, 240, 10)))]
        for runner in (cuda, start_reference(model))
    )
    assert ours == pytest.approx(expected, abs=1e-3)
