import pytest
from playwright.async_api import expect

from tests.servers.puppet import tool
from tests.support.browser import MARKUP, button, link, look_at, one_store, row, sign_in
from tests.support.guards import CARD, guard
from tests.support.harness import ALICE, BOB, TOKENS
from tests.support.wire import receipt_of

POLICY = {
    "guards": [guard(name="no-cards")],
    "labels": [{"tools": ["shop__reviews"], "add": "untrusted"}],
    "budgets": [
        {
            "name": "refunds",
            "tools": ["shop__refund"],
            "cost": "args.amount",
            "limit": 1000,
            "per": "1d",
            "over": "approve",
        },
        {"name": "mail", "tools": ["shop__mail"], "limit": 20, "per": "1h", "by": "all"},
    ],
    "rules": [{"name": "trial", "tools": ["shop__reviews"], "effect": "approve", "mode": "shadow"}],
}


@pytest.mark.slow
@one_store
async def test_an_approver_sees_labels_and_budgets_and_activity_shows_guards_and_trials(serve, puppet, page):
    tokens = [each | {"roles": ["approver", "admin"]} if each["token"] == ALICE else each for each in TOKENS]
    up = await puppet("modern", [tool("reviews"), tool("refund"), tool("mail")])
    gateway = await serve({"shop": up}, POLICY, approvals={"hold": "1ms"}, auth={"tokens": tokens})
    client, console = gateway.wire("modern", BOB), f"http://localhost:{gateway.port}/console"
    await client.call("shop__reviews", about=MARKUP, paid=CARD)
    await client.call("shop__refund", amount=900.5)
    held = receipt_of(await client.call("shop__refund", amount=250))

    await sign_in(page, console, ALICE)
    await look_at(page, console, "inbox-with-labels")
    await look_at(page, f"{console}/decisions/{held}", "decision-with-labels")
    await expect(page.locator("#labels")).to_contain_text("shop__reviews")
    await expect(page.locator("#labels")).to_contain_text(MARKUP)
    await expect(page.locator("#budgets")).to_contain_text("99.5 of 1,000 is left")
    await look_at(page, f"{console}/budgets", "budgets")
    await expect(row(page, "refunds")).to_contain_text("900.5 of 1,000")
    await expect(row(page, "mail")).to_contain_text("0 of 20")

    await look_at(page, f"{console}/activity?shadow=trial", "activity-in-shadow")
    await expect(page.locator("summary.event")).to_have_count(1)
    await expect(page.locator("summary.event")).to_contain_text("trial would hold it for approval")
    await page.locator("summary.event .badge").click()
    await expect(link(page, "no-cards")).to_be_visible()

    await look_at(page, f"{console}/labels", "labels")
    await button(row(page, "bob"), "Clear").click()
    await expect(page.locator("main")).to_contain_text("No labels yet")
    await page.wait_for_load_state()
