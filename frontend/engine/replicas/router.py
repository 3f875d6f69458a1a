"""Decides which replica gets each request, and when. It does no I/O, so a simulation can drive it.

An urgent request goes out at once, to the replica where it costs least. The cost is in tokens: the
part of its prompt that isn't cached there, plus the work there that is at least as urgent. Less
urgent work doesn't count, because the replica's scheduler will put it aside.

Bulk work waits here until some replica is about to run out of work, so that none of it is stuck
behind a slow replica. Within a priority, the next to go is the tenant with the fewest sequences
on all replicas together, and likewise among that tenant's users.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from camshaft.config import EngineConfig
from camshaft.frontend.engine.demand import aged
from camshaft.frontend.engine.replicas.prefixes import PrefixIndex, hash_chunks
from camshaft.protocol.messages import Tenant

Key = TypeVar("Key")

# The unit of these weights is a queued prompt token. benchmarks/cluster_replay.py tries them out.
_UNCACHED_WEIGHT = 2.0  # it delays this request, and also those that come after it
_SEQUENCE_WEIGHT = 64.0
_NO_SLOT_WEIGHT = 4096.0  # for each sequence that must finish before this one can start
# Without this, an idle cluster would send every prompt with a popular opening to one replica, and
# leave the others' caches empty.
_LEAD_WEIGHT = 1 / 32
_STEPS_QUEUED = 2  # a replica has room for bulk work while its prompts fill fewer steps than this
_EXTRA_SLOTS = 0.25  # the share of `max_num_seqs` that may wait there, to take slots that come free


@dataclass(eq=False)
class Ticket(Generic[Key]):
    """The router's record of one request. All of its sequences go to one replica."""

    key: Key
    priority: int
    tenant: Tenant
    sequences: int
    token_ids: list[int]
    cache_salt: bytes
    arrived_at: float
    replica: "ReplicaLoad | None" = None  # None while it waits
    queued_tokens: int = 0  # of its prompt, until it has had an output


class ReplicaLoad:
    """What the router knows of one replica. It gets requests only while it `is_open`."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.is_open = False
        self.sequences = Counter[int]()  # by priority
        self.queued_tokens = Counter[int]()
        # These two are by whether the work is bulk, which can't evict urgent work from a cache.
        self.prefixes = {False: PrefixIndex(0), True: PrefixIndex(0)}
        self.tokens_given = {False: 0, True: 0}

    def work_before(self, priority: int) -> tuple[int, int]:
        """Count the sequences and the queued prompt tokens that are at least this urgent."""
        sequences = tokens = 0
        for level, count in self.sequences.items():
            if level <= priority:
                sequences += count
                tokens += self.queued_tokens[level]
        return sequences, tokens

    def count_cached(self, chunks: list[int]) -> int:
        return max(self.prefixes[False].match(chunks), self.prefixes[True].match(chunks))


class Router(Generic[Key]):
    def __init__(self, config: EngineConfig, replicas: int) -> None:
        self.config = config
        self.replicas = [ReplicaLoad(number) for number in range(replicas)]
        # By priority, tenant and user. A tenant or user that has had a turn moves to the end.
        self._waiting: dict[int, dict[str, dict[str, OrderedDict[Ticket[Key], None]]]] = {}
        # The sequences on all replicas, by priority and either a tenant's name or one of its users
        self._placed = Counter[tuple[int, str | Tenant]]()

    def reset_cache(self, number: int, cache_tokens: int) -> None:
        """Note that a replica has started, with an empty cache of this size."""
        size = cache_tokens if self.config.enable_prefix_caching else 0
        self.replicas[number].prefixes = {False: PrefixIndex(size), True: PrefixIndex(size)}

    def set_open(self, number: int, is_open: bool) -> None:
        replica = self.replicas[number]
        others = [each for each in self.replicas if each.is_open]
        if is_open and not replica.is_open:  # it isn't owed the work that it has missed
            for is_bulk in replica.tokens_given:
                given = (each.tokens_given[is_bulk] for each in others)
                replica.tokens_given[is_bulk] = min(given, default=0)
        replica.is_open = is_open

    def add(self, ticket: Ticket[Key], goes_first: bool = False) -> None:
        """Queue a request. `goes_first` is for one that has come back from a replica."""
        users = self._waiting.setdefault(ticket.priority, {}).setdefault(ticket.tenant.name, {})
        queue = users.setdefault(ticket.tenant.user, OrderedDict())
        queue[ticket] = None
        queue.move_to_end(ticket, last=not goes_first)

    def remove(self, ticket: Ticket[Key]) -> None:
        """Forget a request, whether it waits here or has been placed."""
        if ticket.replica:
            self._count(ticket, -1)
            ticket.replica = None
            return
        tenants = self._waiting[ticket.priority]
        users = tenants[ticket.tenant.name]
        del users[ticket.tenant.user][ticket]
        if not users[ticket.tenant.user]:
            del users[ticket.tenant.user]
        if not users:
            del tenants[ticket.tenant.name]
        if not tenants:
            del self._waiting[ticket.priority]

    def set_priority(self, ticket: Ticket[Key], priority: int) -> None:
        replica = ticket.replica
        self.remove(ticket)
        ticket.priority = priority
        ticket.replica = replica
        if replica:
            self._count(ticket, +1)
        else:
            self.add(ticket)

    def note_output(self, ticket: Ticket[Key]) -> None:
        """Note that a placed request's prompt has been computed."""
        assert ticket.replica
        ticket.replica.queued_tokens[ticket.priority] -= ticket.queued_tokens
        ticket.queued_tokens = 0

    def place(self, now: float) -> Iterator[Ticket[Key]]:
        """Yield each waiting request that should go out now, with its `replica` set."""
        while self._waiting:
            priority, level = min((self._age(level, now), level) for level in self._waiting)
            candidates = self.list_candidates(priority)
            if not candidates:
                return
            ticket = self._take_next(level)
            chunks = hash_chunks(ticket.token_ids, ticket.cache_salt)
            ticket.replica = replica = self.choose(ticket, chunks, candidates)
            ticket.queued_tokens = max(len(ticket.token_ids) - replica.count_cached(chunks), 1)
            is_bulk = level >= self.config.bulk_priority
            replica.prefixes[is_bulk].add(chunks)
            replica.tokens_given[is_bulk] += ticket.queued_tokens
            self._count(ticket, +1)
            yield ticket

    def list_candidates(self, priority: int) -> list[ReplicaLoad]:
        """List the replicas that may be given a request of this priority now."""
        candidates = [each for each in self.replicas if each.is_open]
        if priority < self.config.bulk_priority:
            return candidates
        slots = self.config.max_num_seqs
        most_sequences = slots + math.ceil(_EXTRA_SLOTS * slots)
        most_tokens = _STEPS_QUEUED * self.config.token_budget
        return [
            replica
            for replica in candidates
            for sequences, tokens in [replica.work_before(priority)]
            if sequences < most_sequences and tokens < most_tokens
        ]

    def choose(
        self, ticket: Ticket[Key], chunks: list[int], candidates: list[ReplicaLoad]
    ) -> ReplicaLoad:
        is_bulk = ticket.priority >= self.config.bulk_priority

        def cost(replica: ReplicaLoad) -> float:
            sequences, queued_tokens = replica.work_before(ticket.priority)
            return (
                queued_tokens
                + _UNCACHED_WEIGHT * (len(ticket.token_ids) - replica.count_cached(chunks))
                + _SEQUENCE_WEIGHT * sequences
                + _NO_SLOT_WEIGHT * max(sequences + 1 - self.config.max_num_seqs, 0)
                + _LEAD_WEIGHT * replica.tokens_given[is_bulk]
            )

        return min(candidates, key=cost)

    def _age(self, level: int, now: float) -> int:
        """Apply `priority_aging_seconds` to a priority, going by its longest wait."""
        if not (period := self.config.priority_aging_seconds):
            return level
        queues = (queue for users in self._waiting[level].values() for queue in users.values())
        waited = now - min(next(iter(queue)).arrived_at for queue in queues)
        return aged(level, waited, period, most_urgent=min(level, self.config.bulk_priority - 1))

    def _take_next(self, level: int) -> Ticket[Key]:
        tenants = self._waiting[level]
        name = min(tenants, key=lambda name: self._placed[level, name])
        users = tenants[name] = tenants.pop(name)
        user = min(users, key=lambda user: self._placed[level, Tenant(name, user)])
        queue = users[user] = users.pop(user)
        self.remove(ticket := next(iter(queue)))
        return ticket

    def _count(self, ticket: Ticket[Key], sign: int) -> None:
        """Add a placed request to the counts, or with a `sign` of -1 take it off."""
        replica = ticket.replica
        assert replica
        replica.sequences[ticket.priority] += sign * ticket.sequences
        replica.queued_tokens[ticket.priority] += sign * ticket.queued_tokens
        if not replica.sequences[ticket.priority]:
            del replica.sequences[ticket.priority], replica.queued_tokens[ticket.priority]
        for who in (ticket.tenant.name, ticket.tenant):
            self._placed[ticket.priority, who] += sign * ticket.sequences
            if not self._placed[ticket.priority, who]:
                del self._placed[ticket.priority, who]
