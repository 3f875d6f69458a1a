"""Keeps track of requests from arrival to finish. It does no I/O and reads no clock.

`plan` returns a `Plan`, which holds the next step, and `commit` takes a step's result. Several
steps may be in flight, and must be committed in order. Workers run them in that order too, so a
freed block can be reused at once.
"""

from collections import deque
from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256
from itertools import count
from operator import add

from camshaft.config import EngineConfig
from camshaft.engine_core.cache.adapters import AdapterPool
from camshaft.engine_core.cache.holdings import Holdings
from camshaft.engine_core.request import Request
from camshaft.engine_core.scheduling.disk.tier import DiskTier
from camshaft.engine_core.scheduling.plan import Budget, Plan
from camshaft.engine_core.scheduling.planner import Planner
from camshaft.engine_core.scheduling.policies.alarms import Aging, Alarms
from camshaft.engine_core.scheduling.policies.draft_lengths import DraftLengths
from camshaft.engine_core.scheduling.policies.pacing import Pacer
from camshaft.engine_core.scheduling.policies.step_cost import StepCost, Work
from camshaft.engine_core.scheduling.waiting import FcfsQueue, PriorityQueue
from camshaft.engine_core.shares import Share
from camshaft.protocol.messages import (
    NO_LOGPROBS,
    AddRequest,
    Ending,
    Output,
    Pause,
    Ready,
    Sampling,
    Tenant,
)
from camshaft.protocol.steps import NOT_FINITE, AdapterLoaded, StepResult
from camshaft.protocol.transfers import Transfer

# Nearly all requests stop at the same tokens, and one shared set stays in the CPU's cache.
_shared_set: Callable[[tuple[int, ...]], frozenset[int]] = lru_cache(16)(frozenset)


class Scheduler:
    def __init__(self, config: EngineConfig, ready: Ready) -> None:
        self.config = config
        self.ready = ready
        self._by_priority = config.scheduling_policy == "priority"
        self.requests: dict[int, Request] = {}
        self._shares = Share("all", None)
        self.waiting = PriorityQueue(self._shares) if self._by_priority else FcfsQueue()
        self.holdings = Holdings(config, ready)
        self.pool = self.holdings.pool
        self._states = self.holdings.states if ready.groups.num_states else None
        self.in_flight: deque[Plan] = deque()
        self.cost = StepCost(ready.expert_share, ready.graphs)
        self._draft_lengths = DraftLengths(self.cost)
        self._pacer = Pacer(self.cost, config, ready.is_interruptible)
        self.disk = DiskTier(config, ready.disk, self.holdings, self.waiting, self.cost)
        self._writes_to_disk = bool(ready.disk.block_bytes)
        self.adapters = AdapterPool(ready.spare_bytes)
        self.planner = Planner(
            self.holdings,
            self.adapters,
            self.waiting,
            self.disk.reads,
            self._pacer,
            self._draft_lengths,
            ready.drafting,
            favours_short_prompts=self._by_priority,
        )
        self._deadlines = Alarms(self.requests)
        period = config.priority_aging_seconds
        self._aging = Aging(self.requests, period) if period and self._by_priority else None
        self._arrivals = count()
        self._step_ids = count(1)
        self._interrupting = False
        self.pause: Pause | None = None  # set while another model has the device
        # A request that could never fit would block the queue for ever.
        assert self.holdings.peak_blocks(ready.max_model_len) <= ready.num_blocks
        assert ready.groups.keeps_tokens or ready.max_model_len <= config.token_budget

    def add(self, message: AddRequest, now: float) -> list[Output]:
        """Queue a request. If the queue is full, fail one (maybe this) and return its output."""
        task = message.task
        prompt_length = len(message.token_ids)
        # With one priority and one tenant for all, the order is that of arrival, as FCFS needs.
        priority, tenant = (
            (message.priority, message.tenant) if self._by_priority else (0, Tenant())
        )
        request = self.requests[message.id] = Request(
            id=message.id,
            tokens=message.token_ids + message.generated,
            prompt_length=prompt_length,
            task=task,
            max_length=prompt_length,
            stop_tokens=frozenset(),
            scored=prompt_length,
            given_priority=message.priority,
            priority=priority,
            first_priority=priority,
            tenant=tenant,
            grammar_cost=message.grammar_cost,
            share=self._shares.join(priority, tenant),
            arrival=next(self._arrivals),
            arrival_time=now,
            last_served=now,
            block_size=self.config.block_size,
            is_streamed=message.is_streamed,
            cache_salt=message.cache_salt,
            pictures=message.pictures,
        )
        if adapter := message.adapter:
            request.adapter = adapter
            request.adapter_share = adapter.size / self.ready.weight_bytes
            request.cache_salt = sha256(message.cache_salt + adapter.digest).digest()
            self.adapters.set_room(message.adapter_room)
        if isinstance(task, Sampling):
            request.max_length = min(prompt_length + task.max_tokens, self.ready.max_model_len)
            request.stop_tokens = _shared_set(tuple(task.stop_token_ids))
            if task.prompt_logprobs != NO_LOGPROBS:
                request.scored = message.scored
        self.waiting.add(request)
        if message.queue_timeout is not None:
            self._deadlines.set(request, now + message.queue_timeout)
        if self._aging:
            self._aging.watch(request)
        if message.has_started or len(self.waiting) <= self.config.max_waiting_requests:
            return []
        shed = self.waiting.shedding.choose(request)
        return [self._fail(shed, "queue_full" if shed is request else "shed")]

    def on_adapter_loaded(self, answer: AdapterLoaded) -> tuple[list[Output], int | None]:
        """Let its requests run, or fail them. Returns their outputs, and any step to interrupt."""
        if answer.digest not in self.adapters.loading:
            return [], None
        self.adapters.loading.remove(answer.digest)
        if answer.has_failed:
            self.adapters.drop(answer.digest)
            users = [
                r for r in self.requests.values() if r.adapter and r.adapter.digest == answer.digest
            ]
            return [self._fail(request, "adapter_failed") for request in users], None
        priorities = []
        for lease in self.holdings.running.values():
            if lease.adapter_digest == answer.digest:
                lease.waits_for_adapter = False
                priorities.append(lease.request.priority)
        return [], self.interrupt_for(min(priorities)) if priorities else None

    def ids_in_flight(self) -> list[int]:
        return list({lease.request.id: None for plan in self.in_flight for lease in plan.leases()})

    def abort(self, request_id: int) -> None:
        if request := self.requests.get(request_id):
            self._remove(request)

    def set_priority(self, request_id: int, priority: int) -> None:
        if request := self.requests.get(request_id):
            request.given_priority = priority
            self._change_priority(request, priority if self._by_priority else 0)

    def expire(self, now: float) -> list[Output]:
        """Fail requests past their `queue_timeout`. Call `plan` first: it may admit them."""
        late = [request for request in self._deadlines.due(now) if not request.has_begun]
        return [self._fail(request, "queue_timeout") for request in late]

    def interrupt(self) -> int | None:
        """Decide whether to drop the steps in flight. If so, returns the id of the last one.

        They are dropped for work that is more urgent than everything in them: another model's, or a
        request that waits or has just been read from the disk. A worker may finish a step before it
        sees the signal, so nothing is planned until all have returned.
        """
        if self.pause and (priority := self.pause.interrupted_by) is not None:
            return self.interrupt_for(priority)
        for request in self.disk.reads.unblocked:
            if request.lease and (step_id := self.interrupt_for(request.priority)):
                return step_id
        first = self.waiting.first()
        # If it was already first in line when the last step was planned, it didn't get in. Planning
        # that step again would most likely only waste it.
        if not first or not self.in_flight or self.in_flight[-1].passed_over == first.sort_key:
            return None
        return self.interrupt_for(first.priority)

    def interrupt_for(self, priority: int) -> int | None:
        """Like `interrupt`, for any work of this priority, such as compiling a grammar."""
        if self._interrupting or not self.in_flight or not self.ready.is_interruptible:
            return None
        most_urgent = min(plan.priority for plan in self.in_flight)
        if not self._by_priority or priority >= min(most_urgent, self.config.bulk_priority):
            return None
        self._interrupting = True
        return self.in_flight[-1].step.id

    def plan(self, now: float) -> Plan | None:
        """Plan the next step and count it as in flight. Returns None if nothing can run now."""
        if self._interrupting or self.pause:
            return None
        if self._aging and self.requests:
            most_urgent = min(self._shares.members, key=int)
            for request, priority in self._aging.promotions(now, int(most_urgent)):
                self._change_priority(request, priority)
        self.holdings.advance_clock(now)
        config = self.config
        running = list(self.holdings.running.values())
        budget = Budget(
            config.token_budget, config.max_num_batched_tokens, self.ready.drafting.extra_rows
        )
        chunk_limit = config.long_prefill_token_threshold or budget.tokens
        plan = Plan(running, budget, chunk_limit if self.ready.groups.keeps_tokens else None, now)
        self.planner.fill(plan)
        if not plan.tokens and not plan.tower:
            return None
        if first := self.waiting.first():
            plan.passed_over = first.sort_key
        plan.seal(next(self._step_ids))
        # Decodes keep their graph: while one runs, the host is free to prepare the next step.
        if self.ready.graphs.most_rows and max(plan.step.num_tokens, default=0) > 1:
            plan.step.is_eager = self.cost.hides_launches(Work.of(plan.computed, plan.rows))
        if self._states:
            self._states.assign(plan.step, plan.tokens, plan.rows)
        plan.step.copies = self.pool.host.take_copies()
        self.disk.note_step(plan.step)
        self.in_flight.append(plan)
        return plan

    def resume(self, now: float) -> None:
        if self.pause and self.pause.interrupted_by is not None:
            self._pacer.note_work(self.pause.interrupted_by, now)  # it may come back
        self.pause = None

    @property
    def wake_at(self) -> float | None:
        """When there is something to do although no step returns."""
        times = self.disk.wake_at, self._deadlines.next_due if self.pause else None
        return min((each for each in times if each is not None), default=None)

    def resize_cache(self, size: int, now: float) -> Plan | None:
        """Fit the KV cache into `size` bytes, if need be by evicting the least urgent requests.

        Workers give memory back in a step of its own, which this returns. So that is in order with
        the steps and the disk's transfers that use the same blocks.
        """
        holdings = self.holdings
        blocks = min(size // self.ready.block_bytes, self.ready.num_blocks)
        blocks = max(blocks, holdings.peak_blocks(self.ready.max_model_len))
        victims = sorted(holdings.leases(), key=lambda lease: lease.request.sort_key)
        while self.pool.num_blocks - self.pool.num_free > blocks:
            victim = victims.pop()
            self.planner.requeue(victim)
            holdings.release(victim.request)
        if not (retired := self.pool.resize(blocks)):
            return None
        plan = Plan([], Budget(0, 0, 0), None, now)
        plan.priority = self.config.bulk_priority
        plan.seal(next(self._step_ids))
        plan.step.retired_blocks = retired
        self.disk.note_step(plan.step)
        self.in_flight.append(plan)
        return plan

    def plan_transfer(self, now: float) -> Transfer | None:
        """Plan the next read or write of the disk. Its answers go to `disk.commit`."""
        other_model = self.pause.interrupted_by if self.pause else None
        return self.disk.plan(now, len(self.in_flight), other_model)

    def commit(self, result: StepResult) -> list[Output]:
        """Apply the result of the oldest step in flight, and return the requests' outputs."""
        plan = self.in_flight.popleft()
        assert result.id == plan.step.id
        if not self.in_flight:
            self._interrupting = False
        if plan.step.retired_blocks:
            return []
        self._pacer.observe(plan.priority, result)
        if result.interrupted:
            plan.undo()
            for lease in plan.tokens:
                if self._states and lease.request.lease is lease:
                    self._states.drop_in_flight(lease)  # all later steps are dropped too
            return []
        if plan.tower:
            lease, picture, _ = plan.tower
            lease.request.last_served = max(lease.request.last_served, plan.now)
            if result.has_encoded_picture and lease.encoded_picture is not picture:
                lease.encoded_picture = picture
                lease.pixels_sent = 0
        if not plan.tokens:
            return []
        rows = list(map(add, plan.step.num_tokens, result.num_drafts))
        self.cost.observe(Work.of(plan.computed, rows, sum(result.num_drafts)), result.seconds)
        self._draft_lengths.observe(result)
        return self._take_tokens(plan, result)

    def _take_tokens(self, plan: Plan, result: StepResult) -> list[Output]:
        outputs = []
        step = plan.step
        block_size = self.config.block_size
        states = self._states
        served = plan.now + result.seconds
        requests = zip(plan.tokens, step.num_tokens, step.num_drafts, result.token_ids, strict=True)
        for index, (lease, tokens, drafts, sampled) in enumerate(requests):
            request = lease.request
            if request.lease is not lease:
                continue
            if sampled and sampled[0] < 0:  # before indexing, so that its blocks are never shared
                cause: Ending = "not_finite" if sampled[0] == NOT_FINITE else "grammar_failed"
                outputs.append(self._fail(request, cause))
                continue
            if self._aging and served > request.last_served:
                request.last_served = served
            confirmed_before = lease.confirmed
            lease.confirmed += tokens
            lease.offered_drafts = result.offered_drafts.get(index, 0)
            if drafts:
                lease.confirmed += (accepted := len(sampled) - 1)
                lease.planned -= drafts - accepted
            if sampled:
                kept, ending = request.extend(sampled)
            else:  # a pooling request ends with its vector
                kept = sampled
                ending = "stop" if index in result.vectors else None
            request.share.charge(len(kept))
            if has_new_blocks := lease.confirmed // block_size > lease.logical_indexed:
                self.holdings.settle_full_blocks(lease)
            if states:
                states.commit(lease, confirmed_before)
            if has_new_blocks and self._writes_to_disk:
                self.disk.writes.offer(lease)
            if ending:
                self._remove(request)
            if not (sampled or ending or index in result.prompt_scores):
                continue
            output = Output(request.id, kept, None, None, ending)
            if drafts and (drafted := result.num_drafts[index]):
                request.acceptance.record(drafted, accepted)
                output.drafts = drafted
            if index in result.scores:
                output.scores = result.scores[index][: len(kept)]
            if index in result.prompt_scores:
                output.prompt_scores = result.prompt_scores[index]
                request.scored += len(output.prompt_scores)
            if index in result.vectors:
                output.vector = result.vectors[index]
            if request.stats_changed:
                output.stats = request.stats
                request.stats_changed = False
            outputs.append(output)
        return outputs

    def _change_priority(self, request: Request, priority: int) -> None:
        if priority == request.priority:
            return
        if not request.lease:
            self.waiting.remove(request)
        request.share.leave()
        request.priority = priority
        request.share = self._shares.join(priority, request.tenant)
        if request.lease:
            request.lease.update_pass_key()
        else:
            self.waiting.add(request)

    def _fail(self, request: Request, ending: Ending) -> Output:
        self._remove(request)
        return Output(request.id, [], ending=ending)

    def _remove(self, request: Request) -> None:
        del self.requests[request.id]
        if not request.lease:
            self.waiting.remove(request)
        elif self._writes_to_disk:
            self.disk.writes.offer(request.lease, has_ended=True)
        self.holdings.release(request)
        request.share.leave()
