"""Model files as people have them."""

import json
import os
import shutil
import sys

import pytest

from camshaft import ConfigError, ModelError
from camshaft.config import build_config
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.model.loading import find_model
from camshaft.frontend.text.tokenizer import Tokenizer, encode_text
from camshaft.frontend.text.tokenizer_file import load_tokenizer
from tests.support.models import (
    EOS,
    REAL_MODEL,
    YARN,
    byte_fallback_tokenizer,
    edit_json,
    save_tokenizer,
)
from tests.support.processes import run


def settings_of(model, **settings):
    return find_model(build_config({"model": model, **settings})).settings


def open_offline(name, cache):
    code = f"""
from camshaft.frontend.model.files import ModelFiles
print(ModelFiles({name!r}, cache_dir={str(cache)!r}).read_json("tokenizer_config.json").keys())
"""
    return run(sys.executable, "-c", code, env=os.environ | {"HF_HUB_OFFLINE": "1"})


@pytest.mark.real_model
def test_a_cache_that_another_program_left_half_full_is_completed(tmp_path):
    from huggingface_hub import hf_hub_download

    for file in ("config.json", "tokenizer.json"):
        hf_hub_download(REAL_MODEL, file, cache_dir=tmp_path)
    refused = open_offline(REAL_MODEL, tmp_path)
    assert "only part of" in refused.stderr and "tokenizer_config.json" in refused.stderr

    files = ModelFiles(REAL_MODEL, cache_dir=str(tmp_path))
    assert Tokenizer(files, None).chat_template.exists
    assert files.read_json("generation_config.json")["eos_token_id"] == 2
    assert files._repository.unknown_among(["chat_template.jinja"]) == []  # no need to ask again
    offline = open_offline(REAL_MODEL, tmp_path)
    assert "chat_template" in offline.stdout and offline.stderr == ""


def test_offline_a_whole_copy_works_and_a_doubtful_one_warns(tiny_model, tmp_path):
    """As `hf download` and earlier releases leave it: with no note of absent files."""
    repository, commit = tmp_path / "models--some--model", "a" * 40
    snapshot = shutil.copytree(tiny_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    whole = open_offline("some/model", tmp_path)
    assert (whole.returncode, whole.stderr) == (0, "")
    (snapshot / "generation_config.json").unlink()
    doubtful = open_offline("some/model", tmp_path)
    assert doubtful.returncode == 0 and "has no generation_config.json" in doubtful.stderr


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": False},
        {"tokenizer_class": "LlamaTokenizer", "legacy": True},
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
        {"tokenizer_class": "PreTrainedTokenizerFast"},
    ],
    ids=str,
)
def test_a_llama_2_style_tokenizer_gives_the_ids_of_transformers(tmp_path, model_type, settings):
    from tokenizers import normalizers
    from transformers import AutoTokenizer

    raw = byte_fallback_tokenizer()
    raw.pre_tokenizer = None
    raw.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    raw.enable_truncation(3)
    save_tokenizer(tmp_path, raw)
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    ours, theirs = (
        load_tokenizer(ModelFiles(str(tmp_path)))[0],
        AutoTokenizer.from_pretrained(tmp_path),
    )
    for text in ("<s>a b</s>a", "<s> a", "a</s>\nb", " a", "  é a"):
        ids = encode_text(ours, text, add_special_tokens=False)
        assert ids == theirs.encode(text, add_special_tokens=False), text
        assert ours.decode(ids, False) == theirs.decode(ids), text


def test_an_empty_template_file_is_refused(model_copy):
    (template := model_copy / "chat_template.jinja").write_text("\ufeff\n")
    with pytest.raises(ModelError, match=r"chat_template.jinja .* is empty"):
        Tokenizer(ModelFiles(str(model_copy)), None)
    with pytest.raises(ConfigError, match="is empty"):
        Tokenizer(ModelFiles(str(model_copy)), str(template))
    assert Tokenizer(ModelFiles(str(model_copy)), "{{ 1 }}").chat_template.exists


def test_where_sampling_defaults_come_from(model_copy, tmp_path):
    edit_json(model_copy / "generation_config.json", max_new_tokens=7, top_k=3)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 9, "top_p": 0.5}')

    def read(**settings):
        found = settings_of(model_copy, **settings)
        assert found.eos_token_ids == [EOS]
        return found.sampling_defaults, found.max_tokens_cap

    assert read() == ({"max_tokens": 7, "top_k": 3}, None)
    assert read(generation_config="vllm") == ({}, None)
    assert read(generation_config=tmp_path) == ({"max_tokens": 9, "top_p": 0.5}, 9)
    assert read(override_generation_config={"top_k": 1}) == ({"max_tokens": 7, "top_k": 1}, None)
    with pytest.raises(ConfigError, match="Use auto, vllm, or a folder"):
        read(generation_config="vlm")
    with pytest.raises(ConfigError, match="top_p"):
        read(override_generation_config={"top_p": 2})


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
def test_overriding_the_rotary_scaling_keeps_the_models_theta(model_copy, spelling):
    edit_json(model_copy / "config.json", rope_parameters={"rope_theta": 123.0})
    rotary = settings_of(model_copy, hf_overrides={spelling: YARN}).shape.layers[0].mixer.rotary
    assert (rotary.rope_type, rotary.rope_theta) == ("yarn", 123.0)
