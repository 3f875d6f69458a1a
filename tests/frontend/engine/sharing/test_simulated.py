"""Rules for several models, in the simulator."""

import random

import pytest

from tests.frontend.engine.sharing.simulator import (
    BLOCKS,
    LEAST,
    LOAD_SECONDS,
    WEIGHTS,
    Device,
    Model,
)


def two_models(**settings):
    device = Device(first := Model(**settings), second := Model(**settings))
    device.warm_up()
    return device, first, second


def flood(device, model, count=200, priority=10, **more):
    for _ in range(count):
        device.add(model, f"flood {len(model.times)}", 500, 1, priority, **more)


def test_urgent_work_runs_as_if_the_other_model_were_idle():
    device, chat, indexer = two_models()
    device.add(chat, "idle", 64, 16)
    device.run_until_idle()
    flood(device, indexer, 20)
    began = device.now
    for number in range(5):
        device.run(1.13)
        device.add(chat, number, 64, 16)
    device.finish()
    for number in range(5):
        assert chat.first_token(number) < 1.05 * chat.first_token("idle")
        assert chat.per_token(number) < 1.02 * chat.per_token("idle")
    assert chat.busy + indexer.busy > 0.97 * (device.now - began)


def test_bulk_steps_shrink_to_fit_between_another_models_requests():
    device, chat, indexer = two_models()
    flood(device, indexer, 2)
    for number in range(100):
        device.add(chat, number, 4, 1)
        device.run(0.1)
    assert not indexer.rig.scheduler.requests


@pytest.mark.parametrize("priority", [0, 10])
def test_equals_share_the_time_and_waste_none(priority):
    device, long_steps, short_steps = two_models()
    flood(device, long_steps, priority=priority)
    device.add(short_steps, "stream", 8, 1000, priority)
    spent = long_steps.rig.rows_spent()
    device.run(10)
    assert 0.45 < long_steps.busy / 10 < 0.55 and long_steps.busy + short_steps.busy > 9.5
    assert not device.overlap
    assert long_steps.rig.rows_spent() - spent <= 500 * (len(long_steps.rig.endings) + 1)


def test_a_tenant_gains_nothing_by_using_more_models():
    device = Device(*(Model() for _ in range(3)))
    device.warm_up()
    for model, tenant in zip(device.models, ["greedy", "greedy", "modest"], strict=True):
        flood(device, model, tenant=[tenant])
    device.run(20)
    assert 0.45 < device.models[2].busy / 20 < 0.55


def test_time_spent_idle_earns_no_credit():
    device, early, late = two_models()
    flood(device, early)
    device.run(10)
    flood(device, late)
    device.run(4)
    assert 0.4 < late.busy / 4 < 0.6


def test_models_whose_threads_fit_together_run_together():
    device, first, second = two_models(share=0.5)
    flood(device, first, priority=0)
    flood(device, second)
    device.run(2)
    assert min(first.busy, second.busy) > 1.9


@pytest.mark.parametrize(("aging", "is_served"), [(None, False), (0.05, True)])
def test_only_aging_lets_bulk_work_pass_endless_urgent_work(aging, is_served):
    device, urgent, bulk = two_models(aging=aging)
    flood(device, urgent, priority=0)
    flood(device, bulk, 1)
    device.run(10)
    assert bool(bulk.rig.scheduler.requests) != is_served and urgent.busy > 9


@pytest.mark.parametrize("priority", [0, 10])
def test_a_frozen_model_holds_the_device_for_under_a_second(priority):
    device, frozen, other = two_models()
    flood(device, frozen, 4, priority)
    device.run(0.1)
    frozen.is_frozen = True
    device.add(other, "stream", 8, 300, 10)
    device.run(2)
    assert other.first_token("stream") < 1 and other.busy > 1
    frozen.is_frozen = False
    device.finish()


def test_an_urgent_newcomer_displaces_a_bulk_stream_which_goes_on_later():
    device = Device(bulk := Model(), urgent := Model(), max_loaded=1)
    device.add(bulk, "stream", 100, 300, 10)
    device.run(2)
    device.add(urgent, "chat", 8, 4)
    device.finish()
    assert urgent.first_token("chat") < LOAD_SECONDS + 0.1
    assert bulk.times["stream"][1] < urgent.times["chat"][-1] < bulk.times["stream"][-1]


@pytest.mark.parametrize("callers", [2, 16, 200])
def test_alternating_bulk_work_takes_few_loads(callers):
    """Each caller keeps to one model, and sends its next request when the last has ended."""
    device = Device(Model(), Model(), max_loaded=1)
    left, open_requests = list(range(200)), {}
    while left:
        for caller in range(callers):
            model = device.models[caller % 2]
            number = next((each for each in left if each % 2 == caller % 2), None)
            is_free = caller not in open_requests or len(model.times[open_requests[caller]]) > 4
            if is_free and number is not None:
                left.remove(number)
                open_requests[caller] = number
                device.add(model, number, 32, 4, 10)
        device.run(0.02)
    device.finish()
    assert sum(model.loads for model in device.models) <= 3


@pytest.mark.parametrize("priority", [0, 10])
def test_a_model_that_is_never_idle_starves_no_equal(priority):
    device = Device(busy := Model(), waiting := Model(), max_loaded=1)
    device.add(busy, "first", 8, 100, priority)
    device.run(0.5)
    device.add(waiting, "chat", 8, 4, priority)
    for number in range(60):
        device.add(busy, number, 8, 100, priority)
        device.run(0.5)
    assert waiting.first_token("chat") < (7 if priority == 0 else 25)
    device.finish()


def test_caches_shrink_before_any_model_is_unloaded_and_then_the_idlest_goes():
    device = Device(*(Model() for _ in range(3)), budget=2 * LEAST + 300)
    first, second, third = device.models

    def use(model):
        device.add(model, len(model.times), 900, 1)
        device.run_until_idle()
        device.run(2)
        return [m.rig.scheduler.pool.num_blocks * m.resident.is_loaded for m in device.models]

    half = LEAST - WEIGHTS + 150
    assert use(first) == [BLOCKS, 0, 0]
    assert use(second) == use(first) == [half, half, 0]
    assert use(third) == [half, 0, half]


@pytest.mark.parametrize(("priority", "is_evicted"), [(0, False), (10, True)])
def test_only_more_urgent_work_takes_the_kv_of_live_requests(priority, is_evicted):
    device = Device(full := Model(), newcomer := Model(), budget=2 * LEAST + 20)
    for number in range(5):
        device.add(full, number, 900, 100, priority)
    device.run_until(lambda: len(full.times[4]) > 1)
    device.add(newcomer, "chat", 8, 4)
    device.run(0.1)
    assert newcomer.resident.is_loaded == is_evicted and full.resident.is_loaded
    assert bool(len(full.rig.scheduler.waiting)) == is_evicted
    device.finish()


def test_an_idle_model_is_unloaded_in_time():
    device = Device(model := Model(keep_alive=5))
    device.warm_up()
    device.run(4.9)
    assert model.resident.is_loaded
    device.run(0.2)
    assert not model.resident.is_loaded


@pytest.mark.parametrize("seed", range(12))
def test_random_work_ends_with_the_right_answers_within_the_budget(seed):
    rng = random.Random(seed)
    aging = rng.choice([None, 0.1])
    models = [
        Model(rng.choice([0.5, 1]), aging, rng.choice([0, 2, 1e9]), max_num_seqs=rng.choice([2, 8]))
        for _ in range(rng.randint(2, 4))
    ]
    budget = rng.randint(1, 3) * LEAST + rng.choice([0, 50, 500])
    device = Device(*models, budget=budget, max_loaded=rng.choice([None, 2]))
    for number in range(60):
        shape = rng.choice([8, 200, 900]), rng.randint(1, 60), rng.choice([-1, 0, 0, 10, 11])
        device.add(rng.choice(models), number, *shape, tenant=[rng.choice("ab")])
        device.run(rng.choice([0.01, 0.1, 1]))
    device.finish()
    assert sum(model.rig.rows_spent() for model in models) < 3 * sum(
        model.rig.rows_once() for model in models
    )
