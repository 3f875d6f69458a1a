"""What is costly is computed once: the disk tier in the simulator, at its real thresholds."""

import pytest

from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.messages import DiskCache, Drafting
from camshaft.protocol.transfers import Transferred
from tests.engine_core.scheduling.test_hybrid_caches import (
    RECURRENT,
    WINDOWED,
    random_tokens,
    rows_for,
)
from tests.engine_core.simulator.fake_worker import VOCAB
from tests.engine_core.simulator.rig import Rig

SIZES = DiskCache(block_bytes=368_640, state_bytes=4 << 20)
PROMPT = random_tokens(1000)
every_cache = pytest.mark.parametrize(
    "groups", [CacheGroups(), RECURRENT, WINDOWED], ids=["plain", "recurrent", "windowed"]
)


def disk_rig(blocks=2000, max_model_len=2000, disk=SIZES, **settings):
    return Rig(blocks, max_model_len, disk=disk, max_slowdown=1.1, **settings)


def restarted_with_the_prompt_on_disk(**settings):
    rig = disk_rig(**settings)
    rows_for(rig, "first", PROMPT)
    rig.crash()
    return rig


@every_cache
@pytest.mark.parametrize("drafting", [None, Drafting(4)], ids=["no drafts", "drafts"])
def test_a_stream_computes_only_its_tail_after_a_crash(groups, drafting):
    rig = disk_rig(groups=groups, drafting=drafting)
    rig.add("stream", PROMPT, max_tokens=500)
    while len(rig.tokens("stream")) < 450:
        rig.step()
    rig.crash()
    before, tokens = rig.rows_spent(), len(rig.tokens("stream"))
    while len(rig.tokens("stream")) == tokens:
        rig.step()
    assert rig.rows_spent() - before <= (32 if groups == CacheGroups() else 256 + 64)
    rig.finish()


@every_cache
@pytest.mark.parametrize("history", ["keeps the answer", "loses the thought"])
@pytest.mark.parametrize("loss", ["restart", "reclaimed"])
def test_the_next_turn_comes_from_the_disk(groups, history, loss):
    rig = disk_rig(groups.peak_blocks(125), groups=groups, prefix_protection_seconds=0)
    rig.add("first", PROMPT, max_tokens=150)
    rig.finish()
    for number in range(14) if loss == "reclaimed" else ():
        rows_for(rig, number, random_tokens(400, number + 1))
    if loss == "restart":
        rig.crash()
    kept = PROMPT + rig.tokens("first")[:-3] if history == "keeps the answer" else PROMPT[:-6]
    assert rows_for(rig, "second", kept + [VOCAB] * 20) - 20 <= 80
    assert rig.disk.counts["read a block"] > 50


def test_only_windows_at_resume_points_are_written():
    rig = restarted_with_the_prompt_on_disk(groups=WINDOWED)
    assert len(rig.disk.records) == 62 + 5 * 5  # the windows at the last two blocks


@pytest.mark.parametrize(
    ("length", "settings"),
    [(250, {}), (1000, {"disk": DiskCache(16 << 20)})],
    ids=["short", "quicker to compute"],
)
def test_what_is_cheap_is_not_written(length, settings):
    rig = disk_rig(**settings)
    rows_for(rig, "cheap", PROMPT[:length])
    assert not rig.disk.records


def test_bulk_work_is_written_once_it_is_reused_and_only_once():
    rig = disk_rig()
    rows_for(rig, 0, PROMPT[:512] + random_tokens(400, 1), priority=10)
    assert not rig.disk.records
    for number in (1, 2):
        rows_for(rig, number, PROMPT[:512] + [VOCAB + number] * 400, priority=10)
        assert rig.disk.counts["wrote a block"] == 32


def test_a_lost_block_is_computed_and_written_again():
    rig = restarted_with_the_prompt_on_disk()
    del rig.disk.records[list(rig.disk.records)[40]]
    assert rows_for(rig, "second", PROMPT) == 1000 - 40 * 16
    rig.crash()
    assert rows_for(rig, "third", PROMPT) == 8


@every_cache
def test_a_prefix_that_many_want_is_read_once(groups):
    rig = restarted_with_the_prompt_on_disk(groups=groups)
    for number in range(8):
        rig.add(number, PROMPT, max_tokens=1)
    before = rig.rows_spent()
    rig.finish()
    assert rig.disk.counts["read a block"] <= len(rig.disk.records)
    assert rig.rows_spent() - before <= 8 * 24


@pytest.mark.parametrize("speed", ["stuck", "slow"])
def test_a_slow_disk_costs_one_request_a_moment_and_holds_no_block(speed):
    rig = restarted_with_the_prompt_on_disk(blocks=63, max_model_len=1008)
    rig.disk.is_stuck, rig.disk.record_seconds = speed == "stuck", 0.1
    for name, most_seconds in ("second", 0.7), ("third", 0):
        rig.add(name, PROMPT, max_tokens=1, queue_timeout=0.01)
        rig.finish()
        assert rig.ending(name) == "length"
        assert rig.outputs[rig.ids[name]][0].stats.queue_seconds <= most_seconds
        rows_for(rig, f"after the {name}", 1000)  # it takes every block


def test_an_urgent_read_goes_first_and_then_interrupts_bulk_work():
    rig = disk_rig(is_interruptible=True)
    rows_for(rig, "first", PROMPT)
    rows_for(rig, "other", other := random_tokens(500, 1))
    rig.crash()
    rig.add("less urgent", other, priority=1)
    rig.add("urgent", PROMPT)
    rig.add("bulk", 900, priority=10)
    assert list(rig.dispatch()) == ["bulk"]
    while rig.request("urgent").lease.waits_for_disk:
        assert not rig.scheduler.interrupt()
        rig.move_record()
    assert rig.disk.counts["read a block"] == 62
    assert rig.scheduler.interrupt() == rig.in_flight[0].step.id
    rig.finish()


def test_transfers_beside_an_urgent_stream_take_a_small_share_of_its_time():
    rig = restarted_with_the_prompt_on_disk()
    rig.disk.record_seconds = 0.001
    rig.add("stream", 10, max_tokens=300)
    rig.add("bulk", PROMPT, priority=10)
    began = rig.now
    while rig.request("bulk").lease is None or rig.request("bulk").lease.waits_for_disk:
        rig.step()
    assert 0.02 < 62 * 0.001 / (rig.now - began) < 0.03
    rig.finish()


def test_a_block_counts_only_if_every_rank_has_it():
    disk = Rig(tensor_parallel_size=2).scheduler.disk
    disk.commit(Transferred([b"both", b"first"], []), 0.0)
    assert not disk.keys
    disk.commit(Transferred([b"second", b"both"], []), 0.0)
    assert disk.keys == {b"both"}
