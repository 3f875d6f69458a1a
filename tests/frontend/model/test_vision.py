"""Finding a model's tower, or serving text without it."""

import json
import shutil

import gguf
import pytest

from camshaft import LLM, InvalidRequestError, SamplingParams
from camshaft.config import build_config
from camshaft.frontend.model.gguf.choosing import find_mmproj
from camshaft.frontend.model.loading import find_model
from tests.support.gguf_conversion import convert
from tests.support.gguf_models import write_gguf
from tests.support.models import edit_json
from tests.support.vision_models import (
    VISION_FAMILIES,
    assert_matches_with_images,
    question,
    random_image,
    save_vision_model,
)
from tests.workers.models.test_tower import CHAT, IMAGES, SCORED


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("model"), max_shard_size="20KB")


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def find(model, **settings):
    return find_model(build_config({"model": model, **settings}))


def shards(model):
    return json.loads((model / "model.safetensors.index.json").read_text())["weight_map"]


@pytest.mark.parametrize(
    "flag", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}]
)
def test_text_only_needs_none_of_the_towers_files(original, model, flag):
    with_text = {
        file for name, file in shards(model).items() if "text_model" in name or "head" in name
    }
    apart = set(shards(model).values()) - with_text
    assert apart
    for file in apart:
        (model / file).unlink()
    params = SamplingParams(temperature=0, logprobs=1)
    with LLM(model, **flag) as llm, LLM(original) as whole:
        assert llm.generate("Hi", params)[0].outputs == whole.generate("Hi", params)[0].outputs
        with pytest.raises(InvalidRequestError, match="started for text only"):
            llm.chat(question(random_image(9, 9)))


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("preprocessor_config.json", None, "no preprocessor_config.json"),
        ("preprocessor_config.json", {"do_resize": False}, "do_resize"),
        ("preprocessor_config.json", {"size": {"longest_edge": "big"}}, "longest_side"),
        ("config.json", {"scale_factor": 3}, "whole tokens"),
        ("model.safetensors.index.json", "text", "aren't in the checkpoint"),
    ],
)
def test_a_tower_that_cant_be_used_leaves_the_text(model, file, change, cause, caplog):
    if change == "text":
        kept = {
            n: f for n, f in shards(model).items() if "vision" not in n and "connector" not in n
        }
        change = {"weight_map": kept}
    edit_json(model / file, **change) if change else (model / file).unlink()
    found = find(model)
    assert not found.start.tower and cause in found.images and cause in caplog.text


def test_the_processors_settings_are_obeyed_or_refused(original):
    assert not find(original, mm_processor_kwargs={"do_image_splitting": False}).images.splits
    assert "max_pixels" in find(original, mm_processor_kwargs={"max_pixels": 9}).images


def test_a_template_that_takes_only_parts_and_has_a_file_of_its_own(model):
    template = (
        "{% for message in messages %}{% for part in message['content'] %}"
        "{% if part['type'] == 'text' %}{{ part['text'] }}{% elif part['type'] %}<image>{% endif %}"
        "{% endfor %};{% endfor %}"
    )
    edit_json(model / "tokenizer_config.json", chat_template=None)
    (model / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    chat = [*question("a", IMAGES[1]), {"role": "assistant", "content": "b"}, *question("c")]
    with LLM(model) as llm:
        assert llm.chat(chat, SamplingParams(max_tokens=1))[0].prompt == "a<image>;b;c;"


@pytest.mark.parametrize(
    ("beside", "expected"),
    [
        ("mmproj-gemma-3-4b-it-Q8_0 mmproj-gemma-3-4b-it-f16", "mmproj-gemma-3-4b-it-f16"),
        ("mmproj-model-f16 mmproj-Gemma-3-4B-it-BF16", "mmproj-Gemma-3-4B-it-BF16"),
        ("mmproj-F32 mmproj-F16", "mmproj-F16"),
        ("gemma-3-4b-it.mmproj-fp16", "gemma-3-4b-it.mmproj-fp16"),
        ("mmproj-gemma-3-12b-it-f16 mmproj-Qwen3-VL-4B-F16", None),
    ],
)
def test_the_mmproj_beside_a_model(beside, expected, tmp_path):
    model = tmp_path / "gemma-3-4b-it-Q4_K_M.gguf"
    for name in [model.stem, *beside.split()]:
        (tmp_path / f"{name}.gguf").touch()
    found = find_mmproj(str(model), model, None, None, None)
    assert (found and found.stem) == expected


def test_gguf_with_its_mmproj(original, tmp_path):
    """`make tool-check` does this for every family, with llama.cpp's own converter."""
    from transformers import AutoModelForImageTextToText, LlamaForCausalLM

    whole = AutoModelForImageTextToText.from_pretrained(original)
    text = LlamaForCausalLM(whole.config.text_config)
    text.model, text.lm_head = whole.model.text_model, whole.lm_head
    text.save_pretrained(tmp_path / "text")
    file = convert(
        tmp_path / "text", tmp_path / "tiny-F32.gguf", {"tokenizer.chat_template": "image"}
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    tensors = {
        names.get_name(name, try_suffixes=(".weight", ".bias")): tensor.numpy()
        for name, tensor in whole.state_dict().items()
        if "vision_model" in name or "connector" in name
    }
    processor = VISION_FAMILIES["idefics3"][3]
    vision = {
        **{"projection_dim": 54, "embedding_length": 42, "feed_forward_length": 57},
        **{"block_count": 2, "attention.head_count": 3, "image_size": 40, "patch_size": 5},
        **{"projector.scale_factor": 2, "preproc_image_size": 120},
        **{name: processor[name] for name in ("image_mean", "image_std")},
    }
    metadata = {f"clip.vision.{key}": value for key, value in vision.items()}
    write_gguf(
        tmp_path / "mmproj-tiny-F32.gguf",
        "clip",
        metadata | {"clip.projector_type": "idefics3"},
        tensors,
    )
    with LLM(file, tokenizer=original, dtype="float32") as llm:
        [result] = llm.chat(CHAT, SCORED)
    assert_matches_with_images(result, original, "idefics3", IMAGES)
