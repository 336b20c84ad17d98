"""The gateway as the client of an authorization server: its metadata, and its authenticated endpoints."""

import asyncio
import ssl
from collections.abc import Mapping, Sequence
from typing import TypeVar
from urllib.parse import urlencode

import aiohttp
import msgspec
from msgspec import Struct
from yarl import URL

from gateway.outbound.faults import connection_fault
from gateway.outbound.proxies import Proxies
from gateway.outbound.urls import as_written
from gateway.settings.auth import OAuthClient
from gateway.settings.section import is_protected

T = TypeVar("T")
WAIT_SECONDS = 5
MAX_CONNECTIONS = 32
MAX_ANSWER_BYTES = 1 << 20
OFFLINE = "offline_access"


class ProviderError(Exception):
    """Completes the sentence "The provider ...", and holds no secret."""

    def __init__(
        self, message: str, status: int | None = None, code: str = "", description: str = ""
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code  # the `error` of RFC 6749
        self.description = description  # in its own words, which may repeat what it was sent

    @property
    def is_transient(self) -> bool:
        """Whether it is an outage, and no verdict on the request."""
        return self.status is None or self.status >= 500 or self.status in (408, 429)


class Metadata(Struct, frozen=True):
    issuer: str
    jwks_uri: str | None = None
    introspection_endpoint: str | None = None
    authorization_endpoint: str | None = None
    token_endpoint: str | None = None
    userinfo_endpoint: str | None = None
    registration_endpoint: str | None = None
    revocation_endpoint: str | None = None
    scopes_supported: tuple[str, ...] | None = None
    code_challenge_methods_supported: tuple[str, ...] | None = None
    token_endpoint_auth_methods_supported: tuple[str, ...] | None = None
    client_id_metadata_document_supported: bool | None = None
    authorization_response_iss_parameter_supported: bool | None = None


class _Fault(Struct):
    error: str
    error_description: str | None = None


class ProviderClient:
    patience: float = WAIT_SECONDS
    section = "webhooks"  # see connection_fault

    def __init__(self, tls: ssl.SSLContext | None, proxies: Proxies) -> None:
        self._proxies = proxies
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=MAX_CONNECTIONS, ssl=tls or True, keepalive_timeout=3),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def discover(self, issuer: str) -> Metadata:
        """OpenID Connect Discovery, then RFC 8414."""
        *inserted, appended = metadata_urls(issuer)
        metadata = await self.first([appended, *inserted], Metadata)
        if metadata.issuer != issuer:
            raise ProviderError(f"calls itself {metadata.issuer[:200]!r}; `issuer` must be exactly that")
        return metadata

    async def first(self, urls: Sequence[str], kind: type[T]) -> T:
        """From the first of these places, all on one host, that has such a document."""
        failures = []
        for url in dict.fromkeys(urls):
            try:
                return await self.get(url, kind)
            except ProviderError as error:
                if error.__cause__ is not None:  # out of reach, so the other places are too
                    raise
                failures.append(error)
        worst = next((each for each in failures if each.is_transient), failures[0])
        raise ProviderError(f"has no metadata: it {worst}", worst.status)

    async def get(self, url: str, kind: type[T], token: str | None = None) -> T:
        return _read(
            await self._request("GET", url, {"Authorization": f"Bearer {token}"} if token else {}), kind
        )

    async def post(self, url: str, client: OAuthClient, form: Mapping[str, str], kind: type[T]) -> T:
        return _read(await self.submit(url, client, form), kind)

    async def submit(self, url: str, client: OAuthClient, form: Mapping[str, str]) -> bytearray:
        from authlib.oauth2 import ClientAuth  # it takes a while to import

        method = client.auth_method if client.client_secret else "none"
        _, headers, body = ClientAuth(client.client_id, client.client_secret, method).prepare(
            "POST", url, {"Content-Type": "application/x-www-form-urlencoded"}, urlencode(form)
        )
        return await self._request("POST", url, headers, body.encode())

    async def post_json(self, url: str, document: object, kind: type[T]) -> T:
        headers = {"Content-Type": "application/json"}
        return _read(await self._request("POST", url, headers, msgspec.json.encode(document)), kind)

    async def _request(
        self, method: str, url: str, headers: Mapping[str, str], sent: bytes | None = None
    ) -> bytearray:
        headers, body = {"Accept": "application/json", **headers}, bytearray()
        try:
            async with (
                asyncio.timeout(self.patience),
                await self._open(method, as_written(url), headers, sent) as response,
            ):
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > MAX_ANSWER_BYTES:
                        raise ProviderError(f"answered with more than {MAX_ANSWER_BYTES} bytes")
        except aiohttp.ClientConnectorCertificateError as error:
            raise ProviderError("has a TLS certificate that is not trusted") from error
        except TimeoutError as error:
            raise ProviderError(f"cannot be reached (no answer within {self.patience:g} s)") from error
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise ProviderError(f"cannot be reached ({connection_fault(error, self.section)})") from error
        if response.status >= 300:
            raise _refusal(response.status, body)
        return body

    async def _open(
        self, method: str, url: URL, headers: Mapping[str, str], body: bytes | None
    ) -> aiohttp.ClientResponse:
        if not self._may_use(url):
            raise ProviderError("names an endpoint that is not HTTPS")
        return await self._session.request(
            method, url, headers=headers, data=body, allow_redirects=False, proxy=self._proxies.for_url(url)
        )

    def _may_use(self, url: URL) -> bool:
        return is_protected(url)


def metadata_urls(issuer: str) -> list[str]:
    """In the order of 2026-07-28 authorization, "Authorization Server Metadata Discovery"."""
    url = as_written(issuer)
    origin, path = url.origin(), url.raw_path.rstrip("/")
    return [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]


def code_request_url(
    endpoint: str,
    client_id: str,
    callback: str,
    scopes: Sequence[str],
    state: str,
    verifier: str,
    **more: str,
) -> str:
    """Where a browser begins the authorization code flow, with PKCE."""
    from authlib.oauth2.rfc6749.parameters import prepare_grant_uri  # it takes a while to import
    from authlib.oauth2.rfc7636 import create_s256_code_challenge

    more |= {"code_challenge": create_s256_code_challenge(verifier), "code_challenge_method": "S256"}
    url: str = prepare_grant_uri(endpoint, client_id, "code", callback, list(scopes), state, **more)
    return url


def _read(body: bytearray, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind, strict=False)
    except (ValueError, RecursionError):
        raise _refusal(200, body) from None  # GitHub and Slack send their errors so


def _refusal(status: int, body: bytearray) -> ProviderError:
    try:
        fault = msgspec.json.decode(body, type=_Fault)
    except (ValueError, RecursionError):
        fault = _Fault("")
    said = fault.error if len(fault.error) < 40 and fault.error.isprintable() else ""
    said = said or "not in the expected form" * (status == 200)
    return ProviderError(
        f"answered HTTP {status}{', ' * bool(said)}{said}", status, fault.error, fault.error_description or ""
    )
