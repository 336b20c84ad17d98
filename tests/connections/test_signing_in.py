"""The gateway as an OAuth client: discovery, who it says it is, and whose browser may finish a flow."""

import pytest
from aiohttp import web
from yarl import URL

from gateway.connections.discovery import SetupFault, discover
from gateway.connections.flows import FLOW_SECONDS
from gateway.connections.provider import Providers
from gateway.outbound.challenges import Challenge, bearer_challenge
from gateway.outbound.proxies import Proxies
from gateway.settings.connect import Connect, ConnectOAuth
from gateway.settings.upstream import UpstreamSettings
from tests.servers.hosted import AuthorizationServer, answering
from tests.servers.identity_provider import CLIENT
from tests.support.connections import banner_of, by_oauth, sign_in_there, status_of, whoami
from tests.support.harness import ADMIN, ALICE, BOB, FAY
from tests.support.wire import text_of


async def callback_for(person, http, upstream="up"):
    """Goes as far as the provider's answer, and gives its path in the console."""
    page = await person.get(f"/connect/{upstream}")
    form = {"token": page.text.split('name="token" value="')[1].partition('"')[0]}
    sent = await person.request("POST", f"/connect/{upstream}/authorize", data=form, allow_redirects=False)
    async with http.get(sent.headers["Location"], allow_redirects=False) as answer:
        return URL(answer.headers["Location"]).path_qs.removeprefix("/console")


@pytest.mark.every_store
async def test_it_discovers_everything_and_registers_once(serve_connected, authorizer, visit):
    gateway = await serve_connected()
    await sign_in_there(await visit(gateway, FAY), authorizer, "fern")
    assert [await whoami(await gateway.connect("modern", token)) for token in (ALICE, FAY)] == ["ada", "fern"]
    (registered,), asked = authorizer.registered, authorizer.authorizations[0]
    assert registered["redirect_uris"] == [f"http://localhost:{gateway.port}/console/connect/up/callback"]
    assert (asked["scope"], asked["code_challenge_method"]) == ("read", "S256")
    assert asked["resource"] == authorizer.issued[0].asked["resource"] == gateway.server.url
    (own,) = (await gateway.get("/v1/connections", ALICE))["items"]
    assert (own["connected"], own["scopes"], own["issuer"], own["method"]) == (
        True,
        ["read"],
        authorizer.url,
        "oauth",
    )
    assert (await gateway.rest("PUT", "/v1/connections/up", ALICE, json={"token": "abc"}))[0] == 400


async def test_the_link_carries_no_authority(serve, hosted, authorizer, visit):
    gateway = await serve({"up": by_oauth(await hosted())})
    stranger = await visit(gateway)
    assert (await stranger.get("/connect/up", principal="alice")).path.startswith("/console/sign-in")
    for key, account in ((FAY, "fern"), (ADMIN, "boss")):
        person = await visit(gateway, key)
        assert "alice" not in (await person.get("/connect/up", principal="alice")).text
        authorizer.account = account
        await person.post("/connect/up/authorize?principal=alice")
        assert await whoami(await gateway.connect("modern", key)) == account
    assert "Only an admin" in await sign_in_there(
        await visit(gateway, FAY), authorizer, "fern", principal="alice"
    )
    assert await status_of(gateway) == "not_connected"
    forged = await person.request("POST", "/connect/up/authorize", data={})
    assert forged.status == 403 and len(authorizer.authorizations) == 2
    await sign_in_there(person, authorizer, "bot", principal="bob")
    assert await whoami(await gateway.connect("modern", BOB)) == "bot"


@pytest.mark.every_store
async def test_only_the_browser_and_person_that_began_can_finish(
    serve, hosted, authorizer, visit, http, clock
):
    server = await hosted()
    gateway = await serve({"up": by_oauth(server), "other": by_oauth(server)})
    alice = await visit(gateway, ALICE)
    first, second = await callback_for(alice, http), await callback_for(alice, http)
    for other in (await visit(gateway, FAY), await visit(gateway, ALICE)):
        assert "another browser" in banner_of(await other.request("GET", first))
    assert (
        await (await visit(gateway)).request("GET", first)
    ).path == "/console/sign-in?next=/connect/up?again%3D1"
    assert "another browser" in banner_of(await alice.request("GET", first.replace("/up/", "/other/")))
    assert not authorizer.issued and await status_of(gateway, FAY) == "not_connected"
    for _ in range(2):  # a reload
        assert "is connected" in banner_of(page := await alice.request("GET", first))
    assert "code=" not in page.path and len(authorizer.issued) == 1
    assert "another browser" in banner_of(await alice.request("GET", first + "&again"))
    clock.advance(FLOW_SECONDS)
    assert "took too long" in banner_of(await alice.request("GET", second))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda server, it: setattr(it, "iss", None), "not from the authorization server"),
        (lambda server, it: setattr(it, "iss", it.url + "/"), "not from the authorization server"),
        (lambda server, it: it.metadata.update(issuer="https://other.example"), "calls itself"),
        (lambda server, it: it.metadata.update(code_challenge_methods_supported=["plain"]), "PKCE"),
        (lambda server, it: it.metadata.update(registration_endpoint=None), "/console/connect/up/callback"),
        (
            lambda server, it: it.metadata.update(authorization_endpoint="javascript:alert(1)"),
            "must be https://",
        ),
        (
            lambda server, it: it.instead.update(register=answering(400, error="invalid_redirect_uri")),
            "invalid_redirect_uri",
        ),
        (
            lambda server, it: it.instead.update(token=answering(200, error="bad_verification_code")),
            "bad_verification_code",
        ),
        (
            lambda server, it: it.instead.update(token=answering(200, access_token="a\r\nb: c")),
            "expected form",
        ),
        (lambda server, it: it.instead.update(token=answering(503)), "Try again shortly"),
        (lambda server, it: server.metadata.update(resource=server.url + "-twin"), "another resource"),
        (lambda server, it: server.metadata.update(resource="http://["), "another resource"),
        (lambda server, it: server.metadata.update(authorization_servers=["nonsense"]), "not a URL"),
        (lambda server, it: server.metadata.clear(), "Write client_id, authorize_url and token_url"),
    ],
)
async def test_a_fault_is_named_and_connects_nothing(serve, hosted, authorizer, visit, change, said):
    change(server := await hosted(), authorizer)
    gateway = await serve({"up": by_oauth(server)})
    assert said in await sign_in_there(await visit(gateway, ALICE), authorizer, "ada")
    assert not authorizer.issued and await status_of(gateway) == "not_connected"


async def test_an_error_is_believed_only_from_the_issuer_that_was_asked(
    serve, hosted, authorizer, visit, http
):
    alice = await visit(await serve({"up": by_oauth(await hosted())}), ALICE)
    for iss, said in ((authorizer.url, "Access was not granted"), ("https://other.example", "not from the")):
        back = URL(await callback_for(alice, http)).without_query_params("code")
        assert said in banner_of(
            await alice.request("GET", str(back.update_query(error="access_denied", iss=iss)))
        )


@pytest.mark.parametrize(
    "place", ["metadata", "issuer", "token_endpoint", "authorization_endpoint", "registration_endpoint"]
)
async def test_an_address_that_the_server_names_falls_under_the_webhook_rule(
    serve, hosted, authorizer, visit, receiver, place
):
    server, inside = await hosted(), f"http://127.0.0.1:{receiver.port}/inside"
    written = {} if place == "issuer" else {"issuer": authorizer.url}
    if place == "metadata":
        server.metadata_url = inside
    authorizer.metadata[place] = inside
    gateway = await serve({"up": by_oauth(server, allow_networks=[], **written)})
    assert "connect.oauth.allow_networks" in await sign_in_there(
        await visit(gateway, ALICE), authorizer, "ada"
    )
    assert not receiver.got and not authorizer.authorizations and (written or not authorizer.hits)


async def test_a_name_that_leads_inside_is_refused_behind_a_proxy_too(hosted, proxy):
    async def resolve(host):
        return ["10.0.0.7"]

    (server := await hosted()).metadata["authorization_servers"] = ["https://login.example"]
    settings = UpstreamSettings(url=server.url, connect=Connect(oauth=ConnectOAuth()))
    async with Providers(Proxies({"https": URL(proxy.url)}), resolve).of("up", settings) as provider:
        with pytest.raises(SetupFault, match="allow_networks"):
            await discover(provider, server.url, None)
    assert not proxy.requests


async def test_written_endpoints_need_no_metadata_and_no_other_server_gets_the_secret(
    serve, hosted, authorizer, visit, aiohttp_server, clock
):
    server, rogue = await hosted(), await AuthorizationServer(aiohttp_server, clock).start()
    server.metadata["authorization_servers"], rogue.metadata["token_endpoint"] = (
        [rogue.url],
        f"{authorizer.url}/token",
    )
    endpoints = {"authorize_url": f"{authorizer.url}/authorize", "token_url": f"{authorizer.url}/token"}
    gateway = await serve(
        {"up": by_oauth(server, **CLIENT, **endpoints, scopes=["read", "write"], resource="")}
    )
    assert "is connected" in await sign_in_there(await visit(gateway, ALICE), authorizer, "ada")
    assert (
        authorizer.authorizations[0]["scope"] == "read write"
        and "resource" not in authorizer.authorizations[0]
    )
    assert (await gateway.rest("DELETE", "/v1/connections/up", ALICE))[0] == 204
    assert not rogue.hits and not authorizer.registered


@pytest.mark.parametrize("has_token_url", [False, True])
async def test_a_registered_client_stays_with_its_first_issuer(
    has_token_url, serve_connected, authorizer, aiohttp_server, clock
):
    gateway, moved = (
        await serve_connected(
            oauth=CLIENT | {"token_url": f"{authorizer.url}/token" if has_token_url else None}
        ),
        await AuthorizationServer(aiohttp_server, clock).start(),
    )
    gateway.server.metadata["authorization_servers"] = [moved.url]
    assert "write it as `issuer`" in await sign_in_there(gateway.alice, moved, "ada")
    assert not moved.authorizations and not authorizer.registered
    await gateway.reconfigure(upstreams={"up": by_oauth(gateway.server, **CLIENT, issuer=moved.url)})
    assert await status_of(gateway) == "obsolete"
    assert "is connected" in await sign_in_there(gateway.alice, moved, "ada")


async def test_its_own_document_goes_before_registering(serve, hosted, authorizer, visit, http):
    authorizer.metadata["client_id_metadata_document_supported"] = True
    server, public = await hosted(), "https://localhost:1/ai"
    upstreams = {
        "up": by_oauth(server),
        "private": by_oauth(server, client_metadata_url=""),
        "plain": {"url": server.url},
    }
    gateway = await serve(upstreams, server={"public_url": public})
    document = await gateway.get("/.well-known/oauth-client/up", None)
    assert document["client_id"] == f"{public}/.well-known/oauth-client/up"
    assert document["redirect_uris"] == [f"{public}/console/connect/up/callback"]
    assert (await gateway.rest("GET", "/.well-known/oauth-client/plain", None))[0] == 404
    console = f"{gateway.url}/console"
    async with http.post(f"{console}/sign-in", data={"key": ALICE}, allow_redirects=False) as signed_in:
        cookie = {"Cookie": signed_in.headers["Set-Cookie"].partition(";")[0]}
    async with http.get(console, headers=cookie) as page:
        form = {"token": (await page.text()).split('name="token" value="')[1].partition('"')[0]}
    for name, registrations in (("up", 0), ("private", 1)):
        async with http.post(
            f"{console}/connect/{name}/authorize", data=form, headers=cookie, allow_redirects=False
        ) as sent:
            client_id = URL(sent.headers["Location"]).query["client_id"]
        assert (client_id == document["client_id"], len(authorizer.registered)) == (
            name == "up",
            registrations,
        )


async def test_a_forgotten_registration_is_made_again_on_the_second_try(serve_connected, authorizer, clock):
    gateway = await serve_connected()
    authorizer.instead["authorize"], authorizer.clients = answering(400, error="invalid_client"), {}
    clock.advance(120)
    assert (await gateway.alice.post("/connect/up/authorize")).status == 400
    authorizer.instead.clear()
    assert (
        "is connected" in await sign_in_there(gateway.alice, authorizer, "ada")
        and len(authorizer.registered) == 2
    )


@pytest.mark.parametrize("upstream_era", ["modern", "legacy"])
async def test_a_step_up_adds_the_scope_to_those_from_before(serve_connected, authorizer, upstream_era):
    gateway = await serve_connected(upstream_era)
    gateway.server.needs["edit"], client = "write", await gateway.connect("modern")
    assert "more access than the connected account has given (write)" in text_of(
        await client.call("up__edit")
    )
    assert (await whoami(client), await status_of(gateway)) == ("ada", "needs_scopes")
    await sign_in_there(gateway.alice, authorizer, "ada")
    assert authorizer.authorizations[-1]["scope"] == "read write"
    assert (await whoami(client, "up__edit"), await status_of(gateway)) == ("ada", "connected")


@pytest.mark.parametrize(("is_always_new", "sign_ins"), [(False, 1), (True, 3)])
async def test_step_ups_are_bounded(serve_connected, authorizer, is_always_new, sign_ins):
    gateway = await serve_connected()
    authorizer.withheld_scopes, client = {"write"}, await gateway.connect("modern")
    for number in range(sign_ins + 1):
        gateway.server.needs["edit"] = f"scope-{number}" if is_always_new else "write"
        if (code := await whoami(client, "up__edit")) == "connection_required":
            await sign_in_there(gateway.alice, authorizer, "ada")
    assert (code, len(authorizer.authorizations), await whoami(client)) == (
        "upstream_unavailable",
        1 + sign_ins,
        "ada",
    )


async def test_a_scope_that_the_provider_refuses_does_not_spoil_later_sign_ins(serve_connected, authorizer):
    async def refuse_admin(request):
        if "admin" in request.query["scope"]:
            answer = {"error": "invalid_scope", "state": request.query["state"], "iss": authorizer.url}
            raise web.HTTPFound(URL(request.query["redirect_uri"]).with_query(answer))

    gateway = await serve_connected()
    gateway.server.needs["edit"], authorizer.instead["authorize"] = "admin", refuse_admin
    assert await whoami(await gateway.connect("modern"), "up__edit") == "connection_required"
    assert "invalid_scope" in await sign_in_there(gateway.alice, authorizer, "ada")
    assert "is connected" in await sign_in_there(gateway.alice, authorizer, "ada")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["Bearer"], Challenge()),
        (['Basic realm="Bearer scope=x"'], None),
        (
            ['Basic realm="a, b", scope=no, BEARER Scope="a b a",error = insufficient_scope, DPoP scope=no'],
            Challenge("insufficient_scope", ("a", "b")),
        ),
        (
            [
                "Negotiate YWJj==",
                'Bearer error_description="a \\"b\\", scope=no", resource_metadata="https://a/b?c=d,e"',
            ],
            Challenge(resource_metadata="https://a/b?c=d,e"),
        ),
        (['Bearer scope="a \x1b é", =, ,"'], Challenge(scopes=("a",))),
    ],
)
def test_a_challenge_is_read_among_others(lines, expected):
    assert bearer_challenge(lines) == expected
