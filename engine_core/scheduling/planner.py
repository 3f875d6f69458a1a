"""Fills one step, in a single pass over the requests. docs/scheduling.md states the rules."""

from dataclasses import dataclass
from itertools import islice

from camshaft.engine_core.cache.adapters import AdapterPool
from camshaft.engine_core.cache.holdings import Holdings
from camshaft.engine_core.cache.prefixes import Prefix
from camshaft.engine_core.request import Lease, Request
from camshaft.engine_core.scheduling.disk.reads import DiskReads
from camshaft.engine_core.scheduling.plan import Plan
from camshaft.engine_core.scheduling.policies.displacement import choose_victims
from camshaft.engine_core.scheduling.policies.draft_lengths import DraftLengths
from camshaft.engine_core.scheduling.policies.pacing import Pacer
from camshaft.engine_core.scheduling.policies.prefill_order import shortest_first, take_turn
from camshaft.engine_core.scheduling.policies.shared_prefixes import PrefixWriters
from camshaft.engine_core.scheduling.waiting import WaitingQueue
from camshaft.protocol.messages import Drafting


@dataclass
class Planner:
    holdings: Holdings
    adapters: AdapterPool
    waiting: WaitingQueue
    reads: DiskReads
    pacer: Pacer
    draft_lengths: DraftLengths
    drafting: Drafting
    favours_short_prompts: bool

    def fill(self, plan: Plan) -> None:
        """Serve one priority at a time: its decodes, waiting requests, prompts, and then drafts."""
        while plan.has_room() and (priority := self._next_priority(plan)) is not None:
            more_urgent = len(plan.tokens)
            self._set_pace(plan, priority)
            self._advance_decodes(plan, priority)
            self._admit_waiting(plan, priority)
            self._advance_prefills(plan, priority)
            if self.drafting.max_drafts and not plan.has_riders:
                self._grant_drafts(plan, list(islice(plan.tokens, more_urgent, None)))
            if plan.tower:  # its time isn't predicted, so no rider is known to fit beside it
                return

    def requeue(self, victim: Lease) -> None:
        """Put a request that is about to be paused or evicted back in the waiting queue."""
        request = victim.request
        if request.lease is victim:  # a paused one is there already
            if request.stats and victim.has_started:
                request.stats.preemptions += 1
            self.waiting.add(request, was_preempted=True)

    def _next_priority(self, plan: Plan) -> int | None:
        heads = [lease.request for lease in plan.order[plan.cursor : plan.cursor + 1]]
        if plan.admitting and (first := self.waiting.first()):
            heads.append(first)
        return min((request.priority for request in heads), default=None)

    def _set_pace(self, plan: Plan, priority: int) -> None:
        if not plan.tokens:
            plan.priority = priority
            plan.pace = self.pacer.for_leaders(priority, plan.now)
        elif not plan.has_riders and self.pacer.protects(plan.priority):
            are_new = not any(lease.has_started for lease in plan.tokens)
            plan.pace = self.pacer.for_riders(plan.work(), are_new)
            plan.has_riders = True

    def _advance_decodes(self, plan: Plan, priority: int) -> None:
        while True:
            plan.grant_plain_decodes(priority)
            lease = plan.at_cursor(priority)
            if lease is None or lease.is_prefilling:
                return
            plan.cursor += 1
            self._grant(plan, lease)

    def _advance_prefills(self, plan: Plan, priority: int) -> None:
        level = slice(plan.cursor, plan.end_of(priority))
        if level.start == level.stop or not plan.has_room():
            plan.cursor = level.stop
            return
        if plan.has_riders or not self.pacer.protects_streams(plan.tokens, plan.order[level]):
            self._share_among_prompts(plan, priority, level)
            return
        plan.pace = self.pacer.beside_streams(plan.work(), plan.pace)
        if plan.has_room():  # a rest must not use up a tenant's turn
            self._share_among_prompts(plan, priority, level)
            self.pacer.schedule_rests(plan.pace)

    def _share_among_prompts(self, plan: Plan, priority: int, level: slice) -> None:
        plan.order[level] = in_turn = take_turn(plan.order[level])
        writers = PrefixWriters(self.holdings, plan.order[: level.stop], plan.tokens)
        if plan.chunk_limit is None:  # first, or short inputs could keep a long one out for ever
            self._prefill(plan, in_turn[0], writers)
        if self.favours_short_prompts and (shortest := shortest_first(in_turn)):
            half = plan.room_for_prompts(shortest[0].planned) // 2
            for lease in shortest:
                if half > 0 and lease.request.lease is lease:  # it may just have been evicted
                    half -= self._prefill(plan, lease, writers, half) + plan.budget.extra_rows
            if plan.pace and plan.pace.min_tokens:  # the first in turn must get its tokens too
                plan.pace.spent = False
        while (prefill := plan.at_cursor(priority)) is not None:
            plan.cursor += 1
            self._prefill(plan, prefill, writers)

    def _prefill(
        self, plan: Plan, lease: Lease, writers: PrefixWriters, limit: int | None = None
    ) -> int:
        """Give a prompt its turn, or pass it to a prompt that is computing the same prefix."""
        if lease.has_started or lease in plan.tokens:
            return self._grant(plan, lease, limit)
        if not plan.has_room():
            return 0
        self.holdings.take_cached_blocks(lease)
        if writer := writers.find(lease):
            can_use_it = writer.is_prefilling and writer.request.priority == lease.request.priority
            return self._grant(plan, writer, limit or lease.wanted_tokens()) if can_use_it else 0
        if tokens := self._grant(plan, lease, limit):
            writers.add(lease)
        return tokens

    def _grant(self, plan: Plan, lease: Lease, limit: int | None = None) -> int:
        """Give a lease as many tokens as it can have, with their blocks. Returns how many."""
        if lease.request.pictures and lease.waits_for_tower():
            return self._grant_tower(plan, lease, limit)
        tokens = plan.offer(lease, limit)
        end = lease.planned + plan.tokens.get(lease, 0) + tokens
        if tokens <= 0 or not self._grow_or_evict(plan, lease, end):
            return 0
        plan.grant(lease, tokens)
        return tokens

    def _grant_tower(self, plan: Plan, lease: Lease, limit: int | None) -> int:
        """Spend a prompt's turn on encoding a picture. Returns the tokens that this counts as.

        If an equal's picture is half done, that comes first. The tower keeps the KV of only one, so
        two that took turns could both get nowhere.
        """
        if not (tokens := plan.offer_tower(limit)):
            return 0
        priority = lease.request.priority
        begun = (
            each
            for each in plan.order
            if each.pixels_sent and each.request.priority == priority and each.waits_for_tower()
        )
        plan.grant_tower(next(begun, lease), tokens, self.pacer.seconds_for_tower(tokens))
        return tokens

    def _grow_or_evict(self, plan: Plan, lease: Lease, end: int) -> bool:
        """Allocate blocks up to token `end`, evicting the least urgent request until they fit.

        Returns False if `lease` itself had to be evicted.
        """
        if end <= lease.capacity:
            return True
        missing = self.holdings.missing_blocks(lease, end)
        whole_length = self.holdings.peak_blocks(max(end, len(lease.request.tokens)))
        while missing > self.holdings.pool.free_for(lease.request.priority, whole_length):
            victim = max(self.holdings.leases(), key=lambda other: other.request.sort_key)
            self._preempt(plan, victim, lease.request, keep_blocks=False)
            if victim is lease:
                return False
        self.holdings.grow(lease, end)
        return True

    def _admit_waiting(self, plan: Plan, priority: int) -> None:
        """Admit waiting requests of this priority. Each gets a slot and a promise of blocks.

        Admission takes no tokens, so it doesn't wait for the prompts ahead to be computed, and a
        short prompt can pass them.
        """
        holdings = self.holdings
        promised = None
        while plan.admitting and (request := self.waiting.first()) and request.priority == priority:
            # Nobody overtakes the first in line, or a long prompt would never get in.
            has_slot = holdings.free_slots or plan.end_of(priority) < len(plan.order)
            if request in plan.preempted or not has_slot or not plan.has_room():
                plan.admitting = False
                return
            if not self._secure_adapter(plan, request):
                plan.admitting = False
                return
            promised = holdings.promised_blocks(priority) if promised is None else promised
            prefix = self.reads.find_prefix(request, plan.now)
            plan.admitting = self._make_room(plan, request, prefix, promised)
            if plan.admitting:
                self.waiting.remove(request)
                request.charge_prompt(prefix.tokens)
                lease = holdings.start(request, prefix)
                self.reads.begin(lease, prefix)
                lease.waits_for_adapter = lease.adapter_digest in self.adapters.loading
                plan.order.insert(plan.end_of(priority), lease)
                promised += holdings.blocks_to_come(request, lease.blocks, lease.confirmed)

    def _secure_adapter(self, plan: Plan, request: Request) -> bool:
        """Have the request's adapter loaded, if need be in place of less urgent requests' ones."""
        if not request.adapter or self.adapters.touch(request.adapter):
            return True
        less_urgent = plan.order[plan.end_of(request.priority) :]
        displaceable = [each for each in less_urgent if request.may_displace(each.request)]
        victims = self.adapters.load(request.adapter, plan.order, displaceable)
        for victim in victims or ():
            self._displace(plan, victim, request)
        return victims is not None

    def _make_room(self, plan: Plan, request: Request, prefix: Prefix, promised: int) -> bool:
        """Free a slot and blocks for `request`, by preempting less urgent requests if need be.

        If that could not free enough, nobody is preempted and the result is False.
        """
        holdings = self.holdings
        pool = holdings.pool
        priority = request.priority
        displaceable = []
        for lease in plan.order[plan.end_of(priority) :]:
            if request.may_displace(lease.request):
                displaceable.append(lease)
            else:  # taking what was promised to it would evict it later
                promised += holdings.blocks_to_come(lease.request, lease.blocks, lease.confirmed)
        if not holdings.free_slots and not displaceable:
            return False
        # The whole prompt must fit, or it would be evicted half done. It takes blocks as it goes.
        total = holdings.peak_blocks(len(request.tokens))
        blocks = prefix.blocks
        needed = holdings.blocks_to_come(request, blocks, prefix.tokens)
        needed += pool.count_free(blocks) + len(prefix.on_host) + len(prefix.on_disk)
        missing = min(needed, needed + promised - pool.free_for(priority, total))
        if missing > 0:
            # Paused requests are behind this one in the queue. If they couldn't be evicted, it
            # would wait for their blocks while they waited for their turn.
            paused = [lease for other, lease in holdings.paused.items() if other is not request]
            victims = choose_victims(displaceable + paused, missing, pool, blocks)
            if victims is None:
                return False
            for victim in victims:
                self._preempt(plan, victim, request, keep_blocks=False)
        if not holdings.free_slots:
            victim = max(displaceable, key=lambda other: other.request.sort_key)
            self._displace(plan, victim, request)
        return True

    def _displace(self, plan: Plan, victim: Lease, asker: Request) -> None:
        """Preempt a lease whose blocks aren't needed. It keeps them if it can."""
        can_pause = self.holdings.can_pause() and not victim.waits_for_disk
        self._preempt(plan, victim, asker, keep_blocks=can_pause)

    def _preempt(self, plan: Plan, victim: Lease, asker: Request, keep_blocks: bool) -> None:
        """Make room for `asker`. The victim keeps its tokens and its place in the waiting queue."""
        request = victim.request
        if request.lease is victim:
            plan.withdraw(victim)
        self.requeue(victim)
        if keep_blocks:
            self.holdings.pause(victim)
        else:
            asker.note_eviction_of(request)
            self.holdings.pool.keep_if_reclaimed(victim.blocks)
            self.holdings.release(request)

    def _grant_drafts(self, plan: Plan, leases: list[Lease]) -> None:
        """Grant drafts from the budget that real tokens have left, using only spare blocks."""
        ends = {}
        limits = {}
        most = self.drafting.max_drafts
        for lease in leases:
            offered = lease.offered_drafts if self.drafting.makes_offers else most
            end = ends[lease] = lease.planned + plan.tokens[lease]
            if offered and end >= len(lease.request.tokens):  # not in mid-prompt
                limits[lease] = min(most, offered, lease.request.max_length - 1 - end)
        if not limits:
            return
        chosen = self.draft_lengths.choose(limits, plan.work(), plan.budget.room_for_more())
        free = self.holdings.pool.free_for(leases[0].request.priority)
        spare = max(free - self.holdings.promised_blocks(), 0)
        for lease, wanted in chosen.items():
            held = len(lease.blocks)
            spare_logical = spare // self.holdings.groups.count
            room = lease.capacity + spare_logical * self.holdings.block_size
            if drafts := min(wanted, room - ends[lease]):
                self.holdings.grow(lease, ends[lease] + drafts)
                spare -= len(lease.blocks) - held
                plan.grant_drafts(lease, drafts)
