"""The gateway as the client of an authorization server: its metadata, and its authenticated endpoints."""

import ssl
from collections.abc import Mapping
from typing import Any, TypeVar
from urllib.parse import urlencode

import aiohttp
import msgspec
from msgspec import Struct

from gateway.outbound.faults import connection_fault
from gateway.outbound.proxies import Proxies
from gateway.outbound.urls import as_written
from gateway.settings.auth import OAuthClient
from gateway.settings.section import is_protected

T = TypeVar("T")
WAIT_SECONDS = 5
MAX_CONNECTIONS = 32
MAX_ANSWER_BYTES = 1 << 20


class ProviderError(Exception):
    """Completes the sentence "The provider ...", and holds no secret."""

    def __init__(self, message: str, status: int | None = None, code: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.code = code  # the `error` of RFC 6749


class Metadata(Struct, frozen=True):
    issuer: str
    jwks_uri: str | None = None
    introspection_endpoint: str | None = None
    authorization_endpoint: str | None = None
    token_endpoint: str | None = None
    userinfo_endpoint: str | None = None
    scopes_supported: tuple[str, ...] | None = None


class _Fault(Struct):
    error: str


class ProviderClient:
    def __init__(self, tls: ssl.SSLContext | None, proxies: Proxies) -> None:
        self._proxies = proxies
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=MAX_CONNECTIONS, ssl=tls or True, keepalive_timeout=3),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=WAIT_SECONDS),
            headers={"Accept": "application/json"},
        )

    async def close(self) -> None:
        await self._session.close()

    async def discover(self, issuer: str) -> Metadata:
        """OpenID Connect Discovery, then RFC 8414."""
        url = as_written(issuer)
        path = url.raw_path.rstrip("/")
        failure = None
        for place in (
            f"{path}/.well-known/openid-configuration",
            f"/.well-known/oauth-authorization-server{path}",
            f"/.well-known/openid-configuration{path}",
        ):
            try:
                metadata = await self.get(f"{url.origin()}{place}", Metadata)
            except ProviderError as error:
                failure = failure or error
                if error.__cause__ is not None:  # out of reach, so the other places are too
                    raise
                continue
            if metadata.issuer != issuer:
                raise ProviderError(f"calls itself {metadata.issuer[:200]!r}; `issuer` must be exactly that")
            return metadata
        raise ProviderError(f"has no metadata: it {failure}")

    async def get(self, url: str, kind: type[T], token: str | None = None) -> T:
        return await self._request("GET", url, kind, headers=token and {"Authorization": f"Bearer {token}"})

    async def post(self, url: str, client: OAuthClient, form: Mapping[str, str], kind: type[T]) -> T:
        from authlib.oauth2 import ClientAuth  # it takes a while to import

        method = client.auth_method if client.client_secret else "none"
        _, headers, body = ClientAuth(client.client_id, client.client_secret, method).prepare(
            "POST", url, {"Content-Type": "application/x-www-form-urlencoded"}, urlencode(form)
        )
        return await self._request("POST", url, kind, headers=headers, data=body)

    async def _request(self, method: str, url: str, kind: type[T], **options: Any) -> T:
        try:
            if not is_protected(target := as_written(url)):
                raise ProviderError("names an endpoint that is not HTTPS")
            options |= {"allow_redirects": False, "proxy": self._proxies.for_url(target)}
            async with self._session.request(method, target, **options) as response:
                body = bytearray()
                async for chunk in response.content.iter_any():
                    if len(body := body + chunk) > MAX_ANSWER_BYTES:
                        raise ProviderError(f"answered with more than {MAX_ANSWER_BYTES} bytes")
        except aiohttp.ClientConnectorCertificateError as error:
            raise ProviderError("has a TLS certificate that is not trusted") from error
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise ProviderError(f"cannot be reached ({_cause(error)})") from error
        try:
            if response.status == 200:
                return msgspec.json.decode(body, type=kind, strict=False)
            code = msgspec.json.decode(body, type=_Fault).error
        except (ValueError, RecursionError):
            code = "not in the expected form" if response.status == 200 else ""
        said = f", {code}" if code and len(code) < 40 and code.isprintable() else ""
        raise ProviderError(f"answered HTTP {response.status}{said}", response.status, code)


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer within {WAIT_SECONDS} s"
    return connection_fault(error)
