"""In real Chromium: long, foreign and changing content stays readable."""

import pytest
from playwright.async_api import expect

from tests.servers.puppet import tool
from tests.support.browser import REFUNDS, button, look_at, sign_in
from tests.support.harness import ADMIN, BOB, FAY, GUS
from tests.support.wire import receipt_of

pytestmark = pytest.mark.slow

PROSE = "Thanks \u2764\ufe0f \u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645"


async def test_on_a_phone_the_buttons_are_near_and_another_vote_does_not_move_them(serve, puppet, page):
    shop = await puppet("modern", [tool("refund")])
    gateway = await serve({"shop": shop}, [REFUNDS | {"quorum": 3}], approvals={"hold": "1ms"})
    items = [{"sku": f"item-{n}", "quantity": n} for n in range(400)]
    held = receipt_of(await gateway.wire("modern", BOB).call("shop__refund", amount=250, items=items))
    await page.set_viewport_size({"width": 375, "height": 667})
    await sign_in(page, f"{gateway.url}/console/decisions/{held}", FAY)
    await expect(page.locator("#arguments")).to_contain_text("item-399")
    assert (await button(page, "Approve").bounding_box())["y"] < 2 * 667
    await button(page, "Approve").scroll_into_view_if_needed()
    place = await button(page, "Approve").bounding_box()
    await gateway.decide(held, token=GUS, reason="A long reason. " * 30)
    await expect(page.locator("#votes")).to_contain_text("A long reason.")
    assert await button(page, "Approve").bounding_box() == place


async def test_emoji_and_persian_are_prose_except_in_arguments(serve, puppet, page):
    shop = await puppet("modern", [tool("refund")])
    gateway = await serve({"shop": shop}, [REFUNDS], approvals={"hold": "1ms"}, memory={})
    agent = gateway.wire("modern", BOB)
    held = receipt_of(await agent.call("shop__refund", amount=250, note=PROSE))
    await gateway.decide(held, "deny", reason=PROSE)
    await agent.call("memory__remember", memory=f"{PROSE} \u202e")
    await sign_in(page, f"{gateway.url}/console/decisions/{held}", ADMIN)
    assert await page.locator("#votes .prose").text_content() == PROSE
    await expect(page.locator("#arguments mark")).to_have_text(["\\ufe0f", "\\u200c"])
    await page.goto(f"{gateway.url}/console/memories")
    assert await page.locator(".memory .prose").text_content() == f"{PROSE} \\u202e"
    assert PROSE in (await gateway.cli("approvals", "show", held)).out


async def test_a_charts_tooltips_are_in_the_zone_of_its_axis(serve, puppet, page):
    gateway = await serve({"up": await puppet("modern")})
    await gateway.wire("modern").call("up__echo")
    await sign_in(page, f"{gateway.url}/console/activity", ADMIN)
    tooltip = page.locator("rect title")
    local = await tooltip.evaluate("each => new Date(each.dataset.time).toTimeString().slice(0, 8)")
    assert local not in await tooltip.get_attribute("data-time")
    await expect(tooltip).to_contain_text(local)


async def test_a_long_group_name_leaves_revoke_on_the_screen(serve, page):
    gateway = await serve()
    await gateway.mint(principal="p" * 120, groups=["cn=" + "platform_engineering" * 9])
    await sign_in(page, f"{gateway.url}/console", ADMIN)
    await look_at(page, f"{gateway.url}/console/keys", "long-names")
    await expect(button(page, "Revoke")).to_be_visible()
