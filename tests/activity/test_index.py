"""The index gives what going through every event would."""

import asyncio
import fnmatch
import itertools
import math
import random
from collections import Counter
from typing import get_args

import msgspec
import pytest

from gateway.activity import index as following
from gateway.activity import periods
from gateway.activity.events import LOG, Outcome
from gateway.activity.filters import Filter
from gateway.activity.index import ActivityIndex
from gateway.activity.listing import newest
from gateway.activity.summary import summarize
from gateway.store.contract import Append, Put, StoreError
from gateway.store.engines import open_store

pytestmark = pytest.mark.every_store

DAY, NOW = 86400, 1_800_000_123.5
ANY = frozenset(get_args(Outcome))
OWNERS = {"ann": None, "ann/bot": "ann", "ben": None, "service": "ben"}


@pytest.fixture
async def store(store_url, clock, monkeypatch):
    for name, value in (("MAX_LISTED", 6), ("MAX_SERIES_OF_NO_UPSTREAM", 20)):
        monkeypatch.setattr(periods, name, value)
    monkeypatch.setattr(following, "MAX_BATCH_EVENTS", 100)
    monkeypatch.setattr(following, "SLICE", 50)
    clock.advance(NOW - clock.now())
    opened = await open_store(store_url, clock)
    yield opened
    await opened.close()


async def stored(store, count, chance, numbers=itertools.count()):  # noqa: B008
    """In no order of time, and ever denser towards the present."""
    events = []
    for number in itertools.islice(numbers, count):
        principal, upstream = chance.choice(list(OWNERS)), chance.choice(["a", "a", "b", None])
        events.append(
            {
                "n": number,
                "at": NOW - chance.uniform(0, chance.choice([3, 100, 4000, 4 * DAY])),
                "principal": principal,
                "owner": OWNERS[principal],
                "upstream": upstream,
                "tool": f"{upstream}__t{chance.randrange(3)}" if upstream else f"a__made_up{number}",
                "outcome": chance.choice(["ok", "ok", "tool_error", "denied"]) if upstream else "invalid",
                "rule": chance.choice([None, None, "r"]),
                "duration_ms": round(chance.lognormvariate(3, 1), 3),
            }
        )
    await store.commit([Append(LOG, event["at"], msgspec.json.encode(event)) for event in events])
    return events


def some_filter(chance):
    choices = {
        "principal": list(OWNERS),
        "owner": ["ann", "ben"],
        "tool": ["a__t1", "a__*", "*t2", "*made_up*7"],
        "upstream": ["a", "b"],
        "rule": ["r"],
        "since": [NOW - ago for ago in (2, 60, 900, 3600, DAY, 3 * DAY)],
        "until": [NOW - ago for ago in (1.25, 50, 2000, 2 * DAY)],
        "outcomes": [frozenset({"denied"}), frozenset({"ok", "invalid"})],
    }
    chosen = {name: chance.choice(values) for name, values in choices.items() if chance.random() < 0.3}
    return Filter(**{"outcomes": ANY} | chosen)


def matching(events, wanted):
    return [
        event
        for event in events
        if wanted.since <= event["at"] < wanted.until
        and event["outcome"] in wanted.outcomes
        and fnmatch.fnmatchcase(event["tool"], wanted.tool or "*")
        and wanted.owner in (None, event["principal"], event["owner"])
        and all(getattr(wanted, name) in (None, event[name]) for name in ("principal", "upstream", "rule"))
    ]


async def listed(store, index, wanted, limit):
    numbers, after = [], None
    while True:
        entries, after = await newest(store, index, wanted, limit, after)
        numbers += [msgspec.json.decode(entry.value)["n"] for entry in entries]
        if after is None:
            return numbers[::-1]
        assert len(entries) == limit


async def test_lists_are_whole_and_in_order_whether_or_not_the_newest_are_indexed(store, clock):
    chance, index = random.Random(1), ActivityIndex(store, clock)
    events = await stored(store, 600, chance)
    await index.catch_up()
    events += await stored(store, 70, chance)
    for _ in range(40):
        wanted = some_filter(chance)
        assert await listed(store, index, wanted, 60) == [event["n"] for event in matching(events, wanted)]


async def test_summaries_count_every_event_of_their_window_once(store, clock):
    chance = random.Random(2)
    events = await stored(store, 800, chance)
    await asyncio.gather(*(ActivityIndex(store, clock).catch_up() for _ in range(2)))  # as two processes
    for _ in range(60):
        wanted = some_filter(chance)
        summary, expected = (
            await summarize(ActivityIndex(store, clock), wanted, NOW),
            matching(events, wanted),
        )
        step = summary.bucket_seconds
        counted = {(b.start.timestamp(), o): n for b in summary.buckets for o, n in b.outcomes.items()}
        assert counted == Counter((event["at"] // step * step, event["outcome"]) for event in expected)
        assert (summary.complete, summary.events) == (True, len(expected)) and len(summary.buckets) <= 61
        ran = [event for event in expected if event["outcome"] in ("ok", "tool_error")]
        assert {each.tool for each in summary.latency} == {event["tool"] for event in ran}
        for each in summary.latency:
            durations = sorted(event["duration_ms"] for event in ran if event["tool"] == each.tool)
            exact = [durations[math.ceil(share * len(durations)) - 1] for share in (0.5, 0.95)]
            assert (each.calls, each.max_ms) == (len(durations), durations[-1])
            assert [each.median_ms, each.p95_ms] == pytest.approx(exact, rel=0.025)


async def test_a_rare_match_is_found_without_reading_the_others(store, clock, monkeypatch):
    index, read = ActivityIndex(store, clock), []
    events = await stored(store, 1000, random.Random(3))
    await index.catch_up()
    monkeypatch.setattr(following, "unpacked", lambda value: read.append(value) or periods.unpacked(value))
    wanted = Filter(outcomes=ANY, principal="ann", tool="b__t0", rule="r")
    assert await listed(store, index, wanted, 100) == [event["n"] for event in matching(events, wanted)]
    assert 0 < len(read) <= 5 + len(periods.SECONDS) * len(matching(events, wanted))


async def test_what_is_past_its_retention_is_neither_counted_nor_kept(store, clock):
    index, wanted = ActivityIndex(store, clock), Filter(outcomes=ANY)
    events = await stored(store, 500, random.Random(4))
    await index.catch_up()
    await index.trim(NOW - 3000)
    kept = [event["n"] for event in events if event["at"] >= NOW - 3000]
    assert (await summarize(index, wanted, NOW)).events == len(kept)
    assert await listed(store, index, wanted, 20) == kept
    await index.trim(NOW + DAY)
    assert [write.key async for write in store.dump() if isinstance(write, (Put, Append))] == ["progress"]


async def test_on_a_store_that_takes_no_writes_a_summary_says_that_it_is_partial(store, clock, monkeypatch):
    async def full(*_, **__):
        raise StoreError("disk full")

    index, chance, wanted = ActivityIndex(store, clock), random.Random(5), Filter(outcomes=ANY)
    await stored(store, 5, chance)
    await index.catch_up()
    await stored(store, 3, chance)
    monkeypatch.setattr(store, "commit", full)
    summary = await summarize(index, wanted, NOW)
    assert (summary.complete, summary.events, len(await listed(store, index, wanted, 9))) == (False, 5, 8)


async def test_a_batch_that_the_store_refuses_for_its_size_is_split(store, clock, monkeypatch, logs):
    async def only_small(writes, **options):
        if len(writes) > 60:
            raise StoreError("too large")
        await commit(writes, **options)

    index, commit = ActivityIndex(store, clock), store.commit
    await stored(store, 100, random.Random(6))
    monkeypatch.setattr(store, "commit", only_small)
    summaries = [await summarize(index, Filter(outcomes=ANY), NOW) for _ in range(10)]
    assert not summaries[0].complete and (summaries[-1].complete, summaries[-1].events) == (True, 100)


async def test_a_trim_by_a_clock_that_was_far_ahead_hides_no_later_event(store, clock):
    index, chance = ActivityIndex(store, clock), random.Random(7)
    await stored(store, 5, chance)
    await index.catch_up()
    await index.trim(NOW + 100 * DAY)
    await stored(store, 3, chance)
    assert (await summarize(index, Filter(outcomes=ANY), NOW)).events == 3
