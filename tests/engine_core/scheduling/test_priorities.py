"""Worked cases for priority that holds. Blocks hold 16 tokens."""

import random

import pytest

from camshaft.engine_core.scheduling.policies.step_cost import StepCost, Work
from camshaft.protocol.messages import Drafting
from tests.engine_core.simulator.fake_worker import step_seconds
from tests.engine_core.simulator.rig import Rig


def running_bulk(lengths, max_tokens=10, **settings):
    rig = Rig(**settings)
    for name, length in lengths.items():
        rig.add(name, length, max_tokens, priority=10)
    assert rig.step() == lengths
    return rig


def test_case_12_short_of_a_slot_the_victim_is_paused_and_nothing_is_recomputed():
    rig = running_bulk({"A": 21, "B": 21}, max_num_seqs=2, enable_prefix_caching=False)
    rig.add("urgent", 5, max_tokens=2)
    assert rig.step() == {"urgent": 5, "A": 1}
    rig.step()
    assert rig.step() == {"A": 1, "B": 1} and rig.preemptions("B") == 1
    rig.finish()
    assert rig.worker.rows_computed == 2 * (21 + 9) + (5 + 1)


def test_case_13_enough_is_evicted_and_no_more():
    rig = running_bulk({"A": 40, "B": 40, "C": 8, "D": 8}, blocks=8)
    rig.add("urgent", 40)
    assert rig.step() == {"urgent": 40, "A": 1, "C": 1, "D": 1}
    rig.finish()


def test_a_paused_request_is_evicted_like_any_other():
    rig = running_bulk({"A": 8, "B": 40}, blocks=5, max_num_seqs=2)
    rig.add("first", 8)
    assert rig.step() == {"first": 8, "A": 1}
    rig.add("second", 40)
    assert rig.step() == {"first": 1, "second": 40}
    assert list(rig.scheduler.holdings.paused) == [rig.request("A")]
    rig.finish()


def test_the_least_urgent_go_first_but_not_needlessly():
    rig = Rig(blocks=5)
    for name, length, priority in (("small", 8, 9), ("large", 40, 5), ("kept", 8, 3)):
        rig.add(name, length, priority=priority)
    rig.step()
    rig.add("urgent", 40)
    assert rig.step() == {"urgent": 40, "kept": 1, "small": 1}
    rig.finish()


def test_case_14_nobody_is_evicted_in_vain():
    rig = running_bulk({"A": 8, "B": 8}, blocks=8)
    rig.add("peer", 60)
    rig.step()
    rig.add("urgent", 90)
    assert rig.step() == {"peer": 1, "A": 1, "B": 1}
    rig.finish()


def test_blocks_that_a_peer_shares_are_no_gain():
    rig = Rig(blocks=5)
    rig.add("peer", [1] * 40)
    rig.step()
    rig.add("bulk", [1] * 40, priority=10)
    rig.step()
    rig.add("urgent", 40)
    assert rig.step() == {"peer": 1, "bulk": 1}
    rig.finish()


def test_case_15_an_urgent_prompt_gets_the_budget_first():
    rig = Rig(max_num_batched_tokens=64)
    rig.add("bulk", 6400, max_tokens=1, priority=10)
    rig.step()
    rig.add("urgent", 8)
    assert rig.step() == {"urgent": 8, "bulk": 56} and len(rig.tokens("urgent")) == 1
    rig.abort("bulk")
    rig.finish()


def test_case_16_equals_never_displace():
    rig = running_bulk({"A": 4}, max_num_seqs=1)
    rig.add("B", 4, priority=10)
    assert [rig.step() for _ in range(10)] == [{"A": 1}] * 9 + [{"B": 4}]
    rig.finish()


def test_case_18_a_prompt_waits_until_all_of_it_fits():
    rig = Rig(blocks=10, long_prefill_token_threshold=16)
    rig.add("decoder", 100, max_tokens=12)
    while not rig.tokens("decoder"):
        rig.step()
    rig.add("prompt", 90)
    assert [rig.step() for _ in range(12)] == [{"decoder": 1}] * 11 + [{"prompt": 16}]
    assert rig.scheduler.pool.num_free == 9
    rig.finish()


@pytest.mark.parametrize("scarce", [{"max_num_seqs": 1}, {"blocks": 1}])
def test_case_19_a_request_finishes_in_the_step_that_displaces_it(scarce):
    rig = running_bulk({"A": 4}, max_tokens=2, **scarce)
    assert rig.dispatch() == {"A": 1}
    rig.add("urgent", 4)
    assert rig.dispatch() == {"urgent": 4}
    rig.finish()
    assert [output.ending for output in rig.outputs[0]] == [None, "length"]


@pytest.mark.parametrize("scarce", [{"max_num_seqs": 1}, {"blocks": 2}])
def test_case_20_displacement_between_dispatch_and_result_with_drafts(scarce):
    rig = running_bulk({"A": 14}, max_tokens=15, drafting=Drafting(4), **scarce)
    rig.dispatch()
    assert rig.in_flight[0].drafts
    rig.add("urgent", 20)
    assert rig.dispatch() == {"urgent": 20}
    rig.finish()


def test_bulk_work_rides_along_only_while_it_is_nearly_free():
    rig = Rig(max_slowdown=1.1)
    for name in range(30):
        rig.add(name, 20, max_tokens=200, priority=10)
    assert [sum(rig.step().values()) for _ in range(2)] == [256, 256]  # one priority: no limit
    rig.add("urgent", 8, max_tokens=100)
    steps = [rig.step() for _ in range(60)]
    assert all("urgent" in step for step in steps)
    assert {sum(step.values()) for step in steps[30:]} <= {5, 6, 7}
    rig.add("newcomer", 100, priority=-1)
    assert rig.step() == {"newcomer": 100}  # its arrival has used the allowance up
    assert len(rig.step()) > 1
    rig.finish()


@pytest.mark.parametrize(
    ("is_interruptible", "fewest", "most"), [(False, 50, 110), (True, 110, 250)]
)
def test_bulk_prompts_go_in_short_steps_while_urgent_work_is_about(is_interruptible, fewest, most):
    rig = Rig(max_slowdown=1.1, is_interruptible=is_interruptible)
    rig.add("urgent", 200)
    rig.finish()
    rig.add("bulk", 2000, max_tokens=1, priority=10)
    assert fewest < [rig.step() for _ in range(4)][-1]["bulk"] < most
    rig.now += 60
    assert rig.step() == {"bulk": 256}
    rig.finish()


def test_only_a_more_urgent_arrival_interrupts_and_no_token_is_lost():
    rig = running_bulk({"A": 8}, is_interruptible=True)
    rig.dispatch(), rig.dispatch()
    rig.add("equal", 8, priority=10)
    assert rig.scheduler.interrupt() is None
    rig.add("urgent", 8)
    rig.worker.dropped_through = rig.scheduler.interrupt()
    assert rig.complete().interrupted and not rig.dispatch() and rig.complete().interrupted
    assert rig.step() == {"urgent": 8, "A": 1, "equal": 8}
    rig.finish()


def test_a_full_queue_sheds_its_least_urgent():
    rig = Rig(max_waiting_requests=3)
    for name, priority in zip("ABCDEF", [10, 10, 5, 0, 10, 7], strict=True):
        rig.add(name, 4, priority=priority)
    assert [rig.ending(name) for name in "ABCDEF"] == [
        "shed",
        "shed",
        None,
        None,
        "queue_full",
        None,
    ]
    rig.finish()


def test_a_queue_timeout_counts_only_until_the_first_admission():
    rig = Rig(max_num_seqs=1)
    rig.add("started", 4, priority=10, queue_timeout=0)
    rig.step()
    rig.add("urgent", 4, max_tokens=30)
    rig.add("late", 4, queue_timeout=0.1)
    rig.add("patient", 4, queue_timeout=10)
    rig.finish()
    assert [name for name in rig.ids if rig.ending(name) != "length"] == ["late"]
    assert rig.ending("late") == "queue_timeout"


@pytest.mark.parametrize(("period", "served"), [(None, False), (0.1, True)])
def test_aging_bounds_the_wait_under_endless_urgent_work(period, served):
    rig = Rig(max_num_seqs=1, priority_aging_seconds=period)
    rig.add("bulk", 4, max_tokens=2, priority=5)
    while rig.now < 0.56:  # five periods to draw level, and a few steps
        rig.add(len(rig.ids), 4, max_tokens=1)
        rig.step()
    assert bool(rig.tokens("bulk")) == served
    rig.finish()


def test_set_priority_reorders_waiting_and_running_requests():
    rig = running_bulk({"A": 4}, max_num_seqs=1)
    rig.add("B", 4, priority=10)
    rig.add("C", 4, priority=10)
    rig.set_priority("C", 9)
    assert rig.step() == {"C": 4}
    rig.set_priority("C", 11)
    assert rig.step() == {"A": 1}
    rig.finish()


def test_urgent_cached_blocks_outlive_newer_bulk_ones():
    rig = Rig(blocks=6)
    rig.add("urgent", [1] * 33, max_tokens=1)
    rig.finish()
    rig.add("bulk that shares its start", [1] * 17, max_tokens=1, priority=10)
    for name in range(5):
        rig.add(name, 33, max_tokens=1, priority=10)
        rig.finish()
    rig.add("again", [1] * 33)
    assert rig.step() == {"again": 1}
    rig.finish()


def test_step_costs_are_learned_through_noise_and_follow_the_machine():
    rng, cost = random.Random(0), StepCost()

    def random_work():
        rows = [rng.choice([1, 1, 1, 50]) for _ in range(rng.choice([1, 2, 4, 8, 16]))]
        return Work.of([rng.choice([10, 500, 4000]) for _ in rows], rows)

    for slowness in (1, 2):
        for _ in range(3000):
            work, noise = random_work(), rng.choice([rng.uniform(0.9, 1.1)] * 99 + [30])
            cost.observe(work, slowness * noise * step_seconds(work))
        for work in (random_work() for _ in range(100)):
            true = slowness * step_seconds(work)
            assert cost.predict(work) == pytest.approx(true, rel=0.15)


@pytest.mark.parametrize(("expert_share", "is_right"), [(0.25, True), (0.0, False)])
def test_the_cost_model_knows_that_a_second_row_brings_more_experts(expert_share, is_right):
    def seconds(rows):
        return 0.002 + 0.020 * (1 - 0.75**rows) + 0.0005 * rows

    cost = StepCost(expert_share)
    for rows in [1, 16, 64, 256] * 8:  # it has never seen a rider beside one stream
        cost.observe(Work.of([100] * rows, [1] * rows), seconds(rows))
    slowdown = cost.predict(Work.of([100] * 2, [1] * 2)) / cost.predict(Work.of([100], [1]))
    assert (slowdown == pytest.approx(seconds(2) / seconds(1), rel=0.05)) == is_right


def test_bulk_steps_shrink_to_fit_the_gaps_between_urgent_requests():
    """Otherwise every one is interrupted, and the gaps are all spent on nothing."""
    rig, gap = Rig(max_slowdown=1.1, is_interruptible=True), 0.05
    rig.add("first", 300, max_tokens=20)  # so that step times are known
    rig.finish()
    rig.add("bulk", 600, max_tokens=1, priority=10)
    for number in range(60):
        gap_ends = rig.now + gap
        while rig.dispatch():
            if rig.now + step_seconds(Work(sum(rig.in_flight[0].rows))) > gap_ends:
                break
            rig.complete()
        rig.add(number, 8, max_tokens=1)
        rig.worker.dropped_through = rig.scheduler.interrupt() or 0
        while rig.in_flight:
            rig.complete()
        assert number in rig.step()
    assert rig.ending("bulk") == "length"
    rig.finish()
