"""How the scheduler plans a vision tower's work, in the simulator."""

import random

import pytest

from camshaft.engine_core.scheduling import plan
from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.messages import Drafting, Picture
from tests.engine_core.simulator.rig import Rig


def picture(start, tokens, content=100, is_indivisible=False):
    digest = bytes([content, tokens % 256])
    return Picture(start, 1, tokens, digest, digest * tokens, is_indivisible)


@pytest.mark.parametrize("seed", range(150))
def test_any_schedule_gives_the_answers_alone(seed, monkeypatch):
    monkeypatch.setattr(plan, "_PIXEL_BYTES_IN_STEP", 24)
    rng = random.Random(seed)
    depth = rng.choice([1, 2, 3])
    groups = [CacheGroups(), CacheGroups(num_states=40), CacheGroups(1, 1, 2, 16)]
    rig = Rig(
        blocks=rng.choice([24, 200]),
        max_model_len=160,
        depth=depth,
        is_interruptible=True,
        groups=rng.choice(groups),
        drafting=Drafting(3 if depth == 1 else 0),
        max_num_seqs=rng.choice([1, 3]),
        max_num_batched_tokens=2 * (30 + 3),
        long_prefill_token_threshold=rng.choice([0, 7]),
        max_slowdown=rng.choice([None, 1.1]),
    )
    is_indivisible = rng.random() < 0.5
    for name in range(12):
        # The tokens are all alike, so only the pictures keep prompts apart in the prefix cache.
        pictures, end = [], 0
        for _ in range(rng.randrange(4)):
            shape = end + rng.choice([1, 9]), rng.choice([1, 16, 30]), rng.choice([100, 101])
            pictures.append(picture(*shape, is_indivisible))
            end = pictures[-1].end
        prompt = [1] * (end + rng.choice([1, 20]))
        priority = rng.choice([0, 0, 5, 10])
        rig.add(name, prompt, priority=priority, pictures=pictures, streams=rng.random() < 0.5)
        if step_id := rig.scheduler.interrupt():
            rig.worker.dropped_through = step_id
        for _ in range(rng.randrange(8)):
            if rig.in_flight:
                rig.complete()
            while len(rig.in_flight) < depth and rig.dispatch():
                pass
        if rng.random() < 0.05:
            rig.crash()
    rig.finish()
    assert set(rig.endings.values()) == {"length"}


def test_a_cached_prefix_needs_no_tower():
    rig = Rig()
    for name, is_encoded in (("first", True), ("second turn", False)):
        rig.add(name, [1] * 70, pictures=[picture(3, 40)])
        tower_seconds = 0.0
        while rig.step():
            tower_seconds += rig.worker.tower_seconds
        assert bool(tower_seconds) == is_encoded


def test_bulk_pictures_are_interrupted_and_never_ride_along():
    rig = Rig(is_interruptible=True, max_slowdown=1.1)
    rig.add("scan", [1] * 600, priority=10, pictures=[picture(0, 500)])
    assert rig.dispatch() == {"scan": 0} and rig.scheduler.ids_in_flight() == [0]
    rig.add("chat", 20, max_tokens=5)
    rig.worker.dropped_through = rig.scheduler.interrupt()
    assert rig.complete().interrupted
    assert [rig.step() for _ in range(6)] == [{"chat": 20}, *[{"chat": 1}] * 4, {"scan": 0}]
    rig.finish()


def test_a_stream_goes_on_beside_an_equals_picture():
    rig = Rig(max_slowdown=1.1)
    rig.add("warm-up", 200, max_tokens=1)
    rig.add("stream", 10, max_tokens=400, streams=True)
    for _ in range(10):
        rig.step()
    rig.add("scan", [1] * 501, max_tokens=1, pictures=[picture(0, 500)])
    while not rig.ending("scan"):
        before = rig.now
        assert "stream" in rig.step() and rig.now - before < 0.06  # the picture takes 2 s
    rig.finish()


def test_equals_finish_one_picture_before_they_begin_another():
    rig = Rig()
    for name in "ab":
        rig.add(name, [1] * 201, tenant=(name,), pictures=[picture(0, 200, ord(name))])
    towers = []
    while granted := rig.step():
        towers += [name for name, tokens in granted.items() if not tokens]
    assert len(towers) > 4 and towers == sorted(towers)
