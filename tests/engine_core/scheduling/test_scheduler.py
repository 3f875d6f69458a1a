"""The real scheduler under random settings and traffic, against sequential generation.

To replay a failure, call `simulate` with the seed in its note.
"""

import os
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from camshaft.engine_core.request import Request
from camshaft.engine_core.scheduling.disk import reads, writes
from camshaft.engine_core.scheduling.disk.tier import DiskTier
from camshaft.engine_core.scheduling.plan import Plan
from camshaft.engine_core.scheduling.policies.alarms import Aging
from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.messages import DiskCache, Drafting, Pooling
from tests.engine_core.simulator.fake_worker import VOCAB
from tests.engine_core.simulator.rig import Rig
from tests.engine_core.simulator.rules import StepCheck

SEEDS = int(os.environ.get("SIMULATOR_SEEDS", "600"))
MOST_TIMES_COMPUTED = 3  # on average over a run's tokens, and once more for each crash
RARE_BRANCHES = {
    "abort in flight",
    "abort while waiting",
    "a victim that was not the worst sufficed",
    "a later tenant or user went first",
    "a short prompt went ahead",
    "a prompt rested beside a stream",
    "a prompt was cut short beside a stream",
    "admitted without tokens",
    "aged",
    "bulk beside bulk",
    "evicted to spare protected blocks",
    "rode along within the target",
    "too large to leave protected blocks",
    "waited for a shared prefix",
    "a snapshot among drafts",
    "blocks behind the window",
    "cache hit beyond the window",
    "resumed from a snapshot",
    "resumed from its own state",
    "cache hit",
    "copied back from the host",
    "crash",
    "displacing would not have sufficed",
    "drafts at depth 1",
    "drafts at depth 2",
    "drafts at depth 3",
    "eviction",
    "eviction with a step in flight",
    "had evicted out of order already",
    "held back by the pace",
    "interrupted",
    "interrupted too late",
    "pause",
    "paused, then evicted",
    "pooled",
    "pooled after a cache hit",
    "queue_full",
    "queue_timeout",
    "resumed after a pause",
    "rode along",
    "shed",
    "resumed after eviction",
    "rows ran out before tokens",
    "shared block",
    "stop",
    "victim before the cursor",
}
DISK_BRANCHES = {
    "a read was cancelled",
    "a record was lost",
    "a transfer was held back",
    "a write was cancelled",
    "read a block",
    "read a snapshot",
    "the disk was too slow",
    "waited for another's read",
}


def random_groups(rng, blocks_in_flight, depth):
    full, windowed = rng.choice([(1, 0), (1, 0), (1, 0), (1, 1), (1, 3), (2, 1), (0, 1)])
    states = rng.choice([0, 0, 0, 1 + depth, 12, 200])
    return CacheGroups(full, windowed, rng.choice([1, 2, 5]), blocks_in_flight, states)


def random_rig(rng, depth, disk):
    block_size, max_model_len = rng.choice([1, 2, 4, 16]), rng.randint(8, 64)
    drafting = rng.choice([Drafting(), Drafting(rng.randint(1, 5), rng.randint(0, 3))])
    drafting = replace(drafting, makes_offers=not drafting.extra_rows)
    rows = drafting.extra_rows + rng.choice([1, 4, 8, 16, 64])
    groups = random_groups(rng, -(-rows * depth // block_size), depth)
    fewest_blocks = groups.peak_blocks(-(-max_model_len // block_size))
    return Rig(
        blocks=int(fewest_blocks * rng.choice([1, 1.2, 1.5, 2, 8])),
        groups=groups,
        depth=depth,
        disk=disk,
        max_model_len=max_model_len,
        drafting=drafting,
        host_blocks=rng.choice([0, 2, 100]),
        block_size=block_size,
        max_num_seqs=rng.choice([1, 2, 4, 8]),
        max_num_batched_tokens=rows,
        max_num_scheduled_tokens=rng.choice([None, rng.randint(1, rows)]),
        long_prefill_token_threshold=rng.choice([0, 2, 5]),
        scheduling_policy=rng.choice(["priority", "priority", "fcfs"]),
        enable_prefix_caching=rng.random() < 0.7,
        max_waiting_requests=rng.choice([3, 100]),
        max_slowdown=rng.choice([None, 1, 1.1, 2]),
        priority_aging_seconds=rng.choice([None, None, None, 0.001, 0.05, 0.3]),
        is_interruptible=rng.random() < 0.8,
        target_tokens_per_second=rng.choice([None, 30]),
        prefix_protection_seconds=rng.choice([0, 0.3, 300]),
    )


def add_random_request(rig, rng, stems, priorities, tenants, pools):
    longest = rig.max_model_len if pools else rig.max_model_len - 1  # an answer needs a place too
    length = rng.randint(1, rng.choice([4, longest]))
    stem = rng.choice(stems)[: rng.randint(0, 2 * length)]
    waiting = list(rig.scheduler.waiting)
    rig.add(
        name=len(rig.ids),
        prompt=(stem + [rng.randrange(VOCAB) for _ in range(length)])[:length],
        max_tokens=rng.randint(0, 30),
        priority=rng.choice(priorities),
        queue_timeout=rng.choice([None] * 9 + [0.1]),
        tenant=rng.choice(tenants),
        pools=pools,
        streams=not pools and len(rig.ids) % 3 == 1,
        stop_token_ids=rng.choice([[], [0]]),
        logprobs=rng.choice([-1, 0]),
        prompt_logprobs=rng.choice([-1, -1, 0]),
    )
    left = list(rig.scheduler.waiting)
    assert len(left) == len(waiting) + (len(waiting) < rig.config.max_waiting_requests)
    if len(left) == len(waiting):
        check_shedding(rig, waiting, left, rig.added[len(rig.ids) - 1])


def check_shedding(rig, before, left, newcomer):
    shed = next(iter(set(before) - set(left)), newcomer)
    if rig.config.scheduling_policy == "fcfs":
        assert shed is newcomer
        return
    assert shed.priority >= newcomer.priority
    fresh = [request for request in left if not request.has_output]
    if shed is not newcomer and shed.has_output:
        assert all(request.priority <= newcomer.priority < shed.priority for request in fresh)
        return
    assert all(request.priority <= shed.priority for request in fresh)
    sizes = Counter(request.tenant.name for request in fresh if request.priority == shed.priority)
    assert sizes[shed.tenant.name] + 1 >= max(sizes.values(), default=0)


def interrupt_at_random(rig, rng, seen):
    """Workers may see it at any of the steps in flight, or at none."""
    if last := rig.scheduler.interrupt():
        heads = [rig.scheduler.waiting.first(), *rig.scheduler.disk.reads.unblocked]
        first = min(filter(None, heads), key=lambda request: request.priority)
        assert rig.ready.is_interruptible and first.priority < rig.config.bulk_priority
        assert all(first.priority < plan.priority for plan in rig.in_flight)
        while rig.in_flight:
            assert not rig.dispatch()
            if rng.random() < 0.6:
                rig.worker.dropped_through = last
            seen["interrupted" if rig.complete().interrupted else "interrupted too late"] += 1


def abort_at_random(rig, rng, seen):
    name = rng.choice(list(rig.ids))
    if request := rig.scheduler.requests.get(rig.ids[name]):
        seen["abort while waiting"] += request.lease is None
        seen["abort in flight"] += any(request.lease in plan.tokens for plan in rig.in_flight)
    rig.abort(name)


def use_disk_at_random(rig, rng, seen):
    disk = rig.disk
    if rng.random() < (0.02 if disk.is_stuck else 0.01):
        disk.is_stuck = not disk.is_stuck
    if disk.records and rng.random() < 0.05:
        del disk.records[rng.choice(list(disk.records))]
    if rng.random() < 0.01:
        rig.crash()
    for _ in range(rng.choice([1, 1, 3, 30])):
        rig.move_record()
    tier = rig.scheduler.disk
    seen["waited for another's read"] += bool(tier.reads._followers)
    seen["the disk was too slow"] += tier.reads._too_slow_until > rig.now
    seen["a transfer was held back"] += bool(tier.wake_at and not disk.transfer)


def simulate(seed, seen, pooling_rate=0, disk=None, resizing_rate=0):
    rng = random.Random(seed)
    depth, to_add = rng.randint(1, 3), rng.randint(2, 25)
    rig = random_rig(rng, depth, disk)
    rig.worker.patchy, rig.worker.acceptance = rng.random() < 0.5, rng.choice([0.3, 0.6, 0.95])
    if seed % 4 == 0:  # so that even a short prompt is too much beside a stream
        rig.worker.clock = lambda work: 0.002 + 0.004 * work.rows
    stems = [[rng.randrange(VOCAB) for _ in range(64)] for _ in range(2)]
    priorities = rng.choice([[0], [0, 10], [-3, 0, 1, 7], [0, 10, 11]])
    tenants = rng.choice([[()], [("a",), ("b",)], [("a", "x"), ("a", "y"), ("b", "x")]])
    arrival_rate = rng.choice([0.05, 0.2, 0.8])
    # Some runs have no aborts. Those would end a livelock in time, by removing a party to it.
    abort_rate, reranking_rate = rng.choice([0, 0.02, 0.02]), rng.choice([0.01, 0.01, 0.01, 0.5])
    for _ in range(20_000):
        if not (to_add or rig.scheduler.requests):
            break
        rig.now += 0.01
        if to_add and rng.random() < arrival_rate:
            pools = pooling_rate > 0 and rng.random() < pooling_rate
            add_random_request(rig, rng, stems, priorities, tenants, pools)
            to_add -= 1
        if rig.ids and rng.random() < abort_rate:
            abort_at_random(rig, rng, seen)
        if rig.scheduler.requests and rng.random() < reranking_rate:
            rig.set_priority(rng.choice(list(rig.scheduler.requests)), rng.choice(priorities))
        if rng.random() < 0.002:
            rig.crash()
            seen["crash"] += 1
        if disk:
            use_disk_at_random(rig, rng, seen)
        if resizing_rate and rng.random() < resizing_rate:
            running = len(rig.scheduler.holdings.running)
            retiring = rig.scheduler.resize_cache(rng.randint(0, rig.ready.num_blocks), rig.now)
            seen["blocks retired"] += bool(retiring)
            seen["evicted by a resize"] += len(rig.scheduler.holdings.running) < running
        interrupt_at_random(rig, rng, seen)
        dispatched = False
        if len(rig.in_flight) < depth:
            check = StepCheck(rig, seen)
            dispatched = bool(rig.dispatch())
            seen[f"drafts at depth {len(rig.in_flight)}"] += dispatched and bool(
                rig.in_flight[-1].drafts
            )
            check.check(rig.in_flight[-1] if dispatched else None)
        if rig.in_flight and (not dispatched or rng.random() < 0.3):
            rig.complete()
    assert not rig.scheduler.requests, "no progress"
    rig.finish()
    # For each run alone, since a total over many would hide one that went round in circles.
    assert rig.rows_spent() <= (MOST_TIMES_COMPUTED + rig.crashes) * rig.rows_once(), "waste"
    seen.update(rig.disk.counts if disk else ())
    seen["copied back from the host"] += rig.worker.blocks_loaded
    for number, ending in rig.endings.items():
        if ending == "stop" and isinstance(rig.added[number].task, Pooling):
            seen["pooled"] += 1
            seen["pooled after a cache hit"] += rig.outputs[number][0].stats.cached_tokens > 0
        else:
            seen[ending] += 1
    groups = rig.ready.groups
    cache = "recurrent" if groups.num_states else "windowed" if groups.windowed else "plain"
    seen.update({(cache, "spent"): rig.rows_spent(), (cache, "needed"): rig.rows_needed()})


def simulate_many(seeds):
    seen = Counter()
    # Runs that pool come on top of the others. They seldom reach the rare kinds of eviction.
    for seed in range(seeds + seeds // 6):
        try:
            simulate(seed, seen, pooling_rate=0 if seed < seeds else (0.2, 1)[seed % 2])
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return seen


def test_every_schedule_gives_the_sequential_answer():
    seen = simulate_many(SEEDS)
    assert {branch for branch in RARE_BRANCHES if seen[branch] < 10} == set()
    # Scarce blocks, crashes and aborts waste rows, and the prefix cache and drafts save them.
    # These settings are harsh on purpose, and many leave no room for snapshots.
    for cache in ("plain", "windowed", "recurrent"):
        assert seen[cache, "spent"] < 1.2 * seen[cache, "needed"]


@pytest.fixture
def eager_disk(monkeypatch):
    """Lowers the disk's thresholds to suit these short prompts."""
    monkeypatch.setattr(reads, "MIN_TOKENS", 2)
    monkeypatch.setattr(reads, "MIN_SHARED_BLOCKS", 2)
    monkeypatch.setattr(reads, "_SLOW_DISK_SECONDS", 0.5)
    monkeypatch.setattr(writes, "MIN_TOKENS", 2)
    monkeypatch.setattr(writes, "POINT_INTERVAL", 8)


def simulate_with_disks(seeds):
    seen = Counter()
    for seed in range(seeds):
        try:
            simulate(seed, seen, (0, 0, 0, 0.2)[seed % 4], DiskCache(1 << 18, 1 << 18))
        except Exception as error:
            error.add_note(f"seed {seed}, with a disk")
            raise
    return seen


@pytest.mark.long
@pytest.mark.usefixtures("eager_disk")
def test_a_disk_that_sticks_and_loses_records_changes_no_answer():
    seen = simulate_with_disks(SEEDS)
    assert {branch: seen[branch] for branch in DISK_BRANCHES if seen[branch] < 5} == {}


@pytest.mark.usefixtures("eager_disk")
def test_a_cache_that_shrinks_and_grows_beside_steps_and_transfers_changes_no_answer():
    seen = Counter()
    for seed in range(SEEDS // 5):
        simulate(seed, seen, disk=DiskCache(1 << 18, 1 << 18), resizing_rate=0.03)
    assert min(seen["blocks retired"], seen["evicted by a resize"]) >= 5


@pytest.mark.long
@pytest.mark.usefixtures("eager_disk")
@pytest.mark.parametrize("fault", ["no cancelling", "reading beside earlier steps"])
def test_the_simulator_notices_a_transfer_that_races_a_step(monkeypatch, fault):
    note_step, choose = DiskTier.note_step, reads.DiskReads.choose

    def note_without_cancelling(tier, step):
        note_step(tier, step)
        step.cancelled_transfer = 0

    if fault == "no cancelling":
        monkeypatch.setattr(DiskTier, "note_step", note_without_cancelling)
    else:
        monkeypatch.setattr(reads.DiskReads, "choose", lambda self, _: choose(self, 0))
    with pytest.raises(AssertionError):
        simulate_with_disks(1000)


def test_the_simulator_notices_an_uncorrected_cursor(monkeypatch):
    withdraw = Plan.withdraw

    def withdraw_without_stepping_back(plan, victim):
        cursor = plan.cursor
        withdraw(plan, victim)
        plan.cursor = cursor

    monkeypatch.setattr(Plan, "withdraw", withdraw_without_stepping_back)
    with pytest.raises(AssertionError):
        simulate_many(1000)


def test_the_simulator_notices_requests_that_evict_each_other_in_turn(monkeypatch):
    promotions = Aging.promotions
    monkeypatch.setattr(Aging, "promotions", lambda self, now, _: promotions(self, now, -(2**63)))
    monkeypatch.setattr(Request, "note_eviction_of", lambda self, victim: None)
    monkeypatch.setattr(StepCheck, "check_aging", lambda self: None)  # it would notice first
    monkeypatch.setattr(StepCheck, "check_pace", lambda self: None)
    with pytest.raises(AssertionError, match=r"waste|no progress"):
        simulate_many(100)
