"""Chooses which waiting request to fail when the queue is full."""

from collections import Counter, defaultdict

from camshaft.engine_core.request import Request
from camshaft.engine_core.shares import Share


class Shedding:
    """Indexes the waiting queue, so that choosing needn't look at every request in it."""

    def __init__(self) -> None:
        self._streaming: set[Request] = set()  # preempted after their first token
        # The other requests: counts by priority and tenant, counts by tenant and user, and by user
        self._tenants: defaultdict[int, Counter[Share]] = defaultdict(Counter)
        self._users: defaultdict[Share, Counter[Share]] = defaultdict(Counter)
        self._requests: defaultdict[Share, dict[int, Request]] = defaultdict(dict)

    def add(self, request: Request) -> None:
        if request.has_output:
            self._streaming.add(request)
            return
        user = request.share
        self._tenants[request.priority][user.parent] += 1
        self._users[user.parent][user] += 1
        self._requests[user][request.arrival] = request

    def remove(self, request: Request) -> None:
        if request.has_output:
            self._streaming.remove(request)
            return
        user = request.share
        tenants = self._tenants[request.priority]
        tenants[user.parent] -= 1
        self._users[user.parent][user] -= 1
        del self._requests[user][request.arrival]
        if not self._requests[user]:
            del self._requests[user], self._users[user.parent][user]
        if not tenants[user.parent]:
            del tenants[user.parent], self._users[user.parent]
        if not tenants:
            del self._tenants[request.priority]

    def choose(self, newcomer: Request) -> Request:
        """Choose the latest request of the largest tenant of the least urgent priority.

        A client can retry a request that has had no output, but not a broken stream. So a stream is
        shed only if nothing else is less urgent than the newcomer, which is already in the queue.
        A newcomer that resumes after some output can try again, so it gives way to its equals.
        """
        priority = max(self._tenants, default=newcomer.priority)
        if priority <= newcomer.priority and self._streaming:
            stream = max(self._streaming, key=lambda request: request.sort_key)
            if stream.priority > newcomer.priority or newcomer.has_output:
                return stream
        tenant = _largest(self._tenants[priority], newcomer.share.parent)
        requests = self._requests[_largest(self._users[tenant], newcomer.share)]
        return requests[max(requests)]


def _largest(sizes: Counter[Share], newcomers: Share) -> Share:
    """The share with the most requests. A tie goes to the newcomer's, so equals stay put."""
    largest = max(sizes, key=sizes.__getitem__)
    return newcomers if sizes[newcomers] == sizes[largest] else largest
