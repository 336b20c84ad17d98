"""`/v1/me`: a person's own keys, and the clients that they have let in."""

from msgspec import Struct

from gateway.api.paging import Listed, PageQuery, listed
from gateway.api.routes import Route
from gateway.api.times import Seconds, seconds_in
from gateway.auth.directory import Directory
from gateway.auth.identities import IdentityConflict
from gateway.auth.keys import Key, MintedKey, personal_keys_of
from gateway.auth.oauth_server.grants import Grant
from gateway.base.errors import Forbidden, InvalidRequest, WrongState, not_found
from gateway.base.principal import Principal
from gateway.store.retry import retry_on_conflict


class OwnAccess(Struct):
    url: str  # to give a client
    oauth: bool  # whether that is all it needs
    personal_keys: bool
    key_life: float  # the longest, in seconds
    agent_groups: tuple[str, ...]


class NewPersonalKey(Struct, forbid_unknown_fields=True):
    name: str
    expires_in: Seconds | None = None


def own_routes(directory: Directory, url: str) -> list[Route]:
    keys, grants, people = directory.keys, directory.grants, directory.people

    async def own_access(caller: Principal) -> OwnAccess:
        """How the caller's personal agents can connect, and the groups that they have."""
        settings, groups = people.settings, (await people.credentials(_person(caller))).groups
        own_keys = settings.personal_keys
        return OwnAccess(url, settings.oauth.enabled, own_keys.enabled, float(own_keys.life), groups)

    async def create_own_key(caller: Principal, body: NewPersonalKey) -> MintedKey:
        """Mint a key for the personal agent `<caller>/<name>`. It is shown only in this answer."""
        person, settings = _person(caller), people.settings.personal_keys
        if not settings.enabled:
            raise Forbidden("Personal keys are turned off (auth.personal_keys.enabled)")
        life = float(settings.life) if body.expires_in is None else seconds_in("expires_in", body.expires_in)
        if life > settings.life:
            raise InvalidRequest(f"expires_in: at most {settings.life / 86400:g}d (auth.personal_keys.life)")
        if not (await people.credentials(person, afresh=True)).by_source:
            raise WrongState(
                "sign_in_again", "Your identity has to be confirmed first. Sign out, and in again"
            )
        try:
            return await keys.mint_personal(
                await directory.agents.named(caller, body.name), life, settings.max
            )
        except IdentityConflict as error:
            raise WrongState("principal_conflict", str(error)) from None

    async def list_own_keys(caller: Principal, query: PageQuery) -> Listed[Key]:
        """The keys of the caller's personal agents, without their secrets."""
        return listed(
            *await keys.newest(query.limit, query.position(), index=personal_keys_of(_person(caller)))
        )

    async def revoke_own_key(caller: Principal, id: str) -> None:
        """Revoke one of those keys, and end its open requests."""
        person, key = _person(caller), await keys.find(id)
        if key is None or not key.personal or key.owner != person:
            raise not_found("key")
        await keys.revoke(id, by=person)

    async def list_own_grants(caller: Principal, query: PageQuery) -> Listed[Grant]:
        """The clients that the caller has let in."""
        records, position = await grants.of(_person(caller), query.limit, query.position())
        return listed([record.grant for record in records], position)

    async def revoke_own_grant(caller: Principal, id: str) -> None:
        """Sign a client out, and end its open requests."""
        await revoke(_person(caller), id)

    @retry_on_conflict
    async def revoke(person: str, grant_id: str) -> None:
        record, _ = await grants.get(grant_id)
        if record is None or record.grant.person != person:
            raise not_found("grant")
        await grants.revoke([record.grant], person, "its person revoked it")

    return [
        Route("GET", "/v1/me", own_access),
        Route("POST", "/v1/me/keys", create_own_key, status=201),
        Route("GET", "/v1/me/keys", list_own_keys),
        Route("DELETE", "/v1/me/keys/{id}", revoke_own_key),
        Route("GET", "/v1/me/grants", list_own_grants),
        Route("DELETE", "/v1/me/grants/{id}", revoke_own_grant),
    ]


def _person(caller: Principal) -> str:
    if caller.kind != "user":
        raise Forbidden("This is for people, and the credential is an agent's")
    return caller.id
