"""The router's rules, with no engine."""

import random
from collections import Counter

import pytest

from camshaft.config import EngineConfig
from camshaft.frontend.engine.replicas.prefixes import PrefixIndex, hash_chunks
from camshaft.frontend.engine.replicas.router import Router, Ticket
from camshaft.protocol.messages import Tenant

BULK = 10


def make_router(replicas=3, **settings):
    router = Router(EngineConfig(model="none", **{"max_num_seqs": 4} | settings), replicas)
    for number in range(replicas):
        router.reset_cache(number, 1 << 20)
        router.set_open(number, True)
    return router


def text(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


def send(router, tokens=(1,), priority=0, tenant="a", user="", salt=b"", now=0.0):
    router.add(ticket := Ticket(None, priority, Tenant(tenant, user), 1, list(tokens), salt, now))
    list(router.place(now))
    return ticket


def run_alone(router, tokens, **more):
    number = (ticket := send(router, tokens, **more)).replica.number
    router.remove(ticket)
    return number


def test_conversations_spread_and_each_stays_with_its_cache():
    router = make_router()
    opening = text("system", 256)
    homes = [run_alone(router, opening + text(n, 4000)) for n in range(30)]
    assert max(Counter(homes).values()) <= 13
    for n in random.Random(0).sample(range(30), 30):
        assert run_alone(router, opening + text(n, 6000)) == homes[n]


def test_a_popular_opening_spreads_under_load():
    router = make_router(max_num_seqs=64)
    tickets = [send(router, text("popular", 2000) + text(n, 200)) for n in range(90)]
    assert sorted(Counter(each.replica.number for each in tickets).values())[0] >= 15


def test_a_salt_hides_a_prefix():
    router = make_router()
    home = run_alone(router, text(0, 4000), salt=b"one")
    assert run_alone(router, text(0, 4000), salt=b"two") != home


@pytest.mark.parametrize(("load_priority", "stays"), [(BULK, True), (5, True), (0, False)])
def test_only_work_at_least_as_urgent_drives_a_conversation_away(load_priority, stays):
    router = make_router()
    home = run_alone(router, text(0, 4000))
    for number in {0, 1, 2} - {home}:
        router.set_open(number, False)
    assert send(router, text(1, 20_000), load_priority).replica.number == home
    for number in range(3):
        router.set_open(number, True)
    assert (send(router, text(0, 4100)).replica.number == home) == stays


def test_bulk_work_waits_for_whichever_replica_has_room_and_urgent_work_does_not():
    router = make_router()
    tickets = [send(router, priority=BULK) for _ in range(40)]
    assert Counter(each.replica and each.replica.number for each in tickets) == {
        0: 5,
        1: 5,
        2: 5,
        None: 25,
    }
    assert send(router, priority=BULK - 1).replica
    router.remove(next(each for each in tickets if each.replica.number == 2))
    assert [(each, each.replica.number) for each in router.place(0)] == [(tickets[15], 2)]


def test_a_replica_takes_no_more_bulk_prompts_than_it_is_about_to_compute():
    router = make_router(replicas=1)
    first, second = (send(router, text(n, 2000), BULK) for n in range(2))
    assert first.replica and not second.replica
    router.note_output(first)
    assert list(router.place(0)) == [second]


def test_tenants_share_the_whole_cluster_however_many_users_they_have():
    router = make_router()
    running = [send(router, priority=BULK, tenant="big", user=str(n)) for n in range(200)][:15]
    for name in ("small", "other"):
        for _ in range(100):
            send(router, priority=BULK, tenant=name)
    for _ in range(30):
        router.remove(running.pop(0))
        running += router.place(0)
    assert Counter(each.tenant.name for each in running) == {"big": 5, "small": 5, "other": 5}


def test_aging_gets_bulk_work_past_replicas_that_are_full_of_urgent_work():
    router = make_router(replicas=1, priority_aging_seconds=2.0)
    for _ in range(5):
        send(router)
    bulk = send(router, priority=BULK)
    assert not list(router.place(1.9))
    assert list(router.place(2.0)) == [bulk]


def test_an_index_forgets_the_oldest_prompt_from_its_end():
    index = PrefixIndex(cache_tokens=640)
    old, new = hash_chunks(text(0, 500), b""), hash_chunks(text(1, 330), b"")
    index.add(old)
    index.add(new)
    assert (index.match(old), index.match(new)) == (320, 320)


@pytest.mark.parametrize("seed", range(10))
def test_every_request_is_placed_and_no_count_is_left_over(seed):
    rng, router, live = random.Random(seed), make_router(), []
    for _ in range(400):
        ticket = rng.choice(live) if live else None
        match rng.choice(["add", "add", "end", "output", "priority", "move", "toggle"]):
            case "add":
                tokens = text(rng.randrange(5), rng.randint(1, 600))
                live.append(send(router, tokens, rng.choice([0, 5, 10, 11]), rng.choice("ab")))
            case "end" if ticket:
                router.remove(ticket)
                live.remove(ticket)
            case "output" if ticket and ticket.replica:
                router.note_output(ticket)
            case "priority" if ticket:
                router.set_priority(ticket, rng.choice([0, 10]))
            case "move" if ticket and ticket.replica:
                router.remove(ticket)
                router.add(ticket, goes_first=True)
            case "toggle":
                router.set_open(rng.randrange(3), rng.random() < 0.7)
        assert all(each.replica.is_open for each in router.place(0))
    router.set_open(0, True)
    while live:
        list(router.place(0))
        router.remove(ticket := next(each for each in live if each.replica))
        live.remove(ticket)
    assert not any(each.sequences or each.queued_tokens for each in router.replicas)
