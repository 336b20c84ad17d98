"""Starts the gateway's parts on a scratch store, for a command that needs to see the real servers."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

import structlog
from msgspec.structs import replace

from gateway.app import assemble
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.base.redaction import Redactor
from gateway.catalog.target import Target
from gateway.features.gateway import Gateway
from gateway.settings.model import Settings
from gateway.store.engines import open_store
from gateway.store.secret import stored_secret
from gateway.upstream.lists.listing import TOOLS
from gateway.upstream.server import Upstream

POLL_SECONDS = 0.1
WAIT_SECONDS = 20.0  # for a server's list
_SOMEONE = Principal("someone", kind="agent")


@asynccontextmanager
async def trial_gateway(settings: Settings, secret: bytes | None = None) -> AsyncIterator[Gateway]:
    """On the real store, it would deliver that one's webhooks and join its replicas. With Slack, it would
    take votes that were meant for those.
    `secret` is the real store's, which `forward_identity` signs with."""
    clock, logging = Clock(), structlog.get_config()
    structlog.configure(processors=[_drop])
    try:
        with tempfile.TemporaryDirectory() as scratch:
            unpinned = {name: replace(each, pin="off") for name, each in settings.upstreams.items()}
            settings = replace(
                settings, store=f"sqlite:///{scratch}/gateway.db", upstreams=unpinned, slack=None
            )
            store = await open_store(settings.store, clock)
            await stored_secret(store, secret)
            await store.close()
            async with assemble(settings, clock, Redactor()) as gateway:
                yield gateway
    finally:
        structlog.configure(**logging)


async def until_known(upstream: Upstream, patience: float) -> None:
    """Until it has listed its tools, or is down."""
    with suppress(TimeoutError):
        async with asyncio.timeout(patience):
            while upstream.health.state == "connecting":  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)


async def until_all_known(gateway: Gateway) -> None:
    upstreams = gateway.catalog.upstreams.by_name.values()
    await asyncio.gather(*(until_known(upstream, WAIT_SECONDS) for upstream in upstreams))


def held_tools(gateway: Gateway, upstream: Upstream) -> list[str]:
    """Those that policy holds for approval whatever the arguments, for an agent in no group."""
    tools = [Target(TOOLS, upstream, name, item) for name, item in upstream.known_tools().by_name.items()]
    verdicts = {tool.name: tool.plan(gateway.policy.rulebook, _SOMEONE).fixed for tool in tools}
    return [name for name, verdict in verdicts.items() if verdict and verdict.holds]


def _drop(*_: object) -> NoReturn:
    raise structlog.DropEvent
