import asyncio
import random

import pytest

from gateway.base import in_flight
from gateway.base.in_flight import BytesInFlight, NoRoom

MIB = 1 << 20


@pytest.fixture
def shared(clock):
    return BytesInFlight(100 * MIB, 16 * MIB, 200 * MIB, clock)


async def asking(shared, principal, size, kind="request"):
    """The reservation, and a task that is done if it was let in at once."""
    task = asyncio.create_task((reservation := shared.reservation(principal)).add(size, kind))
    await asyncio.sleep(0)
    return reservation, task


async def test_one_principal_gets_half_and_leaves_room_for_others_and_for_its_own_small_ones(shared, clock):
    asked = [await asking(shared, "heavy", 10 * MIB) for _ in range(8)]
    assert [task.done() for _, task in asked] == [True] * 6 + [False] * 2  # the sixth is beyond the limit
    assert (await asking(shared, "light", 16 * MIB))[1].done()
    assert (await asking(shared, "heavy", 1000))[1].done()
    clock.advance(in_flight.WAIT_SECONDS["request"])
    for _, task in asked[6:]:
        with pytest.raises(NoRoom, match="bytes_in_flight"):
            await task


async def test_whoever_holds_least_goes_first(shared):
    first, _ = await asking(shared, "heavy", 150 * MIB, "result")
    await asking(shared, "heavy", 40 * MIB, "result")
    (_, heavy), (_, light) = [await asking(shared, name, 60 * MIB, "result") for name in ("heavy", "light")]
    with first:
        assert first.is_wanted
    await light
    assert not heavy.done()
    heavy.cancel()


async def test_too_many_waiters_are_refused_at_once(shared, monkeypatch):
    monkeypatch.setattr(in_flight, "MAX_WAITING", 1)
    tasks = [(await asking(shared, "heavy", 150 * MIB, "result"))[1] for _ in range(3)]
    assert tasks[0].done() and not tasks[1].done() and isinstance(tasks[2].exception(), NoRoom)
    tasks[1].cancel()


async def test_messages_that_grow_all_get_through_within_the_bound_and_leave_nothing_behind(shared):
    chance, peak = random.Random(1), 0

    async def call(principal):
        nonlocal peak
        with shared.reservation(principal) as own:
            await own.add(chance.randrange(16 * MIB), "request")
            with shared.reservation("a shared process") as arriving:
                for _ in range(chance.randrange(20)):
                    await arriving.add(10 * MIB)
                    peak = max(peak, shared.total)
                    await asyncio.sleep(0)
                own.take_over(arriving)
            await asyncio.sleep(0)

    async with asyncio.timeout(3):
        await asyncio.gather(*(call(chance.choice("abc")) for _ in range(60)))
    assert 100 * MIB < peak <= (100 + 16 + 200) * MIB and shared.total == 0
