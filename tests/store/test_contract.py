"""What any engine must do. `store` and `other` stand for two processes on the same data."""

import asyncio
import random

import pytest

from gateway.store.contract import (
    ABSENT,
    MESSAGE_BYTES,
    READ_BYTES,
    Append,
    Conflict,
    Count,
    Delete,
    Put,
    Schedule,
    StoreError,
    Unschedule,
)
from gateway.store.engines import open_store
from tests.support.waiting import eventually

pytestmark = pytest.mark.every_store


@pytest.fixture
async def store(store_url, clock):
    opened = await open_store(store_url, clock)
    yield opened
    await opened.close()


@pytest.fixture
async def other(store, store_url, clock):
    opened = await open_store(store_url, clock)
    yield opened
    await opened.close()


async def keys(store, index, **options):
    return [record.key for record in (await store.scan("t", index, limit=100, **options)).records]


async def values(store, **options):
    return [entry.value for entry in await store.read("log", **{"limit": 10_000, **options})]


async def test_a_record_comes_back_whole_in_another_process(store, other):
    put = Put("t", "k: é", b"\0\xff" * 100_000)
    await store.commit([put])
    record = await other.get("t", "k: é")
    assert (record.value, record.version, record.expires) == (put.value, put.version, None)
    assert await other.get("another", "k: é") is None


async def test_names_do_not_run_into_each_other(store):
    await store.commit([Put("a:b", "c", b"1"), Put("a", "b:c", b"2")])
    assert (await store.get("a:b", "c")).value == b"1"


async def test_a_write_needs_the_version_it_expects(store):
    first = Put("t", "k", b"1", expect=ABSENT)
    await store.commit([first])
    for stale in (
        Put("t", "k", b"2", expect=ABSENT),
        Put("t", "k", b"2", expect="x"),
        Delete("t", "k", expect="x"),
    ):
        with pytest.raises(Conflict):
            await store.commit([stale])
    await store.commit([Delete("t", "k", expect=first.version)])
    await store.commit([Put("t", "k", b"1", expect=ABSENT)])
    with pytest.raises(Conflict):  # the same value, made again, is another version
        await store.commit([Put("t", "k", b"3", expect=first.version)])


async def test_a_state_change_and_its_work_commit_together_or_not_at_all(store, clock):
    work = [Put("t", "a", b"", indexes={"all": ""}), Schedule("q", "job", 0), Append("log", 1, b"event")]
    with pytest.raises(Conflict):
        await store.commit([*work, Put("t", "b", b"", expect="x")])
    assert (await keys(store, "all"), await store.next_due("q"), await values(store)) == ([], None, [])
    await store.commit(work)
    assert (await keys(store, "all"), await store.next_due("q"), await values(store)) == (
        ["a"],
        0,
        [b"event"],
    )


async def test_one_of_many_racing_writers_wins(store, other):
    await store.commit([first := Put("t", "k", b"")])
    attempts = [each.commit([Put("t", "k", b"", expect=first.version)]) for each in (store, other) * 10]
    assert (await asyncio.gather(*attempts, return_exceptions=True)).count(None) == 1


async def test_an_expired_record_is_gone_before_and_after_a_sweep(store, clock):
    await store.commit(
        [
            Put("t", k, b"", expires=clock.now() + life, indexes={"all": ""})
            for k, life in (("a", 60), ("b", 60), ("c", 600))
        ]
    )
    clock.advance(61)
    assert (await store.get("t", "a"), await keys(store, "all"), await store.count("t", "all")) == (
        None,
        ["c"],
        1,
    )
    await store.commit([Put("t", "a", b"", expect=ABSENT)])
    await store.sweep()
    assert (await keys(store, "all"), await store.get("t", "a") is not None) == (["c"], True)


async def test_an_index_orders_by_rank_then_key_and_pages_both_ways(store):
    ranks = {"d": "1", "c": "1", "b": "10", "a": "é", "e": ""}
    await store.commit([Put("t", key, b"", indexes={"i": rank}) for key, rank in ranks.items()])
    for descending, expected in ((False, "ecdba"), (True, "abdce")):
        found, cursor = [], None
        for _ in range(3):
            page = await store.scan("t", "i", limit=2, after=cursor, descending=descending)
            found, cursor = found + [record.key for record in page.records], page.cursor
        assert ("".join(found), cursor) == (expected, None)


async def test_a_write_moves_a_record_between_indexes(store):
    await store.commit([Put("t", "k", b"", indexes={"pending": "1", "all": "1"})])
    await store.commit([Put("t", "k", b"", indexes={"done": "1", "all": "2"})])
    assert [await store.count("t", index) for index in ("pending", "done", "all")] == [0, 1, 1]
    await store.commit([Delete("t", "k")])
    assert await keys(store, "all") == []


async def test_a_job_is_claimed_when_due_and_again_when_its_lease_ends(store, other, clock):
    now = clock.now()
    await store.commit(
        [Schedule("q", "late", now + 100), Schedule("q", "b", now - 1), Schedule("q", "a", now - 2)]
    )
    assert await store.claim("q", lease=30, limit=5) == ["a", "b"]
    assert await other.claim("q", lease=30, limit=5) == []
    await store.commit([Unschedule("q", "a")])
    clock.advance(31)
    assert await other.claim("q", lease=500, limit=5) == ["b"]
    assert await store.next_due("q") == pytest.approx(now + 100)


async def test_racing_workers_never_share_a_job(store, other):
    await store.commit([Schedule("q", f"{n:02}", 0) for n in range(40)])
    claims = await asyncio.gather(*(each.claim("q", lease=30, limit=3) for each in (store, other) * 10))
    assert sorted(key for claim in claims for key in claim) == [f"{n:02}" for n in range(40)]


async def test_a_log_is_read_by_tag_and_position(store):
    await store.commit(
        [Append("log", 100.000001 + n, b"%d" % n, (f"half:{n % 2}", f"third:{n % 3}")) for n in range(12)]
    )
    await store.commit([Append("elsewhere", 105, b"no", ("half:0",))])
    assert await values(store, tag="third:1", descending=True) == [b"10", b"7", b"4", b"1"]
    assert await values(store, tag="unknown") == []
    sixth = (await store.read("log", limit=6))[-1]
    assert (sixth.time, sixth.value) == (100.000001 + 5, b"5")
    assert await values(store, after=sixth.position, limit=2) == [b"6", b"7"]
    assert await values(store, after=sixth.position, limit=2, descending=True) == [b"4", b"3"]
    assert await values(store, after=sixth.position, tag="half:1") == [b"7", b"9", b"11"]
    (foreign,) = await store.read("elsewhere", limit=1)
    assert await store.read_at("log", [foreign.position, sixth.position, 10**9]) == [None, sixth, None]


async def test_many_records_are_read_at_once(store, clock):
    await store.commit([Put("t", "a", b"\0\xff"), Put("t", "old", b"", expires=clock.now() - 1)])
    found = await store.get_many("t", ["absent", "a", "old"])
    assert found == [None, await store.get("t", "a"), None]


async def test_every_read_of_many_values_is_bounded_in_bytes(store):
    value, names = b"\0" * (READ_BYTES // 2), list("abcde")
    for name in names:
        await store.commit([Put("t", name, value, indexes={"i": ""}), Append("log", 1, value)])
    entries, page = await store.read("log", limit=9), await store.scan("t", "i", limit=9)
    assert [entry.value for entry in entries] == [record.value for record in page.records] == [value] * 2
    assert await keys(store, "i", after=page.cursor) == ["c", "d"]
    assert await store.read_at("log", [entries[0].position + n for n in range(5)]) == entries
    assert await store.get_many("t", names) == page.records


async def test_the_epoch_stays_while_nothing_is_lost(store, other):
    for each in (store, other, store):
        await each.commit([Put("t", "k", b"")])
        assert await store.epoch() == await other.epoch() == ""


async def test_trimming_removes_old_entries_and_never_reuses_their_positions(store):
    await store.commit([Append("log", n, b"%d" % n, ("tag",)) for n in range(1500)])
    await store.trim("log", before=1499)
    assert await values(store, tag="tag") == [b"1499"]
    (last,) = await store.read("log", limit=5)
    await store.trim("log", before=2000)
    await store.commit([Append("log", 3000, b"new")])
    assert await values(store, after=last.position) == [b"new"]


async def test_a_counter_is_read_with_its_expiry(store, other, clock):
    ends = round(clock.now()) + 10.25
    await store.increment("brief", 2, expires=ends)
    await store.increment("lasting")
    found = [await other.counter(name) for name in ("brief", "lasting", "absent")]
    assert found == [Count(2, ends), Count(1, None), None]
    clock.advance(11)
    assert await other.counter("brief") is None


async def test_counters_are_shared_and_start_again_after_expiry(store, other, clock):
    counts = await asyncio.gather(
        *(each.increment("c", expires=clock.now() + 60) for each in (store, other) * 5)
    )
    assert sorted(counts) == list(range(1, 11))
    clock.advance(40)
    assert await store.increment("c", -3, expires=clock.now() + 60) == 7
    clock.advance(21)
    assert await other.increment("c", 2) == 2


async def test_messages_reach_current_subscribers_everywhere_in_order(store, other):
    await store.publish("ch", b"too early")
    here, there, elsewhere = [], [], []
    await store.subscribe("ch", here.append)
    stop = await other.subscribe("ch", there.append)
    await other.subscribe("another", elsewhere.append)
    sent = [b"%d" % n for n in range(20)]
    for message in sent:
        await store.publish("ch", message)
    await eventually(lambda: len(here) == len(there) == 20)
    stop()
    await store.publish("ch", b"too late")
    await store.publish("another", b"last")
    await eventually(lambda: elsewhere)
    assert (here[:20], there, elsewhere) == (sent, sent, [b"last"])


async def test_a_closed_store_says_so(store):
    await store.ping()
    await store.close()
    with pytest.raises(StoreError):
        await store.get("t", "k")


async def test_publishing_says_whether_anyone_is_there(store, other):
    assert not await store.publish("ch", b"")
    await other.subscribe("ch", lambda message: None)
    assert await store.publish("ch", b"")
    await other.close()

    async def deserted():
        return not await store.publish("ch", b"")

    await eventually(deserted)


async def test_publishers_do_not_take_each_other_for_subscribers(store, other):
    stop = await other.subscribe("ch", lambda message: None)
    stop()

    async def deserted():
        return not await store.publish("ch", b"")

    await eventually(deserted)
    assert not any(await asyncio.gather(*(each.publish("ch", b"") for each in (store, other) * 100)))


async def test_a_message_arrives_whole_whatever_its_size_and_bytes(store, other):
    await other.subscribe("ch", (heard := []).append)
    sizes = (0, 1, 5699, 5700, 5701, 8000, 11400, MESSAGE_BYTES)
    sent = [random.Random(size).randbytes(size) for size in sizes] + [bytes(50_000)] * 2
    await asyncio.gather(*(each.publish("ch", message) for message in sent for each in (store, other)))
    await eventually(lambda: len(heard) == 2 * len(sent))
    assert sorted(heard) == sorted(sent * 2)


async def test_a_follower_misses_no_entry_of_appends_that_overlap(store, other):
    async def write(writer, number):
        for turn in range(15):  # the larger a commit, the later it ends
            entries = [Append("log", 1, b"%d %d %d" % (number, turn, n)) for n in range(number * 20 + 1)]
            await writer.commit(entries, serial=(f"writer {number}", turn))

    writing = asyncio.gather(*(write((store, other)[number % 2], number) for number in range(6)))
    followed, last = [], None
    while True:
        has_ended, entries = writing.done(), await other.read("log", limit=10_000, after=last)
        followed, last = followed + entries, entries[-1].position if entries else last
        if has_ended:
            break
    await writing
    assert len(followed) == len({entry.value for entry in followed}) == 15 * 306


async def test_names_and_keys_may_be_long(store):
    long = random.Random(1).randbytes(5000).hex()
    names = [long + end for end in "abc"]
    for name in names:
        put = Put("t", name, name.encode(), ABSENT, indexes={long: long, name: ""})
        await store.commit([put, Schedule(name, name, 0), Append("log", 1, name.encode(), (name,))])
        assert await store.increment(name) == 1
    first = await store.scan("t", long, limit=2)
    assert (
        sorted([record.key for record in first.records] + await keys(store, long, after=first.cursor))
        == names
    )
    for name in names:
        assert [(await store.get("t", name)).value] == await values(store, tag=name) == [name.encode()]
        assert await store.claim(name, lease=1, limit=5) == await keys(store, name) == [name]


async def test_of_several_writes_to_one_thing_the_last_stands(store):
    await store.commit(
        [
            *(Put("t", key, b"first", ABSENT, indexes={"early": ""}) for key in "ab"),
            Put("t", "a", b"last", ABSENT, indexes={"late": ""}),
            Delete("t", "b"),
            *(Schedule("q", "job", 1), Unschedule("q", "job"), Schedule("q", "job", 2)),
        ]
    )
    assert [record and record.value for record in await store.get_many("t", ["a", "b"])] == [b"last", None]
    assert [await store.count("t", "early"), await store.count("t", "late"), await store.next_due("q")] == [
        0,
        1,
        2,
    ]


async def test_commits_that_name_tables_in_opposite_orders_all_succeed(store, other):
    writes = [Put(f"table {n}", "k", b"", indexes={"all": ""}) for n in range(8)]
    writes += [Append("one", 1, b""), Schedule("q", "job", 0), Append("two", 1, b"")]
    await asyncio.gather(
        *(
            each
            for _ in range(20)
            for each in (store.commit(writes), other.commit(writes[::-1]), values(other))
        )
    )
    assert (await store.count("table 3", "all"), len(await store.read("two", limit=99))) == (1, 40)
