"""In real Chromium: handlers, their backlogs, and replays."""

import re

import pytest
from aiohttp import web
from playwright.async_api import expect

from tests.support.browser import button, link, poll_now, row, sign_in
from tests.support.harness import ADMIN, ALICE, BOB, FAY
from tests.support.waiting import eventually
from tests.support.wire import receipt_of

pytestmark = pytest.mark.slow

ONE_ATTEMPT = {"retry_schedule": ["1ms"], "register": "all"}


async def until_dead(gateway, count):
    async def are_dead():
        return len((await gateway.get("/v1/triggers", status="dead"))["items"]) == count

    await eventually(are_dead)


async def test_enable_offers_to_send_what_the_handler_missed(serve_with_webhooks, puppet, receiver, page):
    gateway = await serve_with_webhooks({"up": await puppet("modern")})
    await gateway.register(events=["tool_call.completed"])
    receiver.answer = lambda delivery: 410
    for count in range(1, 5):
        await gateway.wire("modern").call("up__echo")
        await until_dead(gateway, count)
    receiver.answer = lambda delivery: 200
    await sign_in(page, f"{gateway.url}/console/webhooks", ADMIN)
    await expect(page.locator("#deliveries").get_by_text("enable it first")).to_have_count(4)
    assert await button(page, "Replay").count() == 0
    await button(page, "Enable and send 4").click()
    await expect(page.locator("#notice")).to_contain_text("its 4 dead letters")
    await receiver.nth(5)
    await expect(page.locator("#deliveries .badge")).to_have_text(["delivered"] * 4)


async def test_replay_all_names_its_handlers_first_and_reports_what_it_skipped(
    serve_with_webhooks, receiver, page
):
    gateway = await serve_with_webhooks(webhooks=ONE_ATTEMPT)
    receiver.answer, handlers = lambda delivery: 500, {}
    for name, token in (("alices", ALICE), ("fays", FAY), ("bobs", BOB)):
        handlers[name] = await gateway.register(token, f"/{name}", actions=[name])
        await gateway.propose(name, gateway.wire("modern", token))
    await until_dead(gateway, 3)
    receiver.answer = lambda delivery: 200
    await sign_in(page, f"{gateway.url}/console/webhooks?status=dead", ADMIN)
    await link(page.locator("#deliveries"), f"{receiver.url}/fays").click()
    await expect(page.locator("#deliveries tbody tr")).to_have_count(1)
    await page.get_by_role("link", name="show every handler's").click()
    await expect(page.locator("#deliveries tbody tr")).to_have_count(3)

    await link(page, "Replay all…").click()
    await expect(page.locator("h1")).to_have_text("Replay 3 dead letters to 3 handlers?")
    await row(page, "/fays").get_by_role("checkbox").uncheck()
    await gateway.rest("DELETE", f"/v1/handlers/{handlers['bobs']['id']}")
    await button(page, "Replay to the ticked handlers").click()
    await expect(page.locator("#notice")).to_contain_text("1 replayed. 1 skipped")
    await expect(page.locator("#notice")).to_have_class(re.compile("warn"))
    assert (await receiver.nth(4)).path == "/hook/alices"
    await expect(row(page, handlers["bobs"]["id"])).to_contain_text("The handler is gone")
    await until_dead(gateway, 2)


async def test_a_trigger_that_is_out_of_attempts_says_so_and_can_be_sent_now(
    serve_with_webhooks, receiver, page
):
    gateway = await serve_with_webhooks(webhooks={"retry_schedule": ["24h"]})
    await gateway.register(actions=["deploy"])
    receiver.answer = lambda delivery: web.Response(status=500, text="Traceback:\r\n  line 1\nKeyError")
    await gateway.reaches(trigger := await gateway.propose(), failures=1)
    await sign_in(page, f"{gateway.url}/console/triggers/{trigger}", ADMIN)
    await expect(page.locator("h1 .badge")).to_have_text("out of attempts")
    assert await row(page, "HTTP 500").locator("pre").inner_text() == "Traceback:\n  line 1\nKeyError"
    receiver.answer = lambda delivery: 200
    await button(page, "Send now").click()
    await expect(page.locator("#notice")).to_be_visible()
    await gateway.reaches(trigger, status="delivered")
    await poll_now(page)
    await expect(page.locator("h1 .badge")).to_have_text("delivered")


async def test_an_approver_is_told_that_an_action_cannot_reach_its_handler(
    serve_with_webhooks, receiver, page
):
    hold = {"tools": ["action__propose"], "when": "args.payload.n > 0", "effect": "approve"}
    gateway = await serve_with_webhooks(rules=[hold])
    handler, receiver.answer = await gateway.register(actions=["deploy"]), lambda delivery: 410
    held = receipt_of(await gateway.wire("modern").call("action__propose", action="deploy", payload={"n": 1}))
    await gateway.reaches(await gateway.propose(n=0), status="dead")
    await sign_in(page, f"{gateway.url}/console/decisions/{held}", FAY)
    await expect(page.locator("#heading")).to_contain_text("Its handler is disabled.")
    await button(page, "Approve").click()
    await expect(page.locator("#heading .bad")).to_contain_text("It was not delivered.")
    await expect(page.locator("h1 .badge")).to_have_text("handed over")
    receiver.answer = lambda delivery: 200
    await gateway.rest("POST", f"/v1/handlers/{handler['id']}/enable", json={"replay": True})
    await gateway.reaches((await gateway.get(f"/v1/decisions/{held}"))["trigger_id"], status="delivered")
    await poll_now(page)
    await expect(page.locator("#heading")).to_contain_text("Its handler has received it.")
