"""The refresh token from each person's last sign-in, with which their provider can be asked about them."""

import asyncio
from contextlib import suppress

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from gateway.audit.log import ITSELF
from gateway.auth.access import BadCredential
from gateway.auth.authenticator import Authenticator
from gateway.auth.confirmations import Confirmations
from gateway.auth.login import ProviderToken, confirm, login_providers, refresh
from gateway.auth.oauth_server.grants import Grants
from gateway.auth.people import PROVIDER, source_of
from gateway.auth.provider import Provider
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.sealing import Sealer
from gateway.outbound.oauth import WAIT_SECONDS, ProviderError
from gateway.store.contract import Conflict, Delete, Put, Store, StoreError, Write
from gateway.store.retry import outwait_outage, retry_on_conflict
from gateway.store.table import Table

log = structlog.get_logger()

KEPT_SECONDS = 365 * 86400.0
LEASE_SECONDS = 3 * WAIT_SECONDS  # for its metadata, the refresh, and to spare
POLL_SECONDS = 0.05


class _Kept(Struct, frozen=True):
    sealed: str
    in_use_until: float = 0  # a provider may take a second use of one token for theft
    answered: bool = True  # the last time that it was used


class ProviderTokens:
    def __init__(
        self,
        authenticator: Authenticator,
        confirmations: Confirmations,
        grants: Grants,
        sealer: Sealer,
        store: Store,
        clock: Clock,
        background: Background,
    ) -> None:
        self._authenticator = authenticator
        self._confirmations = confirmations
        self._grants = grants
        self._sealer = sealer
        self._store = store
        self._table = Table(store, "provider-tokens", _Kept)
        self._clock = clock
        self._background = background

    async def keep(self, person: str, token: ProviderToken | None) -> None:
        """Without one, an earlier one goes too: it may have run out, which would look like a refusal."""
        write = (
            self._put(person, self._sealed(person, token), None)
            if token
            else Delete(self._table.name, person)
        )
        await self._store.commit([write])

    async def confirm(self, person: str) -> bool:
        """Has the provider confirm or refuse them, if it can be asked. False if it failed to answer."""
        # Shielded, since the provider's new token must be kept even if the client has hung up.
        asking = self._background.spawn(self._confirm(person), expected=(StoreError,))
        with suppress(TimeoutError):
            async with self._clock.timeout(LEASE_SECONDS):
                return await asyncio.shield(asking)
        return False

    @retry_on_conflict
    async def _confirm(self, person: str) -> bool:
        kept, version = await self._table.get(person)
        provider = login_providers(self._authenticator).get(person.partition(":")[0])
        opened = self._sealer.open(kept.sealed, (self._table.name, person)) if kept else None
        token = msgspec.json.decode(opened, type=ProviderToken) if opened else None
        if kept is None or provider is None or token is None or not token.is_from(provider.settings):
            return True
        if token.expires is not None and token.expires <= self._clock.now() + WAIT_SECONDS:
            return True  # its end would look like a refusal
        if self._clock.now() < kept.in_use_until:
            return await self._answer_to_another(person, version)
        lease = self._put(person, replace(kept, in_use_until=self._clock.now() + LEASE_SECONDS), version)
        await self._store.commit([lease])
        return await self._ask(provider, person, token, lease.version)

    async def _ask(self, provider: Provider, person: str, token: ProviderToken, version: str) -> bool:
        answered = False
        try:
            tokens = await refresh(provider, token)
            token = token.after(tokens, self._clock.now())
            await confirm(self._authenticator, provider, person, token, tokens, self._clock.now())
            answered = True
        except (ProviderError, BadCredential) as error:
            if isinstance(error, ProviderError) and error.code == "invalid_grant":
                await self._refused(person, version)
                answered = True
            else:
                log.warning("cannot confirm a person with their provider", person=person, reason=str(error))
        finally:
            await self._release(
                self._put(person, replace(self._sealed(person, token), answered=answered), version)
            )
        return answered

    async def _release(self, kept: Put) -> None:
        with suppress(Conflict):  # they were refused, or have signed in meanwhile
            await outwait_outage(lambda: self._store.commit([kept]), self._clock)

    @retry_on_conflict
    async def _refused(self, person: str, version: str) -> None:
        if (await self._table.get(person))[1] == version:
            own = (await self._grants.of(person))[0]
            ended = [record.grant for record in own if source_of(record.signed_in) == PROVIDER]
            writes: list[Write] = [
                Delete(self._table.name, person, version),
                *await self._confirmations.refusal(person),
            ]
            await self._grants.revoke(ended, ITSELF, "the identity provider has ended the sign-in", writes)

    async def _answer_to_another(self, person: str, version: str) -> bool:
        while True:
            await self._clock.sleep(POLL_SECONDS)
            kept, now = await self._table.get(person)
            if kept is None or now != version:
                return kept is None or kept.answered
            if kept.in_use_until <= self._clock.now():
                return False

    def _sealed(self, person: str, token: ProviderToken) -> _Kept:
        text = msgspec.json.encode(token).decode()
        return _Kept(self._sealer.seal(text, (self._table.name, person), KEPT_SECONDS))

    def _put(self, person: str, kept: _Kept, version: str | None) -> Put:
        value = msgspec.json.encode(kept)
        return Put(self._table.name, person, value, version, self._clock.now() + KEPT_SECONDS)
