"""Requests to an upstream's authorization server, at addresses that the upstream itself may have named."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import aiohttp
from msgspec import Struct
from yarl import URL

from gateway.connections.account import Authorizer, Secrets, Token
from gateway.outbound.addresses import Resolve, address_rule, check_url
from gateway.outbound.guarded import GuardedClient
from gateway.outbound.oauth import ProviderClient, ProviderError
from gateway.outbound.proxies import Proxies
from gateway.settings.connect import ConnectOAuth
from gateway.settings.document import ConfigError
from gateway.settings.section import networks_in
from gateway.settings.upstream import UpstreamSettings
from gateway.upstream.network import own_proxies, tls_context

PATIENCE_SECONDS = 10.0  # a refresh that is given up may have used up its token


class IssuedTokens(Struct):
    access_token: Token
    refresh_token: str | None = None
    expires_in: float | None = None
    scope: str | list[str] | None = None

    @property
    def scopes(self) -> list[str]:
        """GitHub and Slack put commas between them."""
        return self.scope.replace(",", " ").split() if isinstance(self.scope, str) else self.scope or []


class UpstreamProvider(ProviderClient):
    """It goes freely to the upstream's origin and to those that the operator wrote. Any other address falls
    under the rule for webhooks."""

    patience = PATIENCE_SECONDS
    section = "connect.oauth"

    def __init__(
        self, settings: UpstreamSettings, tls: ssl.SSLContext | None, proxies: Proxies, resolve: Resolve
    ) -> None:
        super().__init__(tls, proxies)
        self.settings = (settings.connect and settings.connect.oauth) or ConnectOAuth()
        self._trusted = {_origin(URL(url)) for url in (settings.url, *self.settings.written_urls) if url}
        self._networks = networks_in(self.settings.allow_networks)
        self._resolve = resolve
        self._guarded = GuardedClient(self._networks, tls, proxies, resolve)

    async def close(self) -> None:
        await self._guarded.aclose()
        await super().close()

    async def require_allowed(self, text: str, what: str) -> None:
        """For an address that a browser is sent to, or that is needed only after the person has signed in."""
        try:
            if _origin(url := URL(text)) not in self._trusted or not text.isprintable():
                proxied = self._proxies.for_url(url) is not None
                await check_url(text, self._networks, self._resolve, may_be_unknown=proxied)
        except ValueError:
            raise ProviderError(f"names {what} whose address {address_rule(self.section)}") from None

    async def tokens(self, authorizer: Authorizer, form: Mapping[str, str]) -> IssuedTokens:
        resource = {"resource": authorizer.resource} if authorizer.resource else {}
        return await self.post(authorizer.token_url, authorizer.client, {**form, **resource}, IssuedTokens)

    async def revoke(self, secrets: Secrets) -> bool:
        """RFC 7009. False if it has no such endpoint."""
        if (authorizer := secrets.authorizer) is None or authorizer.revoke_url is None:
            return False
        tokens = {"refresh_token": secrets.refresh_token, "access_token": secrets.access_token}
        for kind, token in tokens.items():
            try:
                if token:
                    await self.submit(
                        authorizer.revoke_url, authorizer.client, {"token": token, "token_type_hint": kind}
                    )
            except ProviderError:
                if kind == "refresh_token" or not secrets.refresh_token:  # a JWT often cannot be revoked
                    raise
        return True

    async def _open(
        self, method: str, url: URL, headers: Mapping[str, str], body: bytes | None
    ) -> aiohttp.ClientResponse:
        if url.scheme not in ("http", "https") or _origin(url) in self._trusted:
            return await super()._open(method, url, headers, body)
        return await self._guarded.request(method, str(url), headers, body, may_be_unknown=True)

    def _may_use(self, url: URL) -> bool:
        return _origin(url) in self._trusted


class Providers(Struct, frozen=True):
    proxies: Proxies
    resolve: Resolve

    @asynccontextmanager
    async def of(self, name: str, settings: UpstreamSettings) -> AsyncIterator[UpstreamProvider]:
        try:
            tls = await asyncio.to_thread(tls_context, name, settings, and_system=True)
        except ConfigError:
            raise ProviderError(
                "cannot be reached, since the upstream's `tls` files cannot be read"
            ) from None
        provider = UpstreamProvider(settings, tls, own_proxies(settings) or self.proxies, self.resolve)
        try:
            yield provider
        finally:
            await provider.close()


def same_origin(one: str, other: str) -> bool:
    try:
        return _origin(URL(one)) == _origin(URL(other))
    except ValueError:
        return False


def _origin(url: URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.host, url.port
