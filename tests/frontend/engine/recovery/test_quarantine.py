from hypothesis import example, given
from hypothesis import strategies as st

from camshaft.frontend.engine.recovery.quarantine import Quarantine


@given(st.lists(st.booleans(), min_size=1, max_size=40))
@example([id == 2 for id in range(12)])
@example([id == 21 for id in range(256)])
def test_every_culprit_is_found_and_nobody_else(is_poison):
    quarantine, live, convicted, crashes = Quarantine(), list(range(len(is_poison))), set(), 0
    while live:
        running = [id for id in live if quarantine.allows(id)]
        assert running
        ended = running
        if any(is_poison[id] for id in running):
            crashes, culprit = crashes + 1, quarantine.on_crash(running)
            ended = [] if culprit is None else [culprit]
            convicted.update(ended)
        if ended:
            quarantine.clear(ended)
        live = [id for id in live if id not in ended]
    assert convicted == {id for id, bad in enumerate(is_poison) if bad}
    halvings = (len(is_poison) - 1).bit_length()
    assert crashes <= (3 + halvings) * len(convicted) and not quarantine.strikes


def test_crashes_with_outputs_between_them_convict_nobody():
    quarantine = Quarantine()
    for _ in range(10):
        assert quarantine.on_crash([1]) is quarantine.on_crash([1]) is None
        quarantine.clear([1])


def test_the_last_suspect_runs_alone_so_that_no_newcomer_can_get_it_convicted():
    quarantine = Quarantine()
    assert quarantine.on_crash([1, 2]) is quarantine.on_crash([1, 3]) is None
    assert [id for id in (1, 2, 3, 4) if quarantine.allows(id)] == [1]
    quarantine.clear([1])
    assert all(map(quarantine.allows, (2, 3, 4)))
