"""The console as a browser without scripts sees it."""

import re
from types import SimpleNamespace


class Visitor:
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
