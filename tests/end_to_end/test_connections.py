"""Two people and their own accounts: Chromium, oidc-provider, the official SDK, two replicas."""

import asyncio
import subprocess
import sys
import time
from functools import partial

import pytest
import trustme
from playwright.async_api import expect

from tests.support.browser import button, link, look_at, row, sign_in
from tests.support.connections import LOOPBACK
from tests.support.harness import ADMIN, ALICE, FAY
from tests.support.oauth import OAUTH, audit, personal_key
from tests.support.ports import free_port
from tests.support.processes import ROOT, GatewayProcess, listening, nginx, node_package
from tests.support.waiting import eventually
from tests.support.wire import ERAS

pytestmark = pytest.mark.slow
TOKEN_SECONDS = 6
ACCOUNTS = {ALICE: "ada", FAY: "fern"}


@pytest.fixture(params=ERAS)
async def company(request, replicas, http, tmp_path):
    port, provider_port, server_port = free_port(), free_port(), free_port()
    public, issuer = f"https://localhost:{port}/ai", f"http://127.0.0.1:{provider_port}"
    url, script = f"http://127.0.0.1:{server_port}/mcp", ROOT / "tests" / "servers" / "oidc_provider.mjs"
    provider = ["node", script, node_package("oidc-provider", ""), provider_port, public, url, TOKEN_SECONDS]
    server = [sys.executable, "-m", "tests.servers.protected_sdk", request.param, server_port, issuer]
    with (
        listening(provider, provider_port, stdout=subprocess.DEVNULL),
        listening(server, server_port, cwd=ROOT),
    ):
        for name in ACCOUNTS.values():
            (await http.put(f"{issuer}/accounts/{name}", json={})).release()
        upstreams = {"notes": {"url": url, "connect": {"oauth": LOOPBACK}}}
        cluster = await replicas(upstreams, auth=OAUTH, server={"public_url": public})
        with nginx(tmp_path, port, "/ai", [each.port for each in cluster.processes]):
            cluster.console, cluster.era = f"{public}/console", request.param
            yield cluster


async def tools_of(client):
    return [tool.name for tool in (await client.list_tools(cache_mode="bypass")).tools]


async def test_each_persons_agent_sees_only_their_account_through_its_tokens_expiry(company, page):
    agents = {name: (await personal_key(company, key))["key"] for key, name in ACCOUNTS.items()}
    for key, name in ACCOUNTS.items():
        async with company.nodes[0].sdk("modern", agents[name]) as client:
            refused = await client.call_tool("notes__connect", {})
        await page.context.clear_cookies()
        await sign_in(page, refused.meta["mcp-gateway/outcome"]["url"], key)
        await button(page, "Connect").click()
        await page.get_by_label("Account").fill(name)
        await button(page, "Log in").click()
        await expect(page.locator("#notice")).to_contain_text("notes is connected")

    async def keep_calling(name, era, node):
        """Until two of its tokens have expired, and no call may fail meanwhile."""
        async with node.sdk(era, agents[name]) as client:
            listed = await eventually(partial(tools_of, client))  # a list waits only briefly
            assert listed == ["notes__whoami", f"notes__notes_of_{name}"]
            ends = set()
            while sum(end < time.time() for end in ends) < 2:
                account, end = (await client.call_tool("notes__whoami", {})).content[0].text.split()
                assert account == name
                ends.add(int(end))
                await asyncio.sleep(0.2)

    await asyncio.gather(
        *(keep_calling(name, era, node) for name in agents for era in ERAS for node in company.nodes)
    )
    assert (await company.get("/v1/upstreams/notes", ALICE))["era"] == company.era

    await link(page, "Connections").click()
    await expect(row(page, "notes")).to_contain_text("connected")
    await look_at(page, page.url, "connections")
    await button(page, "Disconnect").click()
    await expect(row(page, "notes")).to_contain_text("not connected")
    for node in company.nodes:
        assert await (await node.connect("modern", agents["fern"])).tool_names() == ["notes__connect"]
        assert "notes__notes_of_ada" in await (await node.connect("modern", agents["ada"])).tool_names()
    assert [each["action"] for each in await audit(company, action="connection.*")] == [
        "connection.created"
    ] * 2 + ["connection.deleted"]
    assert not [each for each in company.processes if each.logged("cannot revoke a connection's tokens")]
    await page.context.clear_cookies()
    await sign_in(page, f"{company.console}/connect/notes", ADMIN)
    await look_at(page, page.url, "connect")


async def test_an_authorization_server_fetches_the_gateways_own_document(
    serve, puppet, page, tmp_path, monkeypatch
):
    """The upstream is another gateway, whose authorization server takes such documents."""
    (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "tls.pem"
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    auth = OAUTH | {"oauth": {"enabled": True, "allow_networks": ["127.0.0.0/8", "::1/128"]}}
    config = {
        "store": "sqlite:///far.db",
        "auth": auth,
        "upstreams": {"up": {"url": (await puppet("modern")).url}},
    }
    config["server"] = {"port": (port := free_port()), "public_url": f"http://127.0.0.1:{port}"}
    with GatewayProcess(tmp_path, config).running() as far:
        upstreams = {"far": {"url": f"{far.url}/mcp/up", "connect": {"oauth": {}}}}
        near = await serve(upstreams, server={"tls": {"cert": str(pem), "key": str(pem)}})
        await sign_in(page, f"{far.url}/console", FAY)
        await sign_in(page, f"https://localhost:{near.port}/console/connect/far", ALICE)
        await button(page, "Connect").click()
        await expect(page.locator("dt:text('Published by') + dd")).to_contain_text("localhost")
        await button(page, "Allow").click()
        await expect(page.locator("#notice")).to_contain_text("far is connected")
        await expect(link(page, "1 tool")).to_be_visible()
