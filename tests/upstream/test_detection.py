import asyncio

import pytest
from aiohttp import web

from gateway.upstream import detection, health
from tests.servers.puppet import Failure, Puppet
from tests.support.processes import unruly
from tests.support.waiting import eventually
from tests.support.wire import ERAS, outcome_of, text_of, value_of


async def silence(turn):
    await asyncio.Future()


def refusal(turn):
    raise Failure(-32000, "Bad Request: No valid session ID provided", 400)


async def healthy(gateway, name="up"):
    async def status():
        found = await gateway.upstream(name)
        return found if found["health"] == "healthy" else None

    return await eventually(status)


@pytest.mark.parametrize(
    "meets_discover",
    [
        refusal,
        silence,
        lambda turn: web.Response(status=400),
        lambda turn: web.Response(status=404),
        lambda turn: web.Response(status=500),
        lambda turn: web.Response(text="<html>"),
        lambda turn: {},
    ],
)
async def test_a_legacy_http_server_is_found_however_it_meets_the_probe(
    serve, puppet, monkeypatch, meets_discover
):
    monkeypatch.setattr(detection, "SILENCE_SECONDS", 0.2)
    (up := await puppet("legacy")).on["server/discover"] = meets_discover
    gateway = await serve({"up": up})
    assert text_of(await gateway.wire("modern").call("up__echo")) == "{}"
    assert (await gateway.upstream("up"))["era"] == "legacy"


@pytest.mark.parametrize(("meets_discover", "starts"), [("error", 1), ("silence", 1), ("exit", 2)])
async def test_a_legacy_process_is_found_and_respawned_only_if_it_must_be(
    serve, tmp_path, monkeypatch, meets_discover, starts
):
    monkeypatch.setattr(detection, "SILENCE_SECONDS", 0.3)
    gateway = await serve(
        {"up": unruly(meets_discover, isolation="shared", env={"STARTS": str(tmp_path / "starts")})}
    )
    assert value_of(await gateway.wire("modern").call("up__count")) == 1
    assert len((tmp_path / "starts").read_text().split()) == starts


async def test_a_modern_process_that_is_slow_to_start_is_not_taken_for_legacy(serve, sdk_server, monkeypatch):
    monkeypatch.setattr(detection, "SILENCE_SECONDS", 0.01)
    assert (await healthy(await serve({"up": sdk_server("modern", "stdio")})))["era"] == "modern"


@pytest.mark.parametrize("status", [401, 403, 429, 503])
async def test_a_guard_or_an_outage_is_not_remembered_as_legacy(serve, puppet, clock, status):
    up = await puppet("modern")
    discover, up.on["server/discover"] = up.on["server/discover"], lambda turn: web.Response(status=status)
    gateway = await serve({"up": up})
    down = await gateway.upstream("up")
    assert (down["era"], down["health"]) == (None, "down") and str(status) in down["last_error"]
    assert not up.seen("initialize")
    up.on["server/discover"] = discover
    clock.advance(5)
    assert (await healthy(gateway))["era"] == "modern"


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize(("protocol", "spoken"), [("auto", None), ("modern", "modern"), ("legacy", "legacy")])
async def test_a_server_of_both_eras_is_spoken_to_in_the_callers_unless_pinned(
    serve, sdk_server, era, protocol, spoken
):
    client = await (await serve({"up": sdk_server("both") | {"protocol": protocol}})).connect(era)
    assert (value_of(await client.call("up__whoami"))["version"] == "2026-07-28") == (
        (spoken or era) == "modern"
    )


@pytest.mark.parametrize("protocol", ["auto", "sse"])
async def test_an_http_sse_server(serve, sdk_server, protocol):
    gateway = await serve({"up": sdk_server("legacy", "sse") | {"protocol": protocol}})
    assert text_of(await gateway.wire("modern").call("up__greet", name="you")) == "Hello, you!"
    assert (await gateway.upstream("up"))["transport"] == "sse"


async def test_a_server_upgraded_in_place_is_detected_again(serve, puppet, aiohttp_server, clock):
    old = await puppet("legacy")
    gateway = await serve({"up": old})
    await gateway.wire("modern").call("up__echo")
    await old.stop()
    new = Puppet(aiohttp_server, "modern")
    new.port = old.port
    await new.start()

    async def works():
        clock.advance(1)
        return "isError" not in await gateway.wire("modern").call("up__echo")

    await eventually(works)
    assert (await gateway.upstream("up"))["era"] == "modern"


@pytest.mark.parametrize("era", ERAS)
async def test_dead_and_hung_upstreams_hold_nobody_up_and_their_recovery_is_announced(
    serve, puppet, clock, monkeypatch, era
):
    monkeypatch.setattr(health, "HTTP_GRACE_SECONDS", 0.5)
    dead, hung = await puppet("legacy"), await puppet("legacy")
    await dead.stop()
    hung.on |= {"server/discover": silence, "initialize": silence}
    gateway = await serve({"hung": hung, "dead": dead, "well": await puppet("modern")})
    await healthy(gateway, "well")
    client = await gateway.connect(era)
    assert await client.tool_names() == ["well__echo"]
    assert [outcome_of(await client.call(f"{name}__echo")) for name in ("dead", "hung")] == [
        "upstream_unavailable"
    ] * 2

    stream = await client.listen()
    await dead.start()
    clock.advance(5)
    assert (await stream.next())["method"] == "notifications/tools/list_changed"
    assert await client.tool_names() == ["dead__echo", "well__echo"]
