"""Finds an upstream's authorization server (2026-07-28 authorization, "Authorization Server Discovery")."""

from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from gateway.connections.provider import UpstreamProvider, same_origin
from gateway.outbound.addresses import address_rule
from gateway.outbound.challenges import Challenge, usable_scopes
from gateway.outbound.oauth import Metadata, ProviderError, metadata_urls
from gateway.outbound.urls import as_written, without_secrets

_WELL_KNOWN = "/.well-known/oauth-protected-resource"


class ResourceMetadata(Struct, frozen=True):
    """RFC 9728."""

    resource: str
    authorization_servers: tuple[str, ...] = ()
    scopes_supported: tuple[str, ...] | None = None


class Discovered(Struct, frozen=True):
    server: Metadata  # with the operator's endpoints. Its issuer is empty if those are all that is known
    authorize_url: str
    token_url: str
    resource: str
    scopes: tuple[str, ...]  # to begin with


class SetupFault(Exception):
    """Why nobody can connect just now. It is a whole sentence, with no secret in it."""

    def __init__(self, message: str, *, is_transient: bool = False) -> None:
        super().__init__(message)
        self.is_transient = is_transient


class NoMetadata(SetupFault):
    """The server may know nothing of OAuth."""


async def discover(provider: UpstreamProvider, url: str, challenge: Challenge | None) -> Discovered:
    """Raises SetupFault."""
    written, challenge = provider.settings, challenge or Challenge()
    has_endpoints = bool(written.authorize_url and written.token_url and written.client_id)
    protected = ResourceMetadata(without_secrets(as_written(url)).removesuffix("/" * (URL(url).path == "/")))
    try:
        protected = await resource_metadata(provider, url, challenge) or protected
    except SetupFault:
        if not has_endpoints:
            raise
    issuer = written.issuer or next(iter(protected.authorization_servers), None)
    if has_endpoints:
        server = await _beside_endpoints(provider, issuer)
    else:
        # A server of revision 2025-03-26 has no resource metadata, and is its own authorization server.
        server = await _server_metadata(provider, issuer or str(URL(url).origin()))
        if "S256" not in (server.code_challenge_methods_supported or ()):
            raise SetupFault("The authorization server does not declare PKCE with S256")
    authorize_url = written.authorize_url or server.authorization_endpoint
    token_url = written.token_url or server.token_endpoint
    if not authorize_url or not token_url:
        raise SetupFault("The authorization server has no authorization and token endpoints")
    try:
        await provider.require_allowed(authorize_url, "an authorization endpoint")
        await provider.require_allowed(token_url, "a token endpoint")
    except ProviderError as error:
        raise fault_of(error) from None
    named = challenge.scopes or usable_scopes(protected.scopes_supported or ())
    # A token is revoked only where it was issued.
    revoke_url = server.revocation_endpoint if written.issuer or token_url == server.token_endpoint else None
    return Discovered(
        replace(server, revocation_endpoint=written.revoke_url or revoke_url),
        authorize_url,
        token_url,
        protected.resource if written.resource is None else written.resource,
        named if written.scopes is None else written.scopes,
    )


async def resource_metadata(
    provider: UpstreamProvider, url: str, challenge: Challenge
) -> ResourceMetadata | None:
    """None if it has none. Raises SetupFault."""
    own = as_written(url)
    origin, path = str(own.origin()), own.raw_path.rstrip("/")
    places = [origin + _WELL_KNOWN + path, origin + _WELL_KNOWN]
    try:
        found = await provider.first(
            [challenge.resource_metadata] if challenge.resource_metadata else places, ResourceMetadata
        )
    except ProviderError as error:
        if error.is_transient or challenge.resource_metadata:
            raise fault_of(error, "The place of the server's OAuth metadata") from None
        return None
    # Or it could have people fetch it a token that is meant for another server.
    is_its_own = same_origin(found.resource, url) and f"{own.path}/".startswith(
        URL(found.resource).path.rstrip("/") + "/"
    )
    if not is_its_own and provider.settings.resource is None:
        raise SetupFault(f"The server's OAuth metadata is for another resource, {found.resource[:200]!r}")
    return found


def fault_of(error: ProviderError, who: str = "The authorization server") -> SetupFault:
    if address_rule(UpstreamProvider.section) in str(error):
        return SetupFault(f"{who} {error}. If you trust it, write its URL in connect.oauth.issuer")
    return SetupFault(f"{who} {error}", is_transient=error.is_transient)


async def _server_metadata(provider: UpstreamProvider, issuer: str) -> Metadata:
    try:
        places = metadata_urls(issuer)
        found = await provider.first(places, Metadata)
        # With no path, a slash at the end changes nothing about where the metadata is.
        is_same = found.issuer == issuer or (
            URL(issuer).path == "/" and found.issuer.rstrip("/") == issuer.rstrip("/")
        )
    except ValueError:
        raise SetupFault("The server names an authorization server that is not a URL") from None
    except ProviderError as error:
        if error.is_transient:
            raise fault_of(error, f"The authorization server {issuer[:200]!r}") from None
        remedy = "Write client_id, authorize_url and token_url under connect.oauth"
        raise NoMetadata(f"{fault_of(error)}. {remedy}") from None
    if not is_same:
        raise SetupFault(f"The authorization server {issuer[:200]!r} calls itself {found.issuer[:200]!r}")
    return found


async def _beside_endpoints(provider: UpstreamProvider, issuer: str | None) -> Metadata:
    """The operator's client belongs to the endpoints that they wrote, so no other's metadata counts."""
    written = provider.settings
    if issuer and any(same_origin(issuer, url) for url in written.written_urls):
        with suppress(SetupFault):
            found = await _server_metadata(provider, issuer)
            if written.issuer or found.token_endpoint == written.token_url:
                return found
    return Metadata(written.issuer or "")
