import gc
import logging
import sys
import warnings
from functools import partial

import anyio
import mcp_types as types
import uvicorn
from mcp.server.caching import CacheHint
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.runner import serve_loop
from mcp.server.sse import SseServerTransport
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import ListenHandler
from mcp.shared.exceptions import MCPError
from starlette.responses import JSONResponse

from tests.servers.sdk import changes, content, jobs
from tests.servers.sdk.eras import http_app, refuse_legacy
from tests.servers.sdk.talk import Talk
from tests.servers.sdk.tools import TOOLS

LISTS = ("tools/list", "prompts/list", "resources/list", "resources/templates/list")


def handler(function):
    return lambda context, params: Talk(context).run(function)


async def list_tools(talk):
    return {"tools": [definition for _, definition in TOOLS.values()]}


async def call_tool(talk):
    if talk.params["name"] not in TOOLS:
        raise MCPError(code=types.INVALID_PARAMS, message="No such tool")
    return await TOOLS[talk.params["name"]][0](talk, **(talk.params.get("arguments") or {}))


async def subscribe(context, params):
    changes.SUBSCRIBERS[params.uri, changes.session_id(context)] = context.session


async def unsubscribe(context, params):
    changes.SUBSCRIBERS.pop((params.uri, changes.session_id(context)), None)


async def acknowledge(context, params):
    return {}


def build(era):
    server = Server(
        f"sdk-{era}",
        version="1",
        instructions=f"Speaks {era}.",
        cache_hints={
            **dict.fromkeys(("server/discover", *LISTS), CacheHint(ttl_ms=30_000, scope="public")),
            "resources/read": CacheHint(ttl_ms=1000, scope="private"),
        },
        on_list_tools=handler(list_tools),
        on_call_tool=handler(call_tool),
        on_list_resources=handler(content.list_resources),
        on_list_resource_templates=handler(content.list_templates),
        on_read_resource=handler(content.read_resource),
        on_list_prompts=handler(content.list_prompts),
        on_get_prompt=handler(content.get_prompt),
        on_completion=handler(content.complete),
        on_subscribe_resource=subscribe,
        on_unsubscribe_resource=unsubscribe,
        on_subscriptions_listen=ListenHandler(changes.BUS),
        on_set_logging_level=acknowledge,
    )
    announces = NotificationOptions(prompts_changed=True, resources_changed=True, tools_changed=True)
    server.create_initialization_options = partial(server.create_initialization_options, announces)
    if era != "legacy":
        server.extensions[jobs.EXTENSION] = {}
        for method in ("tasks/get", "tasks/update", "tasks/cancel"):
            server.add_request_handler(method, types.RequestParams, handler(jobs.task_method))

    if era == "modern":
        server.middleware.append(refuse_legacy)
    return server


async def serve_streams(server, era, streams):
    options = server.create_initialization_options()
    if era == "legacy":
        await serve_loop(server, *streams, lifespan_state=None, init_options=options)
    else:
        await server.run(*streams, options)


async def serve_stdio(server, era):
    async with stdio_server() as streams:
        await serve_streams(server, era, streams)


def sse_app(server):
    transport = SseServerTransport("/messages/")

    async def app(scope, receive, send):
        if scope["type"] != "http":
            return
        if scope["path"] == "/messages/":
            await transport.handle_post_message(scope, receive, send)
        elif scope["method"] == "GET":
            async with transport.connect_sse(scope, receive, send) as streams:
                await serve_streams(server, "legacy", streams)
        else:
            await JSONResponse({}, 405)(scope, receive, send)

    return app


def main(era, transport, port=None):
    warnings.simplefilter("ignore")  # logging, sampling and roots are deprecated, and still to be bridged
    logging.disable(logging.WARNING)
    server = build(era)
    gc.freeze()  # or its exit would take a while
    if transport == "stdio":
        anyio.run(serve_stdio, server, era)
    else:
        app = sse_app(server) if transport == "sse" else http_app(server, era)
        uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="error", timeout_graceful_shutdown=1)


main(*sys.argv[1:])
