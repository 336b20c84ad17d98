"""Finds out which eras a server speaks (2026-07-28 versioning, "Backward Compatibility")."""

import asyncio
from collections.abc import Callable

from gateway.protocol.versions import Era
from gateway.upstream.errors import Declined, UpstreamError
from gateway.upstream.link import Link, LinkContext
from gateway.upstream.modern import discover
from gateway.upstream.transports.contract import Transport
from gateway.upstream.transports.http_client import is_outage

# Some legacy servers never answer a request that comes before `initialize`.
SILENCE_SECONDS = 2.0
SECOND_ERA_SECONDS = 15.0

Scout = Callable[[Era], Link]


async def detect(context: LinkContext, scout: Scout) -> tuple[Era, ...]:
    """Returns with the gateway's own link for each era open. An outage raises, and decides nothing."""
    protocol = context.settings.protocol
    if protocol != "auto":
        era: Era = "modern" if protocol == "modern" else "legacy"
        await scout(era).open()
        return (era,)
    transport = await context.dialer.dial("modern")
    try:
        modern = await _probe(context, transport)
    except BaseException:
        context.background.spawn(transport.close())
        raise
    if modern:
        await scout("modern").open(transport)
    elif await _falls_back(context, scout, transport, was_silent=modern is None):
        return ("legacy",)
    # A process speaks the era it was first addressed in, so a shared one has only that.
    if context.settings.isolation == "shared":
        return ("modern",)
    try:
        async with asyncio.timeout(SECOND_ERA_SECONDS):
            await scout("legacy").open()
    except (UpstreamError, TimeoutError):
        return ("modern",)
    return ("modern", "legacy")


async def _probe(context: LinkContext, transport: Transport) -> bool | None:
    """Whether the server is modern, or None if it stays silent."""
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            await discover(transport, context.gateway_info)
    except TimeoutError:
        return None
    except UpstreamError as error:
        if is_outage(error) and transport.alive:
            raise
        return False
    return True


async def _falls_back(context: LinkContext, scout: Scout, transport: Transport, *, was_silent: bool) -> bool:
    """False if the server proves to be a modern one that was slow to start."""
    dialer = context.dialer
    dialer.use_sse = False
    try:
        await scout("legacy").open(transport)
    except Declined as error:
        if was_silent:
            await scout("modern").open(await dialer.dial("modern"))
            return False
        if error.status not in (400, 404, 405):
            raise
        dialer.use_sse = True
        try:
            await scout("legacy").open()
        except UpstreamError:
            dialer.use_sse = False
            raise error from None
    except UpstreamError:
        if transport.alive:
            raise
        await scout("legacy").open(await dialer.dial("legacy"))  # the probe made it exit
    return True
