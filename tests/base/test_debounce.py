import asyncio

from gateway.base.debounce import BURST_SECONDS, Debouncer


async def test_a_burst_costs_one_token_and_a_flood_ends_with_one_late_action(clock):
    acted = []
    debouncer = Debouncer(lambda: acted.append(None), 2, 1000, clock)
    for expected in (12, 24, 24, 24):
        for _ in range(12):
            debouncer.signal()
        assert len(acted) == expected
        clock.advance(2 * BURST_SECONDS)
    clock.advance(1000)
    await asyncio.sleep(0.01)
    assert len(acted) == 25
