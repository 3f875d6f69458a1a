"""One pass over the requests, which fills one step. docs/scheduling.md states the rules."""

from itertools import islice

from camshaft.engine_core.cache.holdings import Holdings
from camshaft.engine_core.request import Lease, Request
from camshaft.engine_core.scheduling.plan import Plan
from camshaft.engine_core.scheduling.policies.displacement import choose_victims
from camshaft.engine_core.scheduling.policies.draft_lengths import DraftLengths
from camshaft.engine_core.scheduling.policies.pacing import Pacer
from camshaft.engine_core.scheduling.waiting import WaitingQueue
from camshaft.protocol.messages import RequestStats


class Planner:
    def __init__(
        self,
        holdings: Holdings,
        waiting: WaitingQueue,
        pacer: Pacer | None,
        draft_lengths: DraftLengths,
        max_drafts: int,
    ) -> None:
        self._holdings, self._pool, self.waiting = holdings, holdings.pool, waiting
        self._pacer, self._draft_lengths, self._max_drafts = pacer, draft_lengths, max_drafts

    def fill(self, plan: Plan) -> None:
        """Serve one priority at a time: its running requests, its waiting ones, their drafts."""
        while plan.has_room() and (priority := self._next_priority(plan)) is not None:
            more_urgent = len(plan.tokens)
            if not more_urgent:
                plan.priority = priority
                plan.pace = self._pacer.for_leaders(priority, plan.now) if self._pacer else None
            elif self._pacer and not plan.has_riders:
                plan.pace, plan.has_riders = self._pacer.for_riders(plan.work()), True
            self._advance_running(plan, priority)
            self._admit_waiting(plan, priority)
            if self._max_drafts and not plan.has_riders:
                self._grant_drafts(plan, list(islice(plan.tokens, more_urgent, None)))

    def _next_priority(self, plan: Plan) -> int | None:
        heads = [lease.request for lease in plan.order[plan.cursor : plan.cursor + 1]]
        if plan.admitting and (first := self.waiting.first()):
            heads.append(first)
        return min((request.priority for request in heads), default=None)

    def _advance_running(self, plan: Plan, priority: int) -> None:
        order, block_size = plan.order, self._pool.block_size
        while True:
            plan.grant_plain_decodes(priority, block_size)
            if plan.cursor >= len(order) or order[plan.cursor].request.priority != priority:
                return
            lease = order[plan.cursor]
            plan.cursor += 1
            tokens = plan.offer(lease.planned, lease.wanted_tokens())
            if tokens <= 0:
                continue
            fits = lease.planned + tokens <= len(lease.blocks) * block_size
            if fits or self._grow_or_evict(plan, lease, tokens):
                plan.grant(lease, tokens)

    def _grow_or_evict(self, plan: Plan, lease: Lease, tokens: int) -> bool:
        """Allocate blocks for `tokens` more, evicting the request of worst rank until they fit.

        Returns False if `lease` itself had to be evicted.
        """
        missing = self._pool.blocks_for(lease.planned + tokens) - len(lease.blocks)
        while missing > self._pool.num_free:
            victim = max(self._holdings.leases(), key=lambda other: other.request.rank)
            self._preempt(plan, victim, keep_blocks=False)
            if victim is lease:
                return False
        self._holdings.grow(lease, lease.planned + tokens)
        return True

    def _admit_waiting(self, plan: Plan, priority: int) -> None:
        while plan.admitting and (first := self.waiting.first()) and first.priority == priority:
            # Nobody overtakes the first in line, or a long prompt would never get in.
            plan.admitting = first not in plan.preempted and self._admit(plan, first)

    def _admit(self, plan: Plan, request: Request) -> bool:
        holdings = self._holdings
        if not plan.has_room() or not (holdings.free_slots or plan.unvisited()):
            return False
        blocks, computed = holdings.find_computed_prefix(request)
        tokens = plan.offer(computed, len(request.tokens) - computed)
        if tokens <= 0 or not self._make_room(plan, request, blocks):
            return False

        self.waiting.remove(request)
        lease = holdings.start(request, blocks, computed)
        holdings.grow(lease, computed + tokens)
        plan.grant(lease, tokens)
        if request.stats is None:
            request.stats = RequestStats(plan.now - request.arrival_time, computed, preemptions=0)
        request.stats_changed = True
        return True

    def _make_room(self, plan: Plan, request: Request, blocks: list[int]) -> bool:
        """Free a slot and blocks for `request`, by preempting less urgent requests if need be.

        If that could not free enough, nobody is preempted and the result is False.
        """
        holdings, pool = self._holdings, self._pool
        # The whole prompt must fit, or it would be evicted half done. It takes blocks as it goes.
        needed = pool.blocks_for(len(request.tokens)) - len(blocks) + pool.count_free(blocks)
        missing = min(needed, needed - holdings.spare_blocks(request.priority))
        if missing > 0:
            # Paused requests are behind this one in the queue. If they couldn't be evicted, it
            # would wait for their blocks while they waited for their turn.
            paused = [lease for other, lease in holdings.paused.items() if other is not request]
            victims = choose_victims(plan.unvisited() + paused, missing, pool, blocks)
            if victims is None:
                return False
            for victim in victims:
                self._preempt(plan, victim, keep_blocks=False)
        if not holdings.free_slots:
            victim = max(plan.unvisited(), key=lambda other: other.request.rank)
            self._preempt(plan, victim, keep_blocks=True)
        return True

    def _preempt(self, plan: Plan, victim: Lease, keep_blocks: bool) -> None:
        """The request keeps its tokens and its rank, and waits again."""
        request = victim.request
        if request.lease is victim:  # not paused already
            assert request.stats
            request.stats.preemptions += 1
            plan.withdraw(victim)
            self.waiting.put_back(request)
        if keep_blocks:
            self._holdings.pause(victim)
        else:
            self._pool.keep_if_reclaimed(victim.blocks)
            self._holdings.release(request)

    def _grant_drafts(self, plan: Plan, leases: list[Lease]) -> None:
        """Drafts get the budget that real tokens have left, and only blocks that are spare."""
        ends = {lease: lease.planned + plan.tokens[lease] for lease in leases}
        limits = {
            lease: min(self._max_drafts, lease.request.max_length - 1 - end)
            for lease, end in ends.items()
            if end >= len(lease.request.tokens)  # not in mid-prompt
        }
        if not limits:
            return
        chosen = self._draft_lengths.choose(limits, plan.work(), plan.budget.room_for_drafts())
        spare = max(self._holdings.spare_blocks(), 0)
        for lease, wanted in chosen.items():
            held = len(lease.blocks)
            if drafts := min(wanted, (held + spare) * self._pool.block_size - ends[lease]):
                self._holdings.grow(lease, ends[lease] + drafts)
                spare -= len(lease.blocks) - held
                plan.grant_drafts(lease, drafts)
