"""Who the gateway is to an authorization server (2026-07-28 authorization, "Client Registration")."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from yarl import URL

from gateway import __version__
from gateway.base.clock import Clock
from gateway.base.sealing import Fingerprints, Sealer
from gateway.connections.discovery import Discovered, SetupFault, fault_of
from gateway.connections.provider import UpstreamProvider
from gateway.connections.store import FOREVER_SECONDS
from gateway.outbound.challenges import usable_scopes
from gateway.outbound.oauth import Metadata, ProviderError
from gateway.protocol.errors import quoted
from gateway.settings.auth import OAuthClient
from gateway.settings.connect import ConnectOAuth
from gateway.settings.section import is_loopback
from gateway.store.contract import ABSENT, Delete, Put, Store
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table

DOCUMENTS = "/.well-known/oauth-client"
RENEW_AFTER_SECONDS = 60.0
_METHODS = ("client_secret_basic", "client_secret_post", "none")


class _Registered(Struct, frozen=True):
    """RFC 7591's answer, and what it was asked for."""

    client_id: Annotated[str, Meta(min_length=1, max_length=8192)]
    client_secret: Annotated[str, Meta(max_length=8192)] | None = None
    client_secret_expires_at: float | None = None
    token_endpoint_auth_method: str | None = None
    asked_scopes: tuple[str, ...] = ()
    asked_at: float = 0


class NotRegistered(SetupFault):
    pass


class Clients:
    def __init__(
        self, name: str, base_url: str, store: Store, sealer: Sealer, fingerprints: Fingerprints, clock: Clock
    ) -> None:
        self._name = name
        self._base_url = base_url
        self._store = store
        self._table = Table(store, "connection-clients", str)
        self._sealer = sealer
        self._fingerprints = fingerprints
        self._clock = clock

    def link(self, upstream: str) -> str:
        return f"{self._base_url}/console/connect/{upstream}"

    def callback(self, upstream: str) -> str:
        """Each upstream has its own, so one's authorization server cannot be passed off as another's."""
        return f"{self.link(upstream)}/callback"

    def document(self, upstream: str, settings: ConnectOAuth) -> dict[str, Any]:
        own = settings.client_metadata_url or f"{self._base_url}{DOCUMENTS}/{upstream}"
        return {"client_id": own, **self._metadata(upstream, "none")}

    def document_url(self, upstream: str, settings: ConnectOAuth, server: Metadata) -> str | None:
        """None unless that server could fetch it."""
        if not server.client_id_metadata_document_supported or settings.client_metadata_url == "":
            return None
        url = URL(text := self.document(upstream, settings)["client_id"])
        is_out_of_reach = is_loopback(url.host or "") and not is_loopback(URL(server.issuer).host or "")
        return text if url.scheme == "https" and not is_out_of_reach else None

    def require_a_way(self, upstream: str, settings: ConnectOAuth, server: Metadata) -> None:
        if not (
            settings.client_id
            or self.document_url(upstream, settings, server)
            or server.registration_endpoint
        ):
            raise SetupFault(
                "The authorization server registers no clients by itself. Register one there, with the "
                f"redirect URI {self.callback(upstream)} , and write its `client_id` under connect.oauth"
            )

    async def client(
        self,
        upstream: str,
        provider: UpstreamProvider,
        found: Discovered,
        scopes: tuple[str, ...],
        *,
        doubted: bool,
    ) -> OAuthClient:
        """Raises SetupFault. `doubted` says that a browser did not come back from there, which is the only
        sign that a server has forgotten a registration."""
        settings, server = provider.settings, found.server
        self.require_a_way(upstream, settings, server)
        if settings.client_id:
            if not (settings.issuer or (settings.authorize_url and settings.token_url)):
                await self._require_same_issuer(upstream, settings.client_id, server.issuer)
            return _client(
                settings.client_id, settings.client_secret, settings.auth_method or _method(server)
            )
        if url := self.document_url(upstream, settings, server):
            return OAuthClient(client_id=url)
        key, now = self._key(upstream, server.issuer), self._clock.now()
        known = await self._registered(key)
        if (
            known is None
            or not set(scopes) <= set(known.asked_scopes)
            or 0 < (known.client_secret_expires_at or 0) < now + RENEW_AFTER_SECONDS
            or (doubted and now - known.asked_at > RENEW_AFTER_SECONDS)
        ):
            scopes = usable_scopes(scopes, known.asked_scopes if known else ())
            known = await self._register(upstream, provider, server, scopes)
            await self._store.commit([self._put(key, msgspec.json.encode(known).decode(), None)])
        return _client(
            known.client_id, known.client_secret, known.token_endpoint_auth_method or _method(server)
        )

    async def forget(self, upstream: str, issuer: str | None, client_id: str) -> None:
        """For a registration that its server no longer knows."""
        known = await self._registered(key := self._key(upstream, issuer or ""))
        if known is not None and known.client_id == client_id:
            await self._store.commit([Delete(self._table.name, key)])

    async def _register(
        self, upstream: str, provider: UpstreamProvider, server: Metadata, scopes: tuple[str, ...]
    ) -> _Registered:
        asked = self._metadata(upstream, _method(server))
        # Some servers allow only the scopes that were registered. Others refuse any that they do not list.
        if scopes and set(scopes) <= set(server.scopes_supported or scopes):
            asked["scope"] = " ".join(scopes)
        try:
            registered = await provider.post_json(server.registration_endpoint or "", asked, _Registered)
        except ProviderError as error:
            fault = fault_of(error, "The gateway could not register: the authorization server")
            said = f" ({quoted(error.description)})" if error.description else ""
            raise NotRegistered(f"{fault}{said}", is_transient=fault.is_transient) from None
        return replace(registered, asked_scopes=scopes, asked_at=self._clock.now())

    @retry_on_conflict
    async def _require_same_issuer(self, upstream: str, client_id: str, issuer: str) -> None:
        """Or a server could have the operator's secret sent elsewhere, by naming another."""
        key = self._fingerprints.of(("issuer", upstream, client_id))
        if (first := await self._read(key)) is None:
            await self._store.commit([self._put(key, issuer, ABSENT)])
        elif first != issuer:
            raise SetupFault(
                f"The server now names {issuer[:200]!r} as its authorization server, and `client_id` was "
                f"used with {first[:200]!r}. If that is right, write it as `issuer` under connect.oauth"
            )

    def _metadata(self, upstream: str, method: str) -> dict[str, Any]:
        base = URL(self._base_url)
        return {
            "client_name": self._name,
            "software_id": "mcp-gateway",
            "software_version": __version__,
            "application_type": "native" if base.scheme == "http" and is_loopback(base.host or "") else "web",
            "redirect_uris": [self.callback(upstream)],
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": method,
        }

    def _key(self, upstream: str, issuer: str) -> str:
        return self._fingerprints.of(("registration", self.callback(upstream), issuer))

    async def _registered(self, key: str) -> _Registered | None:
        text = await self._read(key)
        return msgspec.json.decode(text, type=_Registered) if text else None

    async def _read(self, key: str) -> str | None:
        sealed, _ = await self._table.get(key)
        return self._sealer.open(sealed or "", (self._table.name, key))

    def _put(self, key: str, text: str, expect: str | None) -> Put:
        sealed = self._sealer.seal(text, (self._table.name, key), FOREVER_SECONDS)
        return Put(self._table.name, key, msgspec.json.encode(sealed), expect)


def _method(server: Metadata) -> str:
    supported = server.token_endpoint_auth_methods_supported or ()
    return next((method for method in _METHODS if method in supported), _METHODS[0])


def _client(client_id: str, secret: str | None, method: str) -> OAuthClient:
    if method == "client_secret_post":
        return OAuthClient(client_id=client_id, client_secret=secret, auth_method="client_secret_post")
    return OAuthClient(client_id=client_id, client_secret=None if method == "none" else secret)
