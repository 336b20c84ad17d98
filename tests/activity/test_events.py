import asyncio
import json

import pytest

from gateway.activity import journal
from gateway.store.contract import Append, StoreError
from tests.servers.puppet import Failure, text, tool
from tests.support.harness import ALICE, BOB, FAY
from tests.support.waiting import eventually
from tests.support.wire import ERAS, META, outcome_of

pytestmark = pytest.mark.every_store


@pytest.fixture
async def up(puppet):
    async def call(turn):
        match turn.params["name"]:
            case "fail":
                return text("no", isError=True)
            case "error":
                raise Failure(-32000)
            case "hang":
                await asyncio.Future()
        return text("fine")

    server = await puppet("modern", [*map(tool, ("echo", "fail", "error", "hang")), {"name": "unsound"}])
    server.on["tools/call"] = call
    return server


@pytest.fixture
def appends(monkeypatch, store_class):
    """Stands between the gateway and the store for events only. Set `before` to delay or fail them."""
    commit = store_class.commit

    async def intercepted(self, writes, **options):
        if appends.before and any(isinstance(write, Append) for write in writes):
            await appends.before()
        await commit(self, writes, **options)

    appends = type("Appends", (), {"before": None})()
    monkeypatch.setattr(store_class, "commit", intercepted)
    return appends


@pytest.mark.parametrize("era", ERAS)
async def test_each_way_a_call_can_end_gives_one_event_with_its_own_outcome(serve, up, era):
    gateway = await serve({"up": up})
    client = await gateway.connect(era)
    for name in ("echo", "fail", "error", "unsound", "nothing"):
        await (await client.send("tools/call", {"name": f"up__{name}"})).last()
    hanging = asyncio.create_task(client.send("tools/call", {"name": "up__hang"}))
    await eventually(lambda: len(up.seen("tools/call")) == 4)
    hanging.cancel()
    if era == "legacy":  # for which hanging up is not cancelling
        await client.http_request("DELETE")
    await eventually(lambda: gateway.events(outcome="cancelled"))
    assert await gateway.outcomes() == [
        "ok",
        "tool_error",
        "upstream_error",
        "denied",
        "invalid",
        "cancelled",
    ]


async def test_an_event_says_who_did_what_and_not_with_which_client(serve, up):
    gateway = await serve({"up": {"url": up.url, "prefix": "other"}})
    meta = {f"{META}clientInfo": {"name": "SomeClient"}, "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    await gateway.wire("modern", BOB).result("tools/call", name="other__echo", arguments={"a": 1}, _meta=meta)
    (event,) = await gateway.events()
    assert "SomeClient" not in json.dumps(event) and BOB not in json.dumps(event)
    assert all(event.pop(key) for key in ("id", "time", "duration_ms", "request_bytes"))
    assert event == {
        "type": "call",
        "principal": "bob",
        "owner": "alice",
        "credential": "token_3",
        "upstream": "up",
        "tool": "up__echo",
        "outcome": "ok",
        "rule": None,
        "decision_id": None,
        "decided_by": None,
        "facts": {"kind": "agent", "owner": "alice"},
        "protocol_version": "2026-07-28",
        "response_bytes": len('{"content":[{"type": "text", "text": "fine"}]}'),
        "trace_id": "ab" * 16,
        "arguments": {"a": 1},
        **dict.fromkeys(("code", "error", "held_at")),
        "guards": [],
        "shadow": [],
        "follow_up": False,
        "ran": "yes",
    }


@pytest.mark.parametrize(
    ("mode", "kept"),
    [
        ("redacted", {"password": "[redacted]", "n": 1}),
        ("full", {"password": "hunter2", "n": 1}),
        ("none", None),
    ],
)
async def test_arguments_are_kept_as_configured(serve, up, mode, kept):
    gateway = await serve({"up": up}, activity={"arguments": mode})
    await gateway.wire("modern").call("up__echo", password="hunter2", n=1)
    assert (await gateway.events())[0]["arguments"] == kept
    assert up.seen("tools/call")[0].params["arguments"]["password"] == "hunter2"


async def test_calls_turned_away_at_the_door_are_recorded_and_strangers_are_not(serve, up):
    gateway = await serve({"up": up})
    call = {"name": "up__echo"}
    assert (await gateway.wire("modern").send("tools/call", call, {"Mcp-Name": "x"})).status == 400
    assert (await gateway.wire("legacy").send("tools/call", call, {"Mcp-Session-Id": "gone"})).status == 404
    assert (await gateway.wire("modern", "wrong").send("tools/call", call)).status == 401
    assert (await gateway.wire("modern").send("tools/call", call, {"Accept": "text/html"})).status == 406
    assert (await gateway.wire("modern", path="/mcp/nowhere").send("tools/call", call)).status == 404
    await gateway.wire("modern").tool_names()
    assert await gateway.outcomes() == ["invalid"] * 4


async def test_the_reply_waits_for_the_event(serve, up, appends):
    gateway = await serve({"up": up})
    reached, release = asyncio.Event(), asyncio.Event()
    appends.before = lambda: (reached.set(), release.wait())[1]
    call = asyncio.create_task(gateway.wire("modern").call("up__echo"))
    await reached.wait()
    assert await gateway.events() == [] and not call.done()
    release.set()
    await call
    assert await gateway.outcomes() == ["ok"]


async def test_concurrent_calls_are_each_recorded_once(serve, up):
    gateway = await serve({"up": up})
    await asyncio.gather(*(gateway.wire("modern").call("up__echo", n=n) for n in range(150)))
    assert sorted(event["arguments"]["n"] for event in await gateway.events(limit=1000)) == list(range(150))


async def test_while_the_store_is_down_events_are_kept_until_there_are_too_many(
    serve, up, appends, clock, monkeypatch
):
    async def fail():
        raise StoreError("disk full")

    monkeypatch.setattr(journal, "MAX_BACKLOG", 2)
    gateway = await serve({"up": up})
    client = gateway.wire("modern")
    appends.before = fail
    assert [(await client.call("up__echo")).get("isError") for _ in range(2)] == [None, None]
    assert outcome_of(await client.call("up__echo")) == "upstream_unavailable"
    assert len(up.seen("tools/call")) == 2
    assert (await gateway.rest("GET", "/ready"))[0] == 503
    appends.before = None
    clock.advance(2)

    async def both_are_stored():
        return await gateway.outcomes() == ["ok", "ok"]

    await eventually(both_are_stored)
    assert (await gateway.rest("GET", "/ready"))[0] == 200


async def test_filters_pages_and_who_sees_what(serve, up, clock):
    gateway = await serve({"up": up})
    for n, (token, name) in enumerate([(ALICE, "echo"), (BOB, "echo"), (ALICE, "fail"), (ALICE, "echo")]):
        await gateway.wire("modern", token).call(f"up__{name}", n=n)
        clock.advance(1)

    async def found(*token, **query):
        return [event["arguments"]["n"] for event in await gateway.events(*token, **query)]

    assert await found(principal="alice", tool="up__echo") == [0, 3]
    assert await found(outcome="tool_error") == [2]
    assert await found(since=clock.now() - 2.9) == [2, 3]
    assert (await found(since="2020-01-01T00:00:00+02:00"), await found(since="2999-01-01")) == (
        [0, 1, 2, 3],
        [],
    )
    assert (await found(BOB), await found(BOB, principal="alice")) == ([1], [])
    page = await gateway.get("/v1/activity", limit=3)
    last = await gateway.get("/v1/activity", limit=3, cursor=page["next_cursor"])
    assert ([e["arguments"]["n"] for e in page["items"] + last["items"]], last["next_cursor"]) == (
        [3, 2, 1, 0],
        None,
    )


@pytest.mark.parametrize(
    "query",
    ["limit=0", "limit=1001", "limit=x", "cursor=!", "cursor=eA==", "since=soon", "outcome=great", "user=a"],
)
async def test_a_bad_query_names_its_fault(serve, query):
    status, body = await (await serve()).rest("GET", f"/v1/activity?{query}")
    assert status == 400 and query.split("=")[0] in body["error"]["message"]


async def test_events_go_after_their_retention(serve, up, clock):
    gateway = await serve({"up": up}, activity={"retention": "2h"})
    await gateway.wire("modern").call("up__fail")
    clock.advance(3600)
    await gateway.wire("modern").call("up__echo")

    async def only_the_newer_is_left():
        clock.advance(61)
        return await gateway.outcomes() == ["ok"]

    clock.advance(3600)
    await eventually(only_the_newer_is_left)


async def test_a_commit_whose_answer_was_lost_is_not_stored_twice(
    serve, up, clock, store_class, store_url, monkeypatch
):
    if store_url.startswith("sqlite"):
        pytest.skip("a SQLite commit that fails has not been applied")
    commit, lost = store_class.commit, []

    async def loses_the_first_answer(self, writes, **options):
        await commit(self, writes, **options)
        if isinstance(writes[0], Append) and not lost:
            lost.append(writes)
            raise StoreError("timed out")

    monkeypatch.setattr(store_class, "commit", loses_the_first_answer)
    gateway = await serve({"up": up})
    for n in range(2):
        await gateway.wire("modern").call("up__echo", n=n)
    clock.advance(2)

    async def both_stored():
        return [event["arguments"]["n"] for event in await gateway.events()] == [0, 1]

    await eventually(both_stored)


async def test_once_the_store_is_back_a_reply_waits_for_its_event_again(serve, up, appends):
    async def fail():
        raise StoreError("connection refused")

    gateway = await serve({"up": up})
    appends.before = fail
    await gateway.wire("modern").call("up__echo")
    appends.before = None
    await gateway.wire("modern").call("up__fail")
    assert await gateway.outcomes() == ["ok", "tool_error"]


async def test_commits_are_bounded_in_bytes_and_a_large_event_holds_up_no_other(
    serve, up, store_class, monkeypatch
):
    commit, sizes, release = store_class.commit, [], asyncio.Event()

    async def slow_if_large(self, writes, **options):
        sizes.append([len(write.value) for write in writes if isinstance(write, Append)])
        if sum(sizes[-1]) > journal.MAX_GROUP_BYTES:
            await release.wait()
        await commit(self, writes, **options)

    gateway = await serve({"up": up}, activity={"arguments": "full"})
    monkeypatch.setattr(store_class, "commit", slow_if_large)
    client = gateway.wire("modern")
    large = asyncio.gather(*(client.call("up__echo", text="x" * 600_000) for _ in range(3)))
    await eventually(lambda: sizes)
    await asyncio.gather(*(client.call("up__echo", text="x" * 200_000) for _ in range(12)))
    release.set()
    await large
    assert sum(map(len, sizes)) == 15
    assert all(len(group) == 1 or sum(group) <= journal.MAX_GROUP_BYTES for group in sizes)


async def test_a_page_of_large_events_is_cut_short(serve, up, monkeypatch):
    monkeypatch.setattr("gateway.activity.listing.MAX_PAGE_BYTES", 25_000)
    gateway = await serve({"up": up}, activity={"arguments": "full"})
    for _ in range(5):
        await gateway.wire("modern").call("up__echo", text="x" * 10_000)
    first = await gateway.get("/v1/activity")
    assert (len(first["items"]), len(await gateway.events(cursor=first["next_cursor"]))) == (3, 2)


async def test_a_user_sees_their_agents_calls_by_asking_for_them_as_owner(serve, up):
    gateway = await serve({"up": up})
    for token, name in ((ALICE, "echo"), (BOB, "fail"), (FAY, "echo")):
        await gateway.wire("modern", token).call(f"up__{name}")
    await gateway.wire("modern", BOB).error("tools/call", name="nothing")

    async def found(token, **query):
        listed = [event["principal"] for event in await gateway.events(token, **query)]
        assert (await gateway.get("/v1/activity/summary", token, **query))["events"] == len(listed)
        return listed

    assert await found(ALICE) == ["alice"]
    assert await found(ALICE, owner="alice") == ["alice", "bob", "bob"]
    assert await found(ALICE, owner="alice", principal="bob", failed="true", upstream="up") == ["bob"]
    assert await found(ALICE, owner="alice", principal="fay") == await found(FAY, owner="alice") == []
    assert await found(BOB, owner="alice") == ["bob", "bob"]
    for several in ("outcome=invalid&outcome=tool_error", "outcome=invalid,tool_error"):
        assert len((await gateway.rest("GET", f"/v1/activity?{several}"))[1]["items"]) == 2
