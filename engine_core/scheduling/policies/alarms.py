"""Times at which requests need looking at, for queue timeouts and for aging."""

import heapq
from collections.abc import Iterator, Mapping

from camshaft.engine_core.request import Request


class Alarms:
    def __init__(self, live: Mapping[int, Request]) -> None:
        self._live = live
        self._heap: list[tuple[float, int]] = []

    def set(self, request: Request, when: float) -> None:
        """At most one for each request."""
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = sorted(alarm for alarm in self._heap if alarm[1] in self._live)
        heapq.heappush(self._heap, (when, request.id))

    def due(self, now: float) -> Iterator[Request]:
        while self._heap and self._heap[0][0] <= now:
            if request := self._live.get(heapq.heappop(self._heap)[1]):
                yield request


class Aging:
    """A request earns one step of priority for each period without service, and keeps it."""

    def __init__(self, live: Mapping[int, Request], period: float) -> None:
        self._alarms, self._period = Alarms(live), period

    def watch(self, request: Request) -> None:
        self._alarms.set(request, request.last_served + self._period)

    def promotions(self, now: float) -> Iterator[tuple[Request, int]]:
        """Requests with their new priorities."""
        for request in list(self._alarms.due(now)):
            if periods := int((now - request.last_served) / self._period):
                request.last_served += periods * self._period
                yield request, request.priority - periods
            self.watch(request)
