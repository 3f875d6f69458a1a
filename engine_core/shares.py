"""Counts the tokens that each tenant has had, and says whose turn it is.

This is the Virtual Token Counter of Sheng et al., "Fairness in Serving Large Language Models"
(OSDI 2024), at two levels. Each priority has a tree: its tenants, and each tenant's users. A node
is a *share*, and exists only while it has live requests.
"""

import heapq
from itertools import count

from camshaft.protocol.messages import Tenant

_tickets = count()


class Share:
    def __init__(self, name: str | int, parent: "Share | None") -> None:
        self.name = name
        self.parent = parent or self
        self.tokens = 0  # prompt tokens count on admission, and output tokens as they come
        self.last_turn = 0  # when one of its prompts was last first in a step
        self.live = 0
        self.members: dict[str | int, Share] = {}
        # The members that have requests in the waiting queue, each with a ticket that breaks ties
        self.waiting: dict[Share, int] = {}
        self._heap: list[tuple[int, int, Share]] = []  # stale items are fixed when on top
        self._last_to_leave: Share | None = None

    def join(self, priority: int, tenant: Tenant) -> "Share":
        """Register a new request with the root share, and return the share of its user."""
        share = self
        for name in (priority, tenant.name, tenant.user):
            if name not in share.members:
                share.members[name] = Share(name, share)
            share = share.members[name]
            share.live += 1
        return share

    def leave(self) -> None:
        """Unregister a request from its user's share, and drop shares that become empty."""
        for share in (self, self.parent, self.parent.parent):
            share.live -= 1
            if not share.live:
                del share.parent.members[share.name]

    def charge(self, tokens: int) -> None:
        """Charge a user and its tenant alike, so that inventing users gains a tenant nothing."""
        self.tokens += tokens
        self.parent.tokens += tokens

    def add_waiting(self, member: "Share") -> None:
        if member in self.waiting:
            return
        # No credit for time spent idle: it starts level with the member whose turn is next.
        if level := self.next_member() if self.waiting else self._last_to_leave:
            member.tokens = max(member.tokens, level.tokens)
        self.waiting[member] = ticket = next(_tickets)
        heapq.heappush(self._heap, (member.tokens, ticket, member))

    def remove_waiting(self, member: "Share") -> None:
        del self.waiting[member]
        self._last_to_leave = member
        if len(self._heap) > 2 * len(self.waiting) + 64:
            self._heap = sorted((m.tokens, ticket, m) for m, ticket in self.waiting.items())

    def next_member(self) -> "Share":
        """The waiting member with the fewest tokens.

        Counts only grow, so a stale heap item is too low, and always reaches the top in time.
        """
        while True:
            tokens, ticket, member = self._heap[0]
            if self.waiting.get(member) != ticket:
                heapq.heappop(self._heap)
            elif tokens != member.tokens:
                heapq.heapreplace(self._heap, (member.tokens, ticket, member))
            else:
                return member
