"""The waiting queue: a heap by rank, or a deque for first come, first served.

Both remove lazily, so an abort costs the same however long the queue is. `_requests` says who is
really waiting, and entries for anybody else are skipped when they reach the front.
"""

import heapq
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator

from camshaft.engine_core.request import Request


class WaitingQueue(ABC):
    def __init__(self) -> None:
        self._requests: dict[int, Request] = {}  # by arrival
        self._removals = 0

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests.values())

    @abstractmethod
    def add(self, request: Request) -> None: ...

    @abstractmethod
    def put_back(self, request: Request) -> None:
        """Add an evicted request, ahead of those that arrived after it."""

    @abstractmethod
    def first(self) -> Request | None: ...

    @abstractmethod
    def last(self) -> Request:
        """Call only when somebody is waiting."""

    def remove(self, request: Request) -> None:
        del self._requests[request.arrival]
        self._removals += 1
        if self._removals > len(self._requests) + 64:
            self._removals = 0
            self._rebuild()

    @abstractmethod
    def _rebuild(self) -> None:
        """Drop the stale entries."""


class PriorityQueue(WaitingQueue):
    def __init__(self) -> None:
        super().__init__()
        self._heap: list[tuple[int, int]] = []
        self._negated_heap: list[tuple[int, int]] = []  # to find the last

    def add(self, request: Request) -> None:
        self._requests[request.arrival] = request
        heapq.heappush(self._heap, request.rank)
        heapq.heappush(self._negated_heap, (-request.priority, -request.arrival))

    def put_back(self, request: Request) -> None:
        self.add(request)

    def first(self) -> Request | None:
        return self._top(self._heap, 1) if self._requests else None

    def last(self) -> Request:
        return self._top(self._negated_heap, -1)

    def _top(self, heap: list[tuple[int, int]], sign: int) -> Request:
        while True:
            priority, arrival = heap[0]
            request = self._requests.get(sign * arrival)
            if request and request.priority == sign * priority:
                return request
            heapq.heappop(heap)

    def _rebuild(self) -> None:
        self._heap = sorted(request.rank for request in self)
        self._negated_heap = [(-priority, -arrival) for priority, arrival in reversed(self._heap)]


class FcfsQueue(WaitingQueue):
    def __init__(self) -> None:
        super().__init__()
        self._arrivals: deque[int] = deque()

    def add(self, request: Request) -> None:
        self._requests[request.arrival] = request
        self._arrivals.append(request.arrival)

    def put_back(self, request: Request) -> None:
        self._requests[request.arrival] = request
        self._arrivals.appendleft(request.arrival)

    def first(self) -> Request | None:
        while self._arrivals:
            if request := self._requests.get(self._arrivals[0]):
                return request
            self._arrivals.popleft()
        return None

    def last(self) -> Request:
        while self._arrivals[-1] not in self._requests:
            self._arrivals.pop()
        return self._requests[self._arrivals[-1]]

    def _rebuild(self) -> None:
        self._arrivals = deque(sorted(self._requests))
