"""A start that fails says why, and leaves no process."""

import os

import psutil
import pytest

from camshaft import LLM, ConfigError, ModelError
from tests.support.models import REAL_MODEL, edit_json
from tests.support.processes import CAMSHAFT, run


def assert_refused(error, message, model, **settings):
    before = psutil.Process().children(recursive=True)
    with pytest.raises(error, match=message):
        LLM(model, **settings)
    assert psutil.Process().children(recursive=True) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "model_type is 'mamba'. Use a model with 'llama'"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"rope_scaling": {"type": "dynamic", "rope_type": "dynamic"}}, "rope_type is 'dynamic'"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope_type is 'dynamic'"),
        ({"quantization_config": {"bits": 4}}, "quant_method"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"intermediate_size": 76}, r"gate_proj.weight has shape \[75, 54\]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
    ],
)
def test_a_config_that_would_give_wrong_answers(model_copy, change, message):
    edit_json(model_copy / "config.json", **change)
    assert_refused(ModelError, message, model_copy)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_or_missing_file(model_copy, name):
    os.truncate(model_copy / name, (model_copy / name).stat().st_size // 2)
    assert_refused(ModelError, f"{name} .*(damaged|not valid)", model_copy)
    (model_copy / name).unlink()
    assert_refused(ModelError, f"has no {name}", model_copy)


def test_no_such_folder(tmp_path):
    assert_refused(ModelError, "neither a folder", tmp_path / "nowhere")


def test_settings_that_the_model_or_the_machine_cannot_meet(tiny_model):
    assert_refused(ConfigError, "trained for 4096", tiny_model, max_model_len=5000)
    assert_refused(ConfigError, "memory is free", tiny_model, kv_cache_memory_bytes=2**49)


@pytest.mark.real_model
@pytest.mark.long
def test_offline_a_cached_model_works_and_another_is_refused():
    command = [CAMSHAFT, "generate", REAL_MODEL, "Capital of France?", "--temperature", "0"]
    online = run(*command, "--max-tokens", "12")
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert "Paris" in online.stdout
    assert run(*command, "--max-tokens", "12", env=offline).stdout == online.stdout
    refused = run(CAMSHAFT, "generate", "nobody/nothing", "Hi", env=offline)
    assert refused.returncode == 1 and len(refused.stderr.splitlines()) == 1
    assert "is not in the cache" in refused.stderr
