"""Every form is safe to send twice."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from gateway.store.engines import open_store
from tests.servers.puppet import tool
from tests.support.browser import REFUNDS, button, sign_in, stop_live_updates
from tests.support.harness import ADMIN, BOB, FAY
from tests.support.wire import receipt_of

KEY = re.compile(r"sk-cs-\w+")


async def send_twice(page, name):
    """The first request is carried out, and the browser has dropped it for the second before any answer."""
    form = await button(page, name).evaluate(
        "each => [each.form.action, new URLSearchParams(new FormData(each.form, each)).toString()]"
    )
    kind = {"Content-Type": "application/x-www-form-urlencoded"}
    assert (await page.request.post(form[0], data=form[1], headers=kind, max_redirects=0)).status == 303
    await button(page, name).dblclick()
    await expect(page.locator("#notice")).to_have_class(re.compile("good"))
    await page.wait_for_load_state()
    assert await page.get_by_role("alert").count() == 0


async def test_one_key_is_made_and_it_is_the_one_shown(serve, page):
    gateway = await serve()
    await sign_in(page, f"{gateway.url}/console/keys", ADMIN)
    for count in (1, 2):  # a form that is filled in anew is another form
        await page.get_by_label("Principal").fill("carol")
        await send_twice(page, "Create key")
        await expect(page.get_by_role("row")).to_have_count(count + 1)
        keys = (await gateway.get("/v1/keys"))["items"]
        shown = await gateway.get("/v1/whoami", await page.locator("#secret").inner_text())
        assert len(keys) == count and shown["credential"] == keys[0]["id"]
    await page.reload()
    assert await page.locator("#secret").count() == 0


async def test_a_vote_and_a_replay_report_what_the_first_copy_did(
    serve_with_webhooks, puppet, receiver, page
):
    shop = await puppet("modern", [tool("refund")])
    gateway = await serve_with_webhooks({"shop": shop}, [REFUNDS], webhooks={"retry_schedule": ["1ms"]})
    held = receipt_of(await gateway.wire("modern", BOB).call("shop__refund", amount=250))
    await stop_live_updates(page)  # which would take the buttons away
    await sign_in(page, f"{gateway.url}/console/decisions/{held}", FAY)
    await send_twice(page, "Approve")
    assert len((await gateway.get(f"/v1/decisions/{held}"))["votes"]) == 1

    await gateway.register(actions=["deploy"])
    receiver.answer = lambda delivery: 500 if len(receiver.got) == 1 else 200
    await gateway.reaches(trigger := await gateway.propose(), status="dead")
    await page.context.clear_cookies()
    await sign_in(page, f"{gateway.url}/console/triggers/{trigger}", ADMIN)
    await send_twice(page, "Replay")
    await gateway.reaches(trigger, status="delivered")
    assert len(receiver.got) == 2


@pytest.mark.every_store
async def test_copies_that_reach_two_replicas_at_once_are_carried_out_once(serve, visit, store_url, clock):
    gateways = [await serve(), await serve()]
    first = await visit(gateways[0], ADMIN)
    second = type(first)(first.http, gateways[1])
    form = {"do": "create", "principal": "carol", "once": "the same"}
    pages = await asyncio.gather(*(each.post("/keys", **form) for each in (first, second) * 3))
    (key,) = {KEY.search(page.text)[0] for page in pages}
    assert len((await gateways[0].get("/v1/keys"))["items"]) == 1
    store = await open_store(store_url, clock)
    assert not [record async for record in store.dump() if key in repr(record)]
    await store.close()
