"""In real Chromium: a user sees what is their agents', and why they may not act on it."""

import pytest
from playwright.async_api import expect

from tests.servers.puppet import tool
from tests.support.browser import REFUNDS, link, row, sign_in
from tests.support.harness import ALICE, BOB
from tests.support.wire import receipt_of

pytestmark = pytest.mark.slow

SECRET = "whsec_" + "c2VjcmV0" * 4


async def test_the_review_link_opens_for_the_agents_user_as_do_its_other_records(
    serve_with_webhooks, puppet, receiver, page
):
    webhooks = {"retry_schedule": ["1ms"], "register": "all"}
    gateway = await serve_with_webhooks(
        {"shop": await puppet("modern", [tool("refund")])}, [REFUNDS], webhooks
    )
    agent, receiver.answer = gateway.wire("modern", BOB), lambda delivery: 500
    await gateway.decide(receipt_of(await agent.call("shop__refund", amount=110)))
    held = receipt_of(await agent.call("shop__refund", amount=250))
    await gateway.register(BOB, actions=["deploy"])
    await gateway.reaches(await gateway.propose(client=agent), status="dead")

    await sign_in(page, (await gateway.get(f"/v1/decisions/{held}"))["review_url"], ALICE)
    await expect(page.locator("#verdict")).to_contain_text("You cannot decide this call.")
    await gateway.decide(held, "deny", reason="Too much.")
    await expect(page.locator("#votes")).to_contain_text("Too much.")
    await link(page, "Activity").click()
    await expect(page.locator("summary.event").filter(has_text="bob")).to_have_count(3)
    await link(page, "Webhooks").click()
    await expect(page.locator("#handlers")).to_contain_text("bob")
    await expect(row(page.locator("#deliveries"), "dead")).to_contain_text(
        "Only the handler's owner or an admin"
    )
    await gateway.decide(receipt_of(await agent.call("shop__refund", amount=120)))
    await link(page, "Trust").click()
    await expect(row(page, "bob")).to_contain_text("1 of 2")
    await expect(page.get_by_text("Only an admin can reset a count")).to_be_visible()


async def test_a_declared_handlers_owner_sees_it_and_who_can_enable_it(serve_with_webhooks, receiver, page):
    declared = {
        "url": receiver.url,
        "secret": SECRET,
        "actions": ["deploy"],
        "events": ["trigger.dead"],
        "owner": "alice",
    }
    gateway = await serve_with_webhooks(webhooks={"handlers": [declared]})
    receiver.answer = lambda delivery: 410
    await gateway.reaches(await gateway.propose(), status="dead")
    await sign_in(page, f"{gateway.url}/console/webhooks", ALICE)
    await expect(row(page.locator("#handlers"), "disabled")).to_contain_text("Only an admin")
    await expect(page.locator("#deliveries")).to_contain_text("an admin must enable it")
    await expect(page.locator("#deliveries")).to_contain_text("Only an admin can see or replay the events")
    assert await page.locator("main button").count() == 0
