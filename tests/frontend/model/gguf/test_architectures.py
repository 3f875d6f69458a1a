"""Metadata that changes the numbers is applied or refused by name, whoever converted the file."""

import numpy as np
import pytest

from camshaft import ModelError
from camshaft.protocol.model_config import DeltaRuleConfig
from tests.frontend.model.gguf.test_files import find
from tests.support.gguf_models import tokenizer_metadata, write_gguf

SIZES = {
    **{"embedding_length": 8, "feed_forward_length": 16, "block_count": 6, "context_length": 8192},
    **{"attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 16},
    "attention.layer_norm_rms_epsilon": 1e-6,
}
EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 8}
RECURRENT = {"ssm.inner_size": 64, "ssm.time_step_rank": 16, "rope.dimension_count": 4}
BY_ARCHITECTURE = {
    "gemma3": {"attention.sliding_window": 512},
    "gemma4": {
        "attention.sliding_window": 512,
        "attention.key_length_swa": 8,
        "rope.freq_base": 1e6,
    },
    "qwen3moe": EXPERTS,
    "qwen35": RECURRENT,
    "qwen35moe": RECURRENT | EXPERTS | {"expert_shared_feed_forward_length": 8},
}


@pytest.fixture
def shape_of(tmp_path):
    """Only the frontend reads these files, so they need hardly any tensors."""

    def read(architecture, metadata, tensors=()):
        given = SIZES | BY_ARCHITECTURE.get(architecture, {}) | metadata
        fields = {f"*.{key}": value for key, value in given.items()} | tokenizer_metadata(261)
        arrays = {"token_embd.weight": np.ones((261, 8), np.float32), **dict(tensors)}
        return find(write_gguf(tmp_path / "a.gguf", architecture, fields, arrays)).settings.shape

    return read


def local_and_global_rotary(shape):
    rotaries = (shape.layers[layer].mixer.rotary for layer in (0, 5))
    return [(each.rope_type, each.factor, each.rope_theta) for each in rotaries]


@pytest.mark.parametrize(
    "metadata",
    [
        *({"block_count": layers} for layers in (34, 48, 62)),
        {"context_length": 131072, "mm.tokens_per_image": 256},
    ],
    ids=["4B", "12B", "27B", "pruned"],
)
def test_ollamas_larger_gemma_3_files_are_scaled_by_8(shape_of, metadata):
    found = local_and_global_rotary(shape_of("gemma3", metadata))
    assert found == [("default", 1, 1e4), ("linear", 8, 1e6)]


@pytest.mark.parametrize(
    ("metadata", "factor"),
    [
        ({"block_count": 34, "rope.scaling.factor": 4.0}, 4),
        ({"block_count": 34, "rope.scaling.type": "none"}, 1),
        ({"block_count": 34, "attention.sliding_window": 8192}, 1),
        ({"block_count": 18, "context_length": 131072}, 1),
    ],
)
def test_other_gemma_3_files_are_read_as_they_are(shape_of, metadata, factor):
    assert shape_of("gemma3", metadata).layers[5].mixer.rotary.factor == factor


def test_ollamas_gemma_3_1b_has_no_cap_and_its_own_names_for_theta(shape_of):
    thetas = {"rope.local.freq_base": 100.0, "rope.global.freq_base": 5e5}
    shape = shape_of("gemma3", {"block_count": 26, "final_logit_softcapping": 30.0} | thetas)
    assert shape.final_logit_softcapping is None
    assert local_and_global_rotary(shape) == [("default", 1, 100), ("default", 1, 5e5)]


def test_ollamas_list_of_kv_heads_says_which_layers_are_recurrent(shape_of):
    shape = shape_of("qwen35", {"attention.head_count_kv": [0, 2, 0, 0, 2, 0]})
    mixers = [layer.mixer for layer in shape.layers]
    heads = [0 if isinstance(m, DeltaRuleConfig) else m.num_key_value_heads for m in mixers]
    assert heads == [0, 2, 0, 0, 2, 0]


def test_a_vision_tower_in_the_file_is_left_alone(shape_of):
    tower = {"v.blk.40.index": np.ones(3, np.int32), "a.limit": np.ones((), np.float32)}
    assert len(shape_of("gemma3", {"vision.block_count": 27}, tower).layers) == 6


def test_options_that_are_applied(shape_of):
    assert shape_of("llama", {"attention.sliding_window": 9}).layers[0].mixer.sliding_window == 9
    for key in ("norm_top_k_prob", "expert_weights_norm"):
        assert not shape_of("qwen3moe", {key: False}).layers[0].feed_forward.norm_topk_prob
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0, "rope.scaling.beta_fast": 64.0}
    assert shape_of("gemma3", yarn).layers[5].mixer.rotary.beta_fast == 64


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("llama", "attention.causal", False),
        ("llama", "attention.scale", 0.5),
        ("llama", "attention.clamp_kqv", 8.0),
        ("llama", "attention.max_alibi_bias", 8.0),
        ("llama", "logit_scale", 0.5),
        ("llama", "final_logit_softcapping", 30.0),
        ("llama", "rope.scaling.attn_factor", 1.25),
        ("qwen2", "rope.scaling.yarn_ext_factor", 0.5),
        ("qwen2", "attention.sliding_window", 64),
        ("granite", "rope.scaling.finetuned", False),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma4", "rope.dimension_count_swa", 4),
        ("qwen3moe", "expert_weights_scale", 2.5),
        ("qwen3moe", "expert_gating_func", 2),
        ("qwen35", "ssm.v_head_reordered", False),
        ("qwen35", "attention.indexer.key_length", 128),
        ("qwen35", "attention.head_count_kv", [0, 2, 0, 1, 0, 2]),
        ("qwen35moe", "norm_top_k_prob", False),
    ],
)
def test_options_that_are_refused(shape_of, architecture, key, value):
    with pytest.raises(ModelError, match=f"its {key} is"):
        shape_of(architecture, {key: value})


@pytest.mark.parametrize("name", ["output.bias", "blk.0.ffn_up.scale", "rope_factors_long.weight"])
def test_tensors_that_would_go_unread_are_refused(shape_of, name):
    with pytest.raises(ModelError, match=f"it has a tensor {name}"):
        shape_of("llama", {}, {name: np.ones(1, np.float32)})


def test_rotary_divisors_in_another_type_are_refused(shape_of):
    with pytest.raises(ModelError, match=r"type of the rotary factors is 'F16'"):
        shape_of("llama", {}, {"rope_freqs.weight": np.ones(8, np.float16)})


def test_values_that_change_nothing_are_accepted(shape_of):
    neutral = {"attention.causal": True, "attention.scale": 0.25, "attention.sliding_window": 8192}
    neutral |= {"rope.scaling.finetuned": False, "expert_weights_scale": 1.0, "vocab_size": 261}
    neutral |= {"final_logit_softcapping": 0.0, "expert_gating_func": 1}
    assert shape_of("qwen2", neutral) == shape_of("qwen2", {})
