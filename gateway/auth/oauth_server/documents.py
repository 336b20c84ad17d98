"""Clients whose id is the URL of their metadata (draft-ietf-oauth-client-id-metadata-document)."""

import asyncio
from contextlib import aclosing
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import parse_http_list

import aiohttp
import structlog
from cachetools import TLRUCache

from gateway.auth.oauth_server.clients import MAX_METADATA_BYTES, Client, ClientMetadata, metadata_in
from gateway.auth.oauth_server.redirects import flaw_in
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.errors import Busy, InvalidRequest, RequestError
from gateway.outbound.addresses import Resolve
from gateway.outbound.faults import connection_fault
from gateway.outbound.guarded import GuardedClient
from gateway.outbound.proxies import Proxies
from gateway.settings.auth import OAuth
from gateway.settings.section import networks_in

log = structlog.get_logger()

WAIT_SECONDS = 5.0
MAX_FETCHING, MAX_CACHED = 16, 500
USUAL_SECONDS, MAX_SECONDS = 300, 86400  # in the cache


class _Fetched(NamedTuple):
    metadata: ClientMetadata
    seconds: int


class ClientDocuments:
    def __init__(self, proxies: Proxies, resolve: Resolve, clock: Clock, background: Background) -> None:
        self._proxies = proxies
        self._resolve = resolve
        self._clock = clock
        self._background = background
        self._fetching: dict[str, asyncio.Task[ClientMetadata]] = {}
        self._cached: TLRUCache[tuple[str, OAuth], _Fetched] = TLRUCache(
            MAX_CACHED, lambda _key, fetched, now: now + fetched.seconds, clock.now
        )

    async def find(self, url: str, settings: OAuth) -> Client:
        """Raises InvalidRequest or Busy."""
        if flaw_in(url.replace("http://", "https://", 1)) or urlsplit(url).path in ("", "/"):
            raise _refused("The client's id must be a plain URL with a path")
        if (known := self._cached.get((url, settings))) is not None:
            return known.metadata.as_client(url, settings.allow_redirects)
        if (fetch := self._fetching.get(url)) is None:
            if len(self._fetching) >= MAX_FETCHING:
                raise Busy(
                    "temporarily_unavailable", "Too many clients are being looked up. Try again shortly"
                )
            fetch = self._background.spawn(self._fetch(url, settings), expected=(RequestError,))
            self._fetching[url] = fetch
            fetch.add_done_callback(lambda _: self._fetching.pop(url))
        return (await asyncio.shield(fetch)).as_client(url, settings.allow_redirects)

    async def _fetch(self, url: str, settings: OAuth) -> ClientMetadata:
        try:
            async with self._clock.timeout(WAIT_SECONDS):
                document, seconds = await self._download(url, settings)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # The cause is only logged, since it would let anyone map the gateway's network.
            is_late = isinstance(error, TimeoutError)
            reason = "no answer in time" if is_late else connection_fault(error, "auth.oauth")
            log.info("cannot fetch a client's metadata", url=url, reason=reason)
            raise _refused(
                "The client's metadata document cannot be fetched. It must be on a public https:// address, "
                "or within auth.oauth.allow_networks"
            ) from None
        metadata = metadata_in(document)
        if metadata.client_id != url or not metadata.client_name:
            raise _refused("The client's metadata document needs a client_name, and its own URL as client_id")
        method = metadata.token_endpoint_auth_method or "none"
        if "none" not in (method, *metadata.token_endpoint_auth_methods_supported):
            raise _refused("A client with a metadata document must allow token_endpoint_auth_method none")
        self._cached[url, settings] = _Fetched(metadata, seconds)
        return metadata

    async def _download(self, url: str, settings: OAuth) -> tuple[bytes, int]:
        client = GuardedClient(networks_in(settings.allow_networks), None, self._proxies, self._resolve)
        async with (
            aclosing(client),
            await client.request("GET", url, {"Accept": "application/json"}) as answer,
        ):
            if answer.status != 200:
                raise _refused(f"The client's metadata document cannot be fetched: HTTP {answer.status}")
            document = b""
            async for chunk in answer.content.iter_any():
                if len(document := document + chunk) > MAX_METADATA_BYTES:
                    raise _refused(f"The client's metadata is larger than {MAX_METADATA_BYTES} bytes")
            return document, _fresh_for(answer.headers.get("Cache-Control", ""))


def _fresh_for(cache_control: str) -> int:
    directives = dict(each.lower().partition("=")[::2] for each in parse_http_list(cache_control))
    if "no-store" in directives or "no-cache" in directives:
        return 0
    age = directives.get("max-age", "")
    return min(int(age[:9]), MAX_SECONDS) if age.isdecimal() else USUAL_SECONDS


def _refused(message: str) -> InvalidRequest:
    return InvalidRequest(message, "invalid_client")
