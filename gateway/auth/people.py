"""Holds a person's agents to what that person may do now."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gateway.auth.access import Access, BadCredential, Disabled
from gateway.auth.confirmations import Confirmations
from gateway.auth.disabling import Disabling
from gateway.auth.keys import ID_PREFIX, Keys
from gateway.base.bounded_dict import BoundedDict
from gateway.base.clock import Clock
from gateway.base.principal import Principal, Role
from gateway.base.signals import Signal
from gateway.settings.auth import Auth

MAX_CACHED = 10_000
UNSEEN_SECONDS = 0.9  # in the cache
PROVIDER = "provider"  # stands for all of a person's tokens and sign-ins there
ISSUED_PREFIXES = ("jwt_", "opaque_", "login")  # how the names of a provider's credentials start


class _Valid(NamedTuple):
    principal: Principal
    until: float


class Credentials(Struct, frozen=True):
    """Those of one person that are valid."""

    by_source: dict[str, Principal]  # see source_of
    # Of them all together, so that having a second credential escapes no rule about the first one's groups.
    groups: tuple[str, ...]
    roles: tuple[Role, ...]
    until: float  # when the first of them runs out


class People:
    def __init__(
        self,
        keys: Keys,
        confirmations: Confirmations,
        disabling: Disabling,
        changes: Signal[[]],
        clock: Clock,
    ) -> None:
        self.settings = Auth()
        self._keys = keys
        self._confirmations = confirmations
        self._disabling = disabling
        self._changes = changes
        self._clock = clock
        self._tokens: dict[str, list[Principal]] = {}
        self._cached: BoundedDict[str, tuple[Credentials, float]] = BoundedDict(MAX_CACHED)
        changes.connect(self._cached.clear)

    def use(self, settings: Auth, token_holders: Sequence[Principal]) -> None:
        self.settings, self._tokens = settings, {}
        for holder in token_holders:
            self._tokens.setdefault(holder.id, []).append(holder)
        self._cached.clear()

    async def current(self, principal: Principal, *, afresh: bool = False) -> Principal | None:
        """None if it has to stop. A personal agent gets its person's groups."""
        if afresh:
            await self._disabling.poll()
        if self._disabling.of(principal.person) is not None:
            return None
        if not principal.personal:
            return principal
        if (principal.credential or "").startswith(ID_PREFIX) and not self.settings.personal_keys.enabled:
            return None
        credentials = await self.credentials(principal.charged_to, afresh=afresh)
        if not credentials.by_source:
            return None
        if (principal.groups, principal.owner_roles) == (credentials.groups, credentials.roles):
            return principal
        return replace(principal, groups=credentials.groups, owner_roles=credentials.roles)

    async def limited(self, access: Access) -> Access:
        """Raises BadCredential."""
        who = access.principal
        if (current := await self.current(who)) is None:
            if self._disabling.of(who.person) is not None:
                raise Disabled(f"'{who.person}' is disabled")
            raise BadCredential(
                f"'{who.person}' has no valid credential left, or personal keys are turned off"
            )
        if not who.personal:
            return access
        until = (await self.credentials(who.charged_to)).until
        return replace(access, principal=current, expires=min(access.expires, until))

    async def signed_in(self, user: Principal) -> Principal:
        """Someone who signed in at their provider a while ago, less what it has taken from them since.
        Raises BadCredential."""
        if self._disabling.of(user.id) is not None:
            raise Disabled(f"'{user.id}' is disabled")
        if not self.settings.oauth.enabled:  # and so it is not asked again
            return user
        if (now := (await self.credentials(user.id, afresh=True)).by_source.get(PROVIDER)) is None:
            raise BadCredential("their provider no longer confirms them")
        groups = tuple(group for group in user.groups if group in now.groups)
        return replace(user, groups=groups, roles=tuple(role for role in user.roles if role in now.roles))

    async def credentials(self, person: str, *, afresh: bool = False) -> Credentials:
        known, fresh_until = self._cached.get(person, (None, 0.0))
        if known is None or afresh or fresh_until <= self._clock.now():
            changes, said = self._changes.count, await self._confirmation(person)
            valid = await self._valid(person, said)
            known = Credentials(
                {source: each.principal for source, each in valid.items()},
                tuple(dict.fromkeys(group for each in valid.values() for group in each.principal.groups)),
                tuple(sorted({role for each in valid.values() for role in each.principal.roles})),
                min((each.until for each in valid.values()), default=-math.inf),
            )
            # No process is told when someone who had gone unseen is merely seen again.
            is_unseen = said is not None and PROVIDER not in valid
            fresh_until = min(known.until, self._clock.now() + UNSEEN_SECONDS) if is_unseen else known.until
            if changes == self._changes.count:
                self._cached[person] = known, fresh_until
        return known

    async def _confirmation(self, person: str) -> _Valid | None:
        """What their provider has last said, even if that was too long ago."""
        issuer = next((each for each in self.settings.jwt if person.startswith(f"{each.name}:")), None)
        said = await self._confirmations.of(person) if issuer else None
        if issuer is None or said is None or said.issuer != issuer.issuer or said.refused:
            return None
        confirmed = Principal(person, groups=said.groups, roles=issuer.roles.held_by(said.groups))
        return _Valid(confirmed, said.confirmed_at + self.settings.owner_seen)

    async def _valid(self, person: str, said: _Valid | None) -> dict[str, _Valid]:
        valid = {source_of(holder): _Valid(holder, math.inf) for holder in self._tokens.get(person, ())}
        for key in await self._keys.valid_of(person):
            valid[key.id] = _Valid(
                key.as_principal(), key.expires_at.timestamp() if key.expires_at else math.inf
            )
        if said is not None and self._clock.now() < said.until:
            valid[PROVIDER] = said
        return valid


def source_of(user: Principal) -> str:
    """Names a key or a static token for as long as it lasts, and all that a provider issues alike."""
    credential = user.credential or ""
    if credential.startswith("token_"):
        return f"token {user.fingerprint}"
    return PROVIDER if credential.startswith(ISSUED_PREFIXES) else credential
