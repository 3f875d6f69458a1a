"""Worked cases for a stream beside the prompts of its equals."""

import pytest

from camshaft.protocol.messages import Drafting
from tests.engine_core.simulator.rig import Rig

LONG = 2000


def deep(work):
    """A token at the end of the long prompt costs four times one at its start."""
    return 0.010 + 0.0002 * work.rows + 2e-6 * work.context + 1.5e-7 * work.products


def very_deep(work):
    """Even the smallest chunk soon takes many times as long as a decode."""
    return 0.002 + 0.0002 * work.rows + 2e-6 * work.context + 4e-7 * work.products


def new_rig(clock=deep, **settings):
    rig = Rig(**{"max_slowdown": 1.1} | settings)
    rig.worker.clock = clock
    return rig


def run_until_first_token(rig, name):
    """Returns each step's time. As many are kept in flight as the rig allows."""
    times = []
    while not rig.tokens(name):
        while len(rig.in_flight) < rig.ready.steps_in_flight and rig.dispatch():
            pass
        times.append(rig.complete().seconds)
    return times


def seconds_alone(clock, prompt, max_tokens=1):
    rig = new_rig(clock)
    rig.add("alone", prompt, max_tokens)
    rig.finish()
    return rig.now


def beside_a_stream(rig, **both):
    """Returns the stream's slowdown, and the long prompt's speed, each against being alone."""
    rig.add("stream", 8, max_tokens=5000, **{"streams": True} | both)
    run_until_first_token(rig, "stream")
    rig.add("long", LONG, max_tokens=1, **both)
    seconds = sum(run_until_first_token(rig, "long"))
    tokens = len(rig.tokens("stream"))
    rig.abort("stream")
    rig.finish()
    clock = rig.worker.clock
    return seconds / seconds_alone(clock, 8, tokens), seconds_alone(clock, LONG) / seconds


@pytest.mark.parametrize(
    ("settings", "both"),
    [
        ({}, {}),
        ({}, {"streams": True}),
        ({"clock": very_deep}, {}),
        ({"depth": 2}, {}),
        ({"scheduling_policy": "fcfs"}, {"priority": 10}),
    ],
)
def test_case_31_a_stream_keeps_moving_and_the_prompt_keeps_most_of_its_speed(settings, both):
    slowdown, speed = beside_a_stream(new_rig(**settings), **both)
    assert slowdown < 4 and speed > 0.6


@pytest.mark.parametrize(
    ("settings", "both"),
    [
        ({}, {"streams": False}),
        ({}, {"priority": 10}),
        ({"max_slowdown": None}, {}),
        ({"max_slowdown": 1000}, {}),
        ({"target_tokens_per_second": 1}, {}),
    ],
)
def test_steps_stay_full_if_nobody_watches_or_the_settings_allow_it(settings, both):
    assert beside_a_stream(new_rig(**settings), **both)[1] > 0.97


def test_a_stream_that_begins_in_mid_prompt_or_after_a_crash_is_paced_at_once():
    rig = new_rig()
    rig.add("long", LONG, max_tokens=1)
    rig.step()
    rig.add("stream", 8, max_tokens=5000, streams=True)
    run_until_first_token(rig, "stream")
    for _ in range(2):
        times = [rig.dispatch() and rig.complete().seconds for _ in range(20)]
        assert max(times[3:]) < 4 * min(times) < 0.05
        rig.crash()
        rig.step()


def test_a_stream_that_copies_keeps_its_drafts_beside_the_prompt():
    rig = new_rig(lambda work: deep(work) + 0.001 * work.outputs, drafting=Drafting(11))
    rig.worker.acceptance = 1
    slowdown, speed = beside_a_stream(rig)
    assert slowdown < 1 and speed > 0.6


def test_a_burst_of_short_streamed_chats_is_as_fast_as_unstreamed():
    def seconds(streams):
        rig = new_rig(max_num_seqs=16)
        for name in range(32):
            rig.add(name, 32 + 6 * name, max_tokens=10 + name, streams=streams)
        rig.finish()
        return rig.now

    assert seconds(streams=True) == seconds(streams=False)


def test_neither_short_prompts_nor_a_long_one_starve_where_no_chunk_fits():
    rig = new_rig(lambda work: 0.001 + 0.01 * (work.rows - 1))
    rig.add("stream", 8, max_tokens=5000, streams=True)
    rig.step()
    rig.add("long", 160, max_tokens=1)
    for step in range(400):
        if step % 10 == 0:
            rig.add(step, 8, max_tokens=1)
        rig.step()
    assert rig.tokens("long") and rig.tokens(50)
