"""After a restart, servers refuse an old session in many ways. None may make a call run twice."""

import itertools

import pytest
from aiohttp import web

from tests.servers.puppet import Failure, text
from tests.support.harness import ALICE, BOB
from tests.support.waiting import eventually
from tests.support.wire import outcome_of, text_of


def plain(status, words=""):
    return lambda turn: web.Response(status=status, text=words)


def error(status, message, *, with_id=True):
    def refuse(turn):
        if with_id:
            raise Failure(-32000, message, status)
        return web.json_response(
            {"jsonrpc": "2.0", "error": {"code": -32000, "message": message}}, status=status
        )

    return refuse


async def after_a_restart(serve, puppet, refuse, methods=("tools/call", "tools/list", "ping")):
    """A client with a session that the server now refuses, and the calls that run from here on."""
    up, ran = await puppet("legacy"), []
    client = (await serve({"up": up})).wire("modern")
    await client.call("up__echo")
    old, up.on["tools/call"] = set(up.sessions), lambda turn: ran.append(turn) or text("ran")
    for method in methods:
        up.on[method] = lambda turn, usual=up.on[method]: (refuse if turn.session in old else usual)(turn)
    return client, ran


@pytest.mark.parametrize(
    ("refuse", "methods"),
    [
        *((each, ("tools/call", "tools/list", "ping")) for each in (plain(401), plain(403), plain(410))),
        *(
            (each, ("tools/call", "tools/list"))  # a ping is allowed before the handshake
            for each in (
                plain(401),
                plain(400, "Bad Request"),
                error(400, "Server not initialized"),
                error(400, "Server not initialized", with_id=False),
            )
        ),
    ],
)
async def test_a_call_that_was_turned_away_runs_once_in_a_new_session(serve, puppet, refuse, methods):
    client, ran = await after_a_restart(serve, puppet, refuse, methods)
    result = await client.call("up__echo")
    assert (text_of(result), len(ran), result["_meta"]["mcp-gateway/state-reset"]) == ("ran", 1, True)


@pytest.mark.parametrize(
    "refuse", [plain(500), error(200, "Session not found"), error(404, "Unknown client")]
)
async def test_one_that_may_have_run_is_not_sent_again_but_the_next_works(serve, puppet, refuse):
    client, ran = await after_a_restart(serve, puppet, refuse)
    await (await client.send("tools/call", {"name": "up__echo"})).last()
    assert not ran
    assert text_of(await client.call("up__echo")) == "ran"


@pytest.mark.parametrize(
    "refusals",
    [
        {"tools/call": plain(401)},
        {"tools/call": plain(400), "ping": plain(400)},
        {"tools/call": error(400, "Charged, but failed to initialize the mailer", with_id=False)},
        dict.fromkeys(("tools/call", "tools/list", "ping", "initialize"), plain(500)),
        {"tools/call": plain(500), "tools/list": plain(500)},
        {"tools/call": error(200, "The browser session is not initialized")},
        {"tools/call": error(404, "No such order"), "ping": error(404, "Method not found")},
    ],
)
async def test_a_failure_of_the_calls_own_keeps_the_session(serve, puppet, refusals):
    up = await puppet("legacy")
    client = (await serve({"up": up})).wire("modern")
    await client.call("up__echo")
    usual, up.on = up.on, up.on | refusals
    await (await client.send("tools/call", {"name": "up__echo"})).last()
    up.on = usual
    await client.call("up__echo")
    calls = up.seen("tools/call")
    assert (len(calls), len({turn.session for turn in calls})) == (3, 1)


async def test_a_tools_own_500_opens_no_session(serve, puppet):
    (up := await puppet("legacy")).on["tools/call"] = plain(500)
    await (await serve({"up": up})).wire("modern").call("up__echo")
    assert len(up.seen("initialize")) == 2  # the gateway's own, and the caller's


async def test_the_credential_is_blamed_after_one_new_session(serve, puppet):
    up = await puppet("legacy")
    client = (await serve({"up": up})).wire("modern")
    await client.call("up__echo")
    up.on |= dict.fromkeys(("initialize", "ping", "tools/list", "tools/call"), plain(401))
    result = await client.call("up__echo")
    assert outcome_of(result) == "upstream_unavailable" and len(up.seen("tools/call")) == 2
    assert "refused the gateway's credentials" in text_of(result) and "shortly" not in text_of(result)


async def test_a_list_that_fails_for_its_own_reasons_keeps_the_session(serve, puppet, clock):
    up = await puppet("legacy", resources={})
    up.on |= {"tools/list": error(200, "Salesforce session expired"), "resources/templates/list": plain(404)}
    gateway = await serve({"up": up})
    await eventually(lambda: clock.advance(1) or len(up.seen("tools/list")) > 5)
    status = await gateway.upstream("up")
    assert "Salesforce" in status["last_error"] and len(up.seen("initialize")) == 1


async def test_a_redirect_that_names_a_session_is_not_remembered(serve, puppet):
    up, numbers = await puppet("legacy"), itertools.count()
    initialize = up.on["initialize"]
    up.on["initialize"] = lambda turn: (
        initialize(turn)
        if turn.request.query
        else web.Response(status=307, headers={"Location": f"/mcp?sid={next(numbers)}"})
    )
    gateway = await serve({"up": up})
    for token in (ALICE, BOB):
        await gateway.wire("modern", token).call("up__echo")
    named = [turn.request.query["sid"] for turn in up.seen("initialize") if turn.request.query]
    assert len(set(named)) == len(named) == 3


async def test_a_modern_server_gets_no_cookie_though_it_was_first_taken_for_legacy(
    serve, puppet, monkeypatch
):
    monkeypatch.setattr("gateway.upstream.detection.SILENCE_SECONDS", 0.5)
    up = await puppet("modern")
    discover = up.on["server/discover"]

    async def after_initialize(turn):
        await eventually(lambda: up.seen("initialize"))
        return discover(turn)

    up.on["server/discover"] = after_initialize
    up.on["tools/call"] = lambda turn: web.json_response(
        {"jsonrpc": "2.0", "id": turn.message["id"], "result": text("ok")}, headers={"Set-Cookie": "who=a"}
    )
    gateway = await serve({"up": up})
    await gateway.until_health("up", "healthy")
    for token in (ALICE, BOB):
        assert text_of(await gateway.wire("modern", token).call("up__echo")) == "ok"
    assert not any("Cookie" in turn.headers for turn in up.turns)


def with_cookies(up):
    initialize = up.on["initialize"]

    def sets_cookie(turn):
        response = initialize(turn)
        response.headers["Set-Cookie"] = f"replica={response.headers['Mcp-Session-Id']}; Path=/"
        return response

    up.on["initialize"] = sets_cookie
    return up


async def test_a_cookie_stays_with_its_session(serve, puppet):
    up = with_cookies(await puppet("legacy"))
    gateway = await serve({"up": {"url": up.url, "headers": {"cookie": "team=a"}}})
    for token in (ALICE, BOB, ALICE):
        await gateway.wire("modern", token).call("up__echo")
    await gateway.stop()
    assert len({turn.session for turn in up.seen("tools/call")}) == 2 and up.seen("DELETE")
    for turn in up.turns:
        assert turn.headers["Cookie"] == (f"team=a; replica={turn.session}" if turn.session else "team=a")


@pytest.mark.slow
async def test_it_goes_with_the_session_to_the_process_that_takes_over(replicas, puppet):
    up = with_cookies(await puppet("legacy"))
    cluster = await replicas({"up": {"url": up.url}})
    first, second = (node.wire("modern") for node in cluster.nodes)
    await first.call("up__echo")
    await second.call("up__echo")
    cluster.processes[0].process.terminate()
    await eventually(lambda: cluster.processes[0].process.poll() is not None)
    await second.call("up__echo")
    ((session, cookie),) = {(turn.session, turn.headers.get("Cookie")) for turn in up.seen("tools/call")}
    assert cookie == f"replica={session}"
