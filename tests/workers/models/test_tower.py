"""Every family of vision model, against transformers."""

import pytest

from camshaft import LLM, SamplingParams
from tests.support.models import quick_or_long
from tests.support.vision_models import (
    PICTURE_TOKEN,
    VISION_FAMILIES,
    assert_matches_with_images,
    question,
    random_image,
    save_vision_model,
)

IMAGES = [random_image(*size) for size in [(131, 77), (19, 23), (40, 260)]]
CHAT = question("Compare ", IMAGES[0], IMAGES[1], " with ", IMAGES[2], ", please.")
SCORED = SamplingParams(
    temperature=0, max_tokens=6, logprobs=3, prompt_logprobs=3, logit_bias={PICTURE_TOKEN: -100}
)
SETTINGS = {
    "cpu": {"max_num_batched_tokens": 23},
    "reference": {"backend": "reference"},
    "two ranks": {"tensor_parallel_size": 2},
}


@pytest.mark.parametrize("where", quick_or_long(SETTINGS, ["cpu"]))
@pytest.mark.parametrize(
    "family",
    quick_or_long(VISION_FAMILIES, ["idefics3", "qwen3_vl", "gemma3", "gemma4 with clipping"]),
)
def test_images_of_unlike_shapes_across_chunks(family, where, tmp_path):
    model = save_vision_model(tmp_path, family)
    with LLM(model, dtype="float32", device="cpu", **SETTINGS[where]) as llm:
        [result] = llm.chat(CHAT, SCORED)
    assert_matches_with_images(result, model, family, IMAGES)


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4 with clipping"])
def test_the_cuda_back_end_under_the_interpreter(family, tmp_path):
    model, image = save_vision_model(tmp_path, family), random_image(1700, 12)
    image = image if "gemma4" in family else IMAGES[1]
    settings = {"backend": "cuda", "device": "cpu", "dtype": "float32", "kv_offloading_size": 0}
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=3, prompt_logprobs=1)
    with LLM(model, max_num_seqs=1, max_model_len=128, step_timeout_seconds=600, **settings) as llm:
        [result] = llm.chat(question(image, "?"), params)
    assert_matches_with_images(result, model, family, [image])
