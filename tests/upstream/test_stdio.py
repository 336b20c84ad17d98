import asyncio
import json
import sys

import pytest

from tests.support.harness import BOB
from tests.support.processes import is_running, unruly
from tests.support.waiting import eventually
from tests.support.wire import outcome_of, text_of, value_of

MIB = 1 << 20


async def pid(client):
    return value_of(await client.call("up__pid"))


@pytest.mark.parametrize(
    ("isolation", "sharing"),
    [("shared", [0, 0, 0, 0]), ("principal", [0, 0, 0, 3]), ("session", [0, 1, 2, 3])],
)
async def test_who_shares_a_process(serve, isolation, sharing):
    gateway = await serve({"up": unruly(isolation=isolation)})
    clients = [await gateway.connect(era) for era in ("legacy", "legacy", "modern")] + [
        gateway.wire("modern", BOB)
    ]
    pids = [await pid(client) for client in clients]
    assert [pids.index(each) for each in pids] == sharing
    assert [await pid(client) for client in clients] == pids


async def test_a_sessions_process_ends_with_it(serve):
    client = await (await serve({"up": unruly(isolation="session")})).connect("legacy")
    child = await pid(client)
    await client.http_request("DELETE")
    await eventually(lambda: not is_running(child))


async def test_a_child_gets_its_own_environment_and_none_of_the_gateways(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("GATEWAY_SECRET", "hunter2")
    environment = value_of(
        await (await serve({"up": unruly(env={"OWN": "1"})})).wire("modern").call("up__env")
    )
    assert (environment["OWN"], environment["cwd"]) == ("1", str(tmp_path.resolve()))
    assert "PATH" in environment and "GATEWAY_SECRET" not in environment


async def test_a_crash_fails_only_the_calls_on_that_process_and_it_restarts(serve):
    gateway = await serve({"up": unruly()})
    alice, bob = gateway.wire("modern"), gateway.wire("modern", BOB)
    bobs, seen = await pid(bob), set()
    for _ in range(3):
        seen.add(await pid(alice))
        result = await alice.call("up__crash")
        assert outcome_of(result) == "outcome_unknown" and "exited with status 3" in text_of(result)
    assert (len(seen), await pid(bob)) == (3, bobs)


async def test_a_process_that_keeps_crashing_is_restarted_ever_more_slowly(serve, clock, monkeypatch):
    monkeypatch.setattr("gateway.upstream.adapters.connection.RESTART_WAIT_SECONDS", 0)
    client = (await serve({"up": unruly()})).wire("modern")
    assert [outcome_of(await client.call("up__crash")) for _ in range(2)] == ["outcome_unknown"] * 2
    for delay in (0.5, 1, 2, 4, 8):
        clock.advance(delay)
        assert outcome_of(await client.call("up__crash")) == "outcome_unknown"
    assert "restarts in 16 s" in text_of(await client.call("up__pid"))
    clock.advance(16)
    assert await pid(client)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"command": "no-such-program"}, "could not be started"),
        ({"command": sys.executable, "args": ["-c", "exit(2)"]}, "status 2"),
    ],
)
async def test_a_server_that_cannot_start_is_reported(serve, settings, cause):
    gateway = await serve({"up": settings})
    assert cause in (await gateway.upstream("up"))["last_error"]
    assert outcome_of(await gateway.wire("modern").call("up__anything")) == "upstream_unavailable"


async def test_an_oversized_or_garbled_line_fails_only_its_call(serve):
    client = (await serve({"up": unruly()}, limits={"response_bytes": 6 * MIB})).wire("modern")
    before = await pid(client)
    fits, too_large, garbled, noisy = await asyncio.gather(
        client.call("up__big", size=5 * MIB),
        client.call("up__big", size=7 * MIB),
        client.call("up__garble"),
        client.call("up__noise"),
    )
    assert (len(value_of(fits)), value_of(noisy)) == (5 * MIB, None)
    assert outcome_of(too_large) == outcome_of(garbled) == "outcome_unknown"
    assert await pid(client) == before


async def test_a_pretty_printed_request_reaches_the_child_on_one_line(serve):
    client = (await serve({"up": unruly()})).wire("legacy")
    message = client.message("tools/call", {"name": "up__big", "arguments": {"size": 2}})
    answer = await client.post(json.dumps(message, indent=2).replace("\n", "\r\n").encode())
    assert value_of((await answer.last())["result"]) == "xx"


async def test_shutdown_ends_a_stubborn_child_and_what_it_started(serve, monkeypatch):
    monkeypatch.setattr("gateway.upstream.transports.stdio.EXIT_SECONDS", 0.2)
    gateway = await serve({"up": unruly("error", "stubborn")})
    client = gateway.wire("modern")
    family = [await pid(client), value_of(await client.call("up__spawn"))]
    assert all(map(is_running, family))
    await gateway.stop()
    await eventually(lambda: not any(map(is_running, family)))


async def test_a_crash_is_noticed_though_a_grandchild_holds_the_pipes(serve):
    client = (await serve({"up": unruly()})).wire("modern")
    grandchild = value_of(await client.call("up__spawn"))
    assert "exited with status 3" in text_of(await client.call("up__crash"))
    assert await pid(client)
    await eventually(lambda: not is_running(grandchild))
