"""The scheduling rules, checked from outside against one planned step."""

from collections import Counter
from itertools import chain

from camshaft.engine_core.scheduling.policies.step_cost import Work
from camshaft.protocol.cache_groups import NO_BLOCK


def held(lease):
    return [block for block in lease.blocks if block != NO_BLOCK]


class StepCheck:
    """Make one before `plan`, and call `check` after it. `seen` counts the rare branches."""

    def __init__(self, rig, seen):
        self.rig, self.scheduler, self.seen = rig, rig.scheduler, seen
        self.holdings, self.pool = self.scheduler.holdings, self.scheduler.pool
        self.groups, self.block_size = self.holdings.groups, rig.config.block_size
        running = self.holdings.running.values()
        self.wanted = {lease: lease.wanted_tokens() for lease in running}
        self.decoding = {
            lease for lease in running if len(lease.request.tokens) - lease.planned <= 1
        }
        self.had_started = {lease for lease in running if lease.has_started}
        self.blocks_held = {lease: len(lease.blocks) for lease in running}
        self.planned = {lease: lease.planned for lease in running}
        self.was_paused = dict(self.holdings.paused)
        self.priorities = {
            request: request.priority for request in self.scheduler.requests.values()
        }
        self.num_endings = len(rig.endings)
        cached = self.pool.free_cached
        # A block whose time is up may count a little longer, behind one that was used later.
        self.counted_protected = [p for p, blocks in cached._protected.items() for _ in blocks]
        self.protected = {
            block: cached._claims[block][0]
            for blocks in cached._protected.values()
            for block in blocks
            if cached._claims[block][1] > rig.now
        }
        # The order of the queue changes with each admission, so it is checked as they happen.
        self.admitted, self.evicted_anybody = [], False
        self.holdings.start = self.start_and_check
        self.holdings.release = self.release_and_note

    def start_and_check(self, request, prefix):
        for other in self.scheduler.waiting:
            self.check_queue_order(request, other, prefix.tokens)
        self.admitted.append(lease := type(self.holdings).start(self.holdings, request, prefix))
        return lease

    def release_and_note(self, request):
        self.evicted_anybody = True
        type(self.holdings).release(self.holdings, request)

    def check(self, plan):
        del self.holdings.start, self.holdings.release
        self.plan = plan
        self.granted = plan.tokens if plan else {}
        self.drafts = plan.drafts if plan else {}
        self.survivors = [lease for lease in self.wanted if lease.request.lease is lease]
        gone = [lease for lease in self.wanted if lease.request.lease is not lease]
        self.victims = [lease for lease in gone if lease.request.id not in self.rig.endings]
        self.chunk = self.rig.config.long_prefill_token_threshold or self.rig.config.token_budget
        self.paced = bool(plan and plan.pace and plan.pace.spent)
        self.check_budgets(plan)
        self.check_admissions()
        self.check_pass_order()
        self.check_short_and_long_prompts()
        self.check_shared_prefixes()
        self.check_victims()
        self.check_nobody_waits_behind_the_less_urgent()
        self.check_pace()
        self.check_aging()
        self.check_drafts()
        self.check_blocks()
        self.check_states()
        self.check_protected_blocks()

    def pass_key(self, lease):
        """Prompts of one priority tie: their order is checked apart."""
        is_prompt = lease not in self.decoding
        return lease.request.priority, is_prompt, 0 if is_prompt else lease.request.arrival

    def computed_before(self, lease):
        return lease.planned - self.granted.get(lease, 0) - self.drafts.get(lease, 0)

    def find_writer(self, lease):
        """One that is at least as urgent, is under way, and has yet to confirm this one's next
        block.
        """
        size, request = self.block_size, lease.request
        tokens, end = request.tokens, self.computed_before(lease) + size
        if lease in self.had_started or not self.rig.config.enable_prefix_caching:
            return None
        if request in self.was_paused or end % size:
            return None
        for other in self.holdings.running.values():
            ends = [end]
            if self.groups.num_states:  # only a snapshot is worth waiting for
                shared = request.resume_points & other.request.resume_points
                ends = [logical * size for logical in shared if logical * size >= end]
            if (
                other is not lease
                and other.has_started
                and other.request.priority <= request.priority
                and (
                    other.confirmed < len(other.request.tokens) - 1
                    or (
                        other not in self.had_started and other.request.priority == request.priority
                    )
                )
                and any(
                    other.confirmed < each <= request.reusable_tokens
                    and other.request.tokens[:each] == tokens[:each]
                    for each in ends
                )
            ):
                return other
        return None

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

    def check_queue_order(self, admitted, other, cached_tokens):
        """`admitted` has just been charged for its prompt, if this is its first admission."""
        if other.priority != admitted.priority:
            assert other.priority > admitted.priority
            return
        ours, theirs = admitted.share, other.share
        if ours is theirs:
            assert other.arrival > admitted.arrival or self.rig.config.scheduling_policy == "fcfs"
            return
        if ours.parent is not theirs.parent:
            ours, theirs = ours.parent, theirs.parent
        assert ours.tokens - (len(admitted.tokens) - cached_tokens) <= theirs.tokens
        self.seen["a later tenant or user went first"] += other.arrival < admitted.arrival

    def check_admissions(self):
        for lease in self.admitted:
            if lease.request.lease is not lease:
                continue
            length = len(lease.request.tokens)
            to_peak = self.holdings.peak_blocks(length) - len(held(lease))
            free = self.pool.num_free + sum(map(self.blocks_taken, self.granted))
            assert min(to_peak, self.holdings.missing_blocks(lease, length)) <= free
            kept = self.was_paused.get(lease.request)
            self.seen["resumed after a pause"] += bool(kept and kept.blocks is lease.blocks)
            self.seen["cache hit"] += lease.confirmed > 0 and not kept
            self.seen["resumed after eviction"] += lease.request.has_output and not kept
            self.seen["admitted without tokens"] += lease not in self.granted

    def peak_blocks(self, lease):
        return self.holdings.peak_blocks(max(lease.capacity, len(lease.request.tokens)))

    def blocks_taken(self, lease):
        return len(lease.blocks) - self.blocks_held.get(lease, 0)

    def check_pass_order(self):
        assert list(self.granted) == sorted(self.granted, key=self.pass_key)
        for lease in self.holdings.running.values():
            if lease in self.granted or not lease.wanted_tokens():
                continue
            if self.find_writer(lease):
                self.seen["waited for a shared prefix"] += 1
            elif not (self.evicted_anybody and not lease.has_started):  # its writer may have gone
                assert self.room <= 0 or self.paced  # only for want of budget or time
                assert all(self.pass_key(other) <= self.pass_key(lease) for other in self.granted)

    def check_short_and_long_prompts(self):
        """Where the budget is all that limits them, the shortest and the first both advance."""
        if not self.plan or self.plan.pace or self.evicted_anybody:
            return
        prompts = [
            lease
            for lease in self.holdings.running.values()
            if lease not in self.decoding and lease.request.priority == self.plan.priority
        ]
        if (
            not prompts
            or any(x not in self.had_started for x in prompts)
            or self.rig.drafting.extra_rows
        ):
            return
        given = [self.granted.get(lease, 0) for lease in prompts]
        if sum(given) >= 2 and self.rig.config.scheduling_policy == "priority":
            least = min(self.wanted[lease] for lease in prompts)
            assert any(self.wanted[lease] == least for lease in prompts if lease in self.granted)
        if sum(given) and len({lease.request.share for lease in prompts}) == 1:
            first = min(prompts, key=lambda lease: lease.request.arrival)
            assert self.granted[first] >= min(self.wanted[first], self.chunk, sum(given) / 2)
            unfinished = self.granted[first] < min(self.wanted[first], self.chunk)
            self.seen["a short prompt went ahead"] += (
                unfinished and sum(given) > self.granted[first]
            )

    def check_shared_prefixes(self):
        """Of two that start on the same block, the later one should have waited."""
        order = list(self.granted)
        for lease in order:
            if writer := self.find_writer(lease):
                assert writer not in self.had_started and order.index(writer) > order.index(lease)

    def check_victims(self):
        for victim in self.victims:
            request = victim.request
            assert victim not in self.granted
            displacers = [new for new in self.admitted if new.request.priority < request.priority]
            is_worst = all(lease.request.sort_key < request.sort_key for lease in self.survivors)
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
        first = self.scheduler.waiting.first()
        if not first or not any(lease.request.priority > first.priority for lease in self.granted):
            return
        if not all(map(first.may_displace, self.plan.preempted)):
            return  # one that was just evicted stood in its way
        if len(self.rig.endings) > self.num_endings:
            return  # or one whose queue timeout has just passed
        peers = [x for x in self.holdings.running.values() if not first.may_displace(x.request)]
        self.seen["had evicted out of order already"] += any(
            lease.request.priority > first.priority for lease in peers
        )
        blocks = sum(map(self.peak_blocks, peers))
        blocks += sum(priority < first.priority for priority in self.protected.values())
        fits = blocks + self.holdings.peak_blocks(len(first.tokens)) <= self.pool.num_blocks
        assert len(peers) == self.holdings.num_slots or not fits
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
        if most_urgent >= self.rig.config.bulk_priority:
            assert not self.plan.has_riders
            self.seen["bulk beside bulk"] += len(leaders) < len(self.granted)
        elif len(leaders) < len(self.granted):
            limit, target = slowdown * seconds(leaders), self.rig.config.target_tokens_per_second
            self.seen["rode along within the target"] += seconds(list(self.granted)) > 1.01 * limit
            assert seconds(list(self.granted)) <= 1.0001 * max(limit, 1 / target if target else 0)
            self.seen["rode along"] += 1
        self.seen["held back by the pace"] += self.paced
        decodes = [lease for lease in leaders if lease in self.decoding]
        is_bulk = most_urgent >= self.rig.config.bulk_priority
        if not is_bulk and any(lease.request.is_streamed for lease in decodes):
            self.check_streams(decodes, [x for x in leaders if x not in self.decoding])
        elif len(self.rig.priorities_used) == 1:
            assert not self.paced or self.evicted_anybody  # the stream may have been evicted

    def check_streams(self, decodes, prompts):
        """All prompts here are short, so only the unstreamed ones are sure to be paced."""
        self.seen["a prompt rested beside a stream"] += self.paced and not prompts
        if all(lease.request.is_streamed for lease in prompts) or self.evicted_anybody:
            return
        self.seen["a prompt was cut short beside a stream"] += self.paced
        work = Work.of(list(map(self.computed_before, decodes)), [1] * len(decodes))
        most_drafts = self.rig.drafting.max_drafts * self.rig.config.max_num_seqs
        predict = self.scheduler.cost.predict
        limit = 4 * predict(work.plus_drafts(most_drafts, work.context))
        rows = [self.granted[lease] for lease in prompts]
        for lease, count in zip(prompts, rows, strict=True):
            work = work.plus(self.computed_before(lease), count)
        target = self.rig.config.target_tokens_per_second
        assert predict(work) <= max(limit, 1 / target if target else 0) or min(rows) <= 16

    def check_aging(self):
        period = self.rig.config.priority_aging_seconds
        most_urgent = min(self.priorities.values(), default=0)
        for request, before in self.priorities.items():
            self.seen["aged"] += request.priority < before
            assert request.priority >= most_urgent
            if not period:
                assert request.priority == before
            elif self.plan and self.rig.config.scheduling_policy == "priority":
                assert self.plan.now - request.last_served < period * 1.001

    def check_drafts(self):
        for drafting in self.drafts:
            assert drafting.planned < drafting.request.max_length
            if self.rig.drafting.makes_offers:
                assert self.drafts[drafting] <= drafting.offered_drafts
            for lease in self.survivors:
                if lease.request.priority <= drafting.request.priority and self.wanted[lease]:
                    full = self.granted.get(lease) == min(self.wanted[lease], self.chunk)
                    excused = self.paced or self.evicted_anybody or self.rig.drafting.extra_rows
                    assert full or excused or lease not in self.had_started

    def unwritten(self, lease):
        return lease.blocks[lease.confirmed // self.block_size * self.groups.count :]

    def check_blocks(self):
        pool, groups, leases = self.pool, self.groups, self.holdings.leases()
        holders = Counter(block for lease in leases for block in held(lease))
        assert pool.num_free == pool.num_blocks - len(holders)
        for lease in leases:
            logical = len(lease.blocks) // groups.count
            assert lease.confirmed <= lease.planned <= lease.capacity == logical * self.block_size
            assert all(holders[block] == 1 for block in self.unwritten(lease))
            passed = max(lease.confirmed // self.block_size - groups.window_blocks, 0)
            assert len(held(lease)) == len(lease.blocks) - groups.windowed * passed
            self.seen["blocks behind the window"] += NO_BLOCK in lease.blocks
            self.seen["cache hit beyond the window"] += (
                NO_BLOCK in lease.blocks and lease in self.admitted
            )
        self.seen["shared block"] += any(count > 1 for count in holders.values())

    def check_states(self):
        if not self.groups.num_states:
            return
        pool, leases = self.holdings.states.pool, self.holdings.leases()
        read = {lease.states[0] for lease in leases} - {NO_BLOCK}
        written = [state for lease in leases for state in lease.states[1:]]
        written += [each.state for lease in leases for each in chain(*lease.snapshots)]
        assert len(read) + len(written) == len({*read, *written}) == pool.num_blocks - pool.num_free
        for lease in self.admitted:
            if lease.confirmed and not lease.waits_for_disk:
                source = "its own state" if lease.request in self.was_paused else "a snapshot"
                self.seen[f"resumed from {source}"] += 1
        self.seen["a snapshot among drafts"] += any(
            snapshot.tokens > lease.planned - drafts
            for lease, drafts in self.drafts.items()
            for snapshot in chain(*lease.snapshots)
        )

    def check_protected_blocks(self):
        pool = self.pool
        assert len(self.protected) <= pool.num_blocks // 2
        for lease in self.granted if not self.evicted_anybody else ():
            from_it = [
                b for b, priority in self.protected.items() if priority < lease.request.priority
            ]
            length = self.peak_blocks(lease)
            overwritten = set(self.unwritten(lease)).intersection(from_it)
            counted = sum(priority < lease.request.priority for priority in self.counted_protected)
            assert not overwritten or length + counted > pool.num_blocks
            self.seen["too large to leave protected blocks"] += bool(overwritten)
        self.seen["evicted to spare protected blocks"] += self.evicted_anybody and any(
            pool.ref_counts[block] == 0 for block in self.protected
        )
