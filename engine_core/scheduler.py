"""Decides what runs in each step. It does no I/O and reads no clock.

`plan` returns a step and `commit` takes its result. Several steps may be in flight, and must be
committed in order. Workers run them in that order too, so a freed block can be reused at once.
docs/scheduling.md states the rules.
"""

from itertools import count, islice
from typing import NamedTuple

from camshaft.config import EngineConfig
from camshaft.engine_core.blocks import BlockPool
from camshaft.engine_core.budget import Budget
from camshaft.engine_core.plan import Plan
from camshaft.engine_core.request import Lease, Request
from camshaft.engine_core.waiting import FcfsQueue, PriorityQueue
from camshaft.messages import NO_LOGPROBS, AddRequest, Ending, Output, Ready, RequestStats
from camshaft.steps import NOT_FINITE, StepResult


class Drafting(NamedTuple):
    """All that the scheduler knows of a drafter."""

    max_drafts: int = 0
    extra_rows: int = 0


NO_DRAFTING = Drafting()


class Scheduler:
    def __init__(
        self, config: EngineConfig, ready: Ready, drafting: Drafting = NO_DRAFTING
    ) -> None:
        self.config, self.drafting = config, drafting
        self.max_model_len = ready.max_model_len
        self.pool = BlockPool(ready.num_blocks, config.block_size, config.enable_prefix_caching)
        self.waiting = PriorityQueue() if config.scheduling_policy == "priority" else FcfsQueue()
        self.running: dict[int, Lease] = {}  # by slot
        self.requests: dict[int, Request] = {}
        self._free_slots = list(range(config.max_num_seqs - 1, -1, -1))
        self._chunk_limit = config.long_prefill_token_threshold or config.token_budget
        self._arrivals, self._step_ids = count(), count(1)
        # Or a request could wait for ever, in front of everybody else.
        assert self.pool.blocks_for(self.max_model_len) <= ready.num_blocks

    def add(self, message: AddRequest, now: float) -> list[Output]:
        if len(self.waiting) >= self.config.max_waiting_requests:
            return [Output(message.id, [], ending="queue_full")]
        sampling, prompt_length = message.sampling, len(message.token_ids)
        request = self.requests[message.id] = Request(
            id=message.id,
            tokens=list(message.token_ids),
            prompt_length=prompt_length,
            max_length=min(prompt_length + message.max_tokens, self.max_model_len),
            sampling=sampling,
            stop_tokens=frozenset(sampling.stop_token_ids),
            scored=prompt_length if sampling.prompt_logprobs == NO_LOGPROBS else 1,
            # With one priority for all, rank is arrival order, which is all that FCFS needs.
            priority=message.priority if self.config.scheduling_policy == "priority" else 0,
            arrival=next(self._arrivals),
            arrival_time=now,
        )
        self.waiting.add(request)
        return []

    def abort(self, request_id: int) -> None:
        if request := self.requests.get(request_id):
            self._remove(request)

    def plan(self, now: float) -> Plan | None:
        """Serve one priority at a time: its running requests, its waiting ones, their drafts."""
        config = self.config
        budget = Budget(
            config.token_budget, config.max_num_batched_tokens, self.drafting.extra_rows
        )
        plan = Plan(list(self.running.values()), budget)
        while budget.room() > 0 and (priority := self._next_priority(plan)) is not None:
            more_urgent = len(plan.tokens)
            self._advance_running(plan, priority)
            self._admit_waiting(plan, priority, now)
            if self.drafting.max_drafts:
                self._grant_drafts(plan, list(islice(plan.tokens, more_urgent, None)))
        if not plan.tokens:
            return None
        plan.seal(next(self._step_ids))
        return plan

    def commit(self, plan: Plan, result: StepResult) -> list[Output]:
        outputs, step, block_size = [], plan.step, self.pool.block_size
        rows = zip(plan.tokens, step.num_tokens, step.num_drafts, result.token_ids, strict=True)
        for row, (lease, tokens, drafts, sampled) in enumerate(rows):
            request = lease.request
            if request.lease is not lease:
                continue
            if NOT_FINITE in sampled:  # before indexing, so that its blocks are never shared
                outputs.append(self._fail(request, "not_finite"))
                continue
            accepted = len(sampled) - 1 if sampled else 0
            lease.confirmed += tokens + accepted
            lease.planned -= drafts - accepted
            kept, ending = request.extend(sampled) if sampled else (sampled, None)
            if lease.confirmed // block_size > lease.blocks_indexed:
                self.pool.index_confirmed(lease)
            if ending:
                self._remove(request)
            if not sampled and row not in result.prompt_scores:
                continue
            output = Output(request.id, kept, None, None, ending)
            if row in result.scores:
                output.scores = result.scores[row][: len(kept)]
            if row in result.prompt_scores:
                output.prompt_scores = result.prompt_scores[row]
                request.scored += len(output.prompt_scores)
            if request.stats_changed:
                output.stats, request.stats_changed = request.stats, False
            outputs.append(output)
        return outputs

    def _next_priority(self, plan: Plan) -> int | None:
        heads = [lease.request for lease in plan.order[plan.cursor : plan.cursor + 1]]
        if plan.admitting and (first := self.waiting.first()):
            heads.append(first)
        return min((request.priority for request in heads), default=None)

    def _advance_running(self, plan: Plan, priority: int) -> None:
        order, block_size = plan.order, self.pool.block_size
        while plan.cursor < len(order) and order[plan.cursor].request.priority == priority:
            lease = order[plan.cursor]
            plan.cursor += 1
            tokens = min(lease.wanted_tokens(), self._chunk_limit, plan.budget.room())
            if tokens <= 0:
                continue
            fits = lease.planned + tokens <= len(lease.blocks) * block_size
            if fits or self._grow_or_evict(plan, lease, tokens):
                plan.grant(lease, tokens)

    def _grow_or_evict(self, plan: Plan, lease: Lease, tokens: int) -> bool:
        """Get blocks, evicting from the worst rank up. False if that was the asker itself."""
        missing = self.pool.blocks_for(lease.planned + tokens) - len(lease.blocks)
        while missing > self.pool.num_free:
            victim = max(self.running.values(), key=lambda other: other.request.rank)
            plan.withdraw(victim)
            self._evict(victim)
            if victim is lease:
                return False
        lease.blocks += self.pool.allocate(missing)
        return True

    def _admit_waiting(self, plan: Plan, priority: int, now: float) -> None:
        while plan.admitting and (first := self.waiting.first()) and first.priority == priority:
            # Nobody overtakes the first in line, or a long prompt would never get in.
            plan.admitting = first not in plan.evicted and self._admit(plan, first, now)

    def _admit(self, plan: Plan, request: Request, now: float) -> bool:
        if not self._free_slots or plan.budget.room() <= 0:
            return False
        pool, cached = self.pool, self.pool.find_prefix(request)
        # The whole prompt must fit, or it would be evicted half done. It takes blocks as it goes.
        needed = pool.blocks_for(len(request.tokens)) - len(cached) + pool.count_free(cached)
        if needed > self._spare_blocks():
            return False

        self.waiting.remove(request)
        pool.share(cached)
        computed, slot = len(cached) * pool.block_size, self._free_slots.pop()
        lease = Lease(request, slot, cached, computed, computed, blocks_indexed=len(cached))
        request.lease = self.running[slot] = lease
        if request.stats is None:
            request.stats = RequestStats(now - request.arrival_time, computed, preemptions=0)
        request.stats_changed = True

        tokens = min(lease.wanted_tokens(), self._chunk_limit, plan.budget.room())
        lease.blocks += pool.allocate(pool.blocks_for(computed + tokens) - len(lease.blocks))
        plan.grant(lease, tokens)
        return True

    def _spare_blocks(self) -> int:
        """Free blocks, less those that admitted prompts have yet to take."""
        size = self.pool.block_size
        return self.pool.num_free - sum(
            self.pool.blocks_for(len(lease.request.tokens)) - len(lease.blocks)
            for lease in self.running.values()
            if len(lease.request.tokens) > len(lease.blocks) * size
        )

    def _grant_drafts(self, plan: Plan, leases: list[Lease]) -> None:
        """Drafts get what real tokens have left, and only blocks that nobody is counting on."""
        pool, spare = self.pool, max(self._spare_blocks(), 0)
        for lease in leases:
            end = lease.planned + plan.tokens[lease]
            if end < len(lease.request.tokens):
                continue  # in mid-prompt
            drafts = min(
                self.drafting.max_drafts,
                plan.budget.room_for_drafts(),
                lease.request.max_length - 1 - end,
                (len(lease.blocks) + spare) * pool.block_size - end,
            )
            if drafts > 0:
                missing = max(pool.blocks_for(end + drafts) - len(lease.blocks), 0)
                lease.blocks += pool.allocate(missing)
                spare -= missing
                plan.grant_drafts(lease, drafts)

    def _evict(self, lease: Lease) -> None:
        """The request keeps its tokens and its rank, and resumes from what stays cached."""
        self._end_lease(lease)
        assert lease.request.stats
        lease.request.stats.preemptions += 1
        self.waiting.put_back(lease.request)

    def _fail(self, request: Request, ending: Ending) -> Output:
        self._remove(request)
        return Output(request.id, [], ending=ending)

    def _remove(self, request: Request) -> None:
        del self.requests[request.id]
        if request.lease:
            self._end_lease(request.lease)
        else:
            self.waiting.remove(request)

    def _end_lease(self, lease: Lease) -> None:
        lease.request.lease = None
        del self.running[lease.slot]
        self._free_slots.append(lease.slot)
        self.pool.release(lease.blocks)
