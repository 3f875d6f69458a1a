"""Which adapters the workers hold, and who waits for one, in the simulator."""

import random

import pytest

from camshaft.protocol.messages import Adapter
from tests.engine_core.simulator.fake_worker import step_seconds
from tests.engine_core.simulator.rig import Rig


def adapter(number, size=10):
    return Adapter(bytes([number]), b"", 0, (), 1.0, {}, size)


@pytest.mark.parametrize("seed", range(100))
def test_any_schedule_gives_the_answers_alone_within_the_room(seed):
    rng = random.Random(seed)
    depth = rng.choice([1, 2])
    rig = Rig(blocks=rng.choice([8, 99]), depth=depth, is_interruptible=True, max_num_seqs=4)
    rig.adapter_room = rng.choice([0, 25, 45])
    adapters = [None, *(adapter(number, 10 * number) for number in (1, 2, 3, 4))]
    for name in range(20):
        prompt = [1] * rng.choice([1, 2, 40])  # only the adapters keep their KV apart
        rig.add(name, prompt, priority=rng.choice([0, 5, 10]), adapter=rng.choice(adapters))
        if step_id := rig.scheduler.interrupt():
            rig.worker.dropped_through = step_id
        for _ in range(rng.randrange(5)):
            if rig.in_flight:
                rig.complete()
            while len(rig.in_flight) < depth and rig.dispatch():
                pass
            held = [10 * digest[0] for digest in rig.worker.adapters]
            assert len(held) <= 1 or sum(held) <= rig.adapter_room
            if rng.random() < 0.4:
                rig.finish_loading()
        if rng.random() < 0.05:
            rig.crash()
    rig.finish()
    assert set(rig.endings.values()) == {"length"}


def test_others_go_on_while_an_adapter_loads_and_its_failure_is_its_own():
    rig = Rig()
    rig.add("tuned", 5, adapter=adapter(1))
    rig.add("base", 5)
    assert [rig.step(), rig.step()] == [{"base": 5}, {"base": 1}]
    rig.finish_loading(has_failed=True)
    rig.add("again", 5, adapter=adapter(1))
    rig.finish()
    assert [rig.ending(name) for name in rig.ids] == ["adapter_failed", "length", "length"]


def test_an_urgent_request_takes_the_room_of_bulk_works_adapter():
    rig = Rig(is_interruptible=True)
    rig.adapter_room = 15
    rig.add("bulk", 5, max_tokens=50, priority=10, adapter=adapter(1))
    rig.step(), rig.finish_loading(), rig.step()
    rig.add("urgent", 5, adapter=adapter(2))
    assert not rig.step() and list(rig.worker.adapters) == [bytes([2])]
    rig.finish_loading()
    assert rig.step() == {"urgent": 5}
    rig.finish()


def test_a_rider_pays_for_reading_its_own_adapter():
    def riders(size):
        rig = Rig(max_slowdown=1.1)
        rig.scheduler.ready.weight_bytes = 1000
        rig.scheduler.cost.predict = step_seconds
        for name in range(1, 5):
            rig.add(name, 1, max_tokens=400, priority=10, adapter=adapter(name, size))
        rig.step(), rig.finish_loading()
        rig.add("urgent", 1, max_tokens=400)
        return [len(rig.step()) - 1 for _ in range(20)][-1]

    assert (riders(1), riders(60)) == (4, 1)
