from unittest import mock

import pytest

from camshaft import ConfigError
from camshaft.config import build_config
from camshaft.frontend.model.families import read_shape
from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.messages import ModelSource, Start
from camshaft.workers.cache_layout import choose_groups
from camshaft.workers.capacity import Needs, host_memory, size_caches
from tests.support.models import TINY_SHAPE

LLAMA = TINY_SHAPE | {"model_type": "llama"}
PLAIN = Needs(CacheGroups(), token_bytes=100)


def sizes_for(free, needs, **settings):
    config = build_config({"model": "m", **settings})
    start = Start(config, ModelSource(read_shape(LLAMA), []))
    with mock.patch("camshaft.workers.capacity.available_memory", return_value=free):
        return size_caches(start, needs, host_memory(config), steps_in_flight=1)


def cache_for(free, needs=PLAIN, **settings):
    return sizes_for(free, needs, **settings)[:2]


def test_windowed_groups_leave_room_for_a_longer_context():
    needs = Needs(CacheGroups(full=1, windowed=5, window_blocks=8), token_bytes=100)
    assert cache_for(10**9, needs, kv_cache_memory_bytes=1600 * 325) == (325, 3200)  # not 864
    assert cache_for(10**9, needs, num_gpu_blocks_override=10) == (60, 160)


def test_states_take_up_to_half_of_the_memory_and_limit_the_running_requests():
    needs = PLAIN._replace(state_bytes=20_000)
    size = sizes_for(3_200_000, needs)
    assert (size.blocks, size.groups.num_states, size.groups.max_running(64, 1)) == (500, 40, 15)
    assert sizes_for(10**12, needs).groups.max_running(64, 1) == 64
    with pytest.raises(ConfigError, match="recurrent states take"):
        sizes_for(30_000, needs)


@pytest.mark.parametrize(
    ("config", "groups"),
    [
        ({"model_type": "gemma3_text", "num_hidden_layers": 26}, (1, 6)),
        ({"model_type": "gemma4_text", "num_hidden_layers": 30, "global_head_dim": 20}, (1, 3)),
        ({"model_type": "mistral"}, (0, 1)),
        ({"model_type": "qwen3_5_text", "num_hidden_layers": 8, "head_dim": 8}, (1, 0)),
    ],
)
def test_layers_are_dealt_into_groups_of_about_one_size(config, groups):
    chosen = choose_groups([read_shape(TINY_SHAPE | config)], 16)
    assert (chosen.full, chosen.windowed) == groups


def test_the_cache_is_sized_from_free_memory():
    assert cache_for(3_200_000) == (1000, 4096)
    assert cache_for(3_200_000, gpu_memory_utilization=0.1) == (200, 3200)
    assert cache_for(10**12, max_num_seqs=2) == (512, 4096)
    assert cache_for(10**12, kv_cache_memory_bytes=16_000) == (10, 160)
    with pytest.raises(ConfigError, match="kv_cache_memory_bytes asks for"):
        cache_for(1000, kv_cache_memory_bytes=16_000)
    with pytest.raises(ConfigError, match="none fits"):
        cache_for(1000)
