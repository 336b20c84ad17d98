"""`/v1/people`."""

from datetime import UTC, datetime

from msgspec import Struct

from gateway.api.paging import Listed, PageQuery, listed
from gateway.api.routes import ADMINS, ANY_ID, Route
from gateway.api.search import Words, has_words
from gateway.auth.directory import Directory
from gateway.auth.identities import PEOPLE, KnownPrincipal, agents_of
from gateway.auth.people import PROVIDER
from gateway.base.clock import Clock
from gateway.base.errors import NotFound, WrongState
from gateway.base.principal import Principal, Role


class Person(Struct):
    id: str
    name: str | None
    email: str | None
    groups: tuple[str, ...]
    roles: tuple[Role, ...]
    confirmed_at: datetime | None  # now, while they have a valid key or static token
    has_credential: bool  # a valid one, without which their personal agents stop
    agents: int  # that they have ever had, of either sort
    disabled: bool
    disabled_at: datetime | None
    disabled_by: str | None


class PeopleQuery(PageQuery):
    q: Words = ""


def people_routes(directory: Directory, clock: Clock) -> list[Route]:
    identities, disabling, grants = directory.identities, directory.disabling, directory.grants

    async def person_of(known: KnownPrincipal) -> Person:
        valid, said = await directory.people.credentials(known.id), await directory.confirmations.of(known.id)
        confirmed = datetime.fromtimestamp(said.confirmed_at, UTC) if said else None
        status = disabling.of(known.id)
        return Person(
            id=known.id,
            name=known.name,
            email=known.email,
            groups=said.groups if said and not valid.by_source else valid.groups,
            roles=valid.roles,
            confirmed_at=clock.moment() if valid.by_source.keys() - {PROVIDER} else confirmed,
            has_credential=bool(valid.by_source),
            agents=await identities.records.count(agents_of(known.id)),
            disabled=status is not None,
            disabled_at=status.disabled_at if status else None,
            disabled_by=status.disabled_by if status else None,
        )

    async def user(person: str) -> KnownPrincipal:
        known, _ = await identities.records.get(person[:1000])
        if known is None or known.kind != "user":
            raise NotFound(
                "There is no person with that id. Search the list of people for their name or email"
            )
        return known

    async def list_people(caller: Principal, query: PeopleQuery) -> Listed[Person]:
        """Every user that the gateway has known. `q` looks in the id, name and email."""
        await disabling.poll()
        found, position = await identities.records.newest(
            PEOPLE,
            query.limit,
            query.position(),
            lambda each: has_words(query.q, (each.id, each.name, each.email)),
        )
        return listed([await person_of(known) for known in found], position)

    async def disable_person(caller: Principal, id: str) -> Person:
        """Stop a person and every agent that they own. Their grants, sign-ins and held calls end for good."""
        known = await user(id)
        if id == caller.id:
            raise WrongState("own_account", "You cannot disable yourself; ask another admin")
        own = [record.grant for record in (await grants.of(id))[0]]
        await disabling.set(
            id, True, by=caller.id, along=grants.removals(own, caller.id, "its person was disabled")
        )
        return await person_of(known)

    async def enable_person(caller: Principal, id: str) -> Person:
        """Let a person back in. Their keys, and their agents' keys and handlers, work again."""
        known = await user(id)
        await disabling.set(id, False, by=caller.id)
        return await person_of(known)

    return [
        Route("GET", "/v1/people", list_people, roles=ADMINS),
        Route("POST", "/v1/people/{id}/disable", disable_person, roles=ADMINS, id_pattern=ANY_ID),
        Route("POST", "/v1/people/{id}/enable", enable_person, roles=ADMINS, id_pattern=ANY_ID),
    ]
