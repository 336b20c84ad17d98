"""Steps in real Chromium. With SCREENSHOTS set to a folder, `look_at` saves each page there."""

import os

import pytest
from playwright.async_api import expect

from tests.support.waiting import PATIENCE

expect.set_options(timeout=PATIENCE * 1000)
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
REFUNDS = {
    "name": "large-refunds",
    "tools": ["shop__refund"],
    "when": "args.amount > 100",
    "effect": "approve",
    "reason": "Refunds over 100 need a second look.",
    "earn_trust": {"after": 2, "when": "args.amount <= 150"},
}
one_store = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)


async def sign_in(page, url, key):
    await page.goto(url)
    await expect(page.get_by_label("key or token")).to_be_focused()  # autofocus can come after the load
    await page.keyboard.type(key)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    await page.wait_for_load_state()  # its styles and scripts too


async def poll_now(page):
    """As when its tab comes back into view, which spares the wait for the next poll."""
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


async def stop_live_updates(page):
    await page.route(
        "**", lambda route: route.abort() if route.request.resource_type == "fetch" else route.fallback()
    )


def row(page, words):
    return page.get_by_role("row").filter(has_text=words)


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def link(scope, name):
    return scope.get_by_role("link", name=name, exact=True)


async def look_at(page, url, name):
    assert (await page.goto(url)).status in (200, 404)
    folder = os.environ.get("SCREENSHOTS")
    for width, scheme in [(1200, "light"), (940, "light"), (375, "dark")]:
        await page.set_viewport_size({"width": width, "height": 500})
        await page.emulate_media(color_scheme=scheme)
        assert await page.evaluate("document.documentElement.scrollWidth") <= width, (name, width)
        if folder:
            await page.screenshot(path=f"{folder}/{name}-{width}-{scheme}.png", full_page=True)
