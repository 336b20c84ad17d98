"""In real Chromium, with real gateway processes: behind a proxy, and on two replicas."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.servers.identity_provider import CLIENT
from tests.servers.puppet import tool
from tests.support.browser import REFUNDS, button, link, one_store, sign_in
from tests.support.harness import BOB, FAY, GUS, TOKENS
from tests.support.ports import free_port
from tests.support.processes import nginx
from tests.support.wire import receipt_of, text_of

pytestmark = pytest.mark.slow


@one_store
async def test_over_https_behind_a_proxy_with_a_path_prefix(replicas, puppet, provider, page, tmp_path):
    port, shop = free_port(), await puppet("modern", [tool("refund")])
    public = f"https://localhost:{port}/tools/gateway"
    issuer = provider.settings(login=CLIENT, roles={"approver": ["finance"], "admin": ["finance"]})
    cluster = await replicas(
        {"shop": {"url": shop.url}},
        rules=[REFUNDS],
        approvals={"hold": "1ms"},
        auth={"tokens": TOKENS, "jwt": [issuer]},
        server={"public_url": public},
    )
    agent, answers = cluster.wire("modern", BOB), []
    page.on("response", lambda response: answers.append((response.status, response.url)))
    with nginx(tmp_path, port, "/tools/gateway", [each.port for each in cluster.processes]):
        held = receipt_of(await agent.call("shop__refund", amount=250))
        await page.goto((await cluster.get(f"/v1/decisions/{held}"))["review_url"])
        await link(page, "Continue with sso").click()
        await button(page, "Approve").click()
        await expect(page.locator("#notice")).to_contain_text("Your vote is recorded")
        assert "250" in text_of(await agent.collect(held))
        await expect(page.locator("h1 .badge")).to_have_text("completed")
        (cookie,) = await page.context.cookies()
        assert (cookie["secure"], cookie["path"]) == (True, "/tools/gateway/console")

        await link(page, "Inbox").click()
        await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
        await agent.call("shop__refund", amount=300)
        await expect(page.locator("a.held")).to_contain_text("300")
        await link(page, "Keys").click()
        await page.get_by_label("Principal").fill("carol")
        await button(page, "Create key").click()
        await expect(page.locator("#secret")).to_be_visible()
        for section in ("Upstreams", "Webhooks", "Trust", "Activity"):
            await link(page, section).click()
            await expect(page.locator("header [aria-current]")).to_have_text(section)
            places = await page.locator("a, form").evaluate_all("all => all.map(e => e.href ?? e.action)")
            assert all(place.startswith(f"{public}/console") for place in places), places
        async with page.expect_download() as download:
            await link(page, "Export CSV").click()
        assert "shop__refund" in (await (await download.value).path()).read_text()
        await button(page, "Sign out").click()
        await expect(page).to_have_url(f"{public}/console/sign-in")
    assert all(status < 400 and url.startswith((public, provider.url)) for status, url in answers), answers


async def test_the_inbox_is_live_across_replicas(replicas, puppet, page):
    shop = await puppet("modern", [tool("refund")])
    cluster = await replicas(
        {"shop": {"url": shop.url}}, rules=[REFUNDS | {"quorum": 2}], approvals={"hold": "60s"}
    )
    watched, other = cluster.nodes
    await sign_in(page, f"{watched.url}/console", FAY)
    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    await page.evaluate("window.unreloaded = true")
    call = asyncio.create_task(other.wire("modern", BOB).call("shop__refund", amount=250))
    await expect(page.locator("a.held")).to_contain_text("0 of 2 approvals")
    await other.decide((await other.pending())[0], token=GUS)
    await expect(page.locator("a.held")).to_contain_text("1 of 2 approvals")
    assert await page.evaluate("window.unreloaded")
    await page.locator("a.held").click()
    await button(page, "Approve").click()
    assert "250" in text_of(await call)
    await expect(page.locator("h1 .badge")).to_have_text("completed")
