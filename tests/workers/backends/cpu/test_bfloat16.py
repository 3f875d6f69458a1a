"""`dtype="bfloat16"` on a CPU that multiplies it. Any other CPU computes in float32."""

import pytest

from camshaft import LLM
from camshaft.workers.backends.cpu.codegen.host import MULTIPLIES_BFLOAT16
from tests.frontend.model.test_families import FAMILIES
from tests.support.models import load_reference, reference_logprobs, save_tiny_model
from tests.workers.backends.cpu.test_arithmetic import PROMPT, scores


def mean_error(found, exact):
    return sum(abs(a - b) for a, b in zip(found, exact, strict=True)) / len(exact)


def reference_scores(model):
    import torch

    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.to(torch.float32))
    return reference_logprobs(model, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("llama", {"head_dim": 40}, {}),
        ("gemma3_text", FAMILIES["gemma3_text"], {"tensor_parallel_size": 2}),
        ("gpt2", FAMILIES["gpt2"], {}),
    ],
)
def test_it_errs_no_more_than_transformers_in_bfloat16(tmp_path, family, changes, settings):
    import torch

    folder = save_tiny_model(tmp_path, family=family, **changes)
    with LLM(folder, dtype="bfloat16", **settings) as llm:
        found = scores(llm, PROMPT)
    exact = reference_scores(load_reference(folder))
    theirs = reference_scores(load_reference(folder).to(torch.bfloat16))
    assert mean_error(found, exact) < mean_error(theirs, exact)
    assert (mean_error(found, exact) > 1e-4) == MULTIPLIES_BFLOAT16
