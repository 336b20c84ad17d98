"""In real Chromium."""

import asyncio
import random

import pytest
from aiohttp import web
from playwright.async_api import expect

from gateway.console.changes import RECHECK_SECONDS
from tests.servers.identity_provider import CLIENT
from tests.servers.puppet import Failure, text, tool
from tests.support.browser import MARKUP, REFUNDS, look_at, one_store, sign_in
from tests.support.harness import ADMIN, ALICE, BOB, TOKENS
from tests.support.ports import free_port
from tests.support.waiting import eventually
from tests.support.wire import receipt_of

SECTIONS = ("", "/activity", "/upstreams", "/people", "/keys", "/webhooks", "/trust", "/memories", "/audit")


async def test_a_held_call_arrives_live_and_its_approval_gives_the_agent_its_result(
    serve, puppet, page, clock
):
    shop = await puppet("modern", [tool("refund", description=MARKUP)])
    gateway = await serve({"shop": shop}, [REFUNDS], approvals={"hold": "60s"})
    key = await gateway.mint(principal="fay", roles=["approver"])
    await sign_in(page, f"{gateway.url}/console", key["key"])
    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    await page.evaluate("window.unreloaded = true")

    async with gateway.sdk("legacy", BOB) as client:
        arguments = {"amount": 250, "note": MARKUP, "to": "ada\u202e\u200b"}
        call = asyncio.create_task(client.call_tool("shop__refund", arguments))
        row = page.get_by_role("link", name="shop__refund")
        await expect(row).to_contain_text("<img src=x")
        assert await page.evaluate("window.unreloaded") and await page.title() == "(1) Inbox · MCP Gateway"
        await row.press("Enter")
        await expect(page.locator("#arguments")).to_contain_text(MARKUP)
        await expect(page.locator("mark")).to_have_text(["\\u202e", "\\u200b"])
        await expect(page.get_by_text(MARKUP, exact=True)).to_be_visible()
        assert await page.locator("main img, main b").count() == 0 and not shop.seen("tools/call")
        await page.get_by_label("Reason").fill("The parcel was lost.")
        await page.get_by_role("button", name="Approve").press("Enter")
        assert '"amount": 250' in (await call).content[0].text
    await expect(page.locator("h1")).to_contain_text("completed")
    await expect(page.get_by_text("The parcel was lost.")).to_be_visible()

    await gateway.rest("DELETE", f"/v1/keys/{key['id']}")
    clock.advance(RECHECK_SECONDS)
    await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


@one_store
async def test_a_review_link_is_kept_through_sign_in_at_the_provider(serve, puppet, provider, page):
    issuer = provider.settings(login=CLIENT, roles={"approver": ["finance"]})
    gateway = await serve(
        {"shop": await puppet("modern", [tool("refund")])},
        [REFUNDS | {"quorum": 2}],
        approvals={"hold": "1ms"},
        auth={"tokens": TOKENS, "jwt": [issuer]},
    )
    held = receipt_of(await gateway.wire("modern", BOB).call("shop__refund", amount=250))
    await page.goto((await gateway.get(f"/v1/decisions/{held}"))["review_url"])
    await page.get_by_role("link", name="Continue with sso").click()
    await page.get_by_label("Reason").fill("Half typed")
    await gateway.decide(held)
    await expect(page.locator("#standing")).to_contain_text("1 of 2")
    await expect(page.get_by_label("Reason")).to_have_value("Half typed")
    await page.get_by_role("button", name="Deny").click()
    await expect(page.locator("h1")).to_contain_text("denied")
    assert (await gateway.get(f"/v1/decisions/{held}"))["decided_by"] == "sso:ada"


@one_store
@pytest.mark.slow
async def test_every_page_fits_a_phone_whether_empty_or_full(serve, puppet, receiver, page, clock):
    def answer(turn):
        if turn.params["arguments"].get("fail"):
            raise Failure(-32000)
        return text("done")

    tools = [
        tool("refund", description="Refund part or all of an order to the card that paid for it."),
        tool("find_order", description="Look up an order.", annotations={"readOnlyHint": True}),
        tool("delete_customer"),
        tool("broken", inputSchema={"type": "int"}),
    ]
    shop = await puppet("modern", tools)
    shop.on["tools/call"] = answer
    rules = [
        REFUNDS,
        {"name": "customer-data", "tools": ["shop__delete_*"], "effect": "approve", "quorum": 2},
    ]
    rules[1]["reason"] = "Erasing a customer cannot be undone."
    rules.insert(0, {"tools": ["shop__refund"], "when": "args.amount > 1000", "effect": "deny"})
    hooks = {"allow_networks": ["127.0.0.0/8"], "retry_schedule": ["1ms", "1ms"]}
    config = {"memory": {}, "approvals": {"hold": "1ms"}, "webhooks": hooks}
    gateway = await serve(**config)
    await look_at(page, f"{gateway.url}/console", "sign-in")
    await sign_in(page, f"{gateway.url}/console", ADMIN)
    for path in (*SECTIONS, "/decisions/dec_unknown"):
        await look_at(page, f"{gateway.url}/console{path}", f"empty-{path[1:].partition('/')[0] or 'inbox'}")
    await gateway.stop()

    down = {"url": f"http://127.0.0.1:{free_port()}/mcp"}
    gateway = await serve(
        {"shop": shop, "calendar": await puppet("legacy"), "billing": down}, rules, **config
    )
    lead = await gateway.mint(principal="support-lead", roles=["admin", "approver"], groups=["finance"])
    bot = await gateway.mint(principal="support-bot", kind="agent", owner="support-team", expires_in="90d")
    agent, chance = gateway.wire("modern", bot["key"]), random.Random(9)
    for _ in range(12):
        for n in range(chance.randint(2, 8)):
            await (
                await agent.send("tools/call", {"name": "shop__find_order", "arguments": {"fail": n == 5}})
            ).last()
        await agent.call("shop__refund", amount=chance.choice([20, 5000]))
        clock.advance(chance.randint(1800, 4000) * 0.9)
    await gateway.rest("POST", "/v1/handlers", json={"url": receiver.url, "events": ["decision.resolved"]})
    receiver.answer = lambda delivery: web.Response(status=500, text=MARKUP)
    await agent.call("shop__delete_customer", customer_id="C-2291", keep_invoices=True)
    odd = receipt_of(await agent.call("shop__refund", amount=301.5, to="ada\u202e", note=MARKUP + "x" * 200))
    await gateway.decide(odd, "deny", reason="The recipient's name hides a character.")
    for amount in (130, 140):
        await gateway.decide(
            done := receipt_of(await agent.call("shop__refund", amount=amount)), reason="Fine."
        )
        await agent.collect(done)
    held = receipt_of(
        await agent.call("shop__refund", order_id="A-1003", amount=250, reason="Parcel lost in transit")
    )
    await agent.call("memory__remember", memory="Refunds go back to the card that paid.", tags=["refunds"])
    await gateway.wire("modern", ALICE).call(
        "memory__remember", memory=MARKUP + "\n" + "y" * 300, scope="shared"
    )

    async def dead():
        return (await gateway.get("/v1/triggers", status="dead"))["items"]

    trigger = (await eventually(dead))[0]["id"]
    await page.context.clear_cookies()
    await sign_in(page, f"{gateway.url}/console", lead["key"])
    paths = {path[1:] or "inbox": path for path in SECTIONS} | {
        "history": "?status=all",
        "decision": f"/decisions/{held}",
        "denied": f"/decisions/{odd}",
        "upstream": "/upstreams/shop",
        "trigger": f"/triggers/{trigger}",
    }
    for name, path in paths.items():
        await look_at(page, f"{gateway.url}/console{path}", f"full-{name}")
        assert await page.locator("main img, main b, .empty").count() == 0, name
    await expect(page.get_by_role("row").filter(has_text="HTTP 500").first).to_contain_text(MARKUP)
