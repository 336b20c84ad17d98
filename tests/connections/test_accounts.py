"""Whose account a call uses, and that nothing of one account reaches another."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from aiohttp import web

from gateway.store.contract import StoreError
from gateway.upstream.health import CHECK_SECONDS
from tests.servers.hosted import NAME
from tests.servers.puppet import Failure, text
from tests.support.connections import TOKEN_OF, by_oauth, by_token, paste, sign_in_there, status_of, whoami
from tests.support.harness import ADMIN, ALICE, BOB, FAY, GUS, TOKENS
from tests.support.oauth import OAUTH, audit, personal_key
from tests.support.processes import is_running, unruly
from tests.support.waiting import eventually
from tests.support.wire import ASKABLE, ERAS, TASKS, outcome_of, text_of, value_of

PAIRS = [(client, upstream) for client in ERAS for upstream in ERAS]


async def as_checks_go_by(clock, waiting):
    waiting = asyncio.ensure_future(waiting)
    while not (await asyncio.wait([waiting], timeout=0.1))[0]:
        clock.advance(CHECK_SECONDS)
    return waiting.result()


def child(**more):
    return unruly(connect={"token": {"env": "TICKETS", "help": "Make one under Settings"}}, **more)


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


@pytest.mark.parametrize("era", ERAS)
async def test_only_the_holders_clients_hear_of_connecting_and_disconnecting(pasting, era):
    gateway, _ = await pasting()
    agent = await gateway.connect(era, (await personal_key(gateway, ALICE))["key"])
    own, others = await agent.listen(), await (await gateway.connect(era, BOB)).listen()

    async def heard():
        while (await own.next())["method"] != "notifications/tools/list_changed":
            pass
        return await agent.tool_names()

    await paste(gateway, ALICE, TOKEN_OF["ada"])
    assert "up__whoami" in await heard()
    assert (await gateway.rest("DELETE", "/v1/connections/up", ALICE))[0] == 204
    assert await heard() == ["up__connect"]
    await gateway.stop()
    assert "list_changed" not in json.dumps(await others.rest())


@pytest.mark.parametrize("upstream_era", ERAS)
async def test_one_persons_401_is_theirs_alone_and_passes_with_the_servers_fault(pasting, upstream_era):
    gateway, server = await pasting(upstream_era)
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    await paste(gateway, FAY, TOKEN_OF["fern"])
    await paste(gateway, GUS, "never-was-a-token")
    alice, fay, gus = [await gateway.connect("modern", token) for token in (ALICE, FAY, GUS)]
    assert await whoami(alice) == "ada" and await gus.tool_names() == ["up__connect"]
    del server.pasted[f"Bearer {TOKEN_OF['ada']}"]
    assert [await whoami(each) for each in (alice, gus, fay)] == ["connection_required"] * 2 + ["fern"]
    assert [await status_of(gateway, token) for token in (ALICE, GUS, FAY)] == [
        "rejected",
        "rejected",
        "connected",
    ]
    status = await gateway.upstream("up")
    assert (status["health"], status["last_error"]) == ("healthy", None)
    assert await whoami(alice, "up__connect") == "connection_required"
    server.pasted[f"Bearer {TOKEN_OF['ada']}"] = "ada"
    assert await whoami(alice) == "ada"

    async def is_connected():
        return await status_of(gateway) == "connected"

    await eventually(is_connected)


async def test_an_outage_is_the_upstreams_and_its_end_is_announced(pasting, clock):
    gateway, server = await pasting()
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    await server.stop()
    stream = await (client := await gateway.connect("modern")).listen()
    assert await whoami(client) == "upstream_unavailable" and await client.tool_names() == []
    await as_checks_go_by(clock, gateway.until_health("up", "down"))
    await server.start()
    assert (await as_checks_go_by(clock, stream.next()))["method"] == "notifications/tools/list_changed"
    assert await whoami(client) == "ada" and await status_of(gateway) == "connected"


async def test_an_unused_account_sends_nothing_and_keeps_no_session(pasting, clock):
    gateway, server = await pasting("legacy")
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    client = await gateway.connect("modern")
    assert await whoami(client) == "ada"
    await eventually(lambda: len(server.sessions) == 1)
    sent, probes = len(server.turns), server.turned_away
    await as_checks_go_by(clock, eventually(lambda: server.turned_away > probes + 1))
    assert len(server.turns) == sent
    clock.advance(3600)
    await eventually(lambda: not server.sessions)
    assert await whoami(client) == "ada"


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


async def test_a_token_goes_in_the_header_that_the_operator_names(serve, hosted):
    server = await hosted(header="X-Api-Key")
    server.pasted["key=abc"] = "ada"
    gateway = await serve({"up": by_token(server, header="x-api-key", format="key={token}")})
    await paste(gateway, ALICE, "abc")
    assert await whoami(await gateway.connect("modern")) == "ada"
    assert "Authorization" not in server.seen("tools/call")[0].headers


async def test_a_subscription_goes_on_under_the_next_account(pasting):
    gateway, server = await pasting("legacy", resources={"subscribe": True})
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    stream = await (await gateway.connect("modern")).listen("file:///a")
    await paste(gateway, ALICE, TOKEN_OF["fern"])
    assert await stream.next_update() == "file:///a"
    assert server.names("resources/subscribe") == ["ada", "fern"]


async def test_each_person_has_their_own_process_with_their_own_token(serve, tmp_path, clock):
    starts = tmp_path / "starts"
    gateway = await serve({"up": child(env={"STARTS": str(starts)})})
    await gateway.until_health("up", "healthy")
    alice, fay = await gateway.connect("legacy"), await gateway.connect("modern", FAY)
    assert await whoami(alice, "up__pid") == "connection_required" and not starts.exists()
    assert (await gateway.get("/v1/connections", ALICE))["items"][0]["help"] == "Make one under Settings"
    await paste(gateway, ALICE, "short-a")
    await paste(gateway, FAY, "short-f")
    assert [value_of(await each.call("up__env"))["TICKETS"] for each in (alice, fay)] == [
        "short-a",
        "short-f",
    ]
    own = {value_of(await each.call("up__pid")) for each in (alice, fay)}
    await eventually(lambda: {pid for pid in map(int, starts.read_text().split()) if is_running(pid)} == own)
    pid = value_of(await fay.call("up__pid"))
    await gateway.rest("DELETE", "/v1/connections/up", FAY)
    assert await whoami(fay, "up__pid") == "connection_required"
    await eventually(lambda: not is_running(pid))


async def test_max_sessions_counts_the_processes_of_all_accounts(serve, tmp_path):
    starts = tmp_path / "starts"
    gateway = await serve({"up": child(env={"STARTS": str(starts)}, max_sessions=4, protocol="legacy")})
    for number in range(6):
        key = (await gateway.mint(principal=f"person-{number}"))["key"]
        await paste(gateway, key, f"t-{number}")
        assert (
            value_of(await (await gateway.connect("modern", key)).call("up__env"))["TICKETS"] == f"t-{number}"
        )
        assert sum(is_running(int(pid)) for pid in starts.read_text().split()) <= 4


async def test_a_child_that_exits_on_a_token_says_why_to_its_person_alone(serve):
    gateway = await serve(
        {"up": child() | {"args": ["-c", "raise SystemExit('Invalid API token')"]}}, auth=OAUTH
    )
    assert "It last said: Invalid API token" in (await paste(gateway, ALICE, "abc"))["error"]
    (shown,) = (await gateway.get("/v1/connections", (await personal_key(gateway, ALICE))["key"]))["items"]
    assert "exited" in shown["error"] and "Invalid" not in shown["error"]
    assert "check their token" in text_of(await (await gateway.connect("modern")).call("up__pid"))
    assert (await gateway.upstream("up"))["health"] == "healthy"


async def test_a_missing_command_or_a_wrong_path_is_down_before_anyone_connects(serve, authorizer):
    lost = {"url": f"http://127.0.0.1:{authorizer.port}/typo", "connect": {"token": {}}}
    gateway = await serve({"up": child() | {"command": "no-such-program"}, "lost": lost})
    assert "is `url` its MCP endpoint" in (await gateway.until_health("lost", "down"))["last_error"]
    assert "`command` was not found" in (await gateway.until_health("up", "down"))["last_error"]


@pytest.mark.every_store
async def test_a_token_that_the_server_repeats_reaches_no_client_log_event_admin_or_export(
    serve, hosted, logs, tmp_path, visit
):
    secret, server = 'qzx/9f3"Kd81-plain', await hosted("legacy")
    server.pasted[f"Bearer {secret}"] = "ada"
    leaky = "import os, sys; print('using', os.environ['T'], file=sys.stderr); print(os.environ['T'])"
    crashing = {"command": "python", "args": ["-c", leaky], "connect": {"token": {"env": "T"}}}
    gateway = await serve(
        {"up": by_token(server), "child": child(), "crash": crashing}, activity={"arguments": "full"}
    )

    async def repeat(turn):
        said = turn.headers["Authorization"]
        if turn.params["name"] == "edit":
            raise Failure(-32000, f"bad {said}", seen=said)
        await turn.send(
            method="notifications/progress", params={"progress": 1, "message": said, **turn.params["_meta"]}
        )
        return text(said, isError=True)

    server.on["tools/call"] = repeat
    seen = [await paste(gateway, ALICE, secret, name) for name in ("up", "child", "crash")]
    client = await gateway.connect("modern")
    for name in ("up__whoami", "up__edit", "child__env", "crash__any"):
        seen += await (await client.send("tools/call", {"name": name, "_meta": {"progressToken": 1}})).rest()
    assert (
        json.dumps(seen).count("[redacted]") == 6 and outcome_of(seen[-1]["result"]) == "upstream_unavailable"
    )
    for path in ("activity", "audit", "upstreams", "connections/up", "connections?principal=alice"):
        seen.append((await gateway.rest("GET", f"/v1/{path}"))[1])
    seen += [(await (await visit(gateway, key)).get("/connect/up")).text for key in (ADMIN, ALICE)]
    assert (await gateway.cli("store", "export", "-c", gateway.file, tmp_path / "all.jsonl")).status == 0
    assert any(line.get("text") == "using [redacted]" for line in logs)
    assert "Kd81" not in f"{seen} {logs} {(tmp_path / 'all.jsonl').read_text()}"


@pytest.mark.every_store
async def test_a_changed_destination_inherits_no_token_and_any_other_change_keeps_it(pasting, hosted, serve):
    gateway, server = await pasting()
    (elsewhere := await hosted()).pasted = server.pasted
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    client = await gateway.connect("modern")
    for upstream, account, status in (
        (by_token(server, help="New words") | {"timeout": "9s"}, "ada", "connected"),
        (by_token(elsewhere), "connection_required", "obsolete"),
        (child(), "connection_required", "obsolete"),
        (by_token(server, "admin"), "connection_required", "not_connected"),
        (by_token(server), "ada", "connected"),
    ):
        await gateway.reconfigure(upstreams={"up": upstream})
        assert (await whoami(client), await status_of(gateway)) == (account, status)
    assert not elsewhere.turns
    await gateway.stop()
    gateway = await serve({"up": by_token(server), "twin": by_token(server)})
    client = await gateway.connect("modern")
    assert [await whoami(client), await whoami(client, "twin__whoami")] == ["ada", "connection_required"]
    await gateway.reconfigure(upstreams={})
    assert await status_of(gateway) == "obsolete"
    assert (await gateway.rest("DELETE", "/v1/connections/up", ALICE))[0] == 204


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["legacy", "stdio"])
async def test_every_replica_knows_of_a_change_by_the_time_it_is_answered(replicas, hosted, kind):
    server = await hosted("legacy")
    server.pasted = {f"Bearer t{number}": f"t{number}" for number in range(3)}
    cluster = await replicas({"up": by_token(server) if kind == "legacy" else child()})
    streams = [await (await node.connect("modern")).listen() for node in cluster.nodes]
    client = await cluster.connect("legacy")

    async def account():
        result = await client.call("up__whoami" if kind == "legacy" else "up__env")
        return (
            outcome_of(result)
            if "isError" in result
            else text_of(result)
            if kind == "legacy"
            else value_of(result)["TICKETS"]
        )

    for number in range(3):
        await paste(cluster, ALICE, f"t{number}")
        assert [await account() for _ in range(4)] == [f"t{number}"] * 4
    await cluster.rest("DELETE", "/v1/connections/up", ALICE)
    assert [await account() for _ in range(2)] == ["connection_required"] * 2
    heard = await asyncio.gather(*(stream.next() for stream in streams))
    assert {each["method"] for each in heard} == {"notifications/tools/list_changed"}
    assert len({turn.session for turn in server.seen("tools/call")}) == (3 if kind == "legacy" else 0)


async def test_what_is_running_is_seen_to_its_end_with_the_account_that_began_it(pasting):
    gateway, server = await pasting("legacy")

    async def ask_first(turn):
        await turn.ask("elicitation/create", message="Sure?", requestedSchema={"type": "object"})
        return text(turn.request[NAME])

    server.on["tools/call"] = ask_first
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    client = await gateway.connect("legacy", capabilities=ASKABLE)
    question = await (stream := await client.send("tools/call", {"name": "up__whoami"})).next()
    await gateway.rest("DELETE", "/v1/connections/up", ALICE)
    await client.respond(question, result={"action": "decline"})
    assert text_of((await stream.last())["result"]) == "ada"
    await eventually(lambda: not server.sessions)


@pytest.mark.every_store
async def test_a_disabled_persons_task_is_cancelled_before_their_connection_goes(pasting):
    gateway, server = await pasting(**TASKS)
    times = dict.fromkeys(("createdAt", "lastUpdatedAt"), "2026-01-01T00:00:00Z")
    server.on["tools/call"] = lambda turn: {"resultType": "task", "taskId": "t", "status": "working", **times}
    server.on["tasks/cancel"] = lambda turn: {}
    await paste(gateway, ALICE, TOKEN_OF["ada"])
    assert "taskId" in await (await gateway.connect("modern", capabilities=TASKS)).call("up__whoami")
    await gateway.cli("people", "disable", "alice")
    await eventually(lambda: audit(gateway, action="connection.deleted"))
    assert server.names("tasks/cancel") == ["ada"]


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
    assert not server.turns


async def test_connections_that_cannot_be_read_hide_no_other_upstream(
    serve, hosted, puppet, store_class, monkeypatch
):
    gateway, get = (
        await serve({"plain": await puppet("modern"), "up": by_token(await hosted())}),
        store_class.get,
    )

    async def fail(self, table, key):
        if table == "connections":
            raise StoreError("it is away")
        return await get(self, table, key)

    monkeypatch.setattr(store_class, "get", fail)
    client = await gateway.connect("modern")
    assert await client.tool_names() == ["plain__echo"]
    assert "store is unavailable" in (await client.error("tools/call", name="up__whoami"))["message"]


async def test_a_401_is_not_taken_for_a_wrong_url_while_looking_for_sse(serve, hosted):
    server = await hosted("legacy")
    server.account_of = lambda request: (
        SimpleNamespace(name="", scopes=["read"]) if request.method == "POST" else None
    )
    server.on |= dict.fromkeys(("server/discover", "initialize"), lambda turn: web.Response(status=405))
    await paste(gateway := await serve({"up": by_token(server)}), ALICE, "revoked")
    assert await whoami(await gateway.connect("modern")) == "connection_required"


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
