"""Finds out which eras a server speaks (2026-07-28 versioning, "Backward Compatibility")."""

import asyncio
from collections.abc import Callable

from gateway.protocol.call import GATEWAY, Call
from gateway.protocol.errors import METHOD_NOT_FOUND, RpcError
from gateway.protocol.versions import Era
from gateway.upstream.adapters.connection import Connection
from gateway.upstream.adapters.context import ConnectionContext
from gateway.upstream.adapters.modern import discover
from gateway.upstream.errors import Declined, UpstreamError
from gateway.upstream.transports.contract import Transport
from gateway.upstream.transports.http_client import is_outage

# Some legacy servers never answer a request that comes before `initialize`.
SILENCE_SECONDS = 2.0
SECOND_ERA_SECONDS = 15.0
MAX_TRIES = 3
IS_URL_RIGHT = "is `url` its MCP endpoint, path included?"
_LISTS = {feature: f"{feature}/list" for feature in ("tools", "prompts", "resources")}

Probe = Callable[[Era], Connection]


async def detect(context: ConnectionContext, probe_connection: Probe) -> tuple[Era, ...]:
    """Returns with the gateway's own connection for each era open. An outage raises, and decides nothing."""
    protocol = context.settings.protocol
    if protocol != "auto":
        era: Era = "modern" if protocol == "modern" else "legacy"
        try:
            await probe_connection(era).open()
        except Declined as error:
            raise Declined(f"{error}; is `protocol: {protocol}` right?").like(error) from None
        return (era,)
    context.dialer.use_sse = False
    if await _first_era(context, probe_connection, await context.dialer.dial("modern")) == "legacy":
        return ("legacy",)
    # A process speaks the era it was first addressed in, so a shared one has only that.
    if context.settings.isolation == "shared":
        return ("modern",)
    try:
        async with asyncio.timeout(SECOND_ERA_SECONDS):
            await probe_connection("legacy").open()
    except (UpstreamError, TimeoutError):
        return ("modern",)
    return ("modern", "legacy")


async def _first_era(context: ConnectionContext, probe_connection: Probe, transport: Transport) -> Era:
    probe = context.background.spawn(_is_modern(context, transport), expected=(UpstreamError,))
    try:
        await asyncio.wait([probe], timeout=SILENCE_SECONDS)
        if not probe.done() or not probe.result():
            try:
                await probe_connection("legacy").open(transport)
                return "legacy"
            except UpstreamError as error:
                if isinstance(error, Declined):  # perhaps by a modern server that was slow to start
                    await asyncio.wait([probe], timeout=SILENCE_SECONDS)
                if not probe.done() or not probe.result():
                    await _try_otherwise(context, probe_connection, transport, error)
                    context.background.spawn(transport.close())
                    return "legacy"
        await probe_connection("modern").open(transport)
    except BaseException:
        context.background.spawn(transport.close())
        raise
    finally:
        probe.cancel()
    return "modern"


async def _is_modern(context: ConnectionContext, transport: Transport) -> bool:
    try:
        await discover(transport, context.gateway_info)
    except UpstreamError as error:
        if is_outage(error) and transport.alive:
            raise
        return False
    return True


async def _try_otherwise(
    context: ConnectionContext, probe_connection: Probe, failed: Transport, error: UpstreamError
) -> None:
    """Reach a legacy server that the probe made exit, or one on HTTP+SSE. Otherwise raise `error`."""
    if not failed.alive:
        await probe_connection("legacy").open()
        return
    if error.speaks_sse or (isinstance(error, Declined) and error.status) or error.status == 501:
        context.dialer.use_sse = True
        try:
            await probe_connection("legacy").open()
        except UpstreamError as failure:
            if failure.speaks_sse or failure.needs_connection:
                raise
        else:
            return
        context.dialer.use_sse = False
    if error.status in (400, 404, 405):
        raise Declined(f"{error}; {IS_URL_RIGHT}").like(error)
    raise error


class Undeclared:
    """What a server serves without saying so, since the official clients do not look at what it says.
    One that declares anything is asked only for tools."""

    def __init__(self) -> None:
        self.features: set[str] = set()
        self._tries_left = MAX_TRIES

    async def look_for(self, connection: Connection) -> bool:
        """Whether it has found more. It asks again only if an outage left that open."""
        declared, before = connection.offer.features & _LISTS.keys(), len(self.features)
        tries_left, self._tries_left = self._tries_left, 0
        for feature in (
            sorted(({"tools"} - declared if declared else set(_LISTS)) - self.features) if tries_left else ()
        ):
            try:
                async with asyncio.timeout(SILENCE_SECONDS):
                    serves = feature in (await connection.call(Call(GATEWAY, _LISTS[feature]))).fields
            except (RpcError, UpstreamError, TimeoutError) as error:
                is_unknown = isinstance(error, RpcError) and error.code == METHOD_NOT_FOUND
                serves = feature == "tools" and not declared and not is_unknown  # so that its failure shows
                if isinstance(error, TimeoutError) or (isinstance(error, UpstreamError) and is_outage(error)):
                    self._tries_left = tries_left - 1
            if serves:
                self.features |= {feature} if feature == "tools" else {feature, "completions"}
        return len(self.features) > before
