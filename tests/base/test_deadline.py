import asyncio

import pytest

from gateway.base.deadline import Deadline


async def waiting_under(deadline, delay):
    async def wait():
        with deadline:
            deadline.set(delay)
            await asyncio.Future()

    task = asyncio.create_task(wait())
    await asyncio.sleep(0)
    return task


async def test_it_can_be_lifted_and_set_again(clock):
    task = await waiting_under(deadline := Deadline(clock), 10)
    deadline.set(None)
    clock.advance(11)
    await clock.sleep(0)
    assert not task.cancelling()
    deadline.set(10)
    clock.advance(11)
    with pytest.raises(TimeoutError):
        await task
    assert not task.cancelling()


async def test_a_cancellation_at_the_same_moment_stays_one(clock):
    task = await waiting_under(deadline := Deadline(clock), None)
    deadline.expire()
    clock.call_later(0, task.cancel)
    await asyncio.wait([task])
    assert task.cancelled()


async def test_it_does_nothing_after_its_block(clock):
    with (deadline := Deadline(clock)):
        deadline.expire()
    deadline.expire()
    await clock.sleep(0)
    assert not asyncio.current_task().cancelling()


async def test_an_expiry_cannot_be_taken_back(clock):
    task = await waiting_under(deadline := Deadline(clock), 10)
    deadline.expire()
    deadline.set(None)
    with pytest.raises(TimeoutError):
        await task
