"""FastMCP's proxy at its quickest: one reused upstream session, plain JSON, uvloop, no access log."""

import sys

import uvloop
from fastmcp import Client
from fastmcp.server import create_proxy


async def serve(port, upstream):
    async with Client(upstream) as client:
        await create_proxy(client).run_http_async(
            host="127.0.0.1",
            port=port,
            json_response=True,
            show_banner=False,
            log_level="warning",
            uvicorn_config={"access_log": False},
        )


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), sys.argv[2]))
