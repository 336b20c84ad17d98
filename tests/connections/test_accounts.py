"""Whose account a call uses, and that nothing of one account reaches another."""

import pytest

from tests.servers.hosted import NAME
from tests.support.connections import (
    TOKEN_OF,
    by_oauth,
    by_token,
    paste,
    sign_in_there,
    status_of,
    whoami,
)
from tests.support.harness import ADMIN, ALICE, BOB, FAY, GUS, TOKENS
from tests.support.oauth import audit, personal_key
from tests.support.waiting import eventually
from tests.support.wire import ERAS, text_of

PAIRS = [(client, upstream) for client in ERAS for upstream in ERAS]


@pytest.mark.parametrize("era", ERAS)
async def test_without_a_connection_there_is_one_tool_and_every_call_gets_the_link(pasting, era):
    gateway, server = await pasting()
    client, link = await gateway.connect(era), f"http://localhost:{gateway.port}/console/connect/up"
    assert await client.tool_names() == ["up__connect"]
    assert (await client.result("prompts/list"))["prompts"] == []
    for name in ("up__connect", "up__whoami"):
        result = await client.call(name)
        assert result["_meta"]["mcp-gateway/outcome"] == {
            "code": "connection_required",
            "upstream": "up",
            "url": link,
        }
        assert link in text_of(result)
    assert link in (await client.error("prompts/get", name="up__greet"))["message"]
    assert await (await gateway.connect(era, path="/mcp/up")).tool_names() == ["connect"]
    assert [(each["code"], each["ran"]) for each in await gateway.events()] == [
        ("connection_required", "no")
    ] * 2
    status = await gateway.until_health("up", "healthy")
    assert (status["connect"], status["tools"], status["last_error"]) == (
        "user",
        [],
        None,
    ) and not server.turns


@pytest.mark.parametrize(("era", "upstream_era"), PAIRS)
async def test_each_person_and_their_agents_have_their_own_account_and_lists(pasting, era, upstream_era):
    gateway, server = await pasting(upstream_era)
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    await paste(gateway, FAY, f"  Bearer {TOKEN_OF['fern']}\r\n")
    agent = (await personal_key(gateway, ALICE))["key"]
    for token, name in ((ALICE, "ada"), (FAY, "fern"), (agent, "ada")):
        client = await gateway.connect(era, token)
        assert await client.tool_names() == ["up__whoami", "up__edit", f"up__of_{name}"]
        assert await whoami(client) == name
    assert "Unknown tool" in (await client.error("tools/call", name="up__of_fern"))["message"]
    assert "is connected" in await whoami(client, "up__connect")
    for token in (GUS, BOB, ADMIN):  # Bob is Alice's service agent
        assert await whoami(await gateway.connect(era, token)) == "connection_required"
    sessions = {(turn.session, turn.request[NAME]) for turn in server.turns if turn.session}
    assert len(sessions) == len(dict(sessions))
    assert (await gateway.get("/v1/upstreams/up", FAY))["tools"][-1] == "up__of_fern"


async def test_instructions_and_cookies_stay_with_their_account(pasting):
    gateway, server = await pasting("legacy")
    initialize = server.on["initialize"]

    def greet(turn):
        server.about["instructions"] = f"You are {turn.request[NAME]}."
        (response := initialize(turn)).set_cookie("who", turn.request[NAME])
        return response

    server.on["initialize"] = greet
    for token, name in ((ALICE, "ada"), (FAY, "fern")):
        await paste(gateway, token, TOKEN_OF[name])
        client = await gateway.connect("legacy", token)
        assert client.welcome["instructions"].endswith(f"You are {name}.") and await whoami(client) == name
    assert "You are" not in str((await gateway.connect("legacy", GUS)).welcome)
    await paste(gateway, FAY, TOKEN_OF["bot"])
    assert await whoami(client) == "bot"
    assert [turn.headers["Cookie"] for turn in server.seen("tools/call")] == [
        "who=ada",
        "who=fern",
        "who=bot",
    ]


async def test_only_an_admin_gives_a_service_agent_an_account_and_no_agent_changes_one(pasting):
    gateway, _ = await pasting()
    agent = await personal_key(gateway, ALICE)

    async def put(token, /, **body):
        return (await gateway.rest("PUT", "/v1/connections/up", token, json={"token": "abc", **body}))[0]

    assert [await put(BOB), await put(agent["key"]), await put(ALICE, principal="bob")] == [403] * 3
    assert [await put(ADMIN, principal="nobody"), await put(ADMIN, principal=agent["principal"])] == [
        404,
        400,
    ]
    assert [await put(ALICE, token=bad) for bad in ("", "a\nb", "é", "x" * 20_000)] == [400] * 4
    bob = await gateway.connect("modern", BOB)
    assert "an admin has to connect one for the agent 'bob'" in text_of(await bob.call("up__whoami"))
    await paste(gateway, ADMIN, TOKEN_OF["bot"], principal="bob")
    assert (await whoami(bob), await status_of(gateway, BOB), await status_of(gateway)) == (
        "bot",
        "connected",
        "not_connected",
    )
    for token, query in ((BOB, {}), (ALICE, {"principal": "bob"})):
        assert (await gateway.rest("DELETE", "/v1/connections/up", token, params=query))[0] == 403
    assert (await gateway.rest("GET", "/v1/connections", ALICE, params={"principal": "bob"}))[0] == 403
    assert [each["principal"] for each in (await gateway.get("/v1/connections/up"))["items"]] == ["bob"]
    assert (await gateway.cli("connections", "remove", "up", "--principal", "bob")).status == 0
    assert await whoami(bob) == "connection_required"
    assert [
        (each["actor"], each["action"], each["details"]["principal"])
        for each in await audit(gateway, action="connection.*")
    ] == [
        ("root", "connection.created", "bob"),
        ("root", "connection.deleted", "bob"),
    ]


async def test_one_admin_connects_for_all(serve, hosted, authorizer, visit):
    gateway = await serve(
        {"up": by_oauth(server := await hosted(), "admin")}, auth={"tokens": TOKENS, "anonymous": True}
    )
    clients = [await gateway.connect("modern", token) for token in (ALICE, BOB, None)]
    stream = await clients[1].listen()
    assert "an admin has to connect it" in text_of(await clients[0].call("up__whoami"))
    assert "until an admin connects" in (await gateway.upstream("up"))["warnings"][0]
    assert "An admin connects" in await sign_in_there(await visit(gateway, ALICE), authorizer, "ada")
    assert "is connected" in await sign_in_there(await visit(gateway, ADMIN), authorizer, "company")
    assert (await stream.next())["method"] == "notifications/tools/list_changed"
    assert [await whoami(client) for client in clients] == ["company"] * 3 and len(
        server.seen("tools/list")
    ) == 1
    status = await gateway.upstream("up")
    assert (status["era"], status["tools"][-1], status["warnings"]) == ("modern", "up__of_company", [])
    authorizer.tokens.clear(), authorizer.refresh_tokens.clear()
    assert await whoami(clients[0]) == "connection_required"
    assert "connected again" in (await gateway.until_health("up", "down"))["last_error"]
    assert (await gateway.rest("DELETE", "/v1/connections/up", ALICE))[0] == 403
    assert (await gateway.rest("DELETE", "/v1/connections/up"))[0] == 204
    assert await whoami(clients[0]) == "connection_required"


async def test_connect_is_offered_to_whoever_policy_leaves_a_tool_and_is_never_held(pasting):
    rules = [
        {"tools": ["up__who*"], "when": 'principal.id == "alice"', "effect": "approve"},
        {"tools": ["*"], "prompts": ["*"], "resources": ["*"], "effect": "deny"},
    ]
    gateway, _ = await pasting(rules=rules)
    alice, fay = await gateway.connect("modern"), await gateway.connect("modern", FAY)
    assert "up__connect" in await alice.tool_names() and await whoami(alice) == "connection_required"
    assert not [name for name in await fay.tool_names() if name.startswith("up__")]
    assert "Unknown tool" in (await fay.error("tools/call", name="up__connect"))["message"]
    assert (await gateway.get("/v1/connections", FAY))["items"] == []
    assert (await gateway.rest("PUT", "/v1/connections/up", FAY, json={"token": "abc"}))[0] == 404
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    assert "is connected" in await whoami(alice, "up__connect") and not await gateway.pending()


async def test_nothing_is_sent_for_someone_whom_policy_has_since_left_nothing(pasting):
    gateway, server = await pasting("legacy", rules=[{"tools": ["*"], "effect": "allow"}])
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    await gateway.reconfigure(
        rules=[{"tools": ["*"], "prompts": ["*"], "resources": ["*"], "effect": "deny"}]
    )
    await gateway.reconfigure(upstreams={"up": by_token(server) | {"timeout": "9s"}})  # forgets the trial
    await eventually(lambda: not server.sessions)
    server.turns.clear()
    client = await gateway.connect("legacy")
    assert await client.tool_names() == [] and await client.error("tools/call", name="up__whoami")
    assert await client.error("resources/read", uri="file:///a")
    assert (await gateway.get("/v1/upstreams/up", ALICE))["tools"] == [] and not server.turns


async def test_a_resource_that_only_an_unconnected_server_could_have_gets_the_link(serve, hosted, puppet):
    gateway = await serve({"plain": await puppet("modern"), "up": by_token(await hosted())})
    error = await (await gateway.connect("modern")).error("resources/read", uri="wiki://home")
    assert error["data"]["mcp-gateway/outcome"]["code"] == "connection_required"


@pytest.mark.slow
async def test_a_server_on_http_with_sse_takes_connections_too(serve, sdk_server):
    gateway = await serve({"up": sdk_server("legacy", "sse") | {"connect": {"token": {}}}})
    await gateway.until_health("up", "healthy")
    assert (await paste(gateway, ALICE, "abc"))["error"] is None
    assert "isError" not in await (await gateway.connect("modern")).call("up__test_simple_text")
    assert (await gateway.get("/v1/upstreams/up", ALICE))["transport"] == "sse"
