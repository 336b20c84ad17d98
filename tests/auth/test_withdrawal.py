"""A withdrawn credential's work stops. That of an expired or rotated one does not."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.servers.puppet import text, tool
from tests.support.cli import cli_process
from tests.support.harness import TOKENS
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, TASKS, outcome_of, receipt_of, text_of

HELD = [{"tools": ["up__held"], "effect": "approve"}]
TOKEN = {"token": "carols-token", "principal": "sso:carol"}
FORM = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}


@pytest.fixture
def start(serve, puppet, provider):
    """A gateway on which `sso:carol` has a credential of one kind, and a spare key."""

    async def start(kind, era="modern", hold="1ms", **capabilities):
        upstream = await puppet(era, [tool("echo"), tool("held")], **capabilities)
        auth = {"tokens": [TOKEN, *TOKENS], "jwt": [provider.settings()]}
        gateway = await serve({"up": upstream}, HELD, auth=auth, approvals={"hold": hold})
        key, spare = [await gateway.mint(principal="sso:carol", expires_in=life) for life in ("10m", None)]
        secret, withdraw = {
            "key": (key["key"], lambda: gateway.rest("DELETE", f"/v1/keys/{key['id']}")),
            "token": (TOKEN["token"], lambda: gateway.reconfigure(auth=auth | {"tokens": TOKENS})),
            "jwt": (provider.jwt(sub="carol"), lambda: gateway.reconfigure(auth=auth | {"jwt": []})),
        }[kind]
        gateway.server = upstream
        return gateway, SimpleNamespace(secret=secret, withdraw=withdraw, spare=spare["key"], key=key["id"])

    return start


every_kind = pytest.mark.parametrize("kind", ["key", "token", "jwt"])


async def running_call(gateway, client, name="up__echo", **arguments):
    """Its request, the server's turn, and the future that answers it."""
    finish = asyncio.get_running_loop().create_future()
    gateway.server.on["tools/call"] = lambda turn: finish
    request = asyncio.ensure_future(client.send("tools/call", {"name": name, "arguments": arguments}))
    (turn,) = await eventually(lambda: gateway.server.seen("tools/call"))
    return request, turn, finish


@every_kind
@pytest.mark.parametrize("era", ERAS)
async def test_a_running_call_is_cancelled(start, kind, era):
    gateway, carol = await start(kind)
    request, turn, _ = await running_call(gateway, await gateway.connect(era, carol.secret))
    await carol.withdraw()
    assert (await request).status == 401
    await eventually(lambda: turn.hung_up)
    assert await eventually(gateway.outcomes) == ["cancelled"]


async def test_so_is_a_legacy_call_whose_request_has_gone_but_not_another_credentials(start):
    gateway, carol = await start("token")
    client = await gateway.connect("legacy", carol.secret)
    request, turn, _ = await running_call(gateway, client)
    request.cancel()
    gateway.server.turns.clear()
    client.token = carol.spare
    spared, _, finish = await running_call(gateway, client)
    await carol.withdraw()
    await eventually(lambda: turn.hung_up)
    finish.set_result(text("done"))
    assert text_of((await (await spared).last())["result"]) == "done"


@every_kind
@pytest.mark.parametrize("era", ERAS)
async def test_a_call_that_waits_in_its_hold_can_no_longer_be_approved(start, kind, era):
    gateway, carol = await start(kind, hold="1h")
    client = await gateway.connect(era, carol.secret)
    request = asyncio.ensure_future(client.send("tools/call", {"name": "up__held"}))
    (held,) = await eventually(gateway.pending)
    await carol.withdraw()
    assert await gateway.decide(held) == 409
    await request
    result = await gateway.wire("modern", carol.spare).collect(held)
    assert outcome_of(result) == "cancelled" and "revoked or removed" in text_of(result)
    assert not gateway.server.seen("tools/call")


@every_kind
async def test_its_decisions_are_cancelled_without_anyone_asking(start, kind):
    gateway, carol = await start(kind)
    pending, approved, others = [
        receipt_of(await gateway.wire("modern", secret).call("up__held", n=n))
        for n, secret in enumerate((carol.secret, carol.secret, carol.spare))
    ]
    await gateway.decide(approved)
    await carol.withdraw()
    await gateway.until_listed_as("cancelled", pending, approved)
    assert await gateway.status(others) == "pending_approval"


async def test_a_key_revoked_on_the_store_is_noticed_and_so_is_a_token_removed_while_stopped(start, serve):
    gateway, carol = await start("key")
    by_key, by_token = [
        receipt_of(await gateway.wire("modern", secret).call("up__held", n=n))
        for n, secret in enumerate((carol.secret, TOKEN["token"]))
    ]
    assert (await cli_process("keys", "revoke", carol.key, "-c", gateway.file)).status == 0
    await gateway.until_listed_as("cancelled", by_key)
    await gateway.stop()
    replaced = {"tokens": [TOKEN | {"token": "another-token"}, *TOKENS]}
    await (await serve({"up": gateway.server}, HELD, auth=replaced)).until_listed_as(
        "cancelled", by_key, by_token
    )


@pytest.mark.parametrize("route", ["up__echo", "action__wait"])
async def test_the_credential_is_checked_once_more_just_before_the_call_runs(start, monkeypatch, route):
    """With nothing that watches open requests or decisions, while the call waits for its server's list."""
    for watcher in ("auth.open_requests.OpenRequests.watch_forever", "store.reconciler.Reconciler.run"):
        monkeypatch.setattr(f"gateway.{watcher}", lambda _: asyncio.sleep(0))
    gateway, carol = await start("key")
    await gateway.decide(held := receipt_of(await gateway.wire("modern", carol.spare).call("up__held")))
    stream, listed = await gateway.wire("modern").listen(), asyncio.get_running_loop().create_future()
    gateway.server.on["tools/list"] = lambda turn: listed
    await gateway.server.push("notifications/tools/list_changed")
    await stream.next()
    gateway.server.turns.clear()
    call = asyncio.ensure_future(gateway.wire("modern", carol.secret).call(route, decision_id=held))
    await eventually(lambda: gateway.server.seen("tools/list"))
    await carol.withdraw()
    listed.set_result({"tools": gateway.server.tools})
    assert outcome_of(await call) == "denied" and not gateway.server.seen("tools/call")


@every_kind
async def test_an_approved_call_that_is_running_is_cut_off(start, kind):
    gateway, carol = await start(kind)
    client = gateway.wire("modern", carol.secret)
    await gateway.decide(held := receipt_of(await client.call("up__held")))
    request, turn, _ = await running_call(gateway, client, "action__wait", decision_id=held)
    request.cancel()
    await carol.withdraw()
    await gateway.until_listed_as("outcome_unknown", held)
    await eventually(lambda: turn.hung_up)
    assert [event["outcome"] for event in await gateway.events() if event["type"] == "execution"] == [
        "cancelled"
    ]


async def test_a_call_that_is_parked_on_a_question_is_cancelled(start):
    gateway, carol = await start("key", "legacy")
    gateway.server.on["tools/call"] = lambda turn: turn.ask("elicitation/create", **FORM)
    asked = await gateway.wire("modern", carol.secret, capabilities=ASKABLE).call("up__echo")
    assert asked["resultType"] == "input_required"
    await carol.withdraw()
    await eventually(lambda: gateway.server.seen("notifications/cancelled"))


async def test_its_unfinished_tasks_are_cancelled_at_their_server(start):
    gateway, carol = await start("key", extensions=TASKS["extensions"])
    server = gateway.server
    server.on["tools/call"] = lambda turn: {
        "resultType": "task",
        "status": "working",
        **turn.params["arguments"],
    }
    server.on["tasks/get"] = lambda turn: {"status": "completed", "result": text("done")}
    server.on["tasks/cancel"] = lambda turn: {}
    client, spare = [
        gateway.wire("modern", secret, capabilities=TASKS) for secret in (carol.secret, carol.spare)
    ]
    await client.result("tasks/get", taskId=(await client.call("up__echo", taskId="finished"))["taskId"])
    await spare.call("up__echo", taskId="another's")
    await client.call("up__echo", taskId="working")
    await carol.withdraw()
    cancelled = await eventually(lambda: server.seen("tasks/cancel"))
    assert [turn.params["taskId"] for turn in cancelled] == ["working"]


async def test_a_sessions_subscriptions_pause_until_a_valid_credential_listens(start):
    gateway, carol = await start("key", "legacy", resources={"subscribe": True})
    client = await gateway.connect("legacy", carol.secret)
    await client.listen("a://b")
    await carol.withdraw()
    await eventually(lambda: gateway.server.seen("resources/unsubscribe"))
    client.token = carol.spare
    await client.listen()
    await eventually(lambda: len(gateway.server.seen("resources/subscribe")) == 2)


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("end", ["rotate", "expire", "time", "jwt's time"])
async def test_rotation_and_expiry_stop_neither_a_call_nor_a_decision(start, clock, era, end):
    gateway, carol = await start("jwt" if end == "jwt's time" else "key")
    client = await gateway.connect(era, carol.secret)
    held, stream = receipt_of(await client.call("up__held")), await client.listen()
    request, _, finish = await running_call(gateway, client)
    if "time" in end:
        clock.advance(601)
    else:
        await gateway.rest(
            "POST", f"/v1/keys/{carol.key}/{end}", json={"overlap": 0} if end == "rotate" else {}
        )
    await stream.rest()
    assert await gateway.decide(held) == 200
    finish.set_result(text("done"))
    assert text_of((await (await request).last())["result"]) == "done"
    assert text_of(await gateway.wire("modern", carol.spare).collect(held)) == "done"


@pytest.mark.parametrize("era", ERAS)
async def test_a_call_outlasts_a_group_that_its_token_gains_but_not_one_that_it_loses(start, era):
    gateway, carol = await start("token")
    client = await gateway.connect(era, carol.secret)
    for groups, survives in ((["staff"], True), ([], False)):
        gateway.server.turns.clear()
        stream = await client.listen()
        request, _, finish = await running_call(gateway, client)
        await gateway.reconfigure(auth={"tokens": [TOKEN | {"groups": groups}, *TOKENS]})
        await stream.rest()
        if survives:
            finish.set_result(text("done"))
        assert (await request).status == (200 if survives else 401)


async def test_a_call_outlasts_an_outage_of_the_identity_provider(start, provider):
    gateway, carol = await start("jwt")
    client = await gateway.connect("legacy", carol.secret)
    stream = await client.listen()
    request, _, finish = await running_call(gateway, client)
    await provider.stop()
    await gateway.reconfigure(auth={"tokens": TOKENS, "jwt": [provider.settings(groups_claim="teams")]})
    await stream.rest()
    finish.set_result(text("done"))
    assert text_of((await (await request).last())["result"]) == "done"


async def test_revoking_a_keys_successor_cancels_what_it_had_taken_over(start):
    gateway, carol = await start("key")
    held = receipt_of(await gateway.wire("modern", carol.secret).call("up__held"))
    _, successor = await gateway.rest("POST", f"/v1/keys/{carol.key}/rotate", json={"overlap": 0})
    await gateway.rest("DELETE", f"/v1/keys/{successor['id']}")
    assert await gateway.status(held) == "cancelled"


@pytest.mark.parametrize("era", ERAS)
async def test_a_successor_that_was_revoked_during_the_overlap_takes_over_nothing(start, clock, era):
    gateway, carol = await start("key")
    client = await gateway.connect(era, carol.secret)
    held = receipt_of(await client.call("up__held"))
    request, _, _ = await running_call(gateway, client)
    _, successor = await gateway.rest("POST", f"/v1/keys/{carol.key}/rotate", json={"overlap": 60})
    await gateway.rest("DELETE", f"/v1/keys/{successor['id']}")
    assert (await gateway.rest("GET", "/v1/whoami", carol.secret))[0] == 200 and not request.done()
    clock.advance(61)
    cut_off = await request  # a keep-alive may have sent its status by now
    assert cut_off.status == 401 or await cut_off.rest() == []
    assert await gateway.status(held) == "cancelled"


@pytest.mark.parametrize("era", ERAS)
async def test_removing_one_token_disturbs_none_of_those_after_it(start, era):
    gateway, carol = await start("token")
    client = await gateway.connect(era)
    held, stream = receipt_of(await client.call("up__held")), await client.listen()
    doomed = await gateway.wire("modern", carol.secret).listen()
    request, _, finish = await running_call(gateway, client)
    await carol.withdraw()
    await doomed.rest()
    finish.set_result(text("done"))
    assert text_of((await (await request).last())["result"]) == "done"
    assert await gateway.decide(held) == 200 and text_of(await client.collect(held)) == "done"
    await gateway.server.push("notifications/tools/list_changed")
    assert (await stream.next())["method"] == "notifications/tools/list_changed"


async def test_a_named_token_keeps_its_id_in_activity(serve, puppet):
    named = TOKEN | {"name": "ci"}
    gateway = await serve({"up": await puppet("modern")}, auth={"tokens": [*TOKENS, named]})
    await gateway.wire("modern", named["token"]).call("up__echo")
    await gateway.reconfigure(auth={"tokens": [TOKENS[0], named]})
    await gateway.wire("modern", named["token"]).call("up__echo")
    assert [event["credential"] for event in await gateway.events()] == ["token_ci"] * 2
