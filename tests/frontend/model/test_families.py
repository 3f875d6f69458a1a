"""Each family against transformers, on a tiny random checkpoint that transformers saved."""

import random

import pytest
from safetensors.torch import load_file, save_file

from camshaft import LLM, ModelError, SamplingParams
from camshaft.config import EngineConfig
from camshaft.frontend.model.families import read_shape
from camshaft.frontend.model.families.options import Unsupported
from camshaft.frontend.model.loading import find_model
from tests.support.models import (
    FAMILIES,
    GEMMA_ROTARY,
    SLIDES,
    TINY_SHAPE,
    YARN,
    assert_matches_reference,
    load_reference,
    quick_or_long,
    randomize,
    reference_logprobs,
    save_tiny_model,
    save_tokenizer,
)
from tests.support.random_checkpoints import (
    assert_matches_reference_back_end,
    score_in_one_step,
    start_reference,
)
from tests.workers.models.test_transformer import GREEDY, check_tiny_model

_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 54}
_GEMMA_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], _QWEN_TOWER),
    **dict.fromkeys(["gemma3", "gemma4", "mistral3"], _GEMMA_TOWER),
    "gemma4_unified": {"mm_embed_dim": 16, "output_proj_dims": 16},
}
_FACTORS = {"short_factor": [1.0, 1.1, 1.2], "long_factor": [1.5, 3.0, 9.0]}
LONG_ROPE = {
    "original_max_position_embeddings": 16,
    "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.5} | _FACTORS,
}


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


def check_reference_back_end(folder, model):
    prompt = list(range(3, 240, 10))
    ours = [score.logprob for score in score_in_one_step(start_reference(folder), prompt)]
    expected = reference_logprobs(model, prompt)[range(len(ours)), prompt[1:]]
    assert ours == pytest.approx(expected, abs=1e-3)


def test_on_the_reference_back_end(checkpoint):
    check_reference_back_end(checkpoint, load_reference(checkpoint))


@pytest.mark.parametrize("tokens", [15, 24])
def test_long_rope_takes_its_factors_from_max_model_len(tokens, tmp_path):
    folder = save_tiny_model(tmp_path, "phi3", **FAMILIES["phi3"] | LONG_ROPE)
    prompt = list(range(3, 240, 10))[:tokens]
    runner = start_reference(folder, max_model_len=tokens + 1)
    ours = [score.logprob for score in score_in_one_step(runner, prompt)]
    expected = reference_logprobs(load_reference(folder), prompt)[range(len(ours)), prompt[1:]]
    assert ours == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", VISION)
def test_the_text_model_of_a_multimodal_checkpoint(family, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    kind = "ministral3" if family == "mistral3" else f"{family}_text"
    text = TINY_SHAPE | FAMILIES[kind] | {"eos_token_id": 7, "model_type": kind}
    config = AutoConfig.for_model(family, text_config=text, vision_config=VISION[family])
    model = AutoModelForImageTextToText.from_config(config, experts_implementation="eager").eval()
    with torch.no_grad():
        randomize(model)
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    check_reference_back_end(tmp_path, model)
    (tmp_path / "generation_config.json").unlink()
    assert find_model(EngineConfig(model=str(tmp_path))).settings.eos_token_ids == [7]

    tensors = load_file(tmp_path / "model.safetensors")
    assert any("vis" in name for name in tensors)
    del tensors[next(name for name in tensors if "language" in name and "1.self_attn.o_" in name)]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=r"no tensor model\.layers\.1\.self_attn\.o_proj"):
        start_reference(tmp_path)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "qwen3_5_moe_text"])
def test_experts_load_in_either_form(family, tmp_path):
    """transformers saves them as they were first published, or else as it holds them."""
    changes = FAMILIES[family] | ({"norm_topk_prob": True} if family == "qwen3_moe" else {})
    model = load_reference(save_tiny_model(tmp_path, family=family, **changes))
    published = load_file(tmp_path / "model.safetensors").keys()
    model.save_pretrained(tmp_path, save_original_format=False)
    assert load_file(tmp_path / "model.safetensors").keys() != published
    check_reference_back_end(tmp_path, model)


def test_gemma_4_ignores_the_keys_and_values_of_layers_that_share_them(tmp_path):
    model = load_reference(
        save_tiny_model(tmp_path, family="gemma4_text", **FAMILIES["gemma4_text"])
    )
    tensors = load_file(tmp_path / "model.safetensors")
    for part in ("k_proj", "v_proj", "k_norm"):
        own, shared = (f"model.layers.{layer}.self_attn.{part}.weight" for layer in (0, 3))
        assert shared not in tensors
        tensors[shared] = tensors[own].clone()
    save_file(tensors, tmp_path / "model.safetensors")
    check_reference_back_end(tmp_path, model)


def test_yarn_stretches_only_the_part_of_a_head_that_rotates(tmp_path):
    rotary = {"rope_parameters": YARN | {"rope_theta": 100.0, "partial_rotary_factor": 0.25}}
    save_tiny_model(tmp_path, family="qwen3_5_text", **FAMILIES["qwen3_5_text"], **rotary)
    check_reference_back_end(tmp_path, load_reference(tmp_path))


def test_experts_that_tie_are_chosen_by_number_in_any_batch(tmp_path):
    def tie(model):
        for layer in model.model.layers:
            layer.block_sparse_moe.router.weight[1:] = 0

    save_tiny_model(tmp_path, family="granitemoe", edit=tie, **FAMILIES["granitemoe"])
    prompts = [list(range(3, 3 + length)) for length in (1, 9, 30)]
    with LLM(tmp_path, dtype="float32") as llm:
        for result in llm.generate(prompts, GREEDY):
            assert_matches_reference_back_end(result, tmp_path, tolerance=1e-3)


@pytest.mark.parametrize(  # between them, every way to differ
    "family",
    quick_or_long(
        ["gpt2", "qwen3_5_moe_text", "gemma4_text", "gemma4_text with experts"],
        ["qwen3_5_moe_text", "gemma4_text with experts"],
    ),
)
@pytest.mark.long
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


def test_gemma_4s_full_layers_have_two_spellings():
    given = TINY_SHAPE | {"model_type": "gemma4_text", "attention_k_eq_v": True}
    older = {"global_head_dim": 24, "num_global_key_value_heads": 1}
    newer = {"per_layer_config": {"01": {"head_dim": 24, "num_key_value_heads": 1}}}
    given |= {"num_hidden_layers": 2}
    assert read_shape(given | older) == read_shape(given | newer) != read_shape(given)


def test_a_window_that_is_null_or_switched_off_is_none():
    for given in (
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "qwen2", **SLIDES},
    ):
        assert not any(each.mixer.sliding_window for each in read_shape(TINY_SHAPE | given).layers)


@pytest.mark.parametrize(
    ("family", "option", "value"),
    [
        ("gemma3_text", "final_logit_softcapping", 30.0),
        ("gemma2", "use_bidirectional_attention", True),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "activation_function", "relu"),
        ("qwen3", "layer_types", ["linear_attention"]),
        ("qwen3", "architectures", ["Qwen3ForTokenClassification"]),
        ("qwen3_5_text", "layer_types", ["sliding_attention"]),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("gemma4_text", "num_kv_shared_layers", 1),
        ("llama", "model_type", "mamba"),
        ("mistral", "partial_rotary_factor", 0.5),
    ],
)
def test_an_option_that_would_change_the_result_is_refused_by_name(family, option, value):
    with pytest.raises(Unsupported, match=option):
        read_shape(TINY_SHAPE | {"model_type": family, option: value})


@pytest.mark.real_model
@pytest.mark.long
def test_real_gpt2():
    params = SamplingParams(temperature=0, max_tokens=20, logprobs=3, prompt_logprobs=1)
    with LLM("distilbert/distilgpt2", dtype="float32") as llm:
        [result] = llm.generate("The camshaft opens the valves, and", params)
    assert_matches_reference(result, load_reference("distilbert/distilgpt2"), tolerance=1e-3)
