"""The gateway as an OAuth protected resource: its metadata (RFC 9728) and its challenges (RFC 6750)."""

from typing import Any

from gateway.http.errors import HttpError
from gateway.settings.model import Settings

WELL_KNOWN = "/.well-known/oauth-protected-resource"


class ProtectedResource:
    """Every URL here comes from `server.public_url`, never from a request's headers."""

    def __init__(self, settings: Settings) -> None:
        self.use(settings)

    def use(self, settings: Settings) -> None:
        self._base = settings.server.base_url
        self._path = settings.server.path
        self._name = settings.server.name
        self._endpoints = {*settings.upstreams, *settings.toolsets}
        # Clients take the first, and an issuer with a key in our file seldom runs an OAuth server.
        ordered = sorted(settings.auth.jwt, key=lambda issuer: bool(issuer.secret or issuer.public_key))
        servers = [issuer for issuer in ordered if issuer.serves_clients]
        self._servers = list(dict.fromkeys(issuer.issuer for issuer in servers))
        self._scopes = servers[0].required_scopes if servers else ()
        if settings.auth.oauth.enabled:  # and no other, where a client would get a token with roles
            self._servers, self._scopes = [self._base], ()

    def metadata(self, path: str) -> dict[str, Any] | None:
        """`path` is what follows the well-known name. The resource keeps its slash at the end, if it
        has one, since a client must find exactly the URL that it called."""
        path = path or self._path
        if not self._servers or not self.is_endpoint(path):
            return None
        return {
            "resource": self._base + path,
            "resource_name": self._name,
            "authorization_servers": self._servers,
            "bearer_methods_supported": ["header"],
            **({"scopes_supported": self._scopes} if self._scopes else {}),
        }

    def unauthorized(self, path: str, code: str, message: str) -> HttpError:
        error = None if code == "missing_credential" else "invalid_token"
        return HttpError(401, code, message, self._challenge(path, error, self._scopes))

    def insufficient_scope(self, path: str, scopes: tuple[str, ...]) -> HttpError:
        code = "insufficient_scope"
        message = f"The token needs these scopes: {' '.join(scopes)}"
        return HttpError(403, code, message, self._challenge(path, code, scopes))

    def _challenge(self, path: str, error: str | None, scopes: tuple[str, ...]) -> dict[str, str]:
        place = f"{self._base}{WELL_KNOWN}{path if self.is_endpoint(path) else self._path}"
        stated = {"error": error, "resource_metadata": self._servers and place, "scope": " ".join(scopes)}
        parameters = ", ".join(f'{name}="{value}"' for name, value in stated.items() if value)
        return {"WWW-Authenticate": f"Bearer {parameters}".strip()}

    def is_endpoint(self, path: str) -> bool:
        path = path.removesuffix("/")
        parent, _, name = path.rpartition("/")
        return path == self._path or (parent == self._path and name in self._endpoints)
