"""Worked cases for the queue, eviction and the budgets. Blocks hold 16 tokens."""

import pytest

from camshaft.protocol.messages import Drafting
from camshaft.protocol.steps import NOT_FINITE
from tests.engine_core.simulator.rig import Rig


@pytest.mark.parametrize(("policy", "order"), [("priority", "DBCA"), ("fcfs", "ABCD")])
def test_case_1_one_slot_serves_by_rank(policy, order):
    rig = Rig(max_num_seqs=1, scheduling_policy=policy)
    for name, priority in zip("ABCD", [2, 1, 1, 0], strict=True):
        rig.add(name, 4, max_tokens=1, priority=priority)
    assert [rig.step() for _ in range(4)] == [{name: 4} for name in order]
    rig.finish()


def test_case_2_the_worst_rank_is_evicted_and_the_others_run():
    rig = Rig(blocks=3)
    rig.add("A", 8, priority=9)
    rig.add("B", 16, priority=0)
    rig.add("C", 8, priority=1)
    rig.step()
    assert rig.scheduler.pool.num_free == 0
    assert rig.step() == {"B": 1, "C": 1}
    assert rig.preemptions("A") == 1
    rig.finish()


def rig_with_a_victim_before_the_cursor():
    """P and Q are in mid-prompt and D decodes. No block is free, and only P's chunk needs one."""
    rig = Rig(blocks=12, long_prefill_token_threshold=4, max_num_batched_tokens=64)
    rig.add("P", 88)
    rig.step()
    rig.add("Q", 80)
    rig.add("D", 16, max_tokens=20)
    for _ in range(18):
        rig.step()
    assert rig.step() == {"D": 1, "P": 4, "Q": 4}
    return rig


def test_case_3_the_cursor_steps_back_over_a_planned_victim():
    rig = rig_with_a_victim_before_the_cursor()
    victim_slot = rig.request("D").lease.slot
    assert rig.scheduler.pool.num_free == 0
    assert rig.dispatch() == {"P": 4, "Q": 4}
    [plan] = rig.in_flight
    assert victim_slot not in plan.step.slots + plan.step.block_slots
    assert (plan.budget.tokens, plan.budget.rows) == (64 - 8, 64 - 8)
    assert rig.preemptions("D") == 1
    rig.finish()


def test_case_4_the_asker_evicts_itself():
    rig = Rig(blocks=2)
    rig.add("A", 16, priority=9)
    rig.add("B", 8, priority=0)
    rig.step()
    assert rig.step() == {"B": 1}
    assert rig.preemptions("A") == 1
    rig.finish()


def test_the_pass_goes_on_after_a_request_evicts_itself():
    rig = Rig(blocks=3, long_prefill_token_threshold=8)
    rig.add("P", 32)
    rig.step()
    rig.add("D", 16)
    rig.step()
    rig.step()
    assert rig.step() == {"P": 8}  # D, which decodes, was asked first
    assert rig.preemptions("D") == 1
    rig.finish()


def test_case_5_a_withdrawn_token_never_completes_a_cached_block():
    rig = rig_with_a_victim_before_the_cursor()
    assert rig.request("D").lease.confirmed == 31  # the withdrawn token would have filled a block
    rig.step()
    assert rig.scheduler.holdings.prefixes.find(rig.request("D")).tokens == 16
    rig.finish()  # the fake worker fails on any read of unwritten KV


@pytest.mark.parametrize(
    ("extra_rows", "token_budget", "second"),
    [(0, None, 10), (1, None, 8), (3, None, 4), (3, 12, 2)],
)
def test_case_6_the_drafters_rows_come_out_of_the_input_budget(extra_rows, token_budget, second):
    rig = Rig(
        drafting=Drafting(0, extra_rows),
        max_num_batched_tokens=20,
        max_num_scheduled_tokens=token_budget,
    )
    rig.add("A", 10)
    rig.add("B", 10)
    assert rig.step() == {"A": 10, "B": second}
    rig.finish()


@pytest.mark.parametrize(("requests", "tokens"), [(1, 8186), (32, 8000), (128, 7424), (1024, 2048)])
def test_case_7_extra_rows_are_charged_only_for_scheduled_requests(requests, tokens):
    rig = Rig(blocks=2000, drafting=Drafting(0, 6), max_num_batched_tokens=8192, max_num_seqs=1024)
    for name in range(requests - 1):
        rig.add(name, 1, max_tokens=3)
    rig.step()
    rig.add("long", 10_000, max_tokens=1)
    assert sum(rig.step().values()) == tokens
    rig.finish()


def test_fcfs_evicts_the_latest_admitted_and_puts_it_back_in_front():
    rig = Rig(blocks=2, max_num_seqs=2, scheduling_policy="fcfs")
    rig.add("A", 16, max_tokens=2, priority=9)
    rig.add("B", 8, priority=0)
    rig.add("C", 8, priority=-9)
    rig.step()
    assert rig.step() == {"A": 1}
    assert list(rig.step()) == ["B", "C"]
    rig.finish()


def test_a_second_request_computes_only_what_is_not_cached():
    rig = Rig()
    rig.add("first", [1] * 40)
    rig.finish()
    rig.add("longer", [1] * 40 + [2] * 5)
    rig.add("whole blocks", [1] * 32)  # its last token must run, to have logits
    rig.add("scored", [1] * 40, prompt_logprobs=0)
    assert rig.step() == {"longer": 13, "whole blocks": 16, "scored": 40}
    rig.finish()


def test_blocks_of_a_request_that_gave_nan_are_not_shared():
    rig = Rig()
    rig.add("bad", [1] * 40)
    rig.dispatch()
    result = rig.worker.run(rig.in_flight[0].step)
    result.token_ids[0] = [NOT_FINITE]
    rig.receive(rig.scheduler.commit(result))
    assert rig.endings == {0: "not_finite"}
    rig.add("same", [1] * 40)
    assert rig.step() == {"same": 40}
    rig.finish()


@pytest.mark.parametrize("policy", ["priority", "fcfs"])
def test_aborts_leave_no_growing_trail_in_the_queue(policy):
    rig = Rig(scheduling_policy=policy)
    rig.add("stays", 1)
    for name in range(2000):
        rig.add(name, 1)
        rig.abort(name)
    queue = rig.scheduler.waiting
    trail = queue._arrivals
    assert len(trail[rig.request("stays").share]._heap if policy == "priority" else trail) < 100
    rig.finish()
