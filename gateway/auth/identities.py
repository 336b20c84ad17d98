"""Remembers each principal's kind and owner, so that no later credential can redefine them."""

import msgspec
from msgspec import Struct

from gateway.base.principal import Kind, Principal
from gateway.store.contract import ABSENT, Put, Store
from gateway.store.retry import retry_on_conflict

_TABLE = "principals"


class IdentityConflict(Exception):
    pass


class _Identity(Struct, frozen=True):
    kind: Kind
    owner: str | None = None

    def __str__(self) -> str:
        return (
            "a user" if self.kind == "user" else f"an agent of '{self.owner}'" if self.owner else "an agent"
        )


async def register(store: Store, principal: Principal) -> list[Put]:
    """The writes that record this principal and its owner. They conflict if another gets there first."""
    claims = {principal.id: _Identity(principal.kind, principal.owner)}
    if principal.owner is not None:
        claims[principal.owner] = _Identity("user")
    writes = []
    for name, claimed in claims.items():
        record = await store.get(_TABLE, name)
        if record is None:
            writes.append(Put(_TABLE, name, msgspec.json.encode(claimed), expect=ABSENT))
        elif (known := msgspec.json.decode(record.value, type=_Identity)) != claimed:
            raise IdentityConflict(f"'{name}' is already {known}, and cannot also be {claimed}")
    return writes


@retry_on_conflict
async def enrol(store: Store, principal: Principal) -> None:
    if writes := await register(store, principal):
        await store.commit(writes)
