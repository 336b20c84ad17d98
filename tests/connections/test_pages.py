import pytest
from playwright.async_api import expect

from tests.support.browser import MARKUP, button, link, look_at, one_store, row, sign_in
from tests.support.connections import by_oauth, by_token, whoami
from tests.support.harness import ADMIN, ALICE, BOB


@pytest.mark.slow
@one_store
async def test_pasting_a_token_shows_at_once_whether_it_works(serve, hosted, page):
    (server := await hosted()).pasted = {"Bearer right": "ada", "Bearer bots": "bot"}
    gateway = await serve({"up": by_token(server, help=MARKUP)})
    await sign_in(page, f"{gateway.url}/console/connections", ADMIN)
    await link(row(page, "up"), "Connect").click()
    await expect(page.locator("main")).to_contain_text(MARKUP)
    for token, shown in (("wrong", "does not accept this account's token"), ("right", "3 tools")):
        await page.get_by_label("Token", exact=True).fill(token)
        await button(page, "Save token").click()
        await expect(page.locator("main")).to_contain_text(shown)
    await page.get_by_label("Agent").fill("bob")
    await page.get_by_label("Its token").fill("bots")
    await button(page, "Save for it").click()
    await expect(row(page, "bob")).to_contain_text("connected")
    bob = await gateway.connect("modern", BOB)
    assert await whoami(bob) == "bot"
    await look_at(page, page.url, "connect-by-token")
    await button(row(page, "bob"), "Disconnect").click()
    await expect(page.locator("#notice")).to_contain_text("disconnected")
    assert [await whoami(bob), await whoami(await gateway.connect("modern", ADMIN))] == [
        "connection_required",
        "ada",
    ]


async def test_a_pasted_token_is_not_shown_back_when_its_session_has_ended(serve, hosted, visit):
    gateway = await serve({"up": by_token(await hosted())})
    page = await (await visit(gateway)).request(
        "POST", "/connect/up", data={"do": "paste", "pasted": "hunter2"}
    )
    assert page.status == 401 and "hunter2" not in page.text
    assert (await (await visit(gateway, ALICE)).get("/connect/nothing")).status == 404


async def test_a_flow_begins_where_the_provider_will_send_the_browser_back(serve, hosted, authorizer, visit):
    gateway = await serve({"up": by_oauth(await hosted())})
    from_another_name = {"Origin": gateway.url, "Sec-Fetch-Site": "same-origin"}
    page = await (await visit(gateway, ALICE)).post("/connect/up/authorize", from_another_name)
    assert "Press Connect again" in page.text and not authorizer.hits
