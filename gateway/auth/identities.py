"""What is remembered of each principal: its kind and owner, which no later credential can redefine, and
what its identity provider calls it."""

from collections.abc import Collection

import msgspec
from msgspec import Struct

from gateway.base.principal import Kind, Principal
from gateway.store.contract import Put, Store
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table


class IdentityConflict(Exception):
    pass


class Profile(Struct, frozen=True):
    """For people to read. It decides nothing, since many providers let a person choose their name."""

    name: str | None = None
    email: str | None = None


NO_PROFILE = Profile()
PEOPLE = "people"  # an index


class KnownPrincipal(Struct, frozen=True):
    id: str
    kind: Kind
    owner: str | None = None
    name: str | None = None
    email: str | None = None
    has_had_credential: bool = True  # if not, it has only been named as an agent's owner
    personal: bool = False
    client: str | None = None  # for the agent of an OAuth client: see Client.origin


class Identities:
    def __init__(self, store: Store) -> None:
        self.records = Table(store, "principals", KnownPrincipal)
        self._store = store

    async def register(
        self, principal: Principal, profile: Profile = NO_PROFILE, client: str | None = None
    ) -> list[Put]:
        """The writes that record this principal and its owner. They conflict if another gets there first."""
        who = principal.id, principal.kind, principal.owner
        claims = [
            KnownPrincipal(*who, profile.name, profile.email, personal=principal.personal, client=client)
        ]
        if principal.owner is not None:
            claims.append(KnownPrincipal(principal.owner, "user", has_had_credential=False))
        writes = []
        for claimed in claims:
            known, version = await self.records.get(claimed.id)
            if (merged := _merged(known, claimed) if known else claimed) != known:
                names = ["all", merged.kind == "user" and PEOPLE, merged.owner and agents_of(merged.owner)]
                indexes = {name: "" for name in names if name}
                writes.append(
                    Put(self.records.name, merged.id, msgspec.json.encode(merged), version, None, indexes)
                )
        return writes

    @retry_on_conflict
    async def enrol(self, principal: Principal, profile: Profile = NO_PROFILE) -> None:
        if writes := await self.register(principal, profile):
            await self._store.commit(writes)

    async def among(self, ids: Collection[str | None]) -> dict[str, KnownPrincipal]:
        """Those of them that are known."""
        found = await self.records.get_many([name for name in ids if name])
        return {known.id: known for known in found}


def agents_of(owner: str) -> str:
    """The name of an index."""
    return f"owner:{owner}"


def _merged(known: KnownPrincipal, claimed: KnownPrincipal) -> KnownPrincipal:
    if (known.kind, known.owner, known.personal) != (claimed.kind, claimed.owner, claimed.personal):
        raise IdentityConflict(f"'{known.id}' is already {_role(known)}, and cannot also be {_role(claimed)}")
    if claimed.client not in (None, known.client):
        raise IdentityConflict(f"'{known.id}' is already another client's agent")
    return msgspec.structs.replace(
        known,
        name=claimed.name or known.name,
        email=claimed.email or known.email,
        has_had_credential=known.has_had_credential or claimed.has_had_credential,
    )


def _role(known: KnownPrincipal) -> str:
    if known.personal:
        return f"a personal agent of '{known.owner}'"
    return "a user" if known.kind == "user" else f"an agent of '{known.owner}'" if known.owner else "an agent"
