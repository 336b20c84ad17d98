from tests.support.waiting import eventually


async def test_timers_that_share_a_slot_fire_and_are_cancelled_singly(clock):
    fired = []
    timers = {name: clock.call_about(100, lambda name=name: fired.append(name)) for name in "abc"}
    clock.call_about(200, lambda: fired.append("later"))
    timers["b"].cancel()
    clock.advance(101)
    assert sorted(await eventually(lambda: len(fired) > 1 and fired)) == ["a", "c"]
