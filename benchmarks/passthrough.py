"""The yardstick: the least that an aiohttp proxy can do. It checks, parses and records nothing."""

import sys

import aiohttp
import uvloop
from aiohttp import web

FORWARDED = ("Content-Type", "Accept", "MCP-Protocol-Version", "Mcp-Method", "Mcp-Name")


async def application(upstream):
    session = aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar(), timeout=aiohttp.ClientTimeout())

    async def forward(request):
        headers = {name: request.headers[name] for name in FORWARDED}
        async with session.post(upstream, data=await request.read(), headers=headers) as response:
            return web.Response(
                body=await response.read(), status=response.status, content_type="application/json"
            )

    async def close(_):
        await session.close()

    app = web.Application()
    app.router.add_post("/mcp", forward)
    app.on_cleanup.append(close)
    return app


if __name__ == "__main__":
    port, upstream = int(sys.argv[1]), sys.argv[2]
    loop = uvloop.new_event_loop()
    web.run_app(application(upstream), host="127.0.0.1", port=port, access_log=None, print=None, loop=loop)
