import pickle
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from camshaft import ConfigError, InvalidRequestError, SamplingParams
from camshaft.config import build_config
from camshaft.protocol.messages import ModelSource, Start
from camshaft.protocol.model_config import ModelConfig
from camshaft.workers.capacity import check_weights_fit, host_memory, size_cache
from tests.support.models import TINY_SHAPE
from tests.support.processes import CHECKOUT


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_num_seq": 1}, "Did you mean 'max_num_seqs'"),
        ({"colour": 1}, "Remove it, or use one of"),
        ({"max_num_seqs": 0}, "max_num_seqs can't be 0.*>= 1"),
        ({"max_num_seqs": 1.5}, "max_num_seqs"),
        ({"seed": 10**30}, "seed"),
        ({"block_size": 24}, "multiple of 16"),
        ({"scheduling_policy": "lifo"}, "Use one of: fcfs, priority"),
        ({"gpu_memory_utilization": float("nan")}, "gpu_memory_utilization"),
        ({"max_num_scheduled_tokens": 9, "max_num_batched_tokens": 8}, "Lower the first"),
        ({"quantization": "awq"}, "Use one of: int8"),
        ({"kv_cache_dtype": "fp8"}, "Use one of: auto, float16"),
        ({"quantization": "int8", "backend": "reference"}, "only on the CPU back end"),
        ({"kv_cache_dtype": "float16", "backend": "reference"}, "only on the CPU back end"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(settings, message):
    with pytest.raises(ConfigError, match=message):
        build_config({"model": "m", **settings})


def test_paths_and_numpy_numbers_are_settings():
    config = build_config({"model": Path("m"), "max_num_seqs": np.int64(3)})
    assert (config.model, config.max_num_seqs) == ("m", 3)


def test_the_written_pages_are_up_to_date():
    for page, render in runpy.run_path(str(CHECKOUT / "docs" / "write_pages.py"))["PAGES"].items():
        assert page.read_text() == render(), "run `make docs`"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "hot"),
        ("temperature", 10**400),
        ("top_p", 0),
        ("top_k", 1.5),
        ("seed", 2**64),
        pytest.param("seed", 10**5000, id="seed-huge"),
        ("n", 0),
        ("n", True),
        ("max_tokens", -1),
        ("min_tokens", 17),
        ("stop", [""]),
        ("stop", ["\ud800"]),
        ("stop", ["x"] * 65),
        ("stop", 5),
        ("stop_token_ids", [-1]),
        ("logit_bias", {"x": 1}),
        ("logit_bias", {1: float("inf")}),
        ("ignore_eos", "yes"),
        ("temprature", 1),
    ],
)
def test_a_bad_sampling_parameter_is_named(name, value):
    with pytest.raises(InvalidRequestError, match=name):
        SamplingParams(**{name: value})


def test_sampling_parameters_become_plain_values_that_can_be_copied():
    params = SamplingParams(top_k=np.int32(3), stop="x", logit_bias={"7": np.float32(1)})
    assert (type(params.top_k), params.stop, params.logit_bias) == (int, ["x"], {7: 1.0})
    assert pickle.loads(pickle.dumps(params)) == params  # users hand them to their own pools


def cache_for(free, **settings):
    shape = ModelConfig(model_type="llama", **TINY_SHAPE)
    config = build_config({"model": "m", **settings})
    with mock.patch("camshaft.workers.capacity.available_memory", return_value=free):
        return size_cache(Start(config, ModelSource(shape, [])), 100, host_memory(config))


def test_the_cache_is_sized_from_free_memory():
    assert cache_for(3_200_000) == (1000, 4096)
    assert cache_for(3_200_000, gpu_memory_utilization=0.1) == (200, 3200)
    assert cache_for(10**12, max_num_seqs=2) == (512, 4096)
    assert cache_for(10**12, kv_cache_memory_bytes=16_000) == (10, 160)
    with pytest.raises(ConfigError, match="kv_cache_memory_bytes asks for"):
        cache_for(1000, kv_cache_memory_bytes=16_000)
    with pytest.raises(ConfigError, match="none fits"):
        cache_for(1000)


@pytest.mark.parametrize(
    ("settings", "weight_size"),
    [({}, 2), ({"quantization": "int8"}, 1), ({"backend": "reference"}, 4)],
)
def test_weights_are_refused_by_their_size_once_loaded(settings, weight_size):
    sizes = {"vocab_size": 10**6, "hidden_size": 1000, "intermediate_size": 1}
    shape = ModelConfig(model_type="llama", **TINY_SHAPE | sizes)  # two tables of 1e9 weights
    start = Start(build_config({"model": "m", **settings}), ModelSource(shape, []))
    with mock.patch("camshaft.workers.capacity.available_memory") as free:
        free.return_value = 2.1e9 * weight_size
        check_weights_fit(start)
        free.return_value = 1.9e9 * weight_size
        with pytest.raises(ConfigError, match=f"The weights take {2 * weight_size}.0 GB"):
            check_weights_fit(start)
