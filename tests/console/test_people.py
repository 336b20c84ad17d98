"""Consent, My access, People and Audit, in Chromium."""

import pytest
from aiohttp import web
from playwright.async_api import expect

from tests.support.browser import MARKUP, button, link, look_at, one_store, row, sign_in
from tests.support.harness import ADMIN, ALICE, FAY
from tests.support.oauth import DEVICE_GRANT, OAUTH, OAuthClient, signed_in_client, status_with

pytestmark = [pytest.mark.slow, one_store]


async def test_a_person_allows_a_client_and_takes_that_back(serve, page, aiohttp_server):
    async def callback(request):
        """It sends the browser on to another origin, as some clients do."""
        codes.append(request.query["code"])
        raise web.HTTPFound(f"{gateway.url}/health")

    (app := web.Application()).router.add_get("/callback", callback)
    gateway, codes, site = await serve(auth=OAUTH), [], await aiohttp_server(app)
    client = await OAuthClient(gateway, redirect_uri=str(site.make_url("/callback"))).register(
        client_name=MARKUP + "\u202e"
    )
    await page.goto(str(client.url()))
    for key in (ALICE, FAY):
        await page.get_by_label("key or token").fill(key)
        await button(page, "Sign in").click()
        await expect(page.locator("h1")).to_have_text(f"Allow {MARKUP}\\u202e to use tools for you?")
        if key == ALICE:
            await button(page, "Not you?").click()
    await expect(page.locator("#destination")).to_have_text(f"127.0.0.1:{site.port}")
    await look_at(page, page.url, "consent")
    await button(page, "Allow").click()
    await page.wait_for_url("**/health")
    client.keep(await client.redeem(codes[0]))
    assert (await gateway.get("/v1/whoami", client.token))["owner"] == "fay"

    await page.goto(f"{client.base}/console/access")
    await page.get_by_label("Agent's name").fill("nightly")
    await page.get_by_label("Expires").select_option(label="In 7 days")
    await button(page, "Create key").click()
    key = await page.locator("#secret").inner_text()
    assert (await gateway.get("/v1/whoami", key))["id"] == "fay/nightly"
    await look_at(page, f"{client.base}/console/access", "access")
    for words, token in (("bold", client.token), ("fay/nightly", key)):
        await button(row(page, words), "Revoke").click()
        await expect(row(page, words)).to_have_count(0)
        assert await status_with(gateway, token) == 401


async def test_the_consent_page_does_not_load_in_a_frame(serve, page, aiohttp_server):
    async def framing(request):
        return web.Response(text=f'<iframe src="{client.url()}"></iframe>', content_type="text/html")

    (app := web.Application()).router.add_get("/", framing)
    client, site = await OAuthClient(await serve(auth=OAUTH)).register(), await aiohttp_server(app)
    other = await (await page.context.browser.new_context()).new_page()  # where a blocked frame is no fault
    await sign_in(other, f"{client.base}/console", ALICE)
    async with other.expect_event("requestfailed", lambda request: "authorize" in request.url) as failed:
        await other.goto(f"http://localhost:{site.port}/")
    assert "BLOCKED_BY_RESPONSE" in (await failed.value).failure


async def test_a_person_types_the_command_lines_code(serve, page):
    client = OAuthClient(await serve(auth=OAUTH), "mcp-gateway-cli")
    started = (await client.post("device")).json
    await sign_in(page, f"{client.base}/console", FAY)
    await look_at(page, started["verification_uri"], "device-code")
    for code in ("BBBB-BBBB", started["user_code"].lower()):
        await page.get_by_label("The code").fill(code)
        await button(page, "Continue").click()
        await expect(page.get_by_text("not waiting" if code[0] == "B" else "with your roles")).to_be_visible()
    await look_at(page, page.url, "device")
    await button(page, "Allow").click()
    await expect(page.locator("h1")).to_have_text("The command line may sign in")
    assert (
        await client.post("token", grant_type=DEVICE_GRANT, device_code=started["device_code"])
    ).status == 200


async def test_an_admin_disables_a_person_and_finds_that_in_the_audit_log(serve, provider, page, visit):
    gateway = await serve(auth=OAUTH | {"jwt": [provider.settings()]})
    token = provider.jwt(sub="auth0|5f7c", name="Ada " + MARKUP, email="ada@example.com")
    client = await signed_in_client(gateway, await visit(gateway, token))
    await (await gateway.wire("modern", client.token).send("tools/call", {"name": "none"})).last()
    await sign_in(page, f"{gateway.url}/console/activity", ADMIN)
    await expect(page.locator(".event")).to_contain_text(f"Ada {MARKUP}/test-client")
    await link(page, "People").click()
    await expect(button(row(page, "root"), "Disable")).to_have_count(0)
    await button(row(page, "ada@example.com"), "Disable").click()
    await expect(row(page, "ada@example.com")).to_contain_text("disabled")
    assert await status_with(gateway, client.token) == 401
    await look_at(page, f"{gateway.url}/console/people", "people")
    await button(row(page, "ada@example.com"), "Enable").click()
    await expect(page.locator("#notice")).to_contain_text("was enabled")

    await look_at(page, f"{gateway.url}/console/audit", "audit")
    await link(page, "person.disabled").click()
    await expect(page.locator("tbody tr")).to_have_count(1)
    await expect(row(page, "root")).to_contain_text("Ada " + MARKUP)
