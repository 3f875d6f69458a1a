import asyncio

from camshaft import OverloadedError
from camshaft.config import build_config
from camshaft.frontend.service.interface import Urgency
from camshaft.frontend.service.slow_work import MAX_WAITING_COST, FairQueue
from camshaft.protocol.messages import Tenant


def new_queue(max_waiting=100):
    return FairQueue("things", build_config({"model": "m", "max_waiting_requests": max_waiting}))


def order_of(arrivals, max_waiting=100, leaving=()):
    """Each is (name, priority, tenant, size), and all arrive while the most urgent work is in."""

    async def main():
        queue, events = new_queue(max_waiting), []

        async def work(name, priority, tenant, size):
            try:
                await queue.enter(urgency := Urgency(priority, Tenant(tenant)), size)
            except OverloadedError:
                events.append(f"shed {name}")
            else:
                events.append(name)
                queue.leave(urgency)

        await queue.enter(Urgency(-99), 1)
        tasks = {each[0]: asyncio.create_task(work(*each)) for each in arrivals}
        await asyncio.sleep(0)
        for name in leaving:
            tasks[name].cancel()
        await asyncio.sleep(0)
        queue.leave(Urgency(-99))
        await asyncio.wait(tasks.values(), timeout=10)
        return events

    return asyncio.run(main())


def test_it_goes_by_priority_and_then_tenants_take_turns():
    flood = [(f"a{n}", 0, "a", 10) for n in range(3)]
    arrivals = [("bulk", 10, "c", 1), *flood, ("b0", 0, "b", 10), ("urgent", -1, "a", 999)]
    assert order_of(arrivals) == ["urgent", "a0", "b0", "a1", "a2", "bulk"]


def test_work_whose_client_has_left_is_dropped():
    assert order_of([(name, 0, "a", 1) for name in "abc"], leaving="ab") == ["c"]


def test_beyond_either_limit_the_least_urgent_is_shed():
    arrivals = [("bulk", 10, "a", 1), ("one", 0, "a", 1), ("two", 0, "a", 1)]
    assert sorted(order_of(arrivals, max_waiting=2)) == ["one", "shed bulk", "two"]
    arrivals = [("bulk", 10, "a", MAX_WAITING_COST), ("one", 0, "a", 1)]
    assert sorted(order_of(arrivals)) == ["one", "shed bulk"]


def test_urgent_work_goes_through_beside_bulk_work_but_bulk_work_never_does():
    async def main():
        queue = new_queue()
        await queue.enter(Urgency(20), 1)
        bulk, urgent = (asyncio.create_task(queue.enter(Urgency(n), 1)) for n in (10, 0))
        await asyncio.wait([bulk, urgent], timeout=10, return_when=asyncio.FIRST_COMPLETED)
        return bulk.done(), urgent.done()

    assert asyncio.run(main()) == (False, True)
