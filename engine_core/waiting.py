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

    def add(self, request: Request) -> None:
        self._requests[request.arrival] = request
        heapq.heappush(self._heap, request.rank)

    def put_back(self, request: Request) -> None:
        self.add(request)

    def first(self) -> Request | None:
        while self._heap:
            priority, arrival = self._heap[0]
            request = self._requests.get(arrival)
            if request and request.priority == priority:
                return request
            heapq.heappop(self._heap)
        return None

    def _rebuild(self) -> None:
        self._heap = [request.rank for request in self]
        heapq.heapify(self._heap)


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

    def _rebuild(self) -> None:
        self._arrivals = deque(sorted(self._requests))
