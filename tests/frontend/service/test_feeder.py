import asyncio
from collections import Counter

import pytest

from camshaft.frontend.service.feeder import Feeder


class Jobs:
    """Jobs that stay open until the test finishes them, oldest first."""

    def __init__(self, capacity):
        self.feeder = Feeder(capacity)
        self.open = []
        self.started = Counter()

    def feed(self, name, count, priority=0, weight=1, at_once=False):
        async def job():
            self.open.append(entry := (name, asyncio.Future()))
            self.started[name] += 1
            try:
                await entry[1]
            finally:
                self.open.remove(entry)

        async def feed_all():
            async with self.feeder.feed(priority) as feed:
                for _ in range(count):
                    await feed.start(job, weight, at_once)

        return asyncio.create_task(feed_all())

    async def finish(self, count=0):
        """Return how many jobs each feed has open afterwards."""
        await settle()
        for _ in range(count):
            self.open[0][1].set_result(None)
            await settle()
        return Counter(name for name, _ in self.open)


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def test_feeds_of_one_priority_come_to_share_the_window_equally_by_weight():
    async def main():
        jobs = Jobs(capacity=8)
        jobs.feed("heavy", 100, weight=2)
        assert await jobs.finish() == {"heavy": 4}
        jobs.feed("light", 100)
        assert await jobs.finish() == {"heavy": 4}
        assert await jobs.finish(2) == {"heavy": 2, "light": 4}
        await jobs.finish(60)
        assert 1.5 < jobs.started["light"] / (jobs.started["heavy"] - 4) < 2.5

    asyncio.run(main())


def test_a_full_window_holds_up_no_other_priority_and_no_job_that_starts_at_once():
    async def main():
        jobs = Jobs(capacity=2)
        jobs.feed("bulk", 9, priority=10)
        jobs.feed("urgent", 9, priority=0)
        jobs.feed("first", 1, priority=10, at_once=True)
        assert await jobs.finish() == {"bulk": 2, "urgent": 2, "first": 1}

    asyncio.run(main())


def test_light_jobs_do_not_starve_one_that_is_larger_than_the_window():
    async def main():
        jobs = Jobs(capacity=4)
        jobs.feed("light", 100)
        jobs.feed("huge", 1, weight=1000)
        assert await jobs.finish(5) == {"huge": 1}  # four were open, and one was first in line
        assert await jobs.finish(1) == {"light": 4}

    asyncio.run(main())


def test_a_feed_that_fails_or_is_cancelled_ends_its_jobs_and_gives_its_room_back():
    async def main():
        jobs = Jobs(capacity=4)
        failing, cancelled, last = (jobs.feed(name, 9) for name in ("failing", "cancelled", "last"))
        assert await jobs.finish() == {"failing": 4}
        jobs.open[1][1].set_exception(KeyError("the cause"))
        with pytest.raises(KeyError, match="the cause"):
            await failing
        await settle()
        cancelled.cancel()
        assert await jobs.finish() == {"last": 4}
        assert not jobs.feeder.is_idle.is_set()
        await jobs.finish(9)
        assert last.done() and jobs.feeder.is_idle.is_set()

    asyncio.run(main())
