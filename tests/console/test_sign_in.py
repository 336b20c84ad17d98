"""In real Chromium: signing in at a provider, and coming back to what was typed."""

import pytest
from playwright.async_api import expect

from tests.servers.identity_provider import CLIENT
from tests.servers.puppet import tool
from tests.support.browser import REFUNDS, button, link, stop_live_updates
from tests.support.harness import ADMIN, BOB, FAY, TOKENS
from tests.support.wire import receipt_of

pytestmark = pytest.mark.slow


@pytest.fixture
async def gateway(request, serve, puppet, provider):
    if getattr(request, "param", None) == "from the start":
        await provider.stop()
    issuer = provider.settings(login=CLIENT, roles={"approver": ["finance"]})
    shop, auth = await puppet("modern", [tool("refund")]), {"tokens": TOKENS, "jwt": [issuer]}
    return await serve({"shop": shop}, [REFUNDS], approvals={"hold": "1ms"}, auth=auth)


async def review_link(gateway, amount=250):
    held = receipt_of(await gateway.wire("modern", BOB).call("shop__refund", amount=amount))
    return (await gateway.get(f"/v1/decisions/{held}"))["review_url"]


async def test_two_tabs_each_come_back_to_their_own_call(gateway, provider, page):
    tabs, at_provider = {201: page, 202: await page.context.new_page()}, {}
    for amount, tab in tabs.items():
        await tab.goto(await review_link(gateway, amount))
        start = await link(tab, "Continue with sso").get_attribute("href")
        at_provider[amount] = (await tab.request.get(start, max_redirects=0)).headers["location"]
    for amount, tab in tabs.items():
        await tab.goto(at_provider[amount])
        await expect(tab.locator("#arguments")).to_contain_text(str(amount))


async def test_people_are_shown_by_name_with_what_they_cannot_choose(gateway, provider, page):
    provider.user |= {"sub": "00u8f3k", "name": "Ada <b>L</b>", "email": "ada@example.com"}
    await page.goto(await review_link(gateway))
    await link(page, "Continue with sso").click()
    await expect(page.locator("header form")).to_contain_text("Ada <b>L</b>")
    await button(page, "Approve").click()
    await expect(page.locator("#votes")).to_contain_text("Ada <b>L</b> (ada@example.com, sso:00u8f3k)")


async def test_people_are_found_by_name_and_email(gateway, provider, page):
    provider.user |= {"sub": "00u8f3k", "name": "Ada Lovelace", "email": "ada@example.com"}
    await gateway.wire("modern", provider.jwt()).call("shop__refund", amount=5)
    await gateway.mint(principal="helper", kind="agent", owner="sso:00u8f3k")
    await page.goto(f"{gateway.url}/console/activity?owner=ada@example.com")
    await page.get_by_label("key or token").fill(ADMIN)
    await button(page, "Sign in").click()
    await expect(page.locator("summary.event")).to_contain_text("Ada Lovelace")
    await page.goto(f"{gateway.url}/console/keys?q=lovelace")
    await expect(page.locator("tbody th")).to_have_text("helper agent of Ada Lovelace")
    await page.get_by_label("Principal").fill("another")
    await page.get_by_label("Kind").select_option("agent")
    await page.get_by_label("An agent's owner").fill("ada@example.com")
    await button(page, "Create key").click()
    await expect(page.get_by_role("alert")).to_contain_text("has the id 'sso:00u8f3k'")


@pytest.mark.parametrize("noticed", ["on sending", "by the page"])
async def test_a_typed_reason_outlasts_the_session(gateway, page, noticed):
    async def sign_in():
        await page.get_by_label("key or token").fill(FAY)
        await button(page, "Sign in").click()

    await page.goto(await review_link(gateway))
    await sign_in()
    await page.wait_for_selector("body.is-live")
    await page.get_by_label("Reason").fill("The parcel arrived.\nSee the photo.")
    if noticed == "on sending":
        await stop_live_updates(page)
        await page.context.clear_cookies()
        await button(page, "Deny").click()
        await expect(page.get_by_role("alert")).to_contain_text(
            "Your session had ended, so that was not done"
        )
    else:
        await page.context.clear_cookies()
        await review_link(gateway, 300)
    await sign_in()
    await expect(page.get_by_label("Reason")).to_have_value("The parcel arrived.\nSee the photo.")
    await expect(page.locator("h1 .badge")).to_have_text("pending")


@pytest.mark.parametrize("gateway", ["from the start", "later", "halfway"], indirect=True)
async def test_a_provider_that_is_down_is_named_plainly_and_can_be_tried_again(
    gateway, provider, page, clock, request
):
    await page.goto(await review_link(gateway))
    place = await link(page, "Continue with sso").get_attribute("href")
    if "halfway" in request.node.name:
        for _ in ("to the provider", "and back"):
            place = (await page.request.get(place, max_redirects=0)).headers["location"]
    await provider.stop()
    await page.goto(place)
    await expect(page.get_by_role("alert")).to_contain_text("The identity provider cannot be reached")
    await expect(page.get_by_role("alert")).not_to_contain_text("Error")
    await provider.start()
    clock.advance(60)
    await link(page, "Continue with sso").click()
    await expect(button(page, "Approve")).to_be_visible()
