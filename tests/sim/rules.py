"""The scheduling rules, checked from outside against one planned step."""

from collections import Counter


class StepCheck:
    """Make one before `plan`, and call `check` after it. `seen` counts the rare branches."""

    def __init__(self, rig, seen):
        self.rig, self.scheduler, self.seen = rig, rig.scheduler, seen
        running = self.scheduler.running.values()
        self.wanted = {lease: lease.wanted_tokens() for lease in running}
        self.decoding = {
            lease for lease in running if len(lease.request.tokens) - lease.planned <= 1
        }
        self.blocks_held = {lease: len(lease.blocks) for lease in running}
        self.planned = {lease: lease.planned for lease in running}
        self.waiting = sorted(self.scheduler.waiting, key=lambda request: request.rank)
        self.free_blocks = self.scheduler.pool.num_free

    def check(self, plan):
        self.granted = plan.tokens if plan else {}
        self.drafts = plan.drafts if plan else {}
        self.survivors = [lease for lease in self.wanted if lease.request.lease is lease]
        self.victims = [lease for lease in self.wanted if lease.request.lease is not lease]
        self.admitted = [lease for lease in self.granted if lease not in self.wanted]
        self.chunk = self.rig.config.long_prefill_token_threshold or self.rig.config.token_budget
        self.check_budgets(plan)
        self.check_queue_order()
        self.check_pass_order()
        self.check_victims()
        self.check_drafts()
        self.check_blocks()

    def pass_key(self, lease):
        return lease.request.priority, lease not in self.decoding, lease.request.arrival

    def check_budgets(self, plan):
        config, extra = self.rig.config, self.scheduler.drafting.extra_rows
        tokens = sum(self.granted.values()) + sum(self.drafts.values())
        tokens_left = config.token_budget - tokens
        rows_left = config.max_num_batched_tokens - tokens - extra * len(self.granted)
        assert tokens_left >= 0 and rows_left >= 0
        self.room = min(tokens_left, rows_left - extra)
        if plan:
            assert (plan.budget.tokens, plan.budget.rows) == (tokens_left, rows_left)
            assert len(set(plan.step.slots)) == len(plan.step.slots)
        assert all(0 < tokens <= self.chunk for tokens in self.granted.values())
        assert len(self.scheduler.running) <= config.max_num_seqs
        self.seen["rows ran out before tokens"] += self.room <= 0 < tokens_left

    def check_queue_order(self):
        admitted = [lease.request for lease in self.admitted]
        assert admitted == self.waiting[: len(admitted)]
        for lease in self.admitted:
            self.seen["cache hit"] += lease.confirmed > 0
            self.seen["resumed after eviction"] += lease.request.stats.preemptions > 0

    def check_pass_order(self):
        served = [lease for lease in self.granted if lease in self.wanted]
        assert served == sorted(served, key=self.pass_key)
        priorities = [lease.request.priority for lease in self.granted]
        assert priorities == sorted(priorities)
        for lease in self.survivors:
            if self.wanted[lease] and lease not in self.granted:  # only for want of budget
                assert self.room <= 0
                assert all(self.pass_key(other) < self.pass_key(lease) for other in served)

    def check_victims(self):
        if not self.victims:
            return
        for victim in self.victims:
            assert victim not in self.granted
            assert all(lease.request.rank < victim.request.rank for lease in self.survivors)
            self.seen["eviction"] += 1
            self.seen["eviction with a step in flight"] += self.planned[victim] > victim.confirmed
            self.seen["victim before the cursor"] += any(
                self.pass_key(victim) < self.pass_key(lease)
                and len(lease.blocks) > self.blocks_held[lease]
                for lease in self.survivors
            )

    def check_drafts(self):
        for drafting in self.drafts:
            self.seen["drafts"] += 1
            assert drafting.planned < drafting.request.max_length
            for lease in self.survivors:
                if lease.request.priority <= drafting.request.priority and self.wanted[lease]:
                    full = self.granted.get(lease) == min(self.wanted[lease], self.chunk)
                    assert full or self.victims or self.scheduler.drafting.extra_rows

    def check_blocks(self):
        pool, leases = self.scheduler.pool, self.scheduler.running.values()
        holders = Counter(block for lease in leases for block in lease.blocks)
        assert pool.num_free == pool.num_blocks - len(holders)
        for lease in leases:
            assert lease.confirmed <= lease.planned <= len(lease.blocks) * pool.block_size
            unwritten = lease.blocks[lease.confirmed // pool.block_size :]
            assert all(holders[block] == 1 for block in unwritten)
        self.seen["shared block"] += any(count > 1 for count in holders.values())
