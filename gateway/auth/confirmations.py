"""What each person's identity provider has last said of them, and when."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.audit.log import AuditLog
from gateway.auth.changes import CredentialChanges
from gateway.auth.identities import Identities, Profile
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.store.contract import Put, Store
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table


class Confirmation(Struct, frozen=True):
    person: str
    issuer: str  # its `iss`
    groups: tuple[str, ...]
    issued_at: float  # of the token that had these groups
    confirmed_at: float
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
    async def note(
        self, principal: Principal, profile: Profile, issuer: str, issued_at: float, *, is_latest: bool
    ) -> None:
        """Raises IdentityConflict. A token that is older than the last one changes nothing but the time,
        unless it `is_latest` for having just come from the provider."""
        if principal.kind != "user":
            await self._identities.enrol(principal, profile)
            return
        known, version = await self._table.get(principal.id)
        new = Confirmation(principal.id, issuer, principal.groups, issued_at, self._clock.now())
        if known is not None and known.issuer == issuer and not is_latest and issued_at < known.issued_at:
            if not known.refused:
                again = self._put(replace(known, confirmed_at=new.confirmed_at), version)
                await self._store.commit([again], durable=False)
            return
        renamed = await self._identities.register(principal, profile)
        regrouped = known is None or known.refused or _rights(known) != _rights(new)
        writes = [self._put(new, version), *renamed]
        if renamed or regrouped:
            details = {"name": profile.name, "email": profile.email, "groups": new.groups}
            action = "person.updated" if known else "person.created"
            writes.append(self._audit.record(issuer, action, principal.id, **details))
        await (self._changes.commit(writes) if regrouped else self._store.commit(writes, durable=is_latest))

    async def refusal(self, person: str) -> list[Put]:
        """The writes after which only a later token or sign-in confirms them."""
        known, version = await self._table.get(person)
        if known is None:
            return []
        refused = replace(known, issued_at=self._clock.now(), refused=True)
        return [self._put(refused, version), self._audit.record(known.issuer, "person.refused", person)]

    def _put(self, confirmation: Confirmation, version: str) -> Put:
        return Put(self._table.name, confirmation.person, msgspec.json.encode(confirmation), version)


def _rights(confirmation: Confirmation) -> tuple[str, set[str]]:
    return confirmation.issuer, set(confirmation.groups)
