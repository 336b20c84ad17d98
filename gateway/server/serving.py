"""Puts the assembled gateway on a socket, and takes it down in good order."""

import asyncio
import os
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from gateway.app import assemble
from gateway.auth.keys import FirstKeys
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.redaction import Redactor
from gateway.features.gateway import Gateway
from gateway.settings.document import ConfigError
from gateway.settings.model import Server, Settings

BACKLOG = 2048
ARRIVAL_SECONDS = 2.0  # at shutdown, for the rest of a request that has begun to arrive
LAST_ANSWERS_SECONDS = 1.0
# The kernel takes no more than this beyond what is on its way, so a write's progress is the reader's.
MAX_UNSENT_IN_KERNEL = 128 << 10
# The kernel drops a peer that has taken none of our data for this long, which bounds every write.
STALLED_PEER_MS = 120_000
# Room for a long token, URI or mirrored argument in one header.
MAX_HEADER_BYTES = 32 * 1024


class Running(Struct, frozen=True):
    url: str  # the public one, without the endpoint's path
    port: int
    first_keys: FirstKeys | None
    gateway: Gateway


@asynccontextmanager
async def serving(
    settings: Settings,
    clock: Clock,
    redactor: Redactor,
    listener: socket.socket,
    hurry: asyncio.Event | None = None,
) -> AsyncIterator[Running]:
    """Takes over `listener`. `redactor` is the log's too. Setting `hurry` cuts the drain short."""
    with listener:
        server = replace(settings.server, port=listener.getsockname()[1])
        tls = tls_context(server)
        async with assemble(replace(settings, server=server), clock, redactor) as gateway:
            runner = web.AppRunner(
                gateway.site,
                access_log=None,
                handler_cancellation=True,
                max_field_size=MAX_HEADER_BYTES,
                shutdown_timeout=server.drain + LAST_ANSWERS_SECONDS,
            )
            await runner.setup()
            try:
                await web.SockSite(runner, listener, ssl_context=tls, backlog=BACKLOG).start()
                # Last, because they are shown once: a start that fails must not use them up.
                first_keys = (
                    None
                    if settings.auth.tokens or settings.auth.jwt
                    else await gateway.auth.directory.keys.mint_first()
                )
                yield Running(server.base_url, server.port, first_keys, gateway)
            finally:
                await _drain(runner, gateway, server.drain, hurry or asyncio.Event())


async def _drain(runner: web.AppRunner, gateway: Gateway, seconds: float, hurry: asyncio.Event) -> None:
    """Stop accepting, end the streams, and let calls finish. Those that do not are told so."""

    async def finish() -> None:
        for site in runner.sites:
            await site.stop()
        await gateway.arriving.wait(min(ARRIVAL_SECONDS, seconds / 2))
        await runner.cleanup()
        await gateway.finish_calls()

    steps = Background()
    finishing = steps.spawn(finish())
    await asyncio.wait(
        [finishing, steps.spawn(hurry.wait())], timeout=seconds, return_when=asyncio.FIRST_COMPLETED
    )
    if not finishing.done():
        gateway.cut_off_calls()
        await asyncio.wait([finishing], timeout=LAST_ANSWERS_SECONDS)
        for connection in runner.server.connections if runner.server else ():
            connection.force_close()
    await steps.close()


def bind(server: Server) -> socket.socket:
    family = socket.AF_INET6 if ":" in server.host else socket.AF_INET
    try:
        listener = socket.create_server((server.host, server.port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "no such address"
        raise ConfigError(
            f"cannot listen on {server.host}:{server.port}: {reason}; change server.host or server.port"
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_PEER_MS)
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, MAX_UNSENT_IN_KERNEL)
    return listener


def tls_context(server: Server) -> ssl.SSLContext | None:
    if server.tls is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(server.tls.cert, server.tls.key, password="")
    except OSError as error:
        reason = "they are not a matching PEM pair" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(
            f"server.tls: cannot use {server.tls.cert} and {server.tls.key}: {reason}"
        ) from None
    return context
