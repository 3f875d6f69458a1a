"""What is made of a GGUF file, and what is said about a bad one."""

import struct

import numpy as np
import pytest

from camshaft import ModelError
from camshaft.config import build_config
from camshaft.frontend.model.gguf import files
from camshaft.frontend.model.loading import find_model
from tests.support.gguf_models import save_quantized_model


def find(model, **settings):
    return find_model(build_config({"model": str(model), **settings}))


@pytest.fixture
def model(tmp_path):
    return save_quantized_model(tmp_path / "tiny.gguf", ["Q4_0"])


@pytest.mark.parametrize("kept", [0, 3, 10, 300, 5000, 100_000, -40])
def test_a_truncated_file(model, kept):
    model.write_bytes(model.read_bytes()[:kept])
    with pytest.raises(ModelError, match=r"tiny.gguf is (truncated|not a GGUF file)"):
        find(model)


def test_a_web_page_in_place_of_the_file(model):
    model.write_text("<!DOCTYPE html>")
    with pytest.raises(ModelError, match="not a GGUF file: it begins with b'<!DO'"):
        find(model)


def test_an_unknown_type_is_named(tmp_path, model):
    def add(tensors):
        tensors["output.weight"] = "TQ2_0", np.zeros((261, 66), np.uint8)

    with pytest.raises(ModelError, match=r"type TQ2_0 \(output.weight\).*Q4_K"):
        find(save_quantized_model(tmp_path / "other.gguf", ["Q4_0"], edit=add))
    entry = b"token_embd.weight" + struct.pack("<IQQ", 2, 256, 261)
    model.write_bytes(model.read_bytes().replace(entry + b"\2", entry + b"\xde"))
    with pytest.raises(ModelError, match="type number 222"):
        find(model)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"architecture": "mamba"}, "its architecture is 'mamba'.*'llama' or"),
        ({"*.expert_count": 8}, "its expert_count is 8"),
        ({"*.rope.dimension_count": 32}, "its rope.dimension_count is 32"),
        ({"*.rope.scaling.type": "longrope"}, "its rope_type is 'longrope'"),
        ({"*.attention.head_count": [4, 2]}, "metadata of .* is not valid"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(tmp_path, metadata, message):
    with pytest.raises(ModelError, match=message):
        find(save_quantized_model(tmp_path / "tiny.gguf", ["Q4_0"], **metadata))


def test_an_unknown_pre_tokenizer_needs_another_tokenizer(tmp_path, tiny_model):
    model = save_quantized_model(tmp_path / "a.gguf", ["Q4_0"], **{"tokenizer.ggml.pre": "novel"})
    with pytest.raises(ModelError, match=r"pre-tokenizer is 'novel'.*--tokenizer"):
        find(model)
    assert find(model, tokenizer=str(tiny_model)).tokenizer_files.folder == tiny_model


def test_any_part_names_a_split_model_and_a_missing_one_is_named(tmp_path):
    save_quantized_model(tmp_path / "tiny.gguf", ["Q4_0"], tensors_in_part=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    assert find(second).start.model.weight_files == [str(first), str(second), str(third)]
    third.unlink()
    with pytest.raises(ModelError, match=f"{third.name} of this split model is missing"):
        find(first)
    with pytest.raises(ModelError, match="split model of 20 tensors, and 8 were found"):
        find(first.rename(tmp_path / "renamed.gguf"))


def test_a_file_is_parsed_again_only_when_it_has_changed(model, monkeypatch):
    assert find(model).settings.sampling_defaults == {}
    with monkeypatch.context() as patch:
        patch.delattr(files, "read_container")
        find(model)
    save_quantized_model(model, ["Q4_0"], **{"general.sampling.temp": 0.5})
    assert find(model).settings.sampling_defaults == {"temperature": 0.5}


def test_without_a_writable_cache(model, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(model))
    assert find(model).settings.eos_token_ids == [2]
