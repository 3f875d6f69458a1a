"""The scheduling rules, checked from outside against one planned step."""

from collections import Counter

from camshaft.engine_core.scheduling.policies.step_cost import Work


class StepCheck:
    """Make one before `plan`, and call `check` after it. `seen` counts the rare branches."""

    def __init__(self, rig, seen):
        self.rig, self.scheduler, self.seen = rig, rig.scheduler, seen
        self.holdings, self.pool = self.scheduler.holdings, self.scheduler.pool
        running = self.holdings.running.values()
        self.wanted = {lease: lease.wanted_tokens() for lease in running}
        self.decoding = {
            lease for lease in running if len(lease.request.tokens) - lease.planned <= 1
        }
        self.blocks_held = {lease: len(lease.blocks) for lease in running}
        self.planned = {lease: lease.planned for lease in running}
        self.was_paused = dict(self.holdings.paused)
        self.waiting = list(self.scheduler.waiting)
        self.priorities = {
            request: request.priority for request in self.scheduler.requests.values()
        }

    def check(self, plan):
        self.plan = plan
        self.granted = plan.tokens if plan else {}
        self.drafts = plan.drafts if plan else {}
        self.waiting.sort(key=lambda request: request.rank)  # only now, because planning ages them
        self.survivors = [lease for lease in self.wanted if lease.request.lease is lease]
        self.victims = [lease for lease in self.wanted if lease.request.lease is not lease]
        self.admitted = [lease for lease in self.granted if lease not in self.wanted]
        self.chunk = self.rig.config.long_prefill_token_threshold or self.rig.config.token_budget
        self.paced = bool(plan and plan.pace and plan.pace.spent)
        self.check_budgets(plan)
        self.check_queue_order()
        self.check_pass_order()
        self.check_victims()
        self.check_nobody_waits_behind_the_less_urgent()
        self.check_pace()
        self.check_aging()
        self.check_drafts()
        self.check_blocks()

    def pass_key(self, lease):
        return lease.request.priority, lease not in self.decoding, lease.request.arrival

    def check_budgets(self, plan):
        config, extra = self.rig.config, self.rig.drafting.extra_rows
        tokens = sum(self.granted.values()) + sum(self.drafts.values())
        tokens_left = config.token_budget - tokens
        rows_left = config.max_num_batched_tokens - tokens - extra * len(self.granted)
        assert tokens_left >= 0 and rows_left >= 0
        self.room = min(tokens_left, rows_left - extra)
        if plan:
            assert (plan.budget.tokens, plan.budget.rows) == (tokens_left, rows_left)
            assert len(set(plan.step.slots)) == len(plan.step.slots)
        assert all(0 < tokens <= self.chunk for tokens in self.granted.values())
        assert len(self.holdings.running) <= config.max_num_seqs
        self.seen["rows ran out before tokens"] += self.room <= 0 < tokens_left

    def check_queue_order(self):
        admitted = [lease.request for lease in self.admitted]
        assert admitted == self.waiting[: len(admitted)]
        for lease in self.admitted:
            assert len(lease.request.tokens) <= self.pool.block_size * (
                len(lease.blocks) + self.pool.num_free + sum(map(self.blocks_taken, self.granted))
            )
            kept = self.was_paused.get(lease.request)
            self.seen["resumed after a pause"] += bool(kept and kept.blocks is lease.blocks)
            self.seen["cache hit"] += lease.confirmed > 0 and not kept
            self.seen["resumed after eviction"] += lease.request.stats.preemptions > 0

    def blocks_taken(self, lease):
        return len(lease.blocks) - self.blocks_held.get(lease, 0)

    def check_pass_order(self):
        served = [lease for lease in self.granted if lease in self.wanted]
        assert served == sorted(served, key=self.pass_key)
        priorities = [lease.request.priority for lease in self.granted]
        assert priorities == sorted(priorities)
        for lease in self.survivors:
            if self.wanted[lease] and lease not in self.granted:  # only for want of budget or time
                assert self.room <= 0 or self.paced
                assert all(self.pass_key(other) < self.pass_key(lease) for other in served)

    def check_victims(self):
        for victim in self.victims:
            request = victim.request
            assert victim not in self.granted
            displacers = [new for new in self.admitted if new.request.priority < request.priority]
            is_worst = all(lease.request.rank < request.rank for lease in self.survivors)
            if request in self.holdings.paused:
                assert displacers and is_worst
                self.seen["pause"] += 1
                continue
            assert is_worst or displacers
            self.seen["eviction"] += 1
            self.seen["a victim that was not the worst sufficed"] += not is_worst
            self.seen["eviction with a step in flight"] += self.planned[victim] > victim.confirmed
            self.seen["victim before the cursor"] += any(
                self.pass_key(victim) < self.pass_key(lease) and self.blocks_taken(lease)
                for lease in self.survivors
            )
        self.seen["paused, then evicted"] += any(
            not request.lease and request not in self.holdings.paused for request in self.was_paused
        )

    def check_nobody_waits_behind_the_less_urgent(self):
        """If less urgent work runs, the first in line wouldn't have fitted even without it."""
        first = next((r for r in self.waiting if not r.lease), None)
        if not first or not any(lease.request.priority > first.priority for lease in self.granted):
            return
        if any(victim.request.rank < first.rank for victim in self.victims):
            return  # one that was just evicted stands before it
        peers = [x for x in self.holdings.running.values() if x.request.priority <= first.priority]
        blocks = sum(max(len(x.blocks), self.pool.blocks_for(len(x.request.tokens))) for x in peers)
        fits = blocks + self.pool.blocks_for(len(first.tokens)) <= self.pool.num_blocks
        assert len(peers) == self.rig.config.max_num_seqs or not fits
        self.seen["displacing would not have sufficed"] += 1

    def check_pace(self):
        slowdown = self.rig.config.max_slowdown
        if not self.plan or not slowdown:
            return

        def seconds(leases):
            rows = [self.granted[lease] + self.drafts.get(lease, 0) for lease in leases]
            computed = [lease.planned - its for lease, its in zip(leases, rows, strict=True)]
            return self.scheduler.cost.predict(Work.of(computed, rows, sum(self.drafts.values())))

        most_urgent = min(lease.request.priority for lease in self.granted)
        leaders = [lease for lease in self.granted if lease.request.priority == most_urgent]
        if len(leaders) < len(self.granted):
            # Products are rounded a little differently when added up one request at a time.
            assert seconds(list(self.granted)) <= 1.01 * slowdown * seconds(leaders)
            self.seen["rode along"] += 1
        self.seen["held back by the pace"] += self.paced
        if not self.rig.config.priority_aging_seconds and len(self.rig.priorities_used) == 1:
            assert not self.paced

    def check_aging(self):
        period = self.rig.config.priority_aging_seconds
        for request, before in self.priorities.items():
            self.seen["aged"] += request.priority < before
            if not period:
                assert request.priority == before
            elif self.plan and self.rig.config.scheduling_policy == "priority":
                assert self.plan.now - request.last_served < period * 1.001

    def check_drafts(self):
        for drafting in self.drafts:
            assert drafting.planned < drafting.request.max_length
            for lease in self.survivors:
                if lease.request.priority <= drafting.request.priority and self.wanted[lease]:
                    full = self.granted.get(lease) == min(self.wanted[lease], self.chunk)
                    assert full or self.paced or self.victims or self.rig.drafting.extra_rows

    def check_blocks(self):
        pool, leases = self.pool, self.holdings.leases()
        holders = Counter(block for lease in leases for block in lease.blocks)
        assert pool.num_free == pool.num_blocks - len(holders)
        for lease in leases:
            assert lease.confirmed <= lease.planned <= len(lease.blocks) * pool.block_size
            unwritten = lease.blocks[lease.confirmed // pool.block_size :]
            assert all(holders[block] == 1 for block in unwritten)
        self.seen["shared block"] += any(count > 1 for count in holders.values())
