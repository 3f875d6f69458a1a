"""Worked cases for drafts. Until a step has been measured, every draft that fits is granted."""

from camshaft.engine_core.scheduling.policies.step_cost import Work
from camshaft.protocol.messages import Drafting
from tests.engine_core.simulator.rig import Rig


def drafts_in_next_step(rig):
    rig.dispatch()
    drafts = rig.in_flight[0].step.num_drafts
    rig.complete()
    return drafts


def test_case_8_every_decode_advances_before_any_gets_a_draft():
    rig = Rig(drafting=Drafting(3, 1), max_num_batched_tokens=13)
    for name in "ABCD":
        rig.add(name, 1, max_tokens=20)
    rig.dispatch()  # the prompts: the next step is planned while they run
    assert rig.dispatch() == dict.fromkeys("ABCD", 1)
    assert sorted(rig.in_flight[1].step.num_drafts) == [1, 1, 1, 2]
    rig.finish()


def test_case_9_drafts_stop_at_the_context_limit():
    rig = Rig(max_model_len=32, drafting=Drafting(5))
    rig.worker.acceptance = 1  # it fails on any position past 31
    rig.add("A", 29, max_tokens=100)
    assert drafts_in_next_step(rig) == [2]
    assert (len(rig.tokens("A")), rig.ending("A")) == (3, "length")
    rig.finish()


def test_case_10_a_stop_among_accepted_drafts_ends_the_answer():
    rig = Rig(drafting=Drafting(5))
    rig.add("A", 4, max_tokens=5, stop_token_ids=[99])
    rig.dispatch()
    result = rig.worker.run(rig.in_flight[0].step)
    result.token_ids[0] = [1, 2, 99, 3, 4, 5]
    [output] = rig.scheduler.commit(result)
    assert (output.token_ids, output.ending) == ([1, 2, 99], "stop")
    assert rig.scheduler.pool.num_free == rig.scheduler.pool.num_blocks


def test_case_11_drafts_are_trimmed_to_the_budget():
    rig = Rig(drafting=Drafting(16), max_num_batched_tokens=16, max_num_seqs=8)
    for name in range(8):
        rig.add(name, 1, max_tokens=40)
    assert drafts_in_next_step(rig) == [1] * 8
    rig.finish()


def test_drafts_never_evict():
    rig = Rig(blocks=2, drafting=Drafting(5))
    rig.add("A", 14, max_tokens=10)
    rig.add("B", 4, max_tokens=1)
    assert drafts_in_next_step(rig) == [0, 2]  # the shorter prompt is first in the step
    rig.finish()


def test_a_drafter_that_makes_offers_is_granted_no_more():
    rig = Rig(drafting=Drafting(5, makes_offers=True))
    rig.worker.acceptance = 1
    rig.scheduler.cost.predict = lambda work: 0.01  # every draft is worthwhile
    rig.add("A", 4, max_tokens=40)
    granted = []
    for offer in (0, 2, 64, 0, 0):
        rig.worker.offers = [offer]
        granted += drafts_in_next_step(rig)
    assert granted == [0, 0, 2, 5, 0]
    rig.finish()


def mean_drafts(requests, acceptance, draft_turn_seconds=0.0):
    rig = Rig(drafting=Drafting(8))
    rig.worker.acceptance, rig.worker.draft_turn_seconds = acceptance, draft_turn_seconds
    for name in range(requests):
        rig.add(name, 3, max_tokens=2000)
    drafts = [drafts_in_next_step(rig) for _ in range(120)]
    return sum(map(sum, drafts[20:])) / 100 / requests


def test_draft_length_follows_acceptance_load_and_the_drafters_cost():
    assert mean_drafts(requests=1, acceptance=0.99) > 7
    assert 3 < mean_drafts(requests=1, acceptance=0.5) < 6  # five rows are free
    assert mean_drafts(requests=1, acceptance=0.5, draft_turn_seconds=0.005) < 2
    assert 0 < mean_drafts(requests=32, acceptance=0.2) < 0.05  # none, but for a rare probe


def test_slow_first_steps_do_not_rule_drafts_out_for_good():
    rig = Rig(drafting=Drafting(4))
    rig.worker.acceptance = 1
    for rows, seconds in [(1, 0.01), (2, 1), (3, 2), (5, 4)]:
        rig.scheduler.cost.observe(Work.of([10], [rows], rows - 1), seconds)
    rig.add("A", 3, max_tokens=4000)
    drafts = [drafts_in_next_step(rig) for _ in range(300)]
    assert [0] in drafts[:4] and drafts[-1] == [4]
