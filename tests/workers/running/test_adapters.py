"""An adapter gives peft's numbers: for every kind of layer, format of weights and back end."""

import numpy as np
import pytest

from camshaft import LLM, InvalidRequestError, LoRARequest, SamplingParams
from tests.support import vision_models
from tests.support.adapters import LEARNED, TARGETS, adapt, save_adapter, train_adapter
from tests.support.gguf_conversion import convert
from tests.support.models import (
    FAMILIES,
    REAL_MODEL,
    assert_matches_reference,
    load_reference,
    quick_or_long,
    save_tiny_model,
)
from tests.support.sentence_models import TEXTS, vectors

PROMPT = list(range(3, 240, 6))
SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=2, prompt_logprobs=2, ignore_eos=True)
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"k_proj": 7, r"layers\.1\.mlp\.(up|down)_proj": 1, "in_proj_z": 9},
    "alpha_pattern": {"o_proj": 2, "^model.layers.0.self_attn.q_proj": 11},
}


def check(model, source, folder, options=PATTERNS, prompt=PROMPT, **settings):
    """`model` is served, and `source` is the same for transformers. The base shares the step."""
    adapted = save_adapter(source, folder, **options)
    with LLM(model, dtype="float32", device="cpu", **settings) as llm:
        loras = [None, LoRARequest("a", 1, folder)]
        llm.generate(prompt[:2], SamplingParams(max_tokens=1), lora_request=loras[1])
        base, result = llm.generate([prompt[:9], prompt], SCORED, lora_request=loras)
    assert_matches_reference(result, adapted, 1e-3)
    assert_matches_reference(base, load_reference(source), 1e-3)
    assert base.prompt_logprobs[1:] != result.prompt_logprobs[1:9]


@pytest.mark.parametrize("family", quick_or_long(FAMILIES, ["llama", "gpt2", "qwen3_5_text"]))
def test_each_family(family, tmp_path):
    model = save_tiny_model(tmp_path / "model", family, **FAMILIES[family])
    # peft takes the names of this family's dense layers to mean its experts too.
    options = {"target_modules": ["q_proj", "o_proj"]} if family == "qwen3_moe" else PATTERNS
    check(model, model, tmp_path / "adapter", options, max_num_batched_tokens=23)


def test_only_some_matrices_of_some_layers(tiny_model, tmp_path):
    options = {
        "target_modules": ["q_proj", "v_proj", "up_proj"],
        "layers_to_transform": [1],
        "r": 40,
    }
    check(tiny_model, tiny_model, tmp_path, options)


@pytest.mark.parametrize("family", quick_or_long(["llama", "qwen3_5_text"], ["qwen3_5_text"]))
def test_it_follows_the_rows_that_gguf_has_reordered(family, tmp_path):
    source = save_tiny_model(
        tmp_path / "model", family, "float32", **FAMILIES[family] | {"rope_parameters": None}
    )
    metadata = {
        "*.ssm.inner_size": 315,
        "*.rope.dimension_count": 6,
        "*.full_attention_interval": 2,
    }
    model = convert(source, tmp_path / "model.gguf", metadata if "qwen" in family else None)
    check(model, source, tmp_path / "adapter")


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "phi3", "lfm2"])
@pytest.mark.parametrize(
    "settings", [{"tensor_parallel_size": 2}, {"backend": "reference"}], ids=str
)
def test_two_ranks_and_the_reference_back_end(family, settings, tmp_path):
    model = save_tiny_model(tmp_path / "model", family, **FAMILIES[family])
    check(model, model, tmp_path / "adapter", **settings)


@pytest.mark.long
@pytest.mark.parametrize("settings", [{"enable_lora": True}, {"batch_invariant": True}], ids=str)
def test_the_cuda_back_end_under_the_interpreter(tiny_model, settings, tmp_path):
    small = {
        "max_num_seqs": 2,
        "max_model_len": 32,
        "max_num_batched_tokens": 16,
        "kv_offloading_size": 0,
    }
    check(tiny_model, tiny_model, tmp_path, prompt=PROMPT[:11], backend="cuda", **small | settings)


def test_an_embedder(embedder, tmp_path):
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(str(embedder), device="cpu")
    adapt(reference[0].auto_model).save_pretrained(tmp_path)  # which changes `reference` too
    with LLM(embedder, dtype="float32") as llm:
        ours = vectors(llm.embed(TEXTS, lora_request=LoRARequest("a", 1, tmp_path)))
        assert np.abs(np.subtract(ours, vectors(llm.embed(TEXTS)))).max() > 0.01
    np.testing.assert_allclose(ours, reference.encode(TEXTS), atol=1e-4)


@pytest.mark.long
def test_an_adapter_of_a_multimodal_checkpoint(tmp_path):
    from transformers import AutoModelForImageTextToText

    model = vision_models.save_vision_model(tmp_path / "model", "qwen3_vl")
    whole = AutoModelForImageTextToText.from_pretrained(model)
    adapted = adapt(whole, target_modules=f"{TARGETS}|.*visual.*attn.qkv")
    adapted.save_pretrained(tmp_path / "adapter")
    lora = LoRARequest("a", 1, tmp_path / "adapter")
    with LLM(model, dtype="float32") as llm:
        assert_matches_reference(
            llm.generate([PROMPT], SCORED, lora_request=lora)[0], adapted, 1e-3
        )
        with pytest.raises(InvalidRequestError, match="vision tower"):
            llm.chat(vision_models.question(vision_models.random_image(40, 40)), lora_request=lora)


@pytest.mark.long
@pytest.mark.real_model
def test_an_adapter_that_peft_has_trained(tmp_path):
    model = train_adapter(tmp_path)
    chat = [{"role": "user", "content": "How high is the tallest mountain?"}]
    with LLM(tmp_path, dtype="float32") as llm:  # which loads the base too
        assert_matches_reference(llm.chat(chat, SCORED)[0], model, 1e-3)
    greedy = SamplingParams(temperature=0, max_tokens=16)
    with LLM(REAL_MODEL, quantization="int8") as llm:
        base, tuned = llm.chat(
            [chat, chat], greedy, lora_request=[None, LoRARequest("a", 1, tmp_path)]
        )
    assert tuned.outputs[0].text == LEARNED and "Arr" not in base.outputs[0].text
