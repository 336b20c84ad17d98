import asyncio

import pytest

from gateway.base.concurrently import map_concurrently


async def test_steps_that_wait_do_so_together_and_results_keep_their_order():
    everyone = asyncio.Barrier(3)

    async def step(number):
        if number % 2:
            await everyone.wait()
        return number * 10

    assert await map_concurrently(step, range(7)) == [0, 10, 20, 30, 40, 50, 60]
    assert await map_concurrently(step, []) == []


async def test_cancelling_it_cancels_every_step():
    everyone, ended = asyncio.Barrier(4), asyncio.Queue()

    async def step(number):
        try:
            await everyone.wait()
            await asyncio.Future()
        finally:
            ended.put_nowait(number)

    task = asyncio.create_task(map_concurrently(step, range(3)))
    await everyone.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert {await ended.get() for _ in range(3)} == {0, 1, 2}
