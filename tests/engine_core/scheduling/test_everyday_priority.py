"""Worked cases for callers who set no priority, for tenants, and for heavy bulk work."""

import pytest

from tests.engine_core.simulator.rig import Rig

CHAT = [1] * 800


def run_until_first_token(rig, name):
    steps = 0
    while not rig.tokens(name):
        assert rig.step()
        steps += 1
    return steps


def abort_all(rig):
    for name in rig.ids:
        rig.abort(name)
    rig.finish()


def output_rate(rig, seconds, counted=lambda name: True):
    def total():
        return sum(len(rig.tokens(name)) for name in rig.ids if counted(name))

    began, before = rig.now, total()
    while rig.now < began + seconds:
        assert rig.step()
    return (total() - before) / (rig.now - began)


@pytest.mark.parametrize("backlog", [[2000] * 16, [30_000]])
def test_case_22_a_short_chat_does_not_wait_for_long_prompts(backlog):
    rig = Rig(blocks=2500, max_num_seqs=32)
    for name, length in enumerate(backlog):
        rig.add(name, length)
    rig.step()
    rig.add("chat", 200)
    assert [rig.step() for _ in range(2)] == [{"chat": 128, 0: 128}, {"chat": 72, 0: 184}]
    assert rig.tokens("chat")
    abort_all(rig)


def test_short_prompts_never_starve_a_long_one_and_equal_ones_finish_in_order():
    rig = Rig(max_num_batched_tokens=64)
    for name in "ABC":
        rig.add(name, 320, max_tokens=1)
    for step in range(30):
        rig.add(step, 30, max_tokens=1)
        rig.step()
    assert [name for name in rig.endings if name < 3] == [0, 1, 2]
    rig.finish()


def test_under_fcfs_a_short_prompt_waits_its_turn():
    rig = Rig(scheduling_policy="fcfs")
    rig.add("long", 600)
    rig.add("short", 8)
    assert run_until_first_token(rig, "short") == 3
    rig.finish()


@pytest.mark.parametrize("other", [("other key",), ("key", "other user")])
def test_case_23_another_tenant_takes_the_next_free_slot(other):
    rig = Rig(max_num_seqs=4)
    for name in range(40):
        rig.add(name, 8, max_tokens=10 + name, tenant=("key",))
    rig.step()
    rig.add("one", 8, tenant=other)
    while not rig.endings:
        rig.step()
    assert "one" in rig.step()
    rig.finish()


def test_tenants_get_equal_tokens_whatever_their_users_sizes_or_idle_time():
    rig = Rig(max_num_seqs=4)
    rig.add(("idle", "first"), 1, max_tokens=2000, tenant=("idle",))  # it keeps its share alive
    for number in range(300):
        rig.add(("many users", number), 4, max_tokens=20, tenant=("many users", str(number)))
        rig.add(("large", number), 40, max_tokens=60, tenant=("large",))
    for _ in range(400):
        rig.step()
    rig.abort(("idle", "first"))
    for number in range(300):
        rig.add(("idle", number), 4, max_tokens=20, tenant=("idle",))
    served = dict.fromkeys(["many users", "large", "idle"], 0)
    for _ in range(500):
        for (tenant, _), tokens in rig.step().items():
            served[tenant] += tokens
    assert max(served.values()) < 1.2 * min(served.values())
    abort_all(rig)


def test_a_second_tenants_long_prompt_takes_turns_with_those_already_admitted():
    rig = Rig(blocks=2000)
    for name in range(8):
        rig.add(name, 1000, tenant=("flood",))
    rig.step()
    rig.add("one", 2000, tenant=("other",))
    assert run_until_first_token(rig, "one") <= 32 and not rig.tokens(7)
    abort_all(rig)


def test_a_full_queue_sheds_from_the_largest_tenant():
    rig = Rig(max_waiting_requests=4)
    for name in ("a1", "a2", "a3", "a4", "b1", "b2", "b3", "a5"):
        rig.add(name, 4, tenant=(name[0],))
    endings = {name: rig.ending(name) for name in rig.ids if rig.ending(name)}
    assert endings == {"a4": "shed", "a3": "shed", "b3": "queue_full", "a5": "queue_full"}
    rig.finish()


def test_a_stream_is_shed_only_when_nothing_else_can_be():
    rig = Rig(max_num_seqs=1, max_waiting_requests=2)
    rig.add("stream", 4, priority=20)
    rig.step()
    rig.add("running", 4)
    rig.step()
    rig.add("not begun", 4, priority=10)
    rig.add("first", 4)
    assert (rig.ending("stream"), rig.ending("not begun")) == (None, "shed")
    rig.add("second", 4)
    assert (rig.ending("stream"), rig.ending("second")) == ("shed", None)
    rig.finish()


def test_case_24_bulk_at_eight_priorities_is_as_fast_as_at_one():
    def seconds(levels):
        rig = Rig(max_slowdown=1.1, max_num_seqs=32, is_interruptible=True)
        for name in range(64):
            rig.add(name, 30, max_tokens=40, priority=100 + name % levels)
        rig.finish()
        assert rig.ending(0) and list(rig.endings)[-1] % levels == levels - 1
        return rig.now

    assert seconds(1) / seconds(8) > 0.97


def test_case_25_bulk_work_gets_what_an_urgent_streams_target_rate_leaves():
    def rates(bulk, urgent, **settings):
        rig = Rig(blocks=4000, max_slowdown=1.1, **settings)
        for name in range(bulk):
            rig.add(name, 2, max_tokens=900, priority=10)
        for _ in range(20 * bool(bulk)):
            rig.step()
        if urgent:
            rig.add("urgent", 2, max_tokens=900)
        output_rate(rig, 1)
        return output_rate(rig, 1, lambda name: name == "urgent"), output_rate(rig, 1)

    (idle, _), (_, most) = rates(0, True), rates(40, False)
    assert rates(40, True)[1] < 0.7 * most
    stream, total = rates(40, True, target_tokens_per_second=idle / 4)
    assert stream >= idle / 4 and total >= 0.9 * most


def chat_then_bulk(seconds_between=0):
    rig = Rig(blocks=120)
    rig.add("turn 1", CHAT, max_tokens=1)
    rig.finish()
    rig.now += seconds_between
    for name in range(30):
        rig.add(name, 150, max_tokens=20, priority=10)
    rig.finish()
    rig.add("turn 2", CHAT, max_tokens=1)
    return rig


def test_case_26_a_conversation_keeps_its_prefix_through_bulk_work():
    assert chat_then_bulk().step() == {"turn 2": 16}


def test_protection_fades():
    assert chat_then_bulk(seconds_between=301).step() == {"turn 2": 256}


def test_a_bulk_request_that_needs_protected_blocks_does_not_wait_for_ever():
    rig = Rig(blocks=100)
    rig.add("chat", CHAT, max_tokens=1)
    rig.finish()
    rig.add("long prompt", 1000, priority=10)
    rig.add("long answer", 8, max_tokens=1000, priority=10)
    rig.finish()


@pytest.mark.parametrize("age", [0, 301])
def test_case_27_old_urgent_blocks_leave_bulk_work_a_cache(age):
    rig = Rig(blocks=60)
    for name in range(10):
        rig.add(name, 97, max_tokens=1)
        rig.finish()
    rig.now += age
    computed = []
    for turn in range(6):
        rig.add(("bulk", turn), [turn % 2] * 161, max_tokens=1, priority=10)
        computed += rig.step().values()
    assert computed == [161, 161, 1, 1, 1, 1]
    rig.finish()


@pytest.mark.parametrize("budget", [256, 8192])
def test_case_28_a_shared_opening_is_computed_once(budget):
    rig = Rig(max_num_batched_tokens=budget)
    for name in range(8):
        rig.add(name, [1] * 1000 + [30 + name] * 5, max_tokens=1)
    rig.finish()
    assert rig.rows_spent() == 992 + 8 * 13
    assert [rig.outputs[n][0].stats.cached_tokens for n in range(8)] == [0] + [992] * 7


def test_an_urgent_request_never_waits_for_bulk_work_to_compute_their_prefix():
    rig = Rig()
    rig.add("bulk", [1] * 2000, priority=10)
    rig.step()
    rig.add("urgent", [1] * 400)
    assert rig.step()["urgent"] == 400 - 256 and rig.tokens("urgent")
    abort_all(rig)


@pytest.mark.parametrize(("is_interruptible", "priority"), [(False, 0), (True, 10)])
def test_case_29_no_signal_to_a_back_end_that_cannot_stop_or_for_bulk(is_interruptible, priority):
    rig = Rig(is_interruptible=is_interruptible)
    rig.add("bulk", 8, priority=20)
    rig.dispatch()
    rig.add("more urgent", 8, priority=priority)
    assert rig.scheduler.interrupt() is None
    rig.finish()
