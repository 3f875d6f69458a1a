"""An encoder's inputs: they take no blocks, and are never cut into chunks."""

import random

import pytest

from camshaft.protocol.cache_groups import CacheGroups
from tests.engine_core.simulator.rig import Rig


def encoder_rig(**settings):
    return Rig(0, 100, groups=CacheGroups(full=0), max_num_batched_tokens=100, **settings)


def test_inputs_are_packed_whole():
    rig = encoder_rig(long_prefill_token_threshold=8)
    for name, length in zip("abcd", (60, 50, 30, 10), strict=True):
        rig.add(name, length, pools=True)
    assert [rig.step(), rig.step()] == [{"a": 60, "c": 30, "d": 10}, {"b": 50}]
    rig.finish()


def test_a_stream_of_short_inputs_does_not_starve_a_long_one():
    rig = encoder_rig()
    rig.add("long", 100, pools=True)
    rig.add("short", 5, pools=True)
    assert rig.step() == {"long": 100}


def test_an_urgent_input_goes_first_and_alone():
    rig = encoder_rig(max_slowdown=1.15)
    for name in range(30):
        rig.add(name, 20 + name, pools=True, priority=10)
    for _ in range(5):  # the cost model learns
        rig.step()
    rig.add("query", 8, pools=True)
    assert rig.step() == {"query": 8}
    rig.finish()


@pytest.mark.parametrize("seed", range(20))
def test_every_input_ends_through_interruptions_and_crashes(seed):
    rng = random.Random(seed)
    rig = encoder_rig(depth=2, is_interruptible=True, max_slowdown=1.15, max_num_seqs=1 + seed % 6)
    for name in range(60):
        rig.add(name, rng.randint(1, 100), pools=True, priority=rng.choice([0, 10, 10]))
        if dropped := rig.scheduler.interrupt():
            rig.worker.dropped_through = dropped
        if len(rig.in_flight) < 2:
            for each, tokens in rig.dispatch().items():
                assert tokens == len(rig.added[rig.ids[each]].token_ids)
        if rig.in_flight and rng.random() < 0.5:
            rig.complete()
        if rng.random() < 0.03:
            rig.crash()
    rig.finish()
    assert list(rig.endings.values()) == ["stop"] * 60
