"""An upstream's credentials as its settings have them: those written there, and those from each source."""

import base64
from copy import copy

from yarl import URL

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.outbound.oauth import ProviderClient
from gateway.outbound.proxies import Proxies
from gateway.settings.upstream import UpstreamSettings
from gateway.upstream.auth.access_tokens import AccessTokens
from gateway.upstream.auth.accounts import EVERYONE, Account
from gateway.upstream.auth.contract import Credential, CredentialSource
from gateway.upstream.auth.identity import ForwardedIdentity, IdentitySigner
from gateway.upstream.network import tls_context


class ConfiguredCredentials:
    def __init__(
        self,
        name: str,
        settings: UpstreamSettings,
        proxies: Proxies,
        signer: IdentitySigner,
        clock: Clock,
        background: Background,
    ) -> None:
        url = URL(settings.url or "")
        address = str(url.with_user(None).with_query(None).with_fragment(None)) if settings.url else ""
        headers = _basic_login(url) | {header.title(): value for header, value in settings.headers.items()}
        self._written = Credential(headers, settings.env)
        self._sources: list[CredentialSource] = []
        if settings.oauth:
            tls = tls_context(name, settings, and_system=True)  # its provider is often a public one
            client = ProviderClient(tls, proxies)
            self._sources.append(AccessTokens(settings.oauth, address, client, clock, background))
        if settings.forward_identity:
            self._sources.append(ForwardedIdentity(signer, address))
        self.per_principal = any(source.per_principal for source in self._sources)
        self.account: Account | None = None

    def with_account(self, account: Account) -> "ConfiguredCredentials":
        """It shares these sources, and is not closed itself."""
        both = copy(self)
        both.account, both.per_principal = account, self.per_principal or account.holder != EVERYONE
        return both

    async def get(self, principal: Principal) -> Credential:
        credential = self._written
        for source in self._sources:
            credential |= await source.get(principal)
        return credential if self.account is None else credential | await self.account.credential()

    def rejected(self, credential: Credential) -> bool:
        return any(source.rejected(credential) for source in self._sources)

    def masked(self, data: bytearray) -> bytearray:
        return data if self.account is None else self.account.masked(data)

    async def close(self) -> None:
        for source in self._sources:
            await source.close()


def _basic_login(url: URL) -> dict[str, str]:
    if not (url.user or url.password):
        return {}
    login = f"{url.user or ''}:{url.password or ''}"
    return {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
