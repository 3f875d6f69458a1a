"""Which changes to the model and its settings make a half-done batch wait."""

import shutil
from types import SimpleNamespace

import msgspec
import pytest

from camshaft.config import EngineConfig, build_config
from camshaft.frontend.batches.stored.batch import ModelIdentity
from camshaft.frontend.batches.stored.identity import find_difference, identify
from camshaft.frontend.model.loading import find_model
from camshaft.frontend.text.tokenizer import Tokenizer
from tests.support.gguf_models import save_quantized_model
from tests.support.models import CHAT_TEMPLATE, edit_json


def load(model, tokens_that_fit=4096, **settings):
    """Reads what an engine reads, but starts no worker. Returns the identity and the config."""
    config = build_config({"model": model, **settings})
    found = find_model(config)
    Tokenizer(found.tokenizer_files, config.chat_template)
    engine = SimpleNamespace(
        config=config,
        info=SimpleNamespace(max_model_len=config.max_model_len or tokens_that_fit),
        weight_files=found.start.model.weight_files,
        tower_files=[],
        adapters=SimpleNamespace(default=None),
        model_files=found.model_files,
        tokenizer_files=found.tokenizer_files,
    )
    identity = identify(engine, ["tiny"])
    return msgspec.json.decode(msgspec.json.encode(identity), type=ModelIdentity), config


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("config.json", {"rms_norm_eps": 0.5}),
        ("generation_config.json", {"temperature": 0.5}),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
        ("tokenizer_config.json", {"bos_token": "</s>"}),
    ],
)
def test_an_edited_file_of_the_model_counts(model_copy, name, changes):
    then, _ = load(model_copy)
    edit_json(model_copy / name, **changes)
    assert f"another {name}" in find_difference(then, *load(model_copy))


def test_a_gguf_files_header_counts_and_its_place_does_not(tmp_path):
    def save(name, temperature):
        metadata = {"general.sampling.temp": temperature}
        return save_quantized_model(tmp_path / f"{name}.gguf", ["Q4_0"], **metadata)

    then, _ = load(save("first", 0.5))
    assert find_difference(then, *load(save("moved", 0.5))) is None
    now, config = load(save("edited", 0.75))
    now.weights = then.weights  # the samples of a large file miss most of its header
    assert "GGUF header" in find_difference(then, now, config)


def test_a_file_that_was_missing_counts(model_copy):
    (model_copy / "chat_template.jinja").unlink(missing_ok=True)
    then, _ = load(model_copy)
    (model_copy / "chat_template.jinja").write_text("{{ messages }}")
    assert "chat_template.jinja" in find_difference(then, *load(model_copy))


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ("chat_template", "own.jinja"),
        ("generation_config", "generation_config.json"),
        ("tokenizer", "tokenizer.json"),
    ],
)
def test_files_that_settings_name_count_by_contents(tiny_model, model_copy, setting, name):
    def naming(folder):
        return {setting: folder / name if setting == "chat_template" else folder}

    (model_copy / "own.jinja").write_text(CHAT_TEMPLATE)
    then, _ = load(tiny_model, **naming(model_copy))
    moved = shutil.move(model_copy, model_copy.with_name("moved"))
    assert find_difference(then, *load(moved, **naming(moved))) is None
    with (moved / name).open("a") as file:
        file.write(" ")
    assert setting in find_difference(then, *load(tiny_model, **naming(moved)))


@pytest.mark.parametrize(
    ("then", "now", "cause"),
    [
        ({}, {"max_model_len": 100}, "max_model_len of 4096, which is now 100"),
        ({}, {"tokens_that_fit": 100}, "max_model_len of 4096, which is now 100"),
        ({"max_model_len": 100}, {}, "max_model_len of 100"),
        ({}, {"max_model_len": 4096}, None),
        ({"tokens_that_fit": 100}, {}, None),
        ({}, {"max_logprobs": 1}, "max_logprobs"),
        ({}, {"generation_config": "vllm"}, "generation_config"),
        ({}, {"max_num_seqs": 3, "speculative_config": {"method": "ngram"}, "hf_token": "x"}, None),
    ],
)
def test_settings_count_unless_they_change_only_timing(tiny_model, then, now, cause):
    difference = find_difference(load(tiny_model, **then)[0], *load(tiny_model, **now))
    assert cause in difference if cause else difference is None


def test_auto_truncate_counts(embedder):
    then, _ = load(embedder)
    assert "auto_truncate" in find_difference(then, *load(embedder, auto_truncate=True))


def test_no_token_for_the_hub_is_stored(tiny_model):
    assert b"s3cret" not in msgspec.json.encode(load(tiny_model, hf_token="s3cret")[0])


def test_a_new_setting_counts_and_strands_no_batch(tiny_model):
    class Upgraded(EngineConfig, kw_only=True, frozen=True):
        novelty: int = 0

    then, config = load(tiny_model)
    then.settings["since_removed"] = 1
    settings = msgspec.structs.asdict(config)
    assert find_difference(then, then, Upgraded(**settings)) is None
    assert "novelty" in find_difference(then, then, Upgraded(**settings, novelty=1))


def test_a_new_field_within_a_setting_strands_no_batch(embedder):
    then, config = load(embedder, pooler_config={"normalize": False})
    del then.settings["pooler_config"]["use_activation"]
    assert find_difference(then, then, config) is None


def test_format_1_is_held_only_to_what_it_recorded(tiny_model):
    now, config = load(tiny_model, max_logprobs=50, max_model_len=100)
    then = ModelIdentity(now.names, now.weights, {"dtype": "auto", "chat_template": None})
    assert find_difference(then, now, config) is None
    assert "chat_template" in find_difference(then, *load(tiny_model, chat_template="{{ 1 }}"))
