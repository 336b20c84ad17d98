"""A client, as its metadata describes it (RFC 7591), whether it sent that or published it."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gateway.auth.oauth_server.redirects import destination_of, flaw_in, is_allowed, is_local
from gateway.base.errors import InvalidRequest

MAX_METADATA_BYTES = 16 << 10
MAX_NAME_LENGTH = 100
MAX_AGENT_NAME_LENGTH = 40
AUTH_METHODS = ["none", "client_secret_basic", "client_secret_post"]


class Client(Struct, frozen=True):
    id: str
    name: str  # its own choice, so it proves nothing
    redirect_uris: tuple[str, ...] = ()
    secret_digest: str | None = None

    @property
    def agent_name(self) -> str:
        """What follows the person's id in that of the agent."""
        plain = unicodedata.normalize("NFKD", self.name).encode("ascii", "ignore").decode().lower()
        return "-".join(re.findall(r"[a-z0-9]+", plain))[:MAX_AGENT_NAME_LENGTH].rstrip("-") or "client"

    def origin(self, redirect_uri: str) -> str:
        """What it cannot make up, unlike its name. It stays the same when it registers again."""
        if is_document(self.id):
            return self.id
        return "localhost" if is_local(redirect_uri) else destination_of(redirect_uri)


# The only client of the device flow, and the only one whose tokens are the person's own.
COMMAND_LINE = Client("mcp-gateway-cli", "mcp-gateway command line")


class ClientMetadata(Struct, frozen=True):
    redirect_uris: Annotated[tuple[str, ...], Meta(min_length=1, max_length=20)]
    client_id: str | None = None
    client_name: str | None = None
    token_endpoint_auth_method: str | None = None
    token_endpoint_auth_methods_supported: tuple[str, ...] = ()

    def as_client(self, client_id: str, allow_redirects: Sequence[str]) -> Client:
        """With the redirect URIs that are allowed here, since a client lists all that it might use."""
        usable = tuple(uri for uri in self.redirect_uris if is_allowed(uri, allow_redirects))
        if not usable:
            why = flaw_in(self.redirect_uris[0]) or "must be within auth.oauth.allow_redirects"
            raise InvalidRequest(f"A redirect URI {why}", "invalid_redirect_uri")
        name = " ".join((self.client_name or "").split())[:MAX_NAME_LENGTH]
        return Client(client_id, name or "Unnamed client", usable)


def metadata_in(document: bytes) -> ClientMetadata:
    try:
        return msgspec.json.decode(document.decode("utf-8-sig"), type=ClientMetadata)
    except (ValueError, RecursionError) as error:
        message = f"The client's metadata is invalid: {str(error)[:200]}"
        raise InvalidRequest(message, "invalid_client_metadata") from None


def is_document(client_id: str) -> bool:
    """Whether it is the URL of a client's metadata."""
    return client_id.startswith(("https://", "http://"))
