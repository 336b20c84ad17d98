"""A client's refresh asks the person's identity provider about them."""

import asyncio
from urllib.parse import quote

import pytest

from gateway.store.contract import StoreError
from tests.servers.identity_provider import CLIENT
from tests.support.oauth import OAUTH, audit, signed_in_client, signed_in_command_line, status_with

DAY = 86400


@pytest.fixture
def signed_in(serve, provider, visit):
    async def start(login=CLIENT, **auth):
        issuer = provider.settings(login=login, roles={"approver": ["finance"]})
        gateway = await serve(auth=OAUTH | {"jwt": [issuer]} | auth)
        await (ada := await visit(gateway)).get("/sign-in/sso")
        return gateway, ada, await signed_in_client(gateway, ada)

    return start


async def groups_after_refresh(gateway, client):
    return (await gateway.get("/v1/whoami", (await client.refresh()).token))["groups"]


@pytest.mark.every_store
async def test_it_picks_up_groups_for_all_their_agents_and_roles_for_the_command_line(signed_in, provider):
    gateway, ada, client = await signed_in()
    other, command_line = await signed_in_client(gateway, ada), await signed_in_command_line(gateway, ada)
    assert (await gateway.get("/v1/whoami", command_line.token))["roles"] == ["approver"]
    for groups in (["ops"], [], ["contractors"]):
        provider.user = {"sub": "ada", "groups": groups}
        assert await groups_after_refresh(gateway, client) == groups
        assert (await gateway.get("/v1/whoami", other.token))["groups"] == groups
    assert (await gateway.get("/v1/whoami", command_line.token))["roles"] == []


@pytest.mark.every_store
async def test_refreshes_at_once_never_use_the_providers_token_twice(signed_in):
    gateway, ada, client = await signed_in()
    clients = [client, *[await signed_in_client(gateway, ada) for _ in range(4)]]
    for _ in range(2):
        await asyncio.gather(*(each.refresh() for each in clients))
    assert await audit(gateway, action="person.refused") == []


async def test_each_refresh_counts_as_seeing_them(signed_in, clock):
    gateway, _, client = await signed_in(owner_seen="7d")
    for _ in range(3):
        clock.advance(6 * DAY)
        assert await groups_after_refresh(gateway, client) == ["finance"]


@pytest.mark.every_store
async def test_a_refusal_ends_their_grants_and_stops_their_keys_until_they_sign_in(signed_in, provider):
    gateway, ada, client = await signed_in()
    other, token = await signed_in_client(gateway, ada), provider.jwt(iat=provider.clock.now() - 5)
    _, key = await gateway.rest("POST", "/v1/me/keys", token, json={"name": "laptop"})
    provider.refresh_tokens.clear()
    assert (await client.try_to_refresh()).json["error"] == "invalid_grant"
    assert await status_with(gateway, provider.jwt(iat=provider.clock.now() - 4)) == 200
    assert [await status_with(gateway, each) for each in (client.token, other.token, key["key"])] == [401] * 3
    assert "sign-in" in (await ada.request("GET", f"/authorize?{client.url().raw_query_string}")).path

    await ada.get("/sign-in/sso")
    assert [await status_with(gateway, each) for each in (other.token, key["key"])] == [401, 200]


@pytest.mark.parametrize("fault", ["down", "has another secret"])
async def test_an_outage_is_not_a_sign_out(signed_in, provider, clock, fault):
    gateway, _, client = await signed_in(owner_seen="7d")
    if fault == "down":
        await provider.stop()
    else:
        provider.clients["gateway"].client_secret = "another"
    clock.advance(6 * DAY)
    assert await groups_after_refresh(gateway, client) == ["finance"]
    clock.advance(2 * DAY)
    answer = await client.try_to_refresh()
    assert (answer.status, answer.json["error"]) == (503, "temporarily_unavailable")

    if fault == "down":
        await provider.start()
    provider.clients["gateway"].client_secret = CLIENT["client_secret"]
    assert await groups_after_refresh(gateway, client) == ["finance"]


async def test_without_offline_access_they_must_sign_in_again_in_time(signed_in, provider, clock):
    gateway, _, client = await signed_in(CLIENT | {"offline_access": False}, owner_seen="7d")
    assert provider.refresh_tokens == {}
    clock.advance(6 * DAY)
    assert await groups_after_refresh(gateway, client) == ["finance"]
    clock.advance(2 * DAY)
    assert (await client.try_to_refresh()).json["error"] == "invalid_grant"


async def test_groups_come_from_userinfo_if_the_id_token_has_none(signed_in, provider):
    provider.user, provider.userinfo = (
        {"sub": "ada"},
        {"sub": "ada", "groups": ["contractors"], "name": "Ada"},
    )
    gateway, _, client = await signed_in()
    assert (await gateway.get("/v1/whoami", client.token))["groups"] == ["contractors"]
    provider.refreshes_id_tokens, provider.userinfo = False, {"sub": "ada", "groups": ["ops"]}
    assert await groups_after_refresh(gateway, client) == ["ops"]
    provider.userinfo = {"sub": "someone else", "groups": ["finance"]}
    assert await groups_after_refresh(gateway, client) == ["ops"]


async def test_a_released_configuration_asks_the_provider_for_nothing_more(serve, provider, visit):
    provider.user, provider.userinfo = {"sub": "ada"}, {"sub": "ada", "groups": ["finance"]}
    ada = await visit(await serve(auth={"jwt": [provider.settings(login=CLIENT)]}))
    assert (await ada.get("/sign-in/sso", next=quote("/keys"))).path == "/console/keys"
    assert provider.refresh_tokens == {} and provider.hits["userinfo"] == 0


async def test_groups_that_are_only_in_userinfo_outlast_a_token_or_an_answer_without_them(
    signed_in, provider
):
    provider.user, provider.userinfo = {"sub": "ada"}, {"sub": "ada", "groups": ["contractors"]}
    gateway, _, client = await signed_in()
    assert (await gateway.get("/v1/whoami", provider.jwt()))["groups"] == []
    assert (await gateway.get("/v1/whoami", client.token))["groups"] == ["contractors"]
    provider.userinfo = None
    assert await groups_after_refresh(gateway, client) == ["contractors"]
    provider.userinfo = {"sub": "ada"}
    assert await groups_after_refresh(gateway, client) == []


async def test_a_token_with_no_date_does_not_undo_a_refusal(signed_in, provider):
    gateway, _, client = await signed_in()
    _, key = await gateway.rest("POST", "/v1/me/keys", provider.jwt(), json={"name": "laptop"})
    provider.refresh_tokens.clear()
    await client.try_to_refresh()
    provider.clock.advance(5)
    assert [await status_with(gateway, token) for token in (provider.jwt(), key["key"])] == [200, 401]


async def test_a_token_that_was_said_to_expire_is_not_taken_for_a_refusal(signed_in, provider, clock):
    provider.beside_tokens = {"refresh_expires_in": 1800}
    gateway, _, client = await signed_in()
    clock.advance(3600)
    provider.refresh_tokens.clear()
    assert await groups_after_refresh(gateway, client) == ["finance"]


async def test_the_providers_new_token_outlasts_an_outage_of_the_store(
    signed_in, provider, store_class, monkeypatch
):
    gateway, _, client = await signed_in()
    commit, issued, failures = store_class.commit, len(provider.issued), iter(range(3))

    async def failing(store, writes, **options):
        tables = {getattr(write, "table", None) for write in writes}
        is_ours = len(provider.issued) > issued and tables & {"confirmations", "provider-tokens"}
        if is_ours and next(failures, None) is not None:
            raise StoreError("it is down")
        await commit(store, writes, **options)

    monkeypatch.setattr(store_class, "commit", failing)
    assert (await client.try_to_refresh()).status == 503
    assert await groups_after_refresh(gateway, client) == ["finance"]


async def test_a_console_session_loses_what_the_provider_has_taken_away(signed_in, provider):
    _, ada, client = await signed_in()
    assert ">approver<" in (await ada.get("/access")).text
    provider.user = {"sub": "ada", "groups": ["ops"]}
    await client.refresh()
    assert ">approver<" not in (await ada.get("/access")).text and await ada.is_signed_in()
    provider.refresh_tokens.clear()
    await client.try_to_refresh()
    assert not await ada.is_signed_in()
