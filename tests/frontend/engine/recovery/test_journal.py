from camshaft.frontend.engine.recovery.journal import DrainRate


def test_the_wait_follows_the_recent_rate_within_bounds():
    rate = DrainRate()
    rate.start(100)
    assert rate.seconds_to_finish(2, now=103) == 6
    for second in range(1, 1001):
        rate.note_finish(100 + second / 2)
    assert [rate.seconds_to_finish(count, now=600) for count in (1, 20, 500)] == [1, 10, 60]
    rate.start(9000)
    rate.note_finish(9000.1)
    assert rate.seconds_to_finish(20, now=9000.1) <= 3
