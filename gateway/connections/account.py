"""A connected account, as it is stored."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gateway.settings.auth import OAuthClient
from gateway.upstream.auth.accounts import EVERYONE

MAX_TOKEN_LENGTH = 16_384
Token = Annotated[str, Meta(pattern=r"^[!-~]+\Z", max_length=MAX_TOKEN_LENGTH)]
Method = Literal["oauth", "token"]


class Authorizer(Struct, frozen=True):
    """The authorization server, and the gateway's client there. A token goes back only to these."""

    issuer: str | None  # None if the operator wrote the endpoints, and it has no metadata
    token_url: str
    revoke_url: str | None
    resource: str
    client: OAuthClient


class Secrets(Struct, frozen=True):
    access_token: str
    refresh_token: str | None = None
    authorizer: Authorizer | None = None


class ConnectedAccount(Struct, frozen=True, kw_only=True):
    id: str
    upstream: str
    holder: str  # a person, a service agent, or EVERYONE
    generation: int  # the holder's when it was made; see disabling.Status
    method: Method
    binding: str  # a fingerprint of the settings that say where its tokens go
    issuer: str | None = None
    connected_at: datetime
    connected_by: str
    sealed: str | None = None  # its Secrets. None once it has expired
    renew_at: float | None = None
    expires: float | None = None  # of the access token
    refreshable: bool = False
    refreshing_until: float = 0  # a provider may take a second use of one refresh token for theft
    refresh_failure: tuple[float, str, bool] | None = (
        None  # when, why, and whether only the operator can help
    )
    rejected: bool = False  # the server last answered it with 401
    scopes: tuple[str, ...] = ()  # as granted
    requested: tuple[str, ...] = ()
    wanted: tuple[str, ...] | None = None  # by the server, once it has answered `insufficient_scope`
    step_ups: tuple[float, ...] = ()  # when its holder connected again for such scopes, in the last hour
    is_step_up: bool = False

    @property
    def principal(self) -> str | None:
        """Its holder, as people are told: None if it is for everyone."""
        return None if self.holder == EVERYONE else self.holder
