"""Every family on the two back ends that are made of torch, in this process."""

import pytest

from camshaft.config import build_config
from camshaft.frontend.model_loading import find_model
from camshaft.messages import Sampling
from camshaft.steps import Admission, Step
from camshaft.workers.group import Group
from camshaft.workers.runner import Runner
from tests.model.test_families import checkpoint  # noqa: F401
from tests.models import load_reference, reference_logprobs


@pytest.mark.parametrize("backend", ["reference", "cuda"])
def test_prompt_logprobs(checkpoint, device, backend):  # noqa: F811
    settings = {"backend": backend, "device": device if backend == "cuda" else "cpu"}
    small = {"dtype": "float32", "max_num_seqs": 1, "max_model_len": 32, "kv_offloading_size": 0}
    config = build_config({"model": checkpoint, **settings, **small})
    runner = Runner(find_model(config).start, memoryview(bytearray(128)), Group())
    prompt = list(range(3, 240, 10))
    admission = Admission(0, prompt, len(prompt), 0, 1, Sampling(prompt_logprobs=0))
    step = Step(1, [admission], [0, 0], [0, 1], [1, 0], [0], [len(prompt)], [0])
    scores = runner.collect(runner.launch(step)).prompt_scores[0]
    expected = reference_logprobs(load_reference(checkpoint), prompt)[
        range(len(scores)), prompt[1:]
    ]
    assert [score.logprob for score in scores] == pytest.approx(expected, abs=1e-3)
