"""What every feature stands on: the settings, the store, the gateway's secret and its other processes."""

import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import structlog
from msgspec import Raw

from gateway import __version__
from gateway.activity.events import LOG
from gateway.activity.journal import Journal
from gateway.audit.log import AuditLog
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.in_flight import BytesInFlight
from gateway.base.redaction import Redactor
from gateway.base.sealing import Fingerprints, Sealer
from gateway.base.signals import Signal
from gateway.cluster.relay import Relay
from gateway.cluster.upgrade import upgrade_store
from gateway.features.feature import Feature, Job
from gateway.outbound.proxies import Proxies, ignored_variables
from gateway.protocol.fields import raw
from gateway.settings.model import Settings
from gateway.store.contract import Store, StoreError
from gateway.store.engines import open_store
from gateway.store.rollbacks import Rollbacks
from gateway.store.secret import stored_secret

log = structlog.get_logger()

HOUSEKEEPING_SECONDS = 60.0


@dataclass(kw_only=True)
class Core(Feature):
    settings: Settings  # as at the start; Gateway.reload passes on those that can change
    clock: Clock
    stack: AsyncExitStack  # a part is closed before those that were put here ahead of it
    store: Store
    rollbacks: Rollbacks
    in_flight: BytesInFlight
    journal: Journal
    audit: AuditLog
    relay: Relay
    secret: bytes
    sealer: Sealer
    fingerprints: Fingerprints
    redactor: Redactor
    proxies: Proxies
    server_info: Raw
    background: Background = field(default_factory=Background)
    calls: Background = field(default_factory=Background)  # those that no HTTP request here is waiting for
    reload_ended: Signal[[bool]] = field(default_factory=Signal)  # with whether the files were taken

    def housekeeping(self, remove_expired: Callable[[], Awaitable[None]]) -> Job:
        async def repeat() -> None:
            while True:
                try:
                    await remove_expired()
                except StoreError as error:
                    log.warning("cannot remove expired data", reason=str(error))
                await self.clock.sleep(
                    min(HOUSEKEEPING_SECONDS, max(self.settings.activity.retention / 2, 1))
                )

        return repeat

    async def check_ready(self) -> None:
        await self.store.ping()
        if self.journal.failing:
            raise StoreError("activity cannot be written")


async def open_core(settings: Settings, clock: Clock, redactor: Redactor, stack: AsyncExitStack) -> Core:
    proxies = Proxies.of(settings.proxy, os.environ)
    redactor.learn([*settings.secrets(), *proxies.secrets()])
    if warning := ignored_variables(settings.proxy, os.environ):
        log.warning("no proxy is used", reason=warning)
    store = await open_store(settings.store, clock)
    stack.push_async_callback(store.close)
    try:
        await store.ping()
    except StoreError as error:  # a full store has to be trimmed before the start's own writes
        log.warning("the store takes no writes; removing what has expired", reason=str(error))
        await store.trim(LOG, before=clock.now() - settings.activity.retention)
        await store.sweep()
    if await upgrade_store(store):
        log.info("store migrated", format=await store.format())
    for risk in await store.risks():
        log.warning("the store may lose data", reason=risk)
    journal = Journal(store, clock)
    stack.push_async_callback(journal.close)
    secret = settings.secret.encode() if settings.secret else await stored_secret(store)
    limits = settings.limits
    in_flight = BytesInFlight(limits.bytes_in_flight, limits.request_bytes, limits.response_bytes, clock)
    core = Core(
        settings=settings,
        clock=clock,
        stack=stack,
        store=store,
        rollbacks=Rollbacks(store, await store.epoch(), clock),
        in_flight=in_flight,
        journal=journal,
        audit=AuditLog(settings.audit.retention, store, clock),
        relay=Relay(store, in_flight, clock),
        secret=secret,
        sealer=Sealer(secret, clock),
        fingerprints=Fingerprints(secret),
        redactor=redactor,
        proxies=proxies,
        server_info=raw({"name": settings.server.name, "version": __version__}),
    )
    core.jobs += [core.housekeeping(store.sweep), core.rollbacks.watch_forever]
    return core
