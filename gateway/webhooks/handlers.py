"""The handlers, registered and declared. Every process keeps them all in memory, for speed."""

import asyncio
import base64
import secrets
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from datetime import datetime

import structlog
from msgspec import Struct
from msgspec.structs import asdict, replace
from yarl import URL

from gateway.audit.log import ITSELF, AuditLog
from gateway.auth.people import People
from gateway.base.clock import Clock
from gateway.base.errors import Forbidden, WrongState, not_found
from gateway.base.principal import Principal
from gateway.base.sealing import Sealer
from gateway.base.signals import Signal
from gateway.cluster.relay import Relay, Serving
from gateway.protocol.fields import encode
from gateway.settings.webhooks import DeclaredHandler, EventName, Webhooks
from gateway.store.contract import ABSENT, Delete, Put, Schedule, Store, StoreError, Write
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table
from gateway.webhooks.envelope import SECRET_PREFIX

log = structlog.get_logger()

MAX_HANDLERS, MAX_PER_OWNER = 1000, 100
REFRESH_SECONDS = 5.0  # for a process that missed the word of a change
SWEEPS = "handler-sweeps"
LATE_SWEEP_SECONDS = 60
_CHANGED = ("gateway", "handlers-changed")
_TOPIC = "handlers changed"
_FOREVER = 1000 * 365 * 86400.0


class Handler(Struct, frozen=True, kw_only=True):
    id: str
    url: str
    actions: tuple[str, ...]
    events: tuple[EventName, ...]
    owner: str | None
    serves_all: bool  # because an admin registered it, or the configuration declares it
    declared: bool = False
    format: str = "envelope"
    created_at: datetime | None = None
    disabled_at: datetime | None = None  # by its own 410


class HandlerWithSecret(Handler, frozen=True, kw_only=True):
    webhook_secret: str


class HandlerRecord(Struct, frozen=True):
    handler: Handler
    viewer: Principal  # its owner as of registration. It is sent only what this principal may see.
    sealed: tuple[str, ...] = ()  # its secret, and the previous one, which expires by itself

    def objection_to(self, caller: Principal) -> str | None:
        """Why a caller may not manage it. Roles belong to a credential, so an admin's handler is not open to
        that admin's roleless keys."""
        if caller.is_admin:
            return None
        if self.handler.serves_all:
            return "Only an admin can change a handler that serves everyone"
        return (
            None if caller.id == self.handler.owner else "Only its owner or an admin can change this handler"
        )


class Handlers:
    def __init__(
        self,
        settings: Webhooks,
        sealers: Sequence[Sealer],
        people: People,
        audit: AuditLog,
        store: Store,
        relay: Relay,
        clock: Clock,
    ) -> None:
        """The first of `sealers` encrypts. The others may have encrypted earlier."""
        self.entries: dict[str, HandlerRecord] = {}
        self.subscribers: dict[str, list[HandlerRecord]] = {}  # by event
        self.stopped: set[str] = set()  # the ids of those whose owners have had to stop
        self.changed: Signal[[]] = Signal()
        self._people = people
        self._audit = audit
        self._register = settings.register
        self._declared = {declared.id: declared for declared in settings.handlers}
        self._stored: dict[str, HandlerRecord] = {}
        self._sealers = sealers
        self._store = store
        self._table = Table(store, "handlers", HandlerRecord)
        self._relay = relay
        self._clock = clock
        self._version: str | None = None
        self._refreshing = asyncio.Lock()
        relay.serve(_TOPIC, bool, self._changed_elsewhere)

    def may_register(self, caller: Principal) -> bool:
        return (
            caller.is_admin
            or self._register == "all"
            or (self._register == "users" and caller.kind == "user")
        )

    def serving(self, caller: Principal, even: Container[str | None] = ()) -> dict[str, Handler]:
        """By action. An admin's handler wins, then the caller's own, then its owner's.
        A disabled one counts only if its id is in `even`, and then gives way to its replacement."""
        handlers = [entry.handler for name, entry in self.entries.items() if name not in self.stopped]
        usable = [handler for handler in reversed(handlers) if handler.disabled_at and handler.id in even]
        usable += [handler for handler in reversed(handlers) if not handler.disabled_at]
        ranked = [handler for handler in usable if caller.owner and handler.owner == caller.owner]
        ranked += [handler for handler in usable if handler.owner == caller.id]
        ranked += [handler for handler in usable if handler.serves_all]
        return {action: handler for handler in ranked for action in handler.actions}

    def destination(self, entry: HandlerRecord) -> tuple[str, list[str] | None]:
        """Its whole URL and its secrets. None if the gateway's own secret has changed since."""
        if declared := self._declared.get(entry.handler.id):
            return declared.url, [declared.secret] if declared.secret else []
        opened = [self._open(sealed, entry.handler.id) for sealed in entry.sealed]
        return entry.handler.url, [secret for secret in opened if secret] if opened[0] else None

    async def register(
        self, caller: Principal, url: str, actions: Sequence[str], events: Sequence[EventName]
    ) -> HandlerWithSecret:
        handler = Handler(
            id=f"hdl_{secrets.token_hex(12)}",
            url=url,
            actions=tuple(dict.fromkeys(actions)),
            events=tuple(dict.fromkeys(events)),
            owner=caller.id,
            serves_all=caller.is_admin,
            created_at=self._clock.moment(),
        )
        secret = _new_secret()

        def add() -> list[Write]:
            own = sum(entry.viewer.charged_to == caller.charged_to for entry in self.entries.values())
            if own >= MAX_PER_OWNER or len(self.entries) >= MAX_HANDLERS:
                message = f"The limit is {MAX_PER_OWNER} handlers for each owner, and {MAX_HANDLERS} in all"
                raise WrongState("too_many_handlers", message)
            self._require_free(handler)
            record = HandlerRecord(handler, caller, (self._seal(secret, handler.id, _FOREVER),))
            noted = self._audited(
                caller.id, "handler.created", handler, actions=handler.actions, events=handler.events
            )
            return [self._put(record), noted]

        await self._change(add)
        log.info("handler registered", handler=handler.id, host=URL(url).host, by=caller.id)
        return HandlerWithSecret(**asdict(handler), webhook_secret=secret)

    async def rotate(self, caller: Principal, handler_id: str, overlap: float) -> HandlerWithSecret:
        secret = _new_secret()

        def rotate() -> list[Write]:
            entry = self._registered(caller, handler_id)
            previous = self._open(entry.sealed[0], handler_id)
            kept = [self._seal(previous, handler_id, overlap)] if previous and overlap else []
            rotated = replace(entry, sealed=(self._seal(secret, handler_id, _FOREVER), *kept))
            return [self._put(rotated), self._audited(caller.id, "handler.rotated", entry.handler)]

        await self._change(rotate)
        log.info("handler's secret rotated", handler=handler_id, by=caller.id)
        return HandlerWithSecret(**asdict(self.owned(caller, handler_id).handler), webhook_secret=secret)

    async def remove(self, caller: Principal, handler_id: str) -> None:
        def remove() -> list[Write]:
            noted = self._audited(caller.id, "handler.removed", self._registered(caller, handler_id).handler)
            return [Delete(self._table.name, handler_id), noted, *self._sweeps(handler_id, 0)]

        await self._change(remove)
        log.info("handler removed", handler=handler_id, by=caller.id)

    async def disable(self, handler_id: str) -> None:
        def disable() -> list[Write]:
            entry = self.entries.get(handler_id)
            if entry is None or entry.handler.disabled_at:
                return []
            disabled = replace(entry.handler, disabled_at=self._clock.moment())
            noted = self._audited(ITSELF, "handler.disabled", disabled, reason="it answered 410")
            return [self._put(replace(entry, handler=disabled)), noted, *self._sweeps(handler_id, 1)]

        await self._change(disable)
        log.warning("handler disabled: it answered 410", handler=handler_id)

    async def enable(self, caller: Principal, handler_id: str, along: Sequence[Write]) -> HandlerRecord:
        def enable() -> list[Write]:
            entry = self.owned(caller, handler_id)
            self._require_free(entry.handler)
            enabled = replace(entry, handler=replace(entry.handler, disabled_at=None))
            return [self._put(enabled), self._audited(caller.id, "handler.enabled", entry.handler), *along]

        await self._change(enable)
        log.info("handler enabled", handler=handler_id, by=caller.id)
        return self.owned(caller, handler_id)

    def owned(self, caller: Principal, handler_id: str) -> HandlerRecord:
        if (entry := self.entries.get(handler_id)) is None:
            raise not_found("handler")
        if objection := entry.objection_to(caller):
            is_seen = caller.id in (entry.handler.owner, entry.viewer.owner)
            raise Forbidden(objection) if is_seen else not_found("handler")
        return entry

    async def refresh(self) -> None:
        """One read, unless something has changed."""
        async with self._refreshing:
            record = await self._store.get(*_CHANGED)
            if (version := record.version if record else ABSENT) == self._version:
                return
            self._stored = {entry.handler.id: entry async for entry in self._table.every("all")}
            self._list_entries()
            await self._check_owners()
            self._version = version
        self.changed.send()

    def declare(self, handlers: Sequence[DeclaredHandler]) -> None:
        """After a reload, as when a secret was rotated."""
        if list(handlers) != list(self._declared.values()):
            self._declared = {declared.id: declared for declared in handlers}
            self._list_entries()
            self.changed.send()

    async def check_owners(self) -> None:
        """A handler stops with its owner, if that is a disabled person, their agent, or a personal agent
        whose person has no valid credential. It starts again when they do."""
        async with self._refreshing:
            if await self._check_owners():
                self.changed.send()

    async def refresh_forever(self) -> None:
        while True:
            await self._clock.sleep(REFRESH_SECONDS)
            with suppress(StoreError):
                await self.refresh()
                await self.check_owners()  # since a credential can also just run out

    async def _check_owners(self) -> bool:
        owners = {name: entry.viewer for name, entry in self.entries.items()}
        stopped = {name for name, owner in owners.items() if await self._people.current(owner) is None}
        earlier, self.stopped = self.stopped, stopped
        self._list_subscribers()
        return stopped != earlier

    def _list_entries(self) -> None:
        self.entries = {
            name: _as_entry(each, self._stored.get(name)) for name, each in self._declared.items()
        }
        self.entries |= {name: entry for name, entry in self._stored.items() if not entry.handler.declared}
        self._list_subscribers()

    def _list_subscribers(self) -> None:
        self.subscribers = {}
        for name, entry in self.entries.items():
            for event in entry.handler.events if name not in self.stopped else ():
                self.subscribers.setdefault(event, []).append(entry)

    async def _changed_elsewhere(self, _: bool, _serving: Serving) -> None:
        await self.refresh()

    async def _change(self, writes: Callable[[], list[Write]]) -> None:
        """All changes pass one version check, so each is judged against all the others."""

        @retry_on_conflict
        async def commit() -> None:
            await self.refresh()
            await self._store.commit([*writes(), Put(*_CHANGED, b"", self._version)])

        await commit()
        with suppress(StoreError):
            await self.refresh()
        await self._relay.tell_and_confirm(_TOPIC, True)

    def _registered(self, caller: Principal, handler_id: str) -> HandlerRecord:
        if (entry := self.owned(caller, handler_id)).handler.declared:
            raise WrongState("declared", "This handler is in the configuration file; change it there")
        return entry

    def _require_free(self, new: Handler) -> None:
        for other in (entry.handler for entry in self.entries.values()):
            same_level = new.serves_all == other.serves_all and (new.serves_all or new.owner == other.owner)
            taken = set(new.actions) & set(other.actions)
            is_idle = other.disabled_at or other.id in self.stopped
            if taken and same_level and other.id != new.id and not is_idle:
                raise WrongState("action_taken", f"The action '{min(taken)}' has the handler {other.id}")

    def _sweeps(self, handler_id: str, delay: float) -> list[Write]:
        """Jobs that give up its pending triggers. The second finds those that were being stored meanwhile."""
        now = self._clock.now()
        return [Schedule(SWEEPS, f"{handler_id} {wait}", now + wait) for wait in (delay, LATE_SWEEP_SECONDS)]

    def _audited(self, by: str, action: str, handler: Handler, **details: object) -> Put:
        return self._audit.record(
            by, action, handler.id, owner=handler.owner, host=URL(handler.url).host, **details
        )

    def _put(self, entry: HandlerRecord) -> Put:
        return Put(
            self._table.name, entry.handler.id, encode(entry), indexes={"all": str(entry.handler.created_at)}
        )

    def _seal(self, secret: str, handler_id: str, life: float) -> str:
        return self._sealers[0].seal(secret, ("webhook secret", handler_id), life)

    def _open(self, sealed: str, handler_id: str) -> str | None:
        return next(
            filter(None, (each.open(sealed, ("webhook secret", handler_id)) for each in self._sealers)), None
        )


def without_path(url: str) -> str:
    """The path of a handler's URL may be a secret."""
    return f"{URL(url).origin()}/…"


def _as_entry(declared: DeclaredHandler, stored: HandlerRecord | None) -> HandlerRecord:
    handler = Handler(
        id=declared.id,
        url=without_path(declared.url),
        actions=declared.actions,
        events=declared.events,
        owner=declared.owner,
        serves_all=True,
        declared=True,
        format=declared.format,
        disabled_at=stored.handler.disabled_at if stored else None,
    )
    return HandlerRecord(handler, Principal("", roles=("admin",)))


def _new_secret() -> str:
    return SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()
