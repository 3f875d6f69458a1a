"""Moves live requests between the replicas' journals, as the `Router` decides.

Each replica has a `Journal` of its own, as a lone engine does. One more, which never has an engine,
holds the requests that wait for a replica. A request carries its delivered tokens with it, and gets
new sequence ids in each journal. So whatever a replica sends after losing a request is dropped.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from camshaft.config import EngineConfig
from camshaft.errors import CamshaftError
from camshaft.frontend.engine.demand import Demand
from camshaft.frontend.engine.recovery.journal import AnyRequest, Journal
from camshaft.frontend.engine.replicas.router import Router, Ticket
from camshaft.protocol.messages import Adapter, Picture, Task


class RoutedJournal:
    """Takes the place of a `Journal` for those who add and abort requests."""

    def __init__(self, config: EngineConfig, journals: list[Journal], demand: Demand) -> None:
        self.router = Router[AnyRequest](config, len(journals))
        self.requests: dict[str, Ticket[AnyRequest]] = {}
        self.placements = Counter[int]()  # by replica
        self.computed_tokens = Counter[int]()
        self.is_empty = asyncio.Event()
        self.is_empty.set()
        self._journals = journals
        self._demand = demand
        self._uses_priority = config.scheduling_policy == "priority"
        self._waiting = Journal(config, lambda message: False, Demand(False, lambda: None))
        self._max_waiting = config.max_waiting_requests * len(journals)
        self._suspected: set[str] = set()  # moved after a crash, and without an output since
        self._placing: asyncio.Handle | None = None
        for journal in (*journals, self._waiting):
            journal.on_progress = self._on_progress
            journal.on_end = self._on_end

    def live_requests(self) -> Iterable[AnyRequest]:
        return (ticket.key for ticket in self.requests.values())

    def add(self, request: AnyRequest, tasks: Sequence[Task]) -> None:
        job = request.job
        self._waiting.add(request, tasks, sheds=False)
        # What else decides the KV. A conversation keeps its first picture.
        besides_tokens: list[Adapter | Picture | None] = [job.adapter, *request.prompt.pictures[:1]]
        self.requests[job.request_id] = ticket = Ticket(
            request,
            job.priority if self._uses_priority else 0,
            job.tenant,
            len(tasks),
            request.prompt.token_ids,
            b"".join([job.cache_salt, *(each.digest for each in besides_tokens if each)]),
            time.monotonic(),
        )
        self.is_empty.clear()
        self._demand.change(added=job.urgency)
        self.router.add(ticket)
        self._place()
        if not ticket.replica:
            self._waiting.shed(self._max_waiting)

    def abort(self, request_id: str) -> None:
        if ticket := self.requests.get(request_id):
            self._journal_of(ticket).abort(request_id)

    def set_priority(self, request_id: str, priority: int) -> None:
        if ticket := self.requests.get(request_id):
            before = ticket.key.job.urgency
            self._journal_of(ticket).set_priority(request_id, priority)
            self._demand.change(before, ticket.key.job.urgency)
            self.router.set_priority(ticket, priority if self._uses_priority else 0)
            self._place()

    def place_soon(self) -> None:
        """Ask the router again once the present event is over, such as all of a step's outputs."""
        self._placing = self._placing or asyncio.get_running_loop().call_soon(self._place)

    def take_back(self, number: int, in_flight: Collection[int] = ()) -> int:
        """Take a replica's requests from it, and return how many.

        One of the sequences `in_flight` may be what broke it. Those are moved only once. If they
        are there when a second replica breaks, they stay, for its quarantine to sort out.
        """
        journal = self._journals[number]
        before = len(journal.requests)
        suspects = set(in_flight)
        for request_id, request in reversed(list(journal.requests.items())):
            if not suspects.isdisjoint(request.unfinished):
                if request_id in self._suspected:
                    continue
                self._suspected.add(request_id)
            ticket = self.requests[request_id]
            self.router.remove(ticket)
            self.router.add(ticket, goes_first=True)
            journal.hand_over(request, self._waiting)
        return before - len(journal.requests)

    def hold_from(self, priority: int | None) -> None:
        for journal in self._journals:
            journal.hold_from(priority)

    def count_by_priority(self) -> Counter[int]:
        return Counter(ticket.key.job.priority for ticket in self.requests.values())

    def count_held(self) -> Counter[int]:
        """Count the sequences that no replica has been given."""
        return Counter(self._waiting.count_by_priority())

    def close(self, error: CamshaftError) -> None:
        for journal in (self._waiting, *self._journals):
            journal.close(error)

    def fail_all(self, error: CamshaftError) -> None:
        for journal in (self._waiting, *self._journals):
            journal.fail_all(error)

    def _journal_of(self, ticket: Ticket[AnyRequest]) -> Journal:
        return self._journals[ticket.replica.number] if ticket.replica else self._waiting

    def _on_progress(self, request: AnyRequest) -> None:
        ticket = self.requests[request.job.request_id]
        if ticket.queued_tokens and ticket.replica:
            computed = len(ticket.token_ids) - request.cached_tokens
            self.computed_tokens[ticket.replica.number] += computed
            self._suspected.discard(request.job.request_id)
            self.router.note_output(ticket)
            self.place_soon()

    def _on_end(self, request: AnyRequest) -> None:
        self.router.remove(self.requests.pop(request.job.request_id))
        self._suspected.discard(request.job.request_id)
        self._demand.change(removed=request.job.urgency)
        if not self.requests:
            self.is_empty.set()
        self.place_soon()

    def _place(self) -> None:
        """Send out whatever the router lets go."""
        self._placing = None
        for ticket in self.router.place(time.monotonic()):
            assert ticket.replica
            self.placements[ticket.replica.number] += 1
            self._waiting.hand_over(ticket.key, self._journal_of(ticket))
