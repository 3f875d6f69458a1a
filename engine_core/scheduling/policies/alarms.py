"""Timers for queue timeouts and for priority aging."""

import heapq
from collections.abc import Iterator, Mapping

from camshaft.engine_core.request import Request


class Alarms:
    def __init__(self, live: Mapping[int, Request]) -> None:
        self._live = live
        self._heap: list[tuple[float, int]] = []

    def set(self, request: Request, when: float) -> None:
        """Set a request's alarm; it must have no other. Finished requests' are dropped lazily."""
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = sorted(alarm for alarm in self._heap if alarm[1] in self._live)
        heapq.heappush(self._heap, (when, request.id))

    @property
    def next_due(self) -> float | None:
        return self._heap[0][0] if self._heap else None

    def due(self, now: float) -> Iterator[Request]:
        while self._heap and self._heap[0][0] <= now:
            if request := self._live.get(heapq.heappop(self._heap)[1]):
                yield request


class Aging:
    """Improves a request's priority by one for each period in which it is not scheduled.

    It stops level with the most urgent live request. From there on, a request waits only for its
    turn among equals, and going further would just make equals preempt and pace each other.
    """

    def __init__(self, live: Mapping[int, Request], period: float) -> None:
        self._alarms = Alarms(live)
        self._period = period

    def watch(self, request: Request) -> None:
        self._alarms.set(request, request.last_served + self._period)

    def promotions(self, now: float, most_urgent: int) -> Iterator[tuple[Request, int]]:
        """The requests that have waited for another period, each with its new priority."""
        for request in list(self._alarms.due(now)):
            if periods := int((now - request.last_served) / self._period):
                request.last_served += periods * self._period
                yield request, max(request.priority - periods, most_urgent)
            self.watch(request)
