"""What windowed and recurrent layers hold, and how much is computed again for them."""

import random

import pytest

from camshaft.protocol.cache_groups import NO_BLOCK, CacheGroups
from camshaft.protocol.messages import Drafting
from tests.engine_core.simulator.fake_worker import VOCAB
from tests.engine_core.simulator.rig import Rig

RECURRENT = CacheGroups(num_states=40)
WINDOWED = CacheGroups(full=1, windowed=5, window_blocks=4, blocks_in_flight=16)
both = pytest.mark.parametrize("groups", [RECURRENT, WINDOWED], ids=["recurrent", "windowed"])


def random_tokens(count, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(VOCAB) for _ in range(count)]


def hybrid_rig(groups, blocks=2000, **settings):
    return Rig(blocks, max_model_len=2000, groups=groups, **settings)


def rows_for(rig, name, prompt, **settings):
    before = rig.rows_spent()
    rig.add(name, prompt, max_tokens=1, **settings)
    rig.finish()
    return rig.rows_spent() - before


def test_windowed_groups_hold_only_their_window():
    rig = hybrid_rig(WINDOWED, blocks=WINDOWED.peak_blocks(125))
    rig.add("long", random_tokens(1900), max_tokens=50)
    while not rig.tokens("long"):
        rig.step()
    table = rig.request("long").lease.blocks
    assert len(table) - table.count(NO_BLOCK) == 119 + 5 * 5  # and not 6 * 119
    rig.finish()
    assert rig.rows_spent() == rig.rows_needed()


@both
@pytest.mark.parametrize("drafting", [None, Drafting(4)], ids=["plain", "drafts"])
@pytest.mark.parametrize("history", ["keeps the answer", "loses the thought"])
def test_a_second_turn_computes_little_of_the_first(groups, drafting, history):
    for length in range(500, 570, 23):
        rig, prompt = hybrid_rig(groups, drafting=drafting), random_tokens(length)
        rig.add("first", prompt, max_tokens=300)
        rig.finish()
        kept = prompt + rig.tokens("first")[:-3] if history == "keeps the answer" else prompt[:-6]
        assert rows_for(rig, "second", kept + [VOCAB] * 20) - 20 <= 64


@both
def test_a_conversation_outlasts_bulk_work(groups):
    rig, prompt = hybrid_rig(groups, blocks=500), random_tokens(600)
    rig.add("first", prompt, max_tokens=300)
    rig.finish()
    for number in range(30):
        rows_for(rig, number, random_tokens(400, number + 1), priority=10)
    assert rows_for(rig, "second", prompt[:-6] + [VOCAB] * 20) <= 20 + 32


@both
def test_an_opening_that_arrives_together_is_computed_once(groups):
    rig, opening = hybrid_rig(groups), random_tokens(1000)
    for number in range(8):
        rig.add(number, opening + random_tokens(100, number + 1), max_tokens=1)
    rig.finish()
    assert rig.rows_spent() == 992 + 8 * 108


def test_a_branch_gets_a_snapshot_once_it_is_seen():
    rig, opening = hybrid_rig(RECURRENT), random_tokens(500)
    rows = [rows_for(rig, n, opening + random_tokens(700, n + 1)) for n in range(3)]
    assert rows == [1200, 1200, 1200 - 496]


@pytest.mark.parametrize(("scarce", "most_lost"), [({"max_num_seqs": 1}, 0), ({"blocks": 125}, 64)])
def test_a_preempted_request_keeps_its_state(scarce, most_lost):
    rig = hybrid_rig(RECURRENT, **scarce)
    rig.add("bulk", random_tokens(100), max_tokens=400, priority=10)
    while len(rig.tokens("bulk")) < 300:
        rig.step()
    rig.add("urgent", random_tokens(1610, 1), max_tokens=2)
    rig.step()
    assert rig.preemptions("bulk") == 1
    rig.finish()
    assert rig.rows_spent() - rig.rows_needed() <= most_lost


def test_a_long_answer_leaves_few_snapshots():
    rig = hybrid_rig(RECURRENT)
    rig.add("long", random_tokens(100), max_tokens=1000)
    rig.finish()
    assert len(rig.scheduler.holdings.states.pool._key_of) == 3
