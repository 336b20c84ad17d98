"""What each person's identity provider has last said of them, and when."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.audit.log import AuditLog
from gateway.auth.changes import CredentialChanges
from gateway.auth.identities import Identities, Profile
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.store.contract import EVEN_IF_FULL, Put, Store, Write
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table


class Statement(Struct, frozen=True):
    """What a token or a sign-in says."""

    principal: Principal
    profile: Profile
    issuer: str
    issued_at: float | None
    has_groups_claim: bool
    is_direct: bool  # it has just come from the provider, and not by way of a client


class Confirmation(Struct, frozen=True):
    person: str
    issuer: str  # its `iss`
    groups: tuple[str, ...]
    issued_at: float  # of the token that had these groups
    confirmed_at: float
    is_direct: bool
    refused: bool = False  # the provider has since declined to confirm them


class Confirmations:
    def __init__(
        self, identities: Identities, changes: CredentialChanges, audit: AuditLog, store: Store, clock: Clock
    ) -> None:
        self._identities = identities
        self._changes = changes
        self._audit = audit
        self._store = store
        self._table = Table(store, "confirmations", Confirmation)
        self._clock = clock

    async def of(self, person: str) -> Confirmation | None:
        return (await self._table.get(person))[0]

    @retry_on_conflict
    async def note(self, said: Statement) -> bool:
        """False if its groups are out of date. Raises IdentityConflict.
        A full store takes it too, so that people can still get in."""
        person, now = said.principal, self._clock.now()
        if person.kind != "user":
            await self._identities.enrol(person, said.profile)
            return True
        known, version = await self._table.get(person.id)
        if known is not None and known.issuer == said.issuer and not _outranks(said, known):
            if not known.refused:
                again = self._put(replace(known, confirmed_at=now), version)
                await self._store.commit([again, EVEN_IF_FULL], durable=False)
            return not said.has_groups_claim or set(person.groups) == set(known.groups)
        issued_at = int(now) if said.issued_at is None else said.issued_at
        new = Confirmation(person.id, said.issuer, person.groups, issued_at, now, said.is_direct)
        renamed = await self._identities.register(person, said.profile)
        regrouped = known is None or known.refused or _rights(known) != _rights(new)
        writes: list[Write] = [self._put(new, version), *renamed, EVEN_IF_FULL]
        if renamed or regrouped:
            details = {"name": said.profile.name, "email": said.profile.email, "groups": new.groups}
            details |= {"earlier_groups": known.groups} if known and regrouped else {}
            action = "person.updated" if known else "person.created"
            writes.append(self._audit.record(said.issuer, action, person.id, **details))
        await (
            self._changes.commit(writes) if regrouped else self._store.commit(writes, durable=bool(renamed))
        )
        return True

    async def refusal(self, person: str) -> list[Put]:
        """The writes after which only a later token or sign-in confirms them."""
        known, version = await self._table.get(person)
        if known is None:
            return []
        refused = replace(known, issued_at=self._clock.now(), refused=True)
        return [self._put(refused, version), self._audit.record(known.issuer, "person.refused", person)]

    def _put(self, confirmation: Confirmation, version: str) -> Put:
        return Put(self._table.name, confirmation.person, msgspec.json.encode(confirmation), version)


def _outranks(said: Statement, known: Confirmation) -> bool:
    """A provider may give groups only at a sign-in, so a token's silence says nothing then."""
    if said.is_direct or (known.is_direct and not said.has_groups_claim):
        return said.is_direct
    return not known.refused if said.issued_at is None else said.issued_at >= known.issued_at


def _rights(confirmation: Confirmation) -> tuple[str, set[str]]:
    return confirmation.issuer, set(confirmation.groups)
