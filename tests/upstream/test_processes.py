"""How many children a stdio server has, and what their callers are told when one goes."""

import asyncio
import os
import signal

import pytest

from gateway.base.debounce import BURST_SECONDS
from gateway.upstream.adapters.connection import CHANGE_SECONDS, CHANGES_AT_ONCE
from gateway.upstream.adapters.resets import RESET_KEY
from gateway.upstream.sessions.pool import LISTER_IDLE_SECONDS
from tests.servers.puppet import tool
from tests.support.harness import ADMIN, ALICE, BOB, FAY, GUS
from tests.support.processes import is_running, unruly
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, outcome_of, value_of


@pytest.fixture
def starts(tmp_path):
    def pids():
        return list(map(int, pids.file.read_text().split()))

    pids.file = tmp_path / "starts"
    pids.env = {"STARTS": str(pids.file), "INSTRUCTIONS": "It lists more to a client with capabilities."}
    return pids


def was_told(result):
    told = "was reset" in result["content"][-1]["text"]
    assert told == result.get("_meta", {}).get(RESET_KEY, False)
    return told


async def metrics_of(gateway):
    async with gateway.http.get(f"{gateway.url}/metrics", headers={"X-API-Key": ADMIN}) as response:
        return await response.text()


@pytest.mark.parametrize("era", ERAS)
async def test_a_list_starts_one_brief_process_for_all_like_clients_and_a_call_the_callers_own(
    serve, starts, clock, era
):
    gateway = await serve({"up": unruly(env=starts.env)})
    clients = [await gateway.connect(era, token, capabilities=ASKABLE) for token in (ALICE, BOB, FAY, GUS)]
    for client in clients:
        assert "up__extra" in await client.tool_names()
    assert "up__extra" not in await gateway.wire("modern").tool_names()
    own, lister = starts()
    clock.advance(LISTER_IDLE_SECONDS + 1)
    await eventually(lambda: not is_running(lister))
    clock.advance(120)  # past the life of a list
    assert "up__extra" in await clients[1].tool_names() and starts() == [own, lister]
    assert [own, lister, value_of(await clients[0].call("up__pid"))] == starts()


async def test_a_list_takes_nobodys_process(serve, starts):
    gateway = await serve({"up": unruly(env=starts.env, max_sessions=4)})
    clients = [gateway.wire("modern", token) for token in (ALICE, BOB, FAY)]
    pids = [value_of(await client.call("up__pid")) for client in clients]
    latecomer = gateway.wire("modern", GUS, capabilities=ASKABLE)
    assert "up__pid" in await latecomer.tool_names()
    assert starts()[1:] == pids and all(map(is_running, pids))
    assert "isError" not in await latecomer.call("up__extra")  # whereas a call may


async def test_max_sessions_counts_children_that_are_slow_to_stop(serve, starts, monkeypatch):
    monkeypatch.setattr("gateway.upstream.transports.stdio.EXIT_SECONDS", 0.15)
    gateway = await serve(
        {"up": unruly("error", "stubborn", env=starts.env, isolation="session", max_sessions=4)}
    )
    for _ in range(7):
        await (await gateway.connect("legacy")).call("up__pid")
        assert sum(map(is_running, starts())) <= 4
    assert len(starts()) == 8


@pytest.mark.every_store
async def test_an_evicted_caller_is_told_once_by_whichever_process_it_calls_next(serve, logs):
    upstreams = {"up": unruly(max_sessions=4)}
    gateway, other = await serve(upstreams), await serve(upstreams)
    for token in (ALICE, BOB, FAY, GUS):
        assert not was_told(await gateway.wire("modern", token).call("up__count"))
    for each, token in ((gateway, ALICE), (other, BOB)):  # Alice's return evicts Bob
        results = [await each.wire("modern", token).call("up__count") for _ in range(2)]
        assert [(value_of(result), was_told(result)) for result in results] == [(1, True), (2, False)]
    assert [line["principal"] for line in logs if line["event"] == "session evicted"] == ["alice", "bob"]
    assert 'mcp_gateway_upstream_evictions_total{upstream="up"} 2.0' in await metrics_of(gateway)


async def test_a_caller_whose_process_died_between_calls_is_told_too(serve, logs):
    client = (await serve({"up": unruly()})).wire("modern")
    os.kill(value_of(await client.call("up__pid")), signal.SIGKILL)
    await eventually(lambda: any(line["event"] == "upstream connection lost" for line in logs))
    assert [was_told(await client.call("up__count")) for _ in range(2)] == [True, False]


async def test_a_refusal_is_logged_and_counted(serve, logs):
    gateway = await serve({"up": unruly(max_sessions=4)})
    call = {"name": "up__sleep", "_meta": {"progressToken": 1}}
    busy = [await gateway.wire("modern", token).send("tools/call", call) for token in (ALICE, BOB, FAY)]
    assert outcome_of(await gateway.wire("modern", GUS).call("up__pid")) == "upstream_unavailable"
    assert [line["principal"] for line in logs if line["event"] == "session refused"] == ["gus"]
    assert 'mcp_gateway_upstream_refusals_total{upstream="up"} 1.0' in await metrics_of(gateway)
    for answer in busy:
        answer.close()


@pytest.mark.parametrize("era", ERAS)
async def test_a_flood_of_list_changes_causes_few_listings_and_the_last_change_still_shows(
    serve, puppet, clock, era
):
    up = await puppet(era)
    gateway = await serve({"up": up})
    client = gateway.wire("modern")
    await client.tool_names()
    stream = await client.listen()
    for _ in range(60):
        await up.push("notifications/tools/list_changed")
        await client.tool_names()
        clock.advance(BURST_SECONDS)
    assert len(up.seen("tools/list")) <= 2 * CHANGES_AT_ONCE
    up.tools = [tool("new")]
    await up.push("notifications/tools/list_changed")
    clock.advance(CHANGE_SECONDS)

    async def is_shown():
        return "up__new" in await client.tool_names()

    await eventually(is_shown)
    await asyncio.wait_for(stream.next(), 1)
    stream.close()
