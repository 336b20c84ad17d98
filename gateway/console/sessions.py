"""Who is signed in. A session stands on its credential, which is checked again on every request."""

import secrets

import msgspec
from msgspec import Struct

from gateway.auth.authenticator import Authenticator
from gateway.auth.grant import BadCredential
from gateway.auth.keys import digest
from gateway.auth.login import VerifiedLogin, login_provider, principal_of
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.base.sealing import Fingerprints, Sealer
from gateway.outbound.oauth import ProviderError
from gateway.store.contract import Delete, Put, Store, StoreError

TABLE = "console-sessions"
KEY_SECONDS = 12 * 3600
# Shorter, because the provider does not tell us when it withdraws someone's groups or account.
OIDC_SECONDS = 3600


class ConsoleSession(Struct, frozen=True):
    cookie: str
    principal: Principal
    # What a form must send back, and another site cannot know. It is the person's, so that signing in again
    # in one tab leaves the forms of their other tabs valid.
    form_token: str


class ConsoleSessions:
    """The credential is stored encrypted under the cookie, so neither of the two reveals it alone."""

    def __init__(
        self, authenticator: Authenticator, fingerprints: Fingerprints, store: Store, clock: Clock
    ) -> None:
        self._authenticator = authenticator
        self._fingerprints = fingerprints
        self._store = store
        self._clock = clock

    async def start(self, proof: str | VerifiedLogin) -> ConsoleSession:
        """Raises BadCredential."""
        principal, cookie = await self._principal(proof), secrets.token_urlsafe(32)
        life = KEY_SECONDS if isinstance(proof, str) else OIDC_SECONDS
        sealed = Sealer(cookie.encode(), self._clock).seal(msgspec.json.encode(proof).decode(), (), life)
        expires = self._clock.now() + life
        await self._store.commit([Put(TABLE, digest(cookie), sealed.encode(), expires=expires)])
        return self._session(cookie, principal)

    async def find(self, cookie: str) -> ConsoleSession | None:
        record = await self._store.get(TABLE, digest(cookie)) if cookie else None
        proof = Sealer(cookie.encode(), self._clock).open(record.value.decode(), ()) if record else None
        if proof is None:
            return None
        try:
            return self._session(
                cookie, await self._principal(msgspec.json.decode(proof, type=str | VerifiedLogin))
            )
        except BadCredential:
            return None

    async def is_current(self, session: ConsoleSession) -> bool:
        try:
            return await self.find(session.cookie) == session
        except (StoreError, ProviderError):
            return False

    async def end(self, cookie: str) -> None:
        await self._store.commit([Delete(TABLE, digest(cookie))])

    def _session(self, cookie: str, principal: Principal) -> ConsoleSession:
        """The token is the person's, so that a form in another tab still works after they sign in again."""
        return ConsoleSession(cookie, principal, self._fingerprints.of(("console form", principal.id)))

    async def _principal(self, proof: str | VerifiedLogin) -> Principal:
        if isinstance(proof, VerifiedLogin):
            provider = login_provider(self._authenticator, proof.name)
            if provider.settings.issuer != proof.claims["iss"]:
                raise BadCredential("its issuer has changed")
            return principal_of(proof, provider.settings)
        grant = await self._authenticator.verify(proof, afresh=True)
        if grant.principal.kind != "user" or grant.only_for is not None or grant.missing_scopes:
            raise BadCredential("it is not a user's, or not for the whole gateway")
        return grant.principal
