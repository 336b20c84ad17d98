"""The process around `mcp-gateway serve`: logging, signals, and what it prints once it is up."""

import asyncio
import gc
import json
import resource
import shlex
import signal
from contextlib import suppress

import structlog
import uvloop

from gateway import __version__
from gateway.auth.keys import FIRST_AGENT, FIRST_USER
from gateway.clock import Clock
from gateway.logs import logging_to_stderr
from gateway.redaction import Redactor
from gateway.server import Running, serving
from gateway.settings.model import Settings

log = structlog.get_logger()

WANTED_DESCRIPTORS = 65_536
# Python's default of 700 is less than a few open calls hold, so it would trace them again and again.
YOUNG_OBJECTS = 20_000


def run(settings: Settings) -> None:
    _raise_descriptor_limit()
    with logging_to_stderr(Redactor(settings.secrets()), debug=settings.server.debug):
        uvloop.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(settings, Clock()) as running:
        log.info("listening", host=settings.server.host, port=running.port, version=__version__)
        print(_welcome(settings, running), flush=True)  # not logged, since it may hold keys
        gc.freeze()  # what exists by now lives as long as the process, so need never be traced
        gc.set_threshold(YOUNG_OBJECTS)
        await stop.wait()
        log.info("shutting down")


def _welcome(settings: Settings, running: Running) -> str:
    url, keys = running.url + settings.server.path, running.first_keys
    lines = [f"MCP Gateway is listening at {url}", ""]
    if keys:
        lines += [
            "These keys are shown only once:",
            f"  user key   {keys.user}  ({FIRST_USER.id}, with both roles)",
            f"  agent key  {keys.agent}  ({FIRST_AGENT.id}, owned by {FIRST_USER.id})",
            "",
        ]
    elif not settings.auth.tokens:
        lines += ["Set KEY to one of the keys that the first start printed.", ""]
    call: dict[str, object] = {"method": "tools/list"}
    for name, upstream in settings.upstreams.items():
        if upstream.args[-2:] == ("demo", "shop") and upstream.prefix is None:
            call = {"method": "tools/call", "params": {"name": f"{name}__list_products", "arguments": {}}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, **call}, separators=(",", ":"))
    lines += [
        "Try it:",
        f'  curl {shlex.quote(url)} -H "Authorization: Bearer {keys.agent if keys else "$KEY"}" \\',
        f"    -H 'Content-Type: application/json' -d {shlex.quote(body)}",
        "",
    ]
    return "\n".join(lines)


def _raise_descriptor_limit() -> None:
    """Each stream takes a descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(WANTED_DESCRIPTORS, hard)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
