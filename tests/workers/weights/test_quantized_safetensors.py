"""Quantized safetensors, against the weights that they mean."""

import numpy as np
import pytest

from camshaft import LLM, ModelError, SamplingParams
from camshaft.frontend.model.families import read_shape
from camshaft.frontend.model.families.options import Unsupported
from tests.support.models import (
    EXPERTS,
    FAMILIES,
    TINY_SHAPE,
    edit_json,
    load_reference,
    quick_or_long,
    reference_logprobs,
    save_tiny_model,
)
from tests.support.quantized_checkpoints import CONFIGS, quantize_and_read, quantize_checkpoint
from tests.test_one_answer import answers
from tests.workers.backends.cpu.test_arithmetic import PROMPT
from tests.workers.weights.test_gguf_files import scores_in_process

# No group of 128 divides these.
SIZES = {"hidden_size": 192, "intermediate_size": 352, "head_dim": 16}


def save(tmp_path, name, family="llama", **changes):
    plain = save_tiny_model(tmp_path / "plain", family, "float32", **SIZES | changes)
    model = quantize_checkpoint(plain, tmp_path / "quantized", name)
    return model, reference_logprobs(load_reference(plain), PROMPT)[
        range(len(PROMPT) - 1), PROMPT[1:]
    ]


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(("axis", "part"), [(0, range(40)), (0, range(3, 35)), (1, range(70, 301))])
def test_any_slice_has_the_checkpoints_values(name, axis, part):
    stored, weights = quantize_and_read(name, 40, 352, part=part, axis=axis)
    tolerance = 2e-7 if name == "nvfp4" else 0  # its global scale is inverted
    np.testing.assert_allclose(stored.dequantize(), weights.take(part, axis), rtol=tolerance)


@pytest.mark.parametrize(
    "name", quick_or_long(CONFIGS, ("awq", "fp8 by block", "gptq with desc_act"))
)
def test_a_model_matches_transformers_on_the_weights_that_it_means(name, tmp_path):
    model, expected = save(tmp_path, name)
    assert np.abs(scores_in_process(model, dtype="float32") - expected).max() < 1e-3
    errors = np.abs(scores_in_process(model, dtype="auto") - expected)
    assert errors.mean() < (2e-3 if "fp8" in name else 0.04 * expected.std())


@pytest.mark.parametrize(
    ("name", "family", "changes"),
    [
        ("mxfp4", "gpt_oss", FAMILIES["gpt_oss"]),
        ("awq", "qwen3_moe", EXPERTS | {"moe_intermediate_size": 96}),
    ],
)
def test_experts(name, family, changes, tmp_path):
    model, expected = save(tmp_path, name, family, **changes)
    assert np.abs(scores_in_process(model, dtype="float32") - expected).max() < 1e-3
    assert (
        np.median(np.abs(scores_in_process(model, dtype="auto") - expected)) < 0.04 * expected.std()
    )


@pytest.mark.long
@pytest.mark.parametrize("name", ["gptq with desc_act", "fp8 by block", "nvfp4"])
def test_two_ranks_give_one_answer_under_any_schedule(name, tmp_path):
    model, expected = save(tmp_path, name)
    params = SamplingParams(seed=0, max_tokens=20, logprobs=1, prompt_logprobs=0)
    prompts = [PROMPT, PROMPT[:9], PROMPT[5:] * 2]
    with LLM(model, tensor_parallel_size=2, max_num_batched_tokens=50) as llm:
        together = llm.generate(prompts, params)
        assert answers(together) == answers([llm.generate([each], params)[0] for each in prompts])
    scored = zip(together[0].prompt_logprobs[1:], PROMPT[1:], strict=True)
    found = [entries[token].logprob for entries, token in scored]
    assert np.abs(found - expected).mean() < 0.04 * expected.std()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ("awq", {"version": "gemv"}, "AWQ version is 'gemv'"),
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"dynamic": {"+:.*up": {"bits": 2}}}, "bits is 2"),
        ("gptq", {"group_size": 48}, "group_size is 48"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq with desc_act", {}, "experts have desc_act"),
        ("packed", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("packed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("nvfp4 by ModelOpt", {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
    ],
)
def test_other_variants_are_refused_from_config_json(name, changes, message):
    config = TINY_SHAPE | EXPERTS | {"quantization_config": CONFIGS[name] | changes}
    family = "qwen3_moe" if "experts" in message else "llama"
    with pytest.raises(Unsupported, match=message):
        read_shape(config | {"model_type": family})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "no tensor"),
        (CONFIGS["awq"], "can't be read as awq"),
        (CONFIGS["gptq"] | {"group_size": 32}, "no group_size gives"),
    ],
)
def test_weights_that_config_json_misdescribes(config, message, tmp_path):
    model, _ = save(tmp_path, "gptq")
    edit_json(model / "config.json", quantization_config=config)
    with pytest.raises(ModelError, match=message):
        scores_in_process(model)
