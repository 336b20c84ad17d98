"""Who is signed in. A session stands on its credential, which is checked again on every request."""

import hmac
import secrets
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from gateway.auth.access import BadCredential
from gateway.auth.authenticator import Authenticator
from gateway.auth.disabling import Disabling
from gateway.auth.keys import digest
from gateway.auth.login import VerifiedLogin, login_provider, principal_of
from gateway.auth.people import People
from gateway.base.clock import Clock
from gateway.base.errors import Forbidden
from gateway.base.principal import Principal
from gateway.base.sealing import Fingerprints, Sealer
from gateway.outbound.oauth import ProviderError
from gateway.store.contract import Delete, Put, Store, StoreError

TABLE = "console-sessions"
KEY_SECONDS = 12 * 3600
# Shorter, because the provider does not tell us when it withdraws someone's groups or account.
OIDC_SECONDS = 3600

# How often its person had been disabled when it began, and its proof. Store format 1 has only the proof.
_decode = msgspec.json.Decoder(tuple[int, str | VerifiedLogin] | str | VerifiedLogin).decode


class ConsoleSession(Struct, frozen=True):
    cookie: str
    principal: Principal
    # What a form must send back, and another site cannot know. It is the person's, so that signing in again
    # in one tab leaves the forms of their other tabs valid.
    form_token: str

    def require_token(self, form: Mapping[str, str]) -> None:
        if not hmac.compare_digest(form.get("token", "").encode(), self.form_token.encode()):
            raise Forbidden("That form was opened under another sign-in, so nothing was done. Send it again")


class ConsoleSessions:
    """The credential is stored encrypted under the cookie, so neither of the two reveals it alone."""

    def __init__(
        self,
        authenticator: Authenticator,
        people: People,
        disabling: Disabling,
        fingerprints: Fingerprints,
        store: Store,
        clock: Clock,
    ) -> None:
        self._authenticator = authenticator
        self._people = people
        self._disabling = disabling
        self._fingerprints = fingerprints
        self._store = store
        self._clock = clock

    async def start(self, proof: str | VerifiedLogin) -> ConsoleSession:
        """Raises BadCredential."""
        await self._disabling.poll()
        principal, cookie = await self._principal(proof), secrets.token_urlsafe(32)
        life = KEY_SECONDS if isinstance(proof, str) else OIDC_SECONDS
        content = msgspec.json.encode((self._disabling.generation(principal.id), proof)).decode()
        sealed = Sealer(cookie.encode(), self._clock).seal(content, (), life)
        expires = self._clock.now() + life
        await self._store.commit([Put(TABLE, digest(cookie), sealed.encode(), expires=expires)])
        return self._session(cookie, principal)

    async def find(self, cookie: str) -> ConsoleSession | None:
        record = await self._store.get(TABLE, digest(cookie)) if cookie else None
        opened = Sealer(cookie.encode(), self._clock).open(record.value.decode(), ()) if record else None
        if opened is None:
            return None
        content = _decode(opened)
        generation, proof = content if isinstance(content, tuple) else (0, content)
        try:
            principal = await self._principal(proof)
        except BadCredential:
            return None
        return (
            self._session(cookie, principal)
            if generation == self._disabling.generation(principal.id)
            else None
        )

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
            return await self._people.signed_in(principal_of(proof, provider.settings))
        access = await self._authenticator.verify(proof, afresh=True)
        if access.principal.kind != "user" or access.only_for is not None or access.missing_scopes:
            raise BadCredential("it is not a user's, or not for the whole gateway")
        return access.principal
