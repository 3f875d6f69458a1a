from unittest import mock

import pytest

from camshaft import ConfigError
from camshaft.config import build_config
from camshaft.protocol.messages import ModelSource, Start
from camshaft.protocol.model_config import ModelConfig
from camshaft.workers.capacity import check_weights_fit, host_memory, size_cache
from tests.support.models import TINY_SHAPE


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
