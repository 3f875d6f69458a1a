"""The waiting queue: heaps by priority, tenant and arrival, or a deque for FCFS.

Both remove lazily, so an abort costs the same however long the queue is. Requests that have left
are skipped when they reach the front.
"""

import heapq
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator

from camshaft.engine_core.request import Request
from camshaft.engine_core.scheduling.policies.shedding import Shedding
from camshaft.engine_core.shares import Share


class WaitingQueue(ABC):
    def __init__(self) -> None:
        self._requests: dict[int, Request] = {}  # by arrival
        self.shedding = Shedding()

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests.values())

    def add(self, request: Request, was_preempted: bool = False) -> None:
        """Queue a request. A preempted one goes ahead of those that arrived after it."""
        self._requests[request.arrival] = request
        self.shedding.add(request)

    def remove(self, request: Request) -> None:
        del self._requests[request.arrival]
        self.shedding.remove(request)

    @abstractmethod
    def first(self) -> Request | None: ...


class PriorityQueue(WaitingQueue):
    """Serves the most urgent priority, and within it the tenant and then the user in turn."""

    def __init__(self, shares: Share) -> None:
        super().__init__()
        self._levels = shares.members
        self._priorities = _MinSet()
        self._arrivals: dict[Share, _MinSet] = {}  # for each user

    def first(self) -> Request | None:
        if not self._requests:
            return None
        user = self._levels[self._priorities.least()].next_member().next_member()
        return self._requests[self._arrivals[user].least()]

    def add(self, request: Request, was_preempted: bool = False) -> None:
        super().add(request)
        user = request.share
        tenant = user.parent
        if user not in self._arrivals:
            self._arrivals[user] = _MinSet()
            tenant.add_waiting(user)
            tenant.parent.add_waiting(tenant)
            self._priorities.add(request.priority)
        self._arrivals[user].add(request.arrival)

    def remove(self, request: Request) -> None:
        super().remove(request)
        user = request.share
        tenant = user.parent
        self._arrivals[user].remove(request.arrival)
        if self._arrivals[user]:
            return
        del self._arrivals[user]
        tenant.remove_waiting(user)
        if not tenant.waiting:
            tenant.parent.remove_waiting(tenant)
            if not tenant.parent.waiting:
                self._priorities.remove(request.priority)


class FcfsQueue(WaitingQueue):
    def __init__(self) -> None:
        super().__init__()
        self._arrivals: deque[int] = deque()

    def first(self) -> Request | None:
        while self._arrivals:
            if request := self._requests.get(self._arrivals[0]):
                return request
            self._arrivals.popleft()
        return None

    def add(self, request: Request, was_preempted: bool = False) -> None:
        super().add(request)
        if was_preempted:
            self._arrivals.appendleft(request.arrival)
        else:
            self._arrivals.append(request.arrival)

    def remove(self, request: Request) -> None:
        super().remove(request)
        if len(self._arrivals) > 2 * len(self._requests) + 64:
            self._arrivals = deque(sorted(self._requests))


class _MinSet:
    """A set of numbers that finds its least one quickly."""

    def __init__(self) -> None:
        self._numbers: set[int] = set()
        self._heap: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._numbers)

    def add(self, number: int) -> None:
        if number not in self._numbers:
            self._numbers.add(number)
            heapq.heappush(self._heap, number)

    def remove(self, number: int) -> None:
        self._numbers.remove(number)
        if len(self._heap) > 2 * len(self._numbers) + 64:
            self._heap = sorted(self._numbers)

    def least(self) -> int:
        while self._heap[0] not in self._numbers:
            heapq.heappop(self._heap)
        return self._heap[0]
