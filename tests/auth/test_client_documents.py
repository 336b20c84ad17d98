"""Clients that identify themselves by the URL of a metadata document."""

import asyncio

import pytest
from aiohttp import web

from gateway.auth.oauth_server.documents import WAIT_SECONDS
from tests.servers.client_site import ClientSite
from tests.support.harness import ALICE
from tests.support.oauth import OAUTH, OAuthClient, answer_of, status_with
from tests.support.waiting import eventually


@pytest.fixture
async def site(aiohttp_server):
    return await ClientSite(aiohttp_server).start()


@pytest.fixture
async def gateway(serve):
    return await serve(auth=OAUTH | {"oauth": {"enabled": True, "allow_networks": ["127.0.0.0/8"]}})


async def test_it_signs_in_without_registering_and_outlasts_its_site(gateway, site, visit, clock):
    client, alice = OAuthClient(gateway, site.url), await visit(gateway, ALICE)
    page = await answer_of(alice.http.get(client.url()))
    assert "Published Client" in page.text and f">127.0.0.1:{site.port}<" in page.text
    await client.sign_in(alice)
    assert (await gateway.get("/v1/whoami", client.token))["id"] == "alice/published-client"
    assert site.hits == 1
    await site.stop()
    clock.advance(7200)
    assert await status_with(gateway, (await client.refresh()).token) == 200


@pytest.mark.parametrize(
    ("cache_control", "fresh", "stale"),
    [
        ("", 290, 301),
        ("public, Max-Age=3600", 3590, 3601),
        ("max-age=99999999999", 86000, 86401),
        ("no-store", None, 0),
    ],
)
async def test_it_is_cached_as_its_headers_say_within_bounds(
    gateway, site, clock, cache_control, fresh, stale
):
    client, site.headers = OAuthClient(gateway, site.url), {"Cache-Control": cache_control}
    await client.ask()
    if fresh:
        clock.advance(fresh)
        assert (await client.ask()).status == 303 and site.hits == 1
    clock.advance(stale - (fresh or 0))
    assert (await client.ask()).status == 303 and site.hits == 2


async def test_a_failure_is_not_cached(gateway, site):
    client, document, site.document = OAuthClient(gateway, site.url), site.document, {}
    assert (await client.ask()).status == 400
    site.document = document
    assert (await client.ask()).status == 303


async def test_slow_sites_are_asked_once_each_and_only_so_many_at_a_time(gateway, site, clock, monkeypatch):
    monkeypatch.setattr("gateway.auth.oauth_server.documents.MAX_FETCHING", 2)
    site.answer = asyncio.Event().wait
    asking = asyncio.gather(*(OAuthClient(gateway, site.url + name).ask() for name in "aab"))
    await eventually(lambda: site.hits == 2)
    assert (await OAuthClient(gateway, site.url + "c").ask()).status == 503
    clock.advance(WAIT_SECONDS)
    assert [answer.status for answer in await asking] == [400] * 3 and site.hits == 2


async def test_a_redirect_is_not_followed(gateway, site):
    async def elsewhere():
        return web.Response(status=302, headers={"Location": "/other.json"})

    site.answer = elsewhere
    assert (await OAuthClient(gateway, site.url).ask()).status == 400 and site.hits == 1
