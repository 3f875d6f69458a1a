"""A right answer can still be got wastefully. These bound the tokens computed by the fewest needed.

Each workload is seeded, and each comes with a wasteful change to the scheduler that it must catch.
"""

import random

import pytest

from camshaft.engine_core.cache.blocks import BlockPool
from camshaft.engine_core.cache.holdings import Holdings
from camshaft.engine_core.request import Request
from camshaft.engine_core.scheduling.policies.alarms import Aging
from camshaft.engine_core.scheduling.scheduler import Scheduler
from tests.engine_core.simulator.rig import Rig

SEEDS = range(20)


def chunked_prompts_in_a_small_cache(rng):
    """No prompt is evicted half done. Nothing else grows, so nothing is computed twice."""
    chunk = rng.randint(4, 16)
    rig = Rig(rng.randint(8, 12), long_prefill_token_threshold=chunk, enable_prefix_caching=False)
    for name in range(12):
        rig.add(name, rng.randint(30, 120), max_tokens=1)
    rig.finish()
    assert rig.rows_spent() == rig.rows_needed()


def one_opening_between_other_prompts(rng):
    """The cache has room for the opening and the other prompt, so only tails need be reclaimed."""
    opening, tail, turns = rng.randint(2, 5), rng.randint(2, 4), 5
    rig = Rig(opening + tail + 1)
    for turn in range(turns):
        rig.add((turn, "shared"), [1] * 16 * opening + [30 + turn] * 16 * tail, max_tokens=1)
        rig.finish()
        rig.add((turn, "other"), 16 * tail, max_tokens=1)
        rig.finish()
    assert rig.rows_spent() == rig.rows_needed() - (turns - 1) * 16 * opening


def a_crash_with_more_running_than_the_queue_holds(rng):
    """A crash costs the KV that was lost, and no request that had started is shed for it."""
    rig = Rig(max_waiting_requests=2)
    for name in range(rng.randint(4, 8)):
        rig.add(name, rng.randint(1, 40), max_tokens=30)
        rig.step()
    rig.add("new and urgent", 4, priority=-1)
    lost = rig.rows_spent()
    rig.crash()
    rig.finish()
    assert set(rig.endings.values()) == {"length"}
    assert rig.rows_spent() == rig.rows_needed() + lost


def urgent_requests_that_wait_for_each_other(rng):
    """Steps are dropped when urgent work arrives, and not again each time that it has to wait."""
    rig, size = (
        Rig(blocks=12, is_interruptible=True, prefix_protection_seconds=0),
        rng.randint(100, 120),
    )
    rig.add("bulk", 4, max_tokens=60, priority=10)
    rig.step()
    for name in range(6):  # the cache holds one of them at a time
        rig.add(name, size, max_tokens=rng.randint(1, 3))
    while rig.scheduler.requests:
        rig.worker.dropped_through = rig.scheduler.interrupt() or rig.worker.dropped_through
        while len(rig.in_flight) < 2 and rig.dispatch():
            pass
        rig.complete()
    rig.finish()
    assert rig.rows_spent() == rig.rows_needed()


def run_to_the_end(rig, before_each_step=lambda: None):
    for _ in range(1000):
        if rig.scheduler.requests:
            before_each_step()
            rig.step()
    assert not rig.scheduler.requests, f"rows_spent is {rig.rows_spent()}, with no end in sight"
    rig.finish()


def three_large_prompts(rng, **settings):
    """Each is nearly as large as the cache, and takes many steps."""
    rig = Rig(blocks=20, max_num_batched_tokens=16, **settings)
    for name in range(3):
        rig.add(name, rng.randint(250, 290), max_tokens=4)
    return rig


def equal_prompts_that_age(rng):
    """Case 30."""
    rig = three_large_prompts(rng, priority_aging_seconds=rng.choice([0.001, 0.05]))
    run_to_the_end(rig)
    assert rig.rows_spent() == rig.rows_needed()


def equal_prompts_that_age_behind_urgent_work(rng):
    """They pass each other on their way to its priority. Each may evict another once."""
    rig = three_large_prompts(rng, priority_aging_seconds=rng.choice([0.001, 0.05]))
    run_to_the_end(rig, lambda: rig.add(len(rig.ids), 1, max_tokens=1, priority=-1_000_000))
    assert rig.rows_spent() < 2 * rig.rows_needed()


def priorities_that_a_caller_keeps_changing(rng):
    rig = three_large_prompts(rng)
    run_to_the_end(rig, lambda: rig.set_priority(rng.randrange(3), rng.randrange(100)))
    assert rig.rows_spent() < 2 * rig.rows_needed()


def ignore_the_blocks_owed_to_admitted_prompts(patch):
    patch.setattr(Holdings, "promised_blocks", lambda self, *_: 0)


def release_blocks_front_first(patch):
    release = BlockPool.release
    patch.setattr(
        BlockPool, "release", lambda self, blocks, *rest: release(self, blocks[::-1], *rest)
    )


def forget_that_a_request_has_started(patch):
    add = Scheduler.add

    def add_as_new(scheduler, message, now):
        message.has_started = False
        return add(scheduler, message, now)

    patch.setattr(Scheduler, "add", add_as_new)


def forget_who_was_passed_over(patch):
    plan = Scheduler.plan

    def plan_and_forget(scheduler, now):
        if planned := plan(scheduler, now):
            planned.passed_over = None
        return planned

    patch.setattr(Scheduler, "plan", plan_and_forget)


def age_without_end(patch):
    promotions = Aging.promotions
    patch.setattr(Aging, "promotions", lambda self, now, _: promotions(self, now, -(2**63)))


def evict_out_of_order_again_and_again(patch):
    patch.setattr(Request, "note_eviction_of", lambda self, victim: None)


CHANGES_AND_WORKLOADS = [
    (ignore_the_blocks_owed_to_admitted_prompts, chunked_prompts_in_a_small_cache),
    (release_blocks_front_first, one_opening_between_other_prompts),
    (forget_that_a_request_has_started, a_crash_with_more_running_than_the_queue_holds),
    (forget_who_was_passed_over, urgent_requests_that_wait_for_each_other),
    (age_without_end, equal_prompts_that_age),
    (evict_out_of_order_again_and_again, equal_prompts_that_age_behind_urgent_work),
    (evict_out_of_order_again_and_again, priorities_that_a_caller_keeps_changing),
]


@pytest.mark.parametrize("workload", [workload for _, workload in CHANGES_AND_WORKLOADS])
def test_nothing_is_wasted(workload):
    for seed in SEEDS:
        workload(random.Random(seed))


@pytest.mark.parametrize(("change", "workload"), CHANGES_AND_WORKLOADS)
def test_a_wasteful_change_is_caught(change, workload, monkeypatch):
    change(monkeypatch)
    with pytest.raises(AssertionError, match=r"rows_spent|length"):
        test_nothing_is_wasted(workload)
