import pytest
from yarl import URL

from gateway.console.sessions import KEY_SECONDS, OIDC_SECONDS, TABLE
from gateway.store.engines import open_store
from tests.servers.identity_provider import CLIENT
from tests.support.harness import ADMIN, ALICE, BOB, TOKENS


async def test_only_a_users_credential_signs_in(serve, provider, visit):
    gateway = await serve(auth={"tokens": TOKENS, "jwt": [provider.settings()], "anonymous": True})
    for_one_upstream = provider.jwt(aud="https://mcp.example.com/mcp/shop")
    for bad in ("", "wrong", "é\0", BOB, for_one_upstream):
        refused = await (await visit(gateway)).sign_in(bad)
        assert refused.status == 401 and "Set-Cookie" not in refused.headers
    for good in (ALICE, f" {ALICE}\n", provider.jwt()):
        assert await (await visit(gateway, good)).is_signed_in()


async def test_a_session_ends_with_its_credential_its_time_or_signing_out(serve, visit, clock, store_url):
    gateway = await serve()
    key = await gateway.mint(principal="carol")
    revoked, leaving, staying = [await visit(gateway, secret) for secret in (key["key"], ALICE, ALICE)]
    store = await open_store(store_url, clock)
    stored = b"".join([write.value async for write in store.dump() if getattr(write, "table", "") == TABLE])
    await store.close()
    (cookie,) = leaving.http.cookie_jar
    assert stored and ALICE.encode() not in stored and cookie.value.encode() not in stored

    await gateway.rest("DELETE", f"/v1/keys/{key['id']}")
    copied = {cookie.key: cookie.value}
    await leaving.post("/sign-out")
    assert "sign-in" in (await leaving.request("GET", cookies=copied)).path
    assert not await revoked.is_signed_in() and await staying.is_signed_in()
    assert (await gateway.rest("GET", "/v1/whoami", None, cookies=copied))[0] == 401
    clock.advance(KEY_SECONDS)
    assert not await staying.is_signed_in()


async def test_the_cookie_and_links_follow_the_public_url(serve, visit):
    visitor = await visit(await serve(server={"public_url": "https://mcp.example.com/edge"}))
    form = {"key": ALICE, "next": "/activity?tool=a"}
    answer = await visitor.request("POST", "/sign-in", data=form, allow_redirects=False)
    assert answer.headers["Location"] == "/edge/console/activity?tool=a"
    assert answer.headers["Set-Cookie"].endswith("HttpOnly; Path=/edge/console; SameSite=Lax; Secure")
    assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
    for away in ("//example.com", "https://example.com", "/../v1", "/\\example.com", "/a\r\nX: y"):
        answer = await visitor.request("POST", "/sign-in", data=form | {"next": away}, allow_redirects=False)
        assert answer.headers["Location"] == "/edge/console"


async def test_a_form_from_elsewhere_does_nothing(serve, visit):
    gateway = await serve(server={"cors": {"allow_origins": ["*"]}})
    admin, other = await visit(gateway, ADMIN), await visit(gateway, ALICE)
    others_token = (await other.get()).text.partition('name="token" value="')[2].partition('"')[0]
    form, elsewhere = {"do": "create", "principal": "intruder"}, {"Origin": "http://localhost:1"}
    for forged in ({"token": ""}, {"token": others_token}, {"token": "é"}):
        assert (await admin.post("/keys", **form, **forged)).status == 403
    for headers in (elsewhere, {"Sec-Fetch-Site": "same-site"}, {"Sec-Fetch-Site": "cross-site"}):
        assert (await admin.post("/keys", headers, **form)).status == 403
        assert (await admin.request("POST", "/sign-in", data={"key": ALICE}, headers=headers)).status == 403
    assert (await gateway.get("/v1/keys"))["items"] == []


@pytest.fixture
async def sso(serve, provider, visit):
    issuer = provider.settings(login=CLIENT, roles={"admin": ["finance"]})
    return await visit(await serve(auth={"tokens": TOKENS, "jwt": [issuer]}))


async def test_sign_in_at_a_provider_uses_pkce_and_gives_its_roles_for_an_hour(sso, provider, clock):
    landed = await sso.get("/sign-in/sso", next="/keys")
    assert (landed.status, landed.path) == (200, "/console/keys") and "sso:ada" in landed.text
    assert len(provider.issued[0].asked["code_verifier"]) >= 43
    clock.advance(OIDC_SECONDS)
    assert not await sso.is_signed_in()


async def test_an_id_token_for_anything_else_is_refused(sso, provider):
    faults = {"nonce": "other", "aud": "other", "azp": "other", "exp": 1, "iss": "other", "key": "forged"}
    for claim, value in faults.items():
        provider.id_claims = {claim: value}
        assert (await sso.get("/sign-in/sso")).status == 401, claim
    assert len(provider.issued) == len(faults) and not await sso.is_signed_in()


async def test_a_callback_counts_only_in_the_browser_that_began_it(sso, provider, http):
    async def callback():
        away = await sso.request("GET", "/sign-in/sso", allow_redirects=False)
        async with http.get(away.headers["Location"], allow_redirects=False) as back:
            return URL(back.headers["Location"])

    async with http.get(await callback()) as elsewhere:
        assert elsewhere.status == 401
    for change in ({"state": "other"}, {"iss": "https://other.example.com"}):
        assert (await sso.get("/callback", **(await callback()).update_query(change).query)).status == 401
    assert not provider.issued
    assert (await sso.get("/sign-in/unknown")).status == 404
