"""Renews an account's access token. One process does so at a time, since providers rotate refresh tokens."""

import math
from typing import Literal

import structlog
from msgspec.structs import replace

from gateway.base.clock import Clock
from gateway.connections.account import ConnectedAccount, Secrets
from gateway.connections.clients import Clients
from gateway.connections.provider import PATIENCE_SECONDS, IssuedTokens, Providers
from gateway.connections.store import AccountStore
from gateway.outbound.challenges import usable_scopes
from gateway.outbound.oauth import ProviderError
from gateway.settings.upstream import UpstreamSettings
from gateway.store.retry import outwait_outage

log = structlog.get_logger()

LEASE_SECONDS = 2 * PATIENCE_SECONDS
POLL_SECONDS, RETRY_SECONDS = 0.05, 1.0
RENEW_EARLY_SECONDS, MAX_LIFE_SECONDS = 300.0, 10 * 365 * 86400.0
_NO_VERDICT = ("", "temporarily_unavailable", "server_error", "slow_down", "ratelimited", "internal_error")
BAD_CLIENT = ("invalid_client", "unauthorized_client", "incorrect_client_credentials", "bad_client_secret")

Revocation = Literal["done", "failed", "not_possible"]


class Refresher:
    def __init__(self, accounts: AccountStore, providers: Providers, clients: Clients, clock: Clock) -> None:
        self._accounts = accounts
        self._providers = providers
        self._clients = clients
        self._clock = clock

    def with_tokens(
        self, account: ConnectedAccount, earlier: Secrets, tokens: IssuedTokens, asked_at: float
    ) -> ConnectedAccount:
        secrets = Secrets(
            tokens.access_token, tokens.refresh_token or earlier.refresh_token, earlier.authorizer
        )
        life = tokens.expires_in if 0 < (tokens.expires_in or 0) < MAX_LIFE_SECONDS else None
        return replace(
            self._accounts.with_secrets(account, secrets),
            renew_at=life and asked_at + life - min(life / 4, RENEW_EARLY_SECONDS),
            expires=life and asked_at + life - min(life / 20, RENEW_EARLY_SECONDS / 10),
            scopes=usable_scopes(tokens.scopes) or account.scopes,
            refreshing_until=0,
            refresh_failure=None,
        )

    async def refresh(self, seen: ConnectedAccount, settings: UpstreamSettings) -> ConnectedAccount | None:
        """The account with newer tokens than `seen` has, or with why there are none. None if it has ended."""
        lease = lapsed_at = 0.0

        def claim(stored: ConnectedAccount) -> ConnectedAccount:
            nonlocal lease, lapsed_at
            now, lease = self._clock.now(), 0.0
            has_just_failed = stored.refresh_failure and now < stored.refresh_failure[0] + RETRY_SECONDS
            is_renewed = stored.sealed != seen.sealed and now < (stored.renew_at or math.inf)
            if is_renewed or has_just_failed or now < stored.refreshing_until:
                return stored
            if stored.refreshing_until:  # its holder may have only been waiting for the store, as we have
                lapsed_at = lapsed_at or now
                if now < lapsed_at + RETRY_SECONDS:
                    return stored
            return replace(stored, refreshing_until=(lease := now + LEASE_SECONDS))

        deadline = self._clock.now() + 2 * LEASE_SECONDS
        while (account := await self._accounts.update(seen, claim)) is not None:
            if lease:
                return await self._ask(account, settings)
            if not account.refreshing_until or self._clock.now() > deadline:
                break
            await self._clock.sleep(POLL_SECONDS)
        return account

    async def revoke(self, account: ConnectedAccount, settings: UpstreamSettings | None) -> Revocation:
        secrets = self._secrets(account, settings)
        if secrets is None or secrets.authorizer is None:
            return "not_possible"
        # For an upstream that is gone, only the rule for public addresses is left.
        settings = settings or UpstreamSettings(command="none")
        try:
            async with self._providers.of(account.upstream, settings) as provider:
                return "done" if await provider.revoke(secrets) else "not_possible"
        except ProviderError as error:
            whose = {"upstream": account.upstream, "principal": account.principal}
            log.warning("cannot revoke a connection's tokens", **whose, reason=str(error))
            return "failed"

    async def _ask(self, account: ConnectedAccount, settings: UpstreamSettings) -> ConnectedAccount | None:
        secrets, asked_at = self._secrets(account, settings), self._clock.now()
        assert secrets and secrets.authorizer and secrets.refresh_token
        try:
            async with self._providers.of(account.upstream, settings) as provider:
                form = {"grant_type": "refresh_token", "refresh_token": secrets.refresh_token}
                tokens = await provider.tokens(secrets.authorizer, form)
        except ProviderError as error:
            return await self._failed(account, settings, secrets.authorizer.client.client_id, error)

        def renewed(stored: ConnectedAccount) -> ConnectedAccount:
            return self.with_tokens(stored, secrets, tokens, asked_at)

        kept = await outwait_outage(lambda: self._accounts.update(account, renewed), self._clock)
        if kept is None and await self._accounts.get(account.upstream, account.holder) is None:
            await self.revoke(renewed(account), settings)  # it was disconnected meanwhile
        return kept

    async def _failed(
        self, account: ConnectedAccount, settings: UpstreamSettings, client_id: str, error: ProviderError
    ) -> ConnectedAccount | None:
        oauth = settings.connect and settings.connect.oauth
        is_operators = error.code in BAD_CLIENT and bool(oauth and oauth.client_id)
        is_refused = not (error.is_transient or error.code in _NO_VERDICT or is_operators)
        log.warning(
            "a connection has expired" if is_refused else "cannot refresh a connection",
            upstream=account.upstream,
            principal=account.principal,
            reason=f"its authorization server {error}",
        )
        if is_refused and error.code in BAD_CLIENT:
            await self._clients.forget(account.upstream, account.issuer, client_id)

        def failed(stored: ConnectedAccount) -> ConnectedAccount:
            if stored.sealed != account.sealed:
                return stored
            if is_refused:
                return replace(stored, sealed=None)
            return replace(
                stored, refreshing_until=0, refresh_failure=(self._clock.now(), str(error), is_operators)
            )

        return await self._accounts.update(account, failed)

    def _secrets(self, account: ConnectedAccount, settings: UpstreamSettings | None) -> Secrets | None:
        """With the operator's client secret as it is now."""
        secrets = self._accounts.secrets_of(account)
        oauth = settings and settings.connect and settings.connect.oauth
        if (
            secrets
            and secrets.authorizer
            and oauth
            and oauth.client_id
            and self._accounts.fits(account, settings)
        ):
            client = secrets.authorizer.client
            client = replace(
                client, client_secret=oauth.client_secret, auth_method=oauth.auth_method or client.auth_method
            )
            return replace(secrets, authorizer=replace(secrets.authorizer, client=client))
        return secrets
