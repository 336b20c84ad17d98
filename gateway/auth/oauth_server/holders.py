"""Whom a grant's tokens stand for, as things are now."""

from msgspec.structs import replace

from gateway.auth.disabling import Disabling
from gateway.auth.oauth_server.grants import GrantRecord
from gateway.auth.oauth_server.redirects import is_listed
from gateway.auth.people import PROVIDER, People, source_of
from gateway.base.principal import Principal


class GrantPrincipals:
    def __init__(self, people: People, disabling: Disabling) -> None:
        self._people = people
        self._disabling = disabling

    async def of(self, record: GrantRecord, *, afresh: bool = False) -> Principal | None:
        """None if the grant does not hold now. As with any credential, `People.current` comes next."""
        grant, settings = record.grant, self._people.settings.oauth
        if afresh:
            await self._disabling.poll()
        if not settings.enabled or record.generation != self._disabling.generation(grant.person):
            return None
        if (
            settings.allow_redirects
            and grant.redirect_uri
            and not is_listed(grant.redirect_uri, settings.allow_redirects)
        ):
            return None
        if grant.principal != grant.person:
            return Principal(grant.principal, "agent", grant.person, credential=grant.id, personal=True)
        # Roles belong to a credential, so the command line has those of the one that let it in.
        source, then = source_of(record.signed_in), record.signed_in
        valid = await self._people.credentials(grant.person, afresh=afresh)
        if (now := valid.by_source.get(source)) is None:
            return None
        was_access_token = source == PROVIDER and then.credential != "login"  # see role_scope
        roles = tuple(role for role in now.roles if role in then.roles or not was_access_token)
        return replace(now, roles=roles, credential=grant.id, fingerprint=None)
