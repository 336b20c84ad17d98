from tests.support.waiting import eventually


async def test_timers_that_share_a_slot_fire_and_are_cancelled_singly(clock):
    fired = []
    timers = {name: clock.call_about(100, lambda name=name: fired.append(name)) for name in "abc"}
    clock.call_about(200, lambda: fired.append("later"))
    timers["b"].cancel()
    clock.advance(101)
    assert sorted(await eventually(lambda: len(fired) > 1 and fired)) == ["a", "c"]


async def test_a_clock_that_is_set_back_makes_no_timer_early(clock, monkeypatch):
    fired, now = [], clock.now()
    clock.call_about(100, lambda: fired.append("first"))
    for moment, name in ((now + 50, "second"), (now, "third")):
        monkeypatch.setattr(clock, "now", lambda moment=moment: moment)
        monkeypatch.setattr(
            clock, "call_later", lambda delay, _, name=name: fired.append((name, delay >= 100))
        )
        clock.call_about(100, print)
    assert fired == [("second", True), ("third", True)]
