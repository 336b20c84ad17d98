"""The gateway as the authorization server of its own endpoints."""

import asyncio
import base64
import json

import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from gateway.auth.oauth_server.tokens import GRACE_SECONDS
from gateway.store.engines import open_store
from tests.support.harness import ALICE, BOB, FAY
from tests.support.oauth import (
    CALLBACK,
    OAUTH,
    OAuthClient,
    answer_of,
    audit,
    press,
    signed_in_client,
    status_with,
)
from tests.support.waiting import eventually
from tests.support.wire import ERAS, receipt_of, text_of

DAY = 86400


@pytest.fixture
async def gateway(serve, puppet):
    return await serve({"up": await puppet("modern"), "other": await puppet("modern")}, auth=OAUTH)


@pytest.fixture
async def fay(gateway, visit):
    return await visit(gateway, FAY)


@pytest.mark.parametrize(
    ("mode", "path", "tool"),
    [("auto", "/mcp", "up__echo"), ("legacy", "/mcp", "up__echo"), ("auto", "/mcp/up", "echo")],
)
async def test_the_official_client_needs_only_the_url(gateway, fay, http, mode, path, tool):
    async def allow(url):
        return await answer_of(http.get((await press(fay, url)).location))

    async def browse(url):
        visits.append(asyncio.ensure_future(allow(url)))

    visits, url = [], f"http://localhost:{gateway.port}{path}"
    async with (
        httpx2.AsyncClient(auth=BrowserAuth("Coding Agent", open_url=browse), trust_env=False) as signing_in,
        Client(streamable_http_client(url, http_client=signing_in), mode=mode) as client,
    ):
        assert (await client.call_tool(tool, {"a": 1})).content[0].text == '{"a": 1}'
    assert [(await each).status for each in visits] == [200]
    ((event,), (grant,)) = await gateway.events(), (await gateway.get("/v1/me/grants", FAY))["items"]
    assert (event["principal"], event["owner"], event["credential"]) == (
        "fay/coding-agent",
        "fay",
        grant["id"],
    )
    assert grant["resource"] == url


async def test_a_token_is_an_agents_with_its_persons_groups_and_no_roles(serve, puppet, visit):
    rule = {"tools": ["up__echo"], "effect": "approve"}
    gateway = await serve({"up": await puppet("modern")}, [rule], auth=OAUTH, approvals={"hold": "1ms"})
    client = await signed_in_client(gateway, await visit(gateway, FAY), scope="admin approver")
    who = await gateway.get("/v1/whoami", client.token)
    assert who | {"credential": ""} == {
        "id": "fay/test-client",
        "kind": "agent",
        "owner": "fay",
        "groups": ["finance"],
        "roles": [],
        "credential": "",
    }
    held = receipt_of(await gateway.wire("modern", BOB).call("up__echo"))
    assert await gateway.decide(held, token=client.token) == 403
    assert await status_with(gateway, client.token, "/v1/me/grants") == 403
    assert (await (await visit(gateway)).sign_in(client.token)).status == 401


async def test_it_is_off_until_it_is_configured_and_a_reload_can_turn_it_off(gateway, fay):
    client, well_known = await signed_in_client(gateway, fay), "/.well-known/oauth-authorization-server"
    metadata = await gateway.get(well_known, None)
    assert metadata["issuer"] == client.base and metadata["code_challenge_methods_supported"] == ["S256"]
    resource = await gateway.get("/.well-known/oauth-protected-resource/mcp", None)
    assert resource["authorization_servers"] == [client.base] and "scopes_supported" not in resource

    await gateway.reconfigure(auth={"tokens": OAUTH["tokens"]})
    assert await status_with(gateway, client.token) == 401
    assert await status_with(gateway, None, well_known) == 404
    refused = await client.try_to_register(), await client.ask(), await client.try_to_refresh()
    assert [answer.status for answer in (*refused, await client.post("device"))] == [404] * 4


@pytest.mark.parametrize("button", ["allow", "deny"])
async def test_the_answer_has_the_state_and_the_issuer(gateway, fay, button):
    client = await OAuthClient(gateway, redirect_uri="cursor://anysphere.cursor-mcp/cb?keep=a%20b").register()
    answer = await press(fay, client.url(), button)
    assert answer.status == 303 and str(answer.location).startswith(f"{client.redirect_uri}&")
    query = dict(answer.location.query)
    assert (
        bool(query.pop("code", None)) == (button == "allow") == (query.pop("error", None) != "access_denied")
    )
    assert query == {"keep": "a b", "state": "a state & more", "iss": client.base}


async def test_a_request_survives_the_sign_in_even_if_it_is_long(gateway, visit):
    client, visitor, state = await OAuthClient(gateway).register(), await visit(gateway), "é&%+ /" * 110
    page = await answer_of(visitor.http.get(client.url(state=state)))
    assert page.url.path == "/console/sign-in" and "A client wants to connect" in page.text
    consent = await visitor.sign_in(ALICE, next=page.url.query["next"])
    answer = await press(visitor, client.base + consent.path)
    assert answer.location.query["state"] == state
    too_long = await client.ask(state="x" * 2400)
    assert too_long.status == 400 and "longer than" in too_long.text


async def test_a_legacy_client_sends_no_resource_and_perhaps_no_redirect_uri(gateway, fay):
    client = await OAuthClient(gateway).register()
    client.keep(
        await client.redeem(await client.code(fay, resource=None, redirect_uri=None), redirect_uri=None)
    )
    assert text_of(await (await gateway.connect("legacy", client.token)).call("up__echo")) == "{}"


@pytest.mark.parametrize("spelling", ["{base}/mcp/", "{BASE}/mcp", "{base}", "{base}/"])
async def test_the_main_resource_may_be_spelled_in_several_ways(gateway, fay, spelling):
    client = await OAuthClient(gateway).register()
    resource = spelling.format(base=client.base, BASE=client.base.upper())
    client.keep(await client.redeem(await client.code(fay, resource=resource), resource=f"{client.base}/mcp"))
    assert await status_with(gateway, client.token) == 200


async def test_a_loopback_client_may_listen_on_any_port(gateway, fay):
    client = await OAuthClient(gateway).register()
    client.redirect_uri = CALLBACK.replace("4000", "51234")
    assert await status_with(gateway, (await client.sign_in(fay)).token) == 200


@pytest.mark.parametrize("method", [None, "client_secret_post"])
async def test_a_client_with_a_secret_must_send_it(gateway, fay, method):
    client = await OAuthClient(gateway).register(token_endpoint_auth_method=method)
    code = await client.code(fay)
    for wrong in (None, "wrong"):
        assert (await client.redeem(code, client_secret=wrong)).json["error"] == "invalid_client"
    basic = {"Authorization": "Basic " + base64.b64encode(f"{client.id}:{client.secret}".encode()).decode()}
    client.keep(await client.redeem(code, headers=basic, client_id=None))
    assert (await client.try_to_refresh()).status == 401
    assert (await client.try_to_refresh(client_secret=client.secret)).status == 200


@pytest.mark.every_store
async def test_a_code_works_once_even_if_it_is_sent_many_times_at_once(gateway, fay):
    client = await OAuthClient(gateway).register()
    code = await client.code(fay)
    answers = await asyncio.gather(*(client.redeem(code) for _ in range(8)))
    assert sorted(answer.status for answer in answers) == [200] + [400] * 7


@pytest.mark.every_store
async def test_a_client_that_refreshes_twice_at_once_gets_the_same_tokens(gateway, fay, clock):
    client = await signed_in_client(gateway, fay)
    earlier, first = client.token, client.refresh_token
    answers = await asyncio.gather(*(client.try_to_refresh() for _ in range(8)))
    assert len({(each.json["access_token"], each.json["refresh_token"]) for each in answers}) == 1
    assert client.keep(answers[0]).refresh_token != first and client.token != earlier
    assert [await status_with(gateway, token) for token in (earlier, client.token)] == [200, 200]
    clock.advance(GRACE_SECONDS + 1)
    await client.refresh()


async def test_tokens_expire_and_each_refresh_extends_the_grant(gateway, fay, clock):
    client = await signed_in_client(gateway, fay)
    for _ in range(2):
        clock.advance(29 * DAY)
        assert await status_with(gateway, client.token) == 401
        answer = await client.try_to_refresh()
        assert answer.json["expires_in"] in (3599, 3600) and answer.headers["Cache-Control"] == "no-store"
        assert await status_with(gateway, client.keep(answer).token) == 200
    clock.advance(31 * DAY)
    assert (await client.try_to_refresh()).json["error"] == "invalid_grant"
    assert (await gateway.get("/v1/me/grants", FAY))["items"] == []


@pytest.mark.every_store
async def test_tokens_are_stored_hashed_and_survive_a_restart(gateway, fay, serve, store_url, clock, logs):
    client = await OAuthClient(gateway).register(token_endpoint_auth_method="client_secret_post")
    code = await client.code(fay)
    client.keep(await client.redeem(code, client_secret=client.secret))
    store = await open_store(store_url, clock)
    kept = repr([write async for write in store.dump()]) + repr(logs)
    await store.close()
    for secret in (code, client.secret, client.token, client.refresh_token, client.refresh_token[:-48]):
        assert secret[-30:] not in kept

    await gateway.stop()
    again = await serve(auth=OAUTH, server={"port": gateway.port})
    assert await status_with(again, client.token) == 200
    assert (await client.try_to_refresh(client_secret=client.secret)).status == 200


async def test_a_token_costs_no_more_reads_than_a_key(gateway, fay, store_class, monkeypatch, clock):
    tokens = (await gateway.mint(principal="carol"))["key"], (await signed_in_client(gateway, fay)).token
    tables = []

    def counting(read):
        return lambda self, table, *rest, **options: (
            tables.append(table) or read(self, table, *rest, **options)
        )

    for token in tokens:
        await gateway.wire("modern", token).call("up__echo")
    await eventually(lambda: _have_been_used(gateway))
    for name in ("get", "scan"):
        monkeypatch.setattr(store_class, name, counting(getattr(store_class, name)))

    async def reads_for(token):
        clock.advance(1)  # past the cache
        tables.clear()
        await gateway.wire("modern", token).call("up__echo")
        return sum(table in ("keys", "grants", "confirmations", "principals") for table in tables)

    for token in tokens:  # the least, since news of the changes above empties other caches too
        assert min([await reads_for(token) for _ in range(5)]) == 1


async def _have_been_used(gateway):
    lists = await gateway.get("/v1/keys"), await gateway.get("/v1/me/grants", FAY)
    return all(each["items"][0]["last_used_at"] for each in lists)


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("by", ["its person", "its access token", "its refresh token"])
async def test_revoking_a_grant_ends_its_tokens_streams_and_held_calls(serve, puppet, visit, era, by):
    rule = {"tools": ["up__echo"], "effect": "approve"}
    gateway = await serve({"up": await puppet("modern")}, [rule], auth=OAUTH, approvals={"hold": "1ms"})
    alice = await visit(gateway, ALICE)
    kept, client = await signed_in_client(gateway, alice), await signed_in_client(gateway, alice)
    wire = await gateway.connect(era, client.token)
    held, stream = receipt_of(await wire.call("up__echo")), await wire.listen()
    grant = (await gateway.get("/v1/whoami", client.token))["credential"]
    assert (await gateway.rest("DELETE", f"/v1/me/grants/{grant}", FAY))[0] == 404
    if by == "its person":
        assert (await gateway.rest("DELETE", f"/v1/me/grants/{grant}", ALICE))[0] == 204
    else:
        token = client.token if by == "its access token" else client.refresh_token
        assert (await kept.post("revoke", token=token)).json["error"] == "invalid_grant"
        assert [(await client.post("revoke", token=token)).status for _ in range(2)] == [200, 200]
    await stream.rest()
    await gateway.until_listed_as("cancelled", held)
    assert [await status_with(gateway, each.token) for each in (client, kept)] == [401, 200]
    assert (await client.try_to_refresh()).json["error"] == "invalid_grant"
    assert [record["target"] for record in await audit(gateway, action="grant.revoked")] == [grant]


async def test_a_refresh_does_not_cancel_what_the_earlier_token_began(serve, puppet, visit, clock):
    rule = {"tools": ["up__echo"], "effect": "approve"}
    approvals = {"hold": "1ms", "expire": "2h"}
    gateway = await serve({"up": await puppet("modern")}, [rule], auth=OAUTH, approvals=approvals)
    client = await signed_in_client(gateway, await visit(gateway, ALICE))
    held = receipt_of(await gateway.wire("modern", client.token).call("up__echo", a=1))
    clock.advance(3601)
    assert await gateway.decide(held) == 200
    assert json.loads(
        text_of(await gateway.wire("modern", (await client.refresh()).token).collect(held))
    ) == {"a": 1}


async def test_a_client_does_not_take_the_name_of_a_service_agent(gateway, fay):
    await gateway.mint(principal="fay/test-client", kind="agent", owner="fay", groups=["builds"])
    client = await signed_in_client(gateway, fay)
    assert (await gateway.get("/v1/whoami", client.token))["id"] == "fay/test-client-2"


async def test_a_client_keeps_its_agent_and_one_from_elsewhere_gets_another(gateway, fay):
    names = []
    for uri in (
        CALLBACK,
        "https://a.example/cb",
        "http://localhost:5/other",
        "https://b.example/cb",
        "https://a.example/",
    ):
        client = await (await OAuthClient(gateway, redirect_uri=uri).register()).sign_in(fay)
        names.append((await gateway.get("/v1/whoami", client.token))["id"].removeprefix("fay/test-client"))
    assert names == ["", "-2", "", "-3", "-2"]


async def test_a_token_request_need_not_repeat_the_redirect_uri(gateway, fay):
    client = await OAuthClient(gateway).register()
    assert (await client.redeem(await client.code(fay), redirect_uri=None)).status == 200


async def test_a_person_has_only_so_many_grants(gateway, fay, monkeypatch):
    monkeypatch.setattr("gateway.auth.oauth_server.grants.MAX_PER_PERSON", 2)
    first, second = await signed_in_client(gateway, fay), await signed_in_client(gateway, fay)
    await first.refresh()
    third = await signed_in_client(gateway, fay)
    assert [await status_with(gateway, each.token) for each in (first, second, third)] == [200, 401, 200]


@pytest.mark.every_store
async def test_unused_registrations_are_bounded_and_expire(gateway, fay, clock, monkeypatch):
    monkeypatch.setattr("gateway.auth.oauth_server.registrations.MAX_UNUSED", 3)
    monkeypatch.setattr("gateway.auth.oauth_server.registrations.EVICTED_AT_ONCE", 1)
    clients = [await signed_in_client(gateway, fay)] + [
        await OAuthClient(gateway).register() for _ in range(5)
    ]
    assert [(await each.ask()).status for each in clients] == [303, 400, 400, 303, 303, 303]
    clock.advance(DAY + 1)
    assert [(await each.ask()).status for each in clients] == [303] + [400] * 5


async def test_allow_redirects_narrows_new_clients_and_stops_earlier_ones(gateway, fay):
    clients = [
        await (await OAuthClient(gateway, redirect_uri=uri).register()).sign_in(fay)
        for uri in ("https://chat.example.com/cb", "https://other.example.com/cb", CALLBACK)
    ]
    oauth = {"enabled": True, "allow_redirects": ["https://chat.example.com"]}
    await gateway.reconfigure(auth=OAUTH | {"oauth": oauth})
    assert [await status_with(gateway, each.token) for each in clients] == [200, 401, 200]
    assert [(await each.ask()).status for each in clients] == [303, 400, 303]
    mixed = await clients[0].try_to_register(redirect_uris=[each.redirect_uri for each in clients])
    assert mixed.json["redirect_uris"] == ["https://chat.example.com/cb", CALLBACK]
    assert "allow_redirects" in (await clients[1].try_to_register()).json["error_description"]


@pytest.mark.parametrize(
    ("endpoint", "body", "status", "error"),
    [
        ("register", b"{", 400, "invalid_client_metadata"),
        ("register", b"[" * 5000, 400, "invalid_client_metadata"),
        ("register", b'{"redirect_uris": []}', 400, "invalid_client_metadata"),
        (
            "register",
            b'{"redirect_uris": ["https://a.example/"], "client_name": "\\ud800"}',
            400,
            "invalid_client_metadata",
        ),
        ("register", b" " * 20_000, 413, "invalid_request"),
        ("token", b"", 400, "unsupported_grant_type"),
        ("token", b"grant_type=password&username=a&password=b", 400, "unsupported_grant_type"),
        ("token", b'grant_type=\xff"%00', 400, "unsupported_grant_type"),
        ("token", b"grant_type=refresh_token&client_id=%00&refresh_token=%ff", 400, "invalid_client"),
        ("token", b"grant_type=refresh_token&client_id=mcp-gateway-cli", 400, "invalid_request"),
        ("token", b"grant_type=a&grant_type=b", 400, "invalid_request"),
        ("token", b"a=b&" * 100, 400, "invalid_request"),
        ("revoke", b"client_id=mcp-gateway-cli", 400, "invalid_request"),
        ("device", b"client_id=other", 400, "unauthorized_client"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_bad_input_gets_an_oauth_error(serve, http, endpoint, body, status, error):
    gateway, headers = await serve(auth=OAUTH), {"Content-Type": "application/x-www-form-urlencoded"}
    answer = await answer_of(http.post(f"{gateway.url}/oauth/{endpoint}", data=body, headers=headers))
    assert (answer.status, answer.json["error"]) == (status, error) and answer.json["error_description"]
