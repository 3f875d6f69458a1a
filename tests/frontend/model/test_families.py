"""Each family against transformers, on a tiny random checkpoint that transformers saved."""

import random

import pytest

from camshaft import LLM, SamplingParams
from camshaft.frontend.model.families import read_shape
from camshaft.frontend.model.families.options import Unsupported
from tests.support.models import (
    FAMILIES,
    GEMMA_ROTARY,
    SLIDES,
    TINY_SHAPE,
    YARN,
    assert_matches_reference,
    load_reference,
    reference_logprobs,
    save_tiny_model,
)
from tests.support.random_checkpoints import score_in_one_step, start_reference
from tests.workers.models.test_decoder import GREEDY, check_tiny_model


@pytest.fixture(scope="module", params=FAMILIES)
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return save_tiny_model(folder, family=request.param, **FAMILIES[request.param])


def test_on_the_cpu_and_alike_however_it_is_chunked(checkpoint):
    rng = random.Random(0)
    prompts = [[rng.randrange(261) for _ in range(length)] for length in (1, 33, 150)]
    settings = {"dtype": "float32", "max_num_batched_tokens": 37, "enable_prefix_caching": False}
    with LLM(checkpoint, **settings) as llm:
        results, [alone] = llm.generate(prompts, GREEDY), llm.generate(prompts[2], GREEDY)
    assert (alone.outputs, alone.prompt_logprobs) == (
        results[2].outputs,
        results[2].prompt_logprobs,
    )
    for result in results:
        assert_matches_reference(result, load_reference(checkpoint), tolerance=2e-4)


def test_on_the_reference_back_end(checkpoint):
    prompt = list(range(3, 240, 10))
    ours = [score.logprob for score in score_in_one_step(start_reference(checkpoint), prompt)]
    expected = reference_logprobs(load_reference(checkpoint), prompt)[range(len(ours)), prompt[1:]]
    assert ours == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2"])  # between them, every way to differ
def test_on_two_ranks(family, tmp_path):
    model = save_tiny_model(tmp_path, family=family, **FAMILIES[family])
    check_tiny_model(model, tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("newer", "older"),
    [
        (
            {
                "model_type": "qwen3",
                "rope_parameters": YARN | {"rope_theta": 5.0},
                "dtype": "float16",
            },
            {
                "rope_scaling": YARN | {"type": "yarn", "rope_type": None},
                "rope_theta": 5.0,
                "torch_dtype": "float16",
            },
        ),
        (
            {"model_type": "gemma3_text", "rope_parameters": GEMMA_ROTARY, **SLIDES},
            {
                **{"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window": 21},
                **{"rope_local_base_freq": 100.0, "sliding_window_pattern": 2},
            },
        ),
    ],
)
def test_older_spellings_mean_the_same(newer, older):
    older = older | {"model_type": newer["model_type"]}
    assert read_shape(TINY_SHAPE | older) == read_shape(TINY_SHAPE | newer)


def test_a_window_that_is_null_or_switched_off_is_none():
    for given in (
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "qwen2", **SLIDES},
    ):
        assert read_shape(TINY_SHAPE | given).sliding_layers == ()


@pytest.mark.parametrize(
    ("family", "option", "value"),
    [
        ("gemma3_text", "final_logit_softcapping", 30.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "activation_function", "gelu"),
        ("qwen3", "layer_types", ["linear_attention"]),
        ("qwen3", "architectures", ["Qwen3ForSequenceClassification"]),
        ("mistral", "partial_rotary_factor", 0.5),
    ],
)
def test_an_option_that_would_change_the_result_is_refused_by_name(family, option, value):
    with pytest.raises(Unsupported, match=option):
        read_shape(TINY_SHAPE | {"model_type": family, option: value})


@pytest.mark.real_model
def test_real_gpt2():
    params = SamplingParams(temperature=0, max_tokens=20, logprobs=3, prompt_logprobs=1)
    with LLM("distilbert/distilgpt2", dtype="float32") as llm:
        [result] = llm.generate("The camshaft opens the valves, and", params)
    assert_matches_reference(result, load_reference("distilbert/distilgpt2"), tolerance=1e-3)
