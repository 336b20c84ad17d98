"""`/v1/whoami`, `/v1/principals` and `/v1/keys`."""

from typing import Annotated

from msgspec import Meta, Struct, convert

from gateway.api.paging import Listed, PageQuery, listed
from gateway.api.routes import ADMINS, Route
from gateway.api.search import Words, has_words
from gateway.api.times import Seconds, seconds_in
from gateway.auth.identities import Identities, IdentityConflict, KnownPrincipal, agents_of
from gateway.auth.keys import Key, Keys, MintedKey
from gateway.base.errors import InvalidRequest, WrongState
from gateway.base.principal import MAX_ID_LENGTH, Kind, Principal, Role

Group = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]


class Identity(Struct):
    id: str
    kind: Kind
    owner: str | None
    groups: tuple[str, ...]
    roles: tuple[Role, ...]
    credential: str | None


class PrincipalQuery(PageQuery):
    id: str | None = None


class KeyQuery(PageQuery):
    q: Words = ""


class NewKey(Struct, forbid_unknown_fields=True):
    principal: str
    kind: Kind = "user"
    owner: str | None = None
    groups: Annotated[tuple[Group, ...], Meta(max_length=256)] = ()
    roles: Annotated[tuple[Role, ...], Meta(max_length=8)] = ()
    expires_in: Seconds | None = None


class Rotation(Struct, forbid_unknown_fields=True):
    overlap: Seconds = "24h"
    expires_in: Seconds | None = None


class Expiry(Struct, forbid_unknown_fields=True):
    expires_in: Seconds = 0


def auth_routes(keys: Keys, identities: Identities) -> list[Route]:
    async def whoami(caller: Principal) -> Identity:
        """The principal that the credential resolves to."""
        return convert(caller, Identity, from_attributes=True)

    async def list_principals(caller: Principal, query: PrincipalQuery) -> Listed[KnownPrincipal]:
        """The caller's agents, or with `id` just that one. An admin or auditor sees every user and agent."""
        if query.id is not None:
            found = await identities.among([query.id])
            return listed([each for each in found.values() if caller.oversees or each.owner == caller.id])
        index = "all" if caller.oversees else agents_of(caller.id)
        return listed(*await identities.records.newest(index, query.limit, query.position()))

    async def create_key(caller: Principal, body: NewKey) -> MintedKey:
        """Mint a key, shown only in this answer. An agent made here does not take its owner's groups."""
        principal = Principal(body.principal, body.kind, body.owner, body.groups, body.roles)
        if flaw := principal.flaw():
            raise InvalidRequest(f"{flaw[0]}: {flaw[1]}")
        try:
            return await keys.mint(principal, by=caller.id, life=_life(body.expires_in))
        except IdentityConflict as error:
            raise WrongState("principal_conflict", str(error)) from None

    async def list_keys(caller: Principal, query: KeyQuery) -> Listed[Key]:
        """Keys, without their secrets. `q` looks in the id, last four, principal, owner, groups and roles."""

        def matches(key: Key) -> bool:
            texts = key.id, key.last_four, key.principal, key.owner, *key.groups, *key.roles
            return has_words(query.q, texts)

        return listed(*await keys.newest(query.limit, query.position(), matches))

    async def revoke_key(caller: Principal, id: str) -> None:
        """Revoke a key, and end its open requests."""
        await keys.revoke(id, by=caller.id)

    async def rotate_key(caller: Principal, id: str, body: Rotation) -> MintedKey:
        """Mint a key's successor. The old one works until the overlap ends."""
        overlap = seconds_in("overlap", body.overlap, zero=True)
        return await keys.rotate(id, overlap, _life(body.expires_in), by=caller.id)

    async def expire_key(caller: Principal, id: str, body: Expiry) -> Key:
        """Set when a key expires."""
        return await keys.expire(id, seconds_in("expires_in", body.expires_in, zero=True), by=caller.id)

    return [
        Route("GET", "/v1/whoami", whoami),
        Route("GET", "/v1/principals", list_principals),
        Route("POST", "/v1/keys", create_key, status=201, roles=ADMINS),
        Route("GET", "/v1/keys", list_keys, roles=ADMINS),
        Route("DELETE", "/v1/keys/{id}", revoke_key, roles=ADMINS),
        Route("POST", "/v1/keys/{id}/rotate", rotate_key, status=201, roles=ADMINS),
        Route("POST", "/v1/keys/{id}/expire", expire_key, roles=ADMINS),
    ]


def _life(expires_in: Seconds | None) -> float | None:
    return None if expires_in is None else seconds_in("expires_in", expires_in)
