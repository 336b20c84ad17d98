"""Which of the gateway's endpoints a client's `resource` means (RFC 8707)."""

from collections.abc import Callable
from contextlib import suppress

from yarl import URL

from gateway.auth.oauth_server.requests import OAuthError


class Resources:
    def __init__(self, base_url: str, path: str, is_endpoint: Callable[[str], bool]) -> None:
        self.issuer = base_url
        self.main = base_url + path
        self._is_endpoint = is_endpoint

    def canonical(self, stated: str, redirect_uri: str | None = None) -> str | None:
        """None if it states none, as clients from before 2025-06-18 do."""
        if not stated:
            return None
        with suppress(ValueError):
            url = str(URL(stated)).removesuffix("/")
            if url == self.issuer:
                return self.main
            if url.startswith(self.main) and self._is_endpoint(url.removeprefix(self.issuer)):
                return url.removesuffix("/")
        message = f"The resource must be {self.main}, or the endpoint of one upstream or toolset under it"
        raise OAuthError("invalid_target", message, redirect_uri=redirect_uri)

    def endpoint_of(self, resource: str) -> str | None:
        """None for the main one."""
        return resource.removeprefix(self.main).removeprefix("/") or None
