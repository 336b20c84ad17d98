"""Hundreds of triggers through real processes."""

import asyncio
import random
from collections import Counter

import pytest

from tests.support.waiting import eventually


async def propose_many(cluster, count):
    async def some(numbers):
        return [await cluster.propose(n=n) for n in numbers]

    return [
        name
        for batch in await asyncio.gather(*(some(range(n, count, 10)) for n in range(10)))
        for name in batch
    ]


async def none_pending(cluster):
    return not (await cluster.get("/v1/triggers", status="pending", limit=1))["items"]


@pytest.mark.slow
async def test_two_replicas_deliver_each_exactly_once(replicas_with_webhooks, receiver):
    cluster = await replicas_with_webhooks()
    await cluster.register(actions=["deploy"])
    proposed = await propose_many(cluster, 300)
    await eventually(lambda: none_pending(cluster))
    assert Counter(each.json["trigger_id"] for each in receiver.got) == Counter(proposed)


@pytest.mark.slow
async def test_five_kills_and_a_flaky_receiver_lose_nothing(replicas_with_webhooks, receiver):
    cluster = await replicas_with_webhooks(retry_schedule=["50ms"] * 50, timeout="2s")
    await cluster.register(actions=["deploy"])
    chance, accepted, proposed = random.Random(7), set(), []
    killed = asyncio.Event()

    async def flaky(delivery):
        if delivery.json["data"]["n"] == 0:
            await killed.wait()  # so that each kill finds work unfinished
        await asyncio.sleep(0.03)
        if chance.random() < 0.3:
            return 500
        accepted.add(delivery.json["trigger_id"])
        return 200

    receiver.answer, cut_short = flaky, 0
    for number in range(5):
        killed.clear()
        proposed += await propose_many(cluster, 60)
        victim = cluster.processes[number % 2]
        victim.process.kill()
        cut_short += len(accepted) < len(proposed)
        killed.set()
        await asyncio.to_thread(victim.process.wait)
        await cluster.restart(victim)
    await eventually(lambda: none_pending(cluster))
    assert accepted == set(proposed) and len(accepted) == 300 and cut_short == 5
