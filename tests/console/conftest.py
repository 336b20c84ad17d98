import re
import shutil
from types import SimpleNamespace

import aiohttp
import pytest
from playwright.async_api import async_playwright

from tests.support.processes import missing


class Visitor:
    """The console as a browser without scripts sees it."""

    def __init__(self, http, gateway):
        self.http, self.url = http, f"http://localhost:{gateway.port}/console"

    async def request(self, method, path="", **options):
        async with self.http.request(method, self.url + path, **options) as response:
            return SimpleNamespace(
                status=response.status,
                text=await response.text(),
                path=response.url.path_qs,
                headers=response.headers,
            )

    async def get(self, path="", **query):
        return await self.request("GET", path, params=query)

    async def sign_in(self, key, **more):
        return await self.request("POST", "/sign-in", data={"key": key, **more})

    async def post(self, path, headers=None, **form):
        token = re.search(r'name="token" value="(\w+)"', (await self.get()).text)[1]
        return await self.request("POST", path, data={"token": token, **form}, headers=headers)

    async def is_signed_in(self):
        return "sign-in" not in (await self.get()).path


@pytest.fixture
async def visit():
    sessions = []

    async def start(gateway, key=None):
        sessions.append(aiohttp.ClientSession())
        visitor = Visitor(sessions[-1], gateway)
        assert key is None or (await visitor.sign_in(key)).path == "/console"
        return visitor

    yield start
    for session in sessions:
        await session.close()


@pytest.fixture
async def page():
    """A page in Chromium, hours away from UTC. A script's error, or what the CSP blocks, fails the test."""
    program = shutil.which("chromium") or shutil.which("google-chrome") or missing("Chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program)
        context = await browser.new_context(
            ignore_https_errors=True, timezone_id="Asia/Tehran", locale="en-GB"
        )
        faults = []
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on(
            "console", lambda line: "Content Security Policy" in line.text and faults.append(line.text)
        )
        context.on(
            "dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog)
        )
        yield await context.new_page()
        await browser.close()
    assert not faults
