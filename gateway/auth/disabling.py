"""Who is disabled. Every process keeps that in memory, so that a call never waits for the answer."""

from collections.abc import Sequence
from datetime import datetime

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from gateway.audit.log import ITSELF, AuditLog
from gateway.base.clock import Clock
from gateway.base.signals import Signal
from gateway.store.contract import ABSENT, EVEN_IF_FULL, Put, Store, Write
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table

log = structlog.get_logger()

_CHANGED = ("gateway", "disabling-changed")


class DisablingRecord(Struct, frozen=True):
    """Of someone who has been disabled at some time."""

    person: str
    disabled: bool
    # Counts these changes. A sign-in or a grant holds only in the generation that it was made in.
    generation: int
    disabled_at: datetime  # the last time
    disabled_by: str


class Disabling:
    def __init__(self, changed: Signal[[]], audit: AuditLog, store: Store, clock: Clock) -> None:
        self._changed = changed
        self._audit = audit
        self._store = store
        self._table = Table(store, "disabling", DisablingRecord)
        self._clock = clock
        self._version: str | None = None
        self._known: dict[str, DisablingRecord] = {}

    def of(self, person: str | None) -> DisablingRecord | None:
        """None unless they are disabled now."""
        status = self._known.get(person or "")
        return status if status is not None and status.disabled else None

    def was_disabled(self, person: str | None, since: datetime) -> bool:
        return (status := self._known.get(person or "")) is not None and status.disabled_at >= since

    def generation(self, person: str) -> int:
        return status.generation if (status := self._known.get(person)) else 0

    @property
    def generations(self) -> dict[str, int]:
        """Of everyone who has ever been disabled."""
        return {person: status.generation for person, status in self._known.items()}

    async def poll(self) -> None:
        """One read, unless something has changed."""
        record = await self._store.get(*_CHANGED)
        if self._version != (version := record.version if record else ABSENT):
            self._learn([status async for status in self._table.every("all")])
            self._version = version

    @retry_on_conflict
    async def set(self, person: str, disabled: bool, *, by: str, along: Sequence[Write] = ()) -> None:
        stored, version = await self._table.get(person)
        self._learn([stored] if stored else [])
        if disabled != (self.of(person) is not None):
            status = DisablingRecord(person, True, self.generation(person) + 1, self._clock.moment(), by)
            if not disabled:
                status = replace(self._known[person], disabled=False, generation=status.generation)
            await self._store.commit([*self._writes(status, version, by), *along])
            self._learn([status])
            log.info("person disabled" if disabled else "person enabled", person=person, by=by)

    @retry_on_conflict
    async def restore(self) -> None:
        """Make the changes again that the store no longer has."""
        kept = {status.person: status.generation async for status in self._table.every("all")}
        for status in [each for each in self._known.values() if each.generation > kept.get(each.person, 0)]:
            stored, version = await self._table.get(status.person)
            if stored is None or stored.generation < status.generation:
                await self._store.commit(self._writes(status, version, ITSELF, restored=True))
                log.warning("the store had lost a change to a person; it is back", person=status.person)

    def _learn(self, statuses: Sequence[DisablingRecord]) -> None:
        """By generation, since news can come from a store that has gone back."""
        if newer := {
            each.person: each for each in statuses if each.generation > self.generation(each.person)
        }:
            self._known |= newer
            self._changed.send()

    def _writes(self, status: DisablingRecord, version: str, by: str, **details: object) -> list[Write]:
        action = "person.disabled" if status.disabled else "person.enabled"
        return [
            Put(self._table.name, status.person, msgspec.json.encode(status), version, indexes={"all": ""}),
            Put(*_CHANGED, b""),
            EVEN_IF_FULL,
            self._audit.record(by, action, status.person, **details),
        ]
