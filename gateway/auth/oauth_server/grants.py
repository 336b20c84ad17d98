"""Grants: the clients that people have let in."""

from collections.abc import Sequence
from datetime import datetime

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from gateway.audit.log import ITSELF, AuditLog
from gateway.auth.changes import CredentialChanges
from gateway.auth.oauth_server.tokens import GRANT_PREFIX, TokenHashes
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.store.contract import ABSENT, Delete, Put, Store, Write, time_rank
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table

log = structlog.get_logger()

MAX_PER_PERSON = 100  # beyond it, the one that was refreshed longest ago ends


class Grant(Struct, frozen=True):
    id: str
    person: str
    principal: str  # their personal agent, or for the command line, the person
    client_id: str
    client_name: str
    redirect_uri: str | None
    resource: str
    created_at: datetime
    last_used_at: datetime | None
    expires_at: datetime  # unless it is refreshed


class GrantRecord(Struct, frozen=True):
    grant: Grant
    signed_in: Principal  # the person, with the credential that they consented with
    generation: int  # see disabling.Status
    endpoint: str | None  # the only one that it opens
    tokens: TokenHashes


class Grants:
    def __init__(self, changes: CredentialChanges, audit: AuditLog, store: Store, clock: Clock) -> None:
        self._changes = changes
        self._audit = audit
        self._store = store
        self._table = Table(store, "grants", GrantRecord)
        self._clock = clock

    async def get(self, grant_id: str | None) -> tuple[GrantRecord | None, str]:
        if grant_id is None or self._changes.was_revoked(grant_id):
            return None, ABSENT
        return await self._table.get(grant_id)

    async def of(
        self, person: str, limit: int = 2 * MAX_PER_PERSON, after: str | None = None
    ) -> tuple[list[GrantRecord], str | None]:
        return await self._table.newest(f"person:{person}", limit, after)

    async def create(self, record: GrantRecord, along: Sequence[Write]) -> None:
        grant = record.grant
        shown = ("principal", "client_id", "client_name", "redirect_uri", "resource")
        details = {name: getattr(grant, name) for name in shown}
        noted = self._audit.record(grant.person, "grant.created", grant.id, **details)
        writes = [*along, self._put(record, ABSENT), noted]
        own = sorted(
            (each.grant for each in (await self.of(grant.person))[0]), key=lambda each: each.expires_at
        )
        if surplus := own[: max(len(own) + 1 - MAX_PER_PERSON, 0)]:
            await self.revoke(surplus, ITSELF, f"a person has at most {MAX_PER_PERSON}", writes)
        else:
            await self._store.commit(writes)
        log.info("grant created", grant=grant.id, principal=grant.principal)

    async def save(self, record: GrantRecord, version: str, along: Sequence[Write] = ()) -> None:
        await self._store.commit([self._put(record, version), *along])

    async def note_use(self, grant_id: str) -> None:
        record, version = await self.get(grant_id)
        if record is not None:
            used = replace(record.grant, last_used_at=self._clock.moment())
            await self.save(replace(record, grant=used), version)

    async def revoke(
        self, grants: Sequence[Grant], by: str, reason: str, along: Sequence[Write] = ()
    ) -> None:
        """Raises Conflict."""
        ends = dict.fromkeys(grant.id for grant in grants)
        await self._changes.commit_ends(ends, [*self.removals(grants, by, reason), *along])
        for grant in grants:
            log.info("grant revoked", grant=grant.id, principal=grant.principal, by=by, reason=reason)

    def removals(self, grants: Sequence[Grant], by: str, reason: str) -> list[Write]:
        """For a commit that tells the other processes by itself."""
        writes: list[Write] = [Delete(self._table.name, grant.id) for grant in grants]
        for grant in grants:
            details = {"principal": grant.principal, "client_name": grant.client_name, "reason": reason}
            writes.append(self._audit.record(by, "grant.revoked", grant.id, **details))
        return writes

    @retry_on_conflict
    async def restore_ends(self) -> None:
        """Make the recent revocations again, where the store no longer has them."""
        if back := await self._table.get_many(list(self._changes.recent_ends(GRANT_PREFIX))):
            await self.revoke([record.grant for record in back], ITSELF, "the store had lost its revocation")

    def _put(self, record: GrantRecord, version: str) -> Put:
        grant = record.grant
        indexes = {f"person:{grant.person}": time_rank(grant.created_at.timestamp())}
        value = msgspec.json.encode(record)
        return Put(self._table.name, grant.id, value, version, grant.expires_at.timestamp(), indexes)
