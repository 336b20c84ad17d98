"""In real Chromium: a page claims only what has happened."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.servers.puppet import text, tool
from tests.support.browser import REFUNDS, button, link, poll_now, row, sign_in
from tests.support.harness import ADMIN, BOB, FAY
from tests.support.wire import receipt_of

pytestmark = pytest.mark.slow

BRIEF = {"hold": "1ms"}


async def test_an_approved_call_that_its_tool_refuses_shows_the_error_and_its_event(serve, puppet, page):
    shop = await puppet("modern", [tool("refund")])
    shop.on["tools/call"] = lambda turn: text("That is more than was paid.", isError=True)
    gateway = await serve({"shop": shop}, [REFUNDS], approvals={"hold": "60s"})
    await sign_in(page, f"{gateway.url}/console", FAY)
    call = asyncio.create_task(gateway.wire("modern", BOB).call("shop__refund", amount=500))
    await page.get_by_role("link", name="shop__refund").click()
    await button(page, "Approve").click()
    await call
    await expect(page.locator("h1 .badge")).to_have_text("failed")
    await expect(page.locator("#heading .bad")).to_contain_text("That is more than was paid.")
    await link(page, "See the event").click()
    await expect(page.get_by_text("Yes, and the tool reported an error.")).to_be_visible()
    assert await page.locator("main a[href*=activity]").count() == 0  # which an approver may not see
    await link(page, "Inbox").click()
    await link(page, "Completed").click()
    await expect(page.get_by_text("None with this status")).to_be_visible()
    await link(page, "Failed").click()
    await expect(page.get_by_role("link", name="shop__refund")).to_contain_text("more than was paid")


async def test_trust_shows_its_condition_and_that_a_changed_tool_has_voided_it(serve, puppet, page, clock):
    shop = await puppet("modern", [tool("refund")])
    gateway = await serve({"shop": shop}, [REFUNDS], approvals=BRIEF)
    agent = gateway.wire("modern", BOB)
    for amount in (110, 120):
        await gateway.decide(held := receipt_of(await agent.call("shop__refund", amount=amount)))
        await agent.collect(held)
    over = receipt_of(await agent.call("shop__refund", amount=250))
    await sign_in(page, f"{gateway.url}/console/decisions/{over}", FAY)
    await expect(page.locator("#trust")).to_contain_text("A call like this one is always held. Trust covers")
    await link(page, "Trust").click()
    await expect(row(page, "bob")).to_contain_text("args.amount <= 150")
    await expect(row(page, "bob").locator(".badge")).to_have_text("earned")

    shop.tools = [tool("refund", description="Now it also closes the account.")]
    clock.advance(1)
    await page.reload()
    await expect(row(page, "bob").locator(".badge")).to_have_text("void")
    await expect(row(page, "bob")).to_contain_text("definition has changed")
    assert receipt_of(await agent.call("shop__refund", amount=130))


async def test_a_link_cannot_make_a_page_say_that_something_was_done(serve, puppet, page, visit):
    gateway = await serve({"shop": await puppet("modern", [tool("refund")])}, [REFUNDS], approvals=BRIEF)
    agent = gateway.wire("modern", BOB)
    held, denied = [receipt_of(await agent.call("shop__refund", amount=n)) for n in (250, 251)]
    others = await (await visit(gateway, ADMIN)).post("/keys", do="create", principal="carol")
    await sign_in(page, f"{gateway.url}/console", FAY)
    own = await page.context.new_page()
    await own.goto(f"{gateway.url}/console/decisions/{denied}")
    async with own.expect_request("**/*done=*") as redirected:
        await button(own, "Deny").click()
    await expect(own.locator("#notice")).to_be_visible()
    await own.wait_for_load_state()  # Chromium can ignore a close that comes during a navigation
    await own.close()
    for place in ("done=approve", others.path, (await redirected.value).url):
        done = place.partition("done=")[2]
        await page.goto(f"{gateway.url}/console/decisions/{held}?done={done}")
        await expect(button(page, "Approve")).to_be_enabled()
        assert done and await page.locator("#notice").count() == 0


async def test_tools_that_no_client_can_use_are_not_listed_as_available(serve, puppet, page):
    first = await puppet("modern", [tool("find")])
    second = await puppet("modern", [tool("find"), tool("purge"), tool("count")])
    upstreams = {"first": {"url": first.url, "prefix": ""}, "second": {"url": second.url, "prefix": ""}}
    gateway = await serve(upstreams, [{"name": "no-purge", "tools": ["second__purge"], "effect": "deny"}])
    assert sorted(await gateway.wire("modern").tool_names()) == ["count", "find"]
    await sign_in(page, f"{gateway.url}/console/upstreams/second", ADMIN)
    withheld, available = (
        page.locator(f"h2:text-is('{name}') + ul li") for name in ("Withheld from clients", "Tools")
    )
    await expect(available).to_contain_text(["count"])
    assert await available.count() == 1
    await expect(withheld.filter(has_text="purge")).to_contain_text("no-purge")
    await expect(withheld.filter(has_text="find")).to_contain_text("/mcp/second")


async def test_an_export_has_the_calls_that_were_shown(serve, puppet, page, clock):
    gateway = await serve({"shop": await puppet("modern", [tool("refund")])}, [REFUNDS], approvals=BRIEF)
    agent = gateway.wire("modern", BOB)
    await agent.call("shop__refund", amount=5)
    clock.advance(3000)
    await gateway.decide(held := receipt_of(await agent.call("shop__refund", amount=250)))
    await agent.collect(held)
    await sign_in(page, f"{gateway.url}/console/activity?since=1h", ADMIN)
    await expect(page.locator("h2").first).to_contain_text("2 calls")
    await expect(page.locator(".legend li")).to_have_text(["ok 2"])
    shown = await page.locator("summary.event").count()

    clock.advance(1200)
    await agent.call("shop__refund", amount=6)
    async with page.expect_download() as download:
        await link(page, "Export JSON Lines").click()
    lines = (await (await download.value).path()).read_text().splitlines()
    assert len(lines) == shown and '"amount":5' in lines[-1] and '"amount":6' not in "".join(lines)


async def test_an_upstreams_page_follows_its_health_and_dates_an_old_error(serve, puppet, page, clock):
    shop = await puppet("modern")
    gateway = await serve({"shop": shop})
    await gateway.until_health("shop", "healthy")
    await sign_in(page, f"{gateway.url}/console/upstreams/shop", ADMIN)
    await expect(page.locator("h1 .badge")).to_have_text("healthy")
    await shop.stop()
    await gateway.wire("modern").call("shop__echo")
    await expect(page.locator("h1 .badge")).to_have_text("down")  # by its own poll

    await shop.start()
    clock.advance(60)
    await gateway.until_health("shop", "healthy")
    await poll_now(page)
    await expect(page.get_by_text("Since recovered").locator("time")).to_be_visible()
    await gateway.stop()
    await poll_now(page)
    await expect(page.get_by_text("this page may be out of date")).to_be_visible()
