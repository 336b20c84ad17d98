"""From the bare URL to a tool call: real clients, Chromium, oidc-provider, nginx and two replicas."""

import asyncio
import ssl
import subprocess
from functools import partial

import pytest
import trustme
from playwright.async_api import expect

from tests.servers.client_site import ClientSite
from tests.support.browser import button, link
from tests.support.oauth import OAUTH, audit
from tests.support.ports import free_port
from tests.support.processes import ROOT, listening, nginx, node_package
from tests.support.signing_clients import mcp_remote, python_client, typescript_client
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
CLIENTS = {
    "python": python_client,
    "typescript-1": partial(typescript_client, "sdk"),
    "typescript-2": partial(typescript_client, "client"),
    "mcp-remote": mcp_remote,
}


@pytest.fixture
async def company(replicas, puppet, http, page, tmp_path, monkeypatch):
    port, provider_port, authority = free_port(), free_port(), trustme.CA()
    public, issuer = f"https://localhost:{port}/ai", f"http://127.0.0.1:{provider_port}"
    authority.cert_pem.write_to_path(tmp_path / "sites.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "sites.pem"))
    login = {"client_id": "gateway", "client_secret": "the-gateways-secret"}
    sso = {"name": "sso", "issuer": issuer, "audience": f"{public}/mcp", "login": login}
    auth = OAUTH | {
        "jwt": [sso | {"roles": {"approver": ["leads"]}}],
        "oauth": {"enabled": True, "token_life": "3s", "allow_networks": ["127.0.0.0/8", "::1/128"]},
    }
    script = ROOT / "tests" / "servers" / "oidc_provider.mjs"
    command = ["node", script, node_package("oidc-provider", ""), provider_port, f"{public}/console/callback"]

    async def set_groups(*groups):
        claims = {"name": "Ada", "groups": groups}
        (await http.request("PUT" if groups else "DELETE", f"{issuer}/accounts/ada", json=claims)).release()

    async def allow(url):
        await page.goto(url)
        await link(page, "Continue with sso").click()
        await page.get_by_label("Account").fill("ada")
        await button(page, "Log in").click()
        await expect(page.locator("#destination")).to_be_visible()
        shown = await page.locator("main").inner_text()
        await button(page, "Allow").click()
        return shown

    with listening(command, provider_port, stdout=subprocess.DEVNULL):
        upstreams = {"up": {"url": (await puppet("modern")).url}}
        cluster = await replicas(upstreams, auth=auth, server={"public_url": public})
        with nginx(tmp_path, port, "/ai", [each.port for each in cluster.processes]):
            cluster.mcp, cluster.authority = f"{public}/mcp", authority
            cluster.set_groups, cluster.allow = set_groups, allow
            await set_groups("leads")
            yield cluster


async def first_call(company, call, pages):
    calling = asyncio.ensure_future(call("up__echo"))
    shown = await company.allow(await asyncio.wait_for(pages.get(), 60))
    assert await calling == "{}"
    return shown


async def until_stopped(call, pages):
    """It fails, or wants its person to sign in again."""

    async def keep_calling():
        while True:
            await call("up__echo")

    waits = [asyncio.ensure_future(keep_calling()), asyncio.ensure_future(pages.get())]
    done, _ = await asyncio.wait(waits, timeout=30, return_when=asyncio.FIRST_COMPLETED)
    for each in waits:
        each.cancel()
    await asyncio.gather(*waits, return_exceptions=True)
    assert done


@pytest.mark.parametrize("name", CLIENTS)
async def test_a_client_signs_in_refreshes_anywhere_and_stops_with_its_person(company, tmp_path, name):
    pages, (first, second) = asyncio.Queue(), company.processes

    async def stop(process):
        process.process.terminate()
        await asyncio.to_thread(process.process.wait)

    async def refreshes_into(group, node):
        """Only a refresh, with the provider asked, can bring a new group."""

        async def has_arrived():
            assert await call("up__echo") == "{}"
            await asyncio.sleep(0.2)
            return (await node.events(limit=1))[0]["facts"]["groups"] == [group]

        await company.set_groups(group)
        await eventually(has_arrived)

    async with CLIENTS[name](company.mcp, tmp_path, pages) as call:
        assert "in your groups: leads" in await first_call(company, call, pages)
        (event,) = await company.events()
        assert event["principal"].startswith("sso:ada/") and "roles" not in event["facts"]

        await stop(first)
        await refreshes_into("on-the-second", company.nodes[1])
        await stop(second)
        await company.restart(first)
        await refreshes_into("after-a-restart", company.nodes[0])
        await company.restart(second)
        await refreshes_into("on-both", company)
        assert pages.empty() and len(await audit(company, action="grant.*")) == 1

        assert (await company.cli("people", "disable", "sso:ada")).status == 0
        await until_stopped(call, pages)
    assert [each["details"]["reason"] for each in await audit(company, action="grant.revoked")] == [
        "its person was disabled"
    ]


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
async def test_a_client_with_a_document_signs_in_and_stops_when_the_provider_removes_its_person(
    company, tmp_path, aiohttp_server
):
    company.authority.issue_cert("localhost").configure_cert(
        tls := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    )
    site, pages = await ClientSite(aiohttp_server, "https://localhost").start(tls), asyncio.Queue()
    async with python_client(company.mcp, tmp_path, pages, site.url) as call:
        assert "Published Client" in await first_call(company, call, pages)
        await company.set_groups()
        await until_stopped(call, pages)
    assert [each["action"] for each in await audit(company)][-2:] == ["person.refused", "grant.revoked"]
