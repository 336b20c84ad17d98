"""In real Chromium: filters, searches, and what an empty page says."""

import pytest
from playwright.async_api import expect

from tests.servers.puppet import Failure, text, tool
from tests.support.browser import REFUNDS, button, link, row, sign_in
from tests.support.harness import ADMIN, BOB, FAY
from tests.support.wire import receipt_of

pytestmark = pytest.mark.slow


async def test_a_failed_call_is_found_by_the_name_that_clients_see_and_says_why(serve, puppet, page):
    def answer(turn):
        if turn.params["arguments"]:
            raise Failure(-32000, "No database")
        return text("done")

    shop = await puppet("modern", [tool("find")])
    shop.on["tools/call"] = answer
    gateway = await serve({"shop": {"url": shop.url, "prefix": "store"}})
    await sign_in(page, f"{gateway.url}/console/activity", ADMIN)
    await expect(page.get_by_text("No calls yet")).to_be_visible()
    key = await gateway.mint(principal="carol")
    await gateway.wire("modern", BOB).call("store__find")
    await gateway.wire("modern", key["key"]).error("tools/call", name="store__find", arguments={"n": 1})
    await gateway.wire("modern", BOB).error("tools/call", name="store__other")

    await page.reload()
    suggested = await page.locator("datalist option").evaluate_all("all => all.map(each => each.value)")
    assert {"store__find", "shop__find", "bob", "carol"} <= set(suggested)
    events = page.locator("summary.event")
    for name in ("store__find", "store__*"):
        await page.get_by_label("Tool", exact=True).fill(name)
        async with page.expect_navigation():
            await button(page, "Filter").click()
        await expect(events).to_have_count(2)
    await link(events, "carol").click()
    await expect(events).to_have_count(1)
    await events.get_by_text("No database").click()
    await expect(page.get_by_text("It may have. Check at the server")).to_be_visible()
    await link(page, key["id"]).click()
    await expect(row(page, key["id"])).to_contain_text(key["key"][-4:])

    await link(page, "Activity").click()
    await page.get_by_text("More filters").click()
    for outcome in ("ok", "invalid"):
        await page.get_by_role("checkbox", name=outcome, exact=True).check()
    await button(page, "Filter").click()
    await expect(events.locator(".badge")).to_have_text(["invalid", "ok"])
    await page.get_by_label("Principal").fill("carol")
    await button(page, "Filter").click()
    await expect(page.get_by_text("No calls match")).to_be_visible()


async def test_memories_are_searched_by_their_words(serve, page):
    gateway = await serve(memory={})
    await sign_in(page, f"{gateway.url}/console/memories", ADMIN)
    await expect(page.get_by_text("No memories yet")).to_be_visible()
    for memory in ("Deploys go out on Tuesdays.", *(f"Filler {n}" for n in range(55))):
        await gateway.wire("modern", BOB).call("memory__remember", memory=memory)
    for words, expected in (("tuesday deploys", "Deploys go out"), ("friday", "No memories match")):
        await page.get_by_label("Search").fill(words)
        await button(page, "Filter").click()
        await expect(page.locator(".memory, .empty")).to_contain_text([expected])
        assert await page.locator(".memory, .empty").count() == 1


async def test_an_owner_that_nobody_is_must_be_confirmed_and_keys_are_searched(serve, page):
    gateway = await serve()
    await gateway.mint(principal="carol")
    await sign_in(page, f"{gateway.url}/console/keys", ADMIN)
    await page.get_by_label("Principal").fill("deploy-bot")
    await page.get_by_label("Kind").select_option("agent")
    await page.get_by_label("An agent's owner").fill("alcie")
    await button(page, "Create key").click()
    await expect(page.get_by_role("alert")).to_contain_text("Nobody has had a key or token as 'alcie'")
    assert len((await gateway.get("/v1/keys"))["items"]) == 1
    await page.get_by_label("Make alcie its owner for good").check()
    await button(page, "Create key").click()
    await expect(page.locator("#secret")).to_contain_text("sk-csa-")
    await page.get_by_label("Search").fill("alcie")
    await button(page, "Search").click()
    await expect(page.locator("tbody th")).to_have_text(["deploy-bot agent of alcie"])


async def test_the_inbox_leads_to_every_outcome_and_marks_my_vote(serve, puppet, page):
    shop = await puppet("modern", [tool("refund")])
    gateway = await serve({"shop": shop}, [REFUNDS | {"quorum": 2}], approvals={"hold": "1ms"})
    agent = gateway.wire("modern", BOB)
    voted, _ = [receipt_of(await agent.call("shop__refund", amount=n)) for n in (201, 202)]
    key = await gateway.mint(principal="carol")
    cancelled = receipt_of(await gateway.wire("modern", key["key"]).call("shop__refund", amount=203))
    await gateway.decide(voted)
    await gateway.rest("DELETE", f"/v1/keys/{key['id']}")
    assert await gateway.status(cancelled) == "cancelled"
    await sign_in(page, f"{gateway.url}/console", FAY)
    calls = page.locator("a.held")
    await expect(calls.filter(has_text="you approved")).to_contain_text("201")
    await link(page, "Cancelled").click()
    await expect(calls).to_contain_text(["203"])
    await link(page, "Unknown").click()
    await expect(page.get_by_text("None with this status")).to_be_visible()
    await page.goto(f"{gateway.url}/console/decisions/{voted}")
    await expect(button(page, "You approved")).to_be_disabled()
